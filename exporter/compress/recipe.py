"""Recipes, and the registry of pruning methods."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from sparsegate.parity.errors import BadInput

FAST, FAST_FRACTION = "+fast", 0.875


@dataclass(frozen=True)
class Method:
    """`function` is "module:name", and takes (dense, amount, data, settings, progress) to a `result.Pruned`."""

    function: str
    amount: Literal["FRACTION", "ROUNDS"] = "FRACTION"
    then_two_four: bool = False  # whether "+2:4" may follow
    trains: bool = False  # whether it needs gradients to choose its masks


METHODS = {
    "structured": Method("sparsegate.exporter.compress.narrowing:prune", then_two_four=True),
    "unstructured": Method("sparsegate.exporter.compress.unstructured:prune"),
    "lottery": Method("sparsegate.exporter.compress.lottery:prune", "ROUNDS", trains=True),
    "movement": Method("sparsegate.exporter.compress.movement:prune", trains=True),
}


@dataclass(frozen=True)
class Recipe:
    method: str | None = None  # a key of METHODS
    amount: float = 0.0
    two_four: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        plain = "".join(text.lower().split())
        if plain in ("int8", "2:4"):
            return cls(two_four=plain == "2:4")
        name, _, number = plain.removesuffix("+2:4").partition(":")
        method, two_four = METHODS.get(name), plain.endswith("+2:4")
        if method is None or (two_four and not method.then_two_four):
            raise BadInput(f"unknown recipe '{text}'. The recipes are: {', '.join(spellings())}.")
        try:
            amount = float(number)
        except ValueError:
            amount = float("nan")
        if method.amount == "FRACTION" and not 0 < amount < 1:
            raise BadInput(f"recipe '{text}' needs the share to remove, above 0 and below 1, as in {name}:0.5.")
        if method.amount == "ROUNDS" and not (amount.is_integer() and 1 <= amount <= 100):
            raise BadInput(f"recipe '{text}' needs a whole number of rounds from 1 to 100, as in {name}:5.")
        return cls(name, amount, two_four)

    @property
    def prunes(self) -> bool:
        return self.two_four or self.method is not None

    def __str__(self) -> str:
        if self.method is None:
            return "2:4" if self.two_four else "int8"
        return f"{self.method}:{self.amount:.10g}" + "+2:4" * self.two_four


def parse_with_fast_tier(text: str) -> tuple[Recipe, float]:
    """The main tier's recipe, and the share of the units that a fast tier lacks, which is 0 where there is none."""
    main, fast, number = "".join(text.lower().split()).partition(FAST)
    if not fast:
        return Recipe.parse(text), 0.0
    if not (main and re.fullmatch(r"(:0?\.\d*[1-9]\d*)?", number)):
        raise BadInput(
            f"recipe '{text}' needs the main tier's recipe, then {FAST}, and then at most the share of the units that "
            f"the fast tier lacks, above 0 and below 1, as in 2:4{FAST}:{FAST_FRACTION}."
        )
    return Recipe.parse(main), float(number[1:] or FAST_FRACTION)


def with_fast_tier(recipe: str, fraction: float) -> str:
    return recipe + f"{FAST}:{fraction:.10g}" * bool(fraction)


def spellings() -> list[str]:
    plain = [f"{name}:{method.amount}" for name, method in METHODS.items()]
    combined = [f"{name}:{method.amount}+2:4" for name, method in METHODS.items() if method.then_two_four]
    return ["2:4", *plain, *combined, "int8"]
