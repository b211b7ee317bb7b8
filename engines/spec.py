"""All that an engine is built from, whatever its target."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Engine, Floats, Options
from sparsegate.engines.tiers import MAIN, Tier

__all__ = ["DecisionRule", "EngineSpec"]

FAST_TARGET = "cpu"


@dataclass(frozen=True)
class EngineSpec:
    tiers: tuple[Tier, ...]
    options: Options = field(default_factory=Options)
    feature_names: tuple[str, ...] = ()  # of one row
    rule: DecisionRule | None = None  # None where the rule is the user's own function
    # Samples, (count, *input_shape), that a `cpu` library replays when it is opened. Seeded ones stand in for None.
    self_test: Floats | None = field(default=None, compare=False, repr=False)
    this_host_only: bool = False  # a trial engine: compile for one instruction set, which gives the same bits sooner

    def __post_init__(self) -> None:
        if [tier.proven_range is None for tier in self.tiers] != [False] * (len(self.tiers) - 1) + [True]:
            raise ValueError("every tier but the last needs a proven range, and the last must have none")
        if any(tier.near_ties for tier in self.tiers[len(self.tiers) > 1 :]):
            raise ValueError("only the first of several tiers can hand over near ties")

    @classmethod
    def of(cls, model: Path, options: Options) -> Self:
        """One model that answers every sample."""
        return cls((Tier(MAIN, model),), options)

    @property
    def main(self) -> Tier:
        return self.without_fast_tier().tiers[0]

    def without_fast_tier(self) -> Self:
        return replace(self, tiers=self.tiers[1:]) if self.tiers[0].near_ties else self

    def served_by(self, target: str) -> Self:
        """The tiers that a target runs. Elsewhere than on `cpu`, a second call would cost what a fast tier saves."""
        return self if target == FAST_TARGET else self.without_fast_tier()

    def describe(self, engine: Engine) -> None:
        """Tell a loaded engine what it was built from."""
        engine.feature_names, engine.identity, engine.tiers = self.feature_names, self.identity, self.tiers
        engine.rule = self.rule

    @cached_property
    def identity(self) -> str:
        """A SHA-256 that two engines share only if they have the same models, limits, features and rule."""
        tiers = [
            (hashlib.sha256(tier.model.read_bytes()).hexdigest(), tier.proven_range and asdict(tier.proven_range))
            for tier in self.tiers
        ]
        near_ties = [asdict(tier.near_ties) for tier in self.tiers if tier.near_ties]
        layout = self.options.window, self.options.features_first
        parts = tiers, layout, self.feature_names, self.rule and asdict(self.rule), *near_ties
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
