"""From a model's outputs to positions: `[decision]` in the config."""

from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from sparsegate.parity.data.market import Floats
from sparsegate.parity.errors import BadInput
from sparsegate.parity.section import Section
from sparsegate.parity.trading.book import CrossSections

Positions = NDArray[np.float64]
Probability = Annotated[float, Field(ge=0, lt=1)]


class DecisionSettings(Section):
    positions: tuple[float, ...] | None = Field(default=None, min_length=2)
    outputs: Literal["logits", "probabilities"] | None = None
    min_confidence: Probability | tuple[Probability, ...] | None = None
    entry: float | None = Field(default=None, ge=0)
    exit: float | None = None
    score_output: int | None = Field(default=None, ge=0)
    function: str | None = None
    tolerance: float | None = Field(default=None, gt=0)
    top: int | None = Field(default=None, ge=1)
    bottom: int | None = Field(default=None, ge=1)
    across: Literal["symbols"] | None = None

    @property
    def ranks(self) -> bool:
        """Whether a position depends on the other symbols' outputs at the same time."""
        return self.top is not None or self.across is not None

    @property
    def reads_score(self) -> bool:
        return self.entry is not None or self.top is not None

    def differ(self, first: Positions, second: Positions | float) -> NDArray[np.bool_]:
        return np.asarray(abs(first - second) > self.tolerance if self.tolerance else first != second)

    @property
    def leave(self) -> float:
        """The exit threshold in force."""
        return (self.entry or 0.0) if self.exit is None else self.exit

    @model_validator(mode="after")
    def _one_whole_rule(self) -> Self:
        if [self.positions, self.entry, self.top, self.function].count(None) != 3:
            raise ValueError(
                "set exactly one of positions (for classes), entry (for a score), top (for a ranking) and function"
            )
        if self.entry is None and (self.exit is not None or (self.score_output is not None and not self.ranks)):
            raise ValueError("exit and score_output belong to a score, so they need entry. A ranking has no exit")
        if self.bottom and not self.top:
            raise ValueError("bottom needs top")
        if not self.function and (self.tolerance or self.across):
            raise ValueError("tolerance and across belong to your own rule, so they need function")
        if self.entry is not None and self.exit is not None and abs(self.exit) > self.entry:
            raise ValueError(f"exit = {self.exit} must lie between -entry and entry, which is {self.entry}")
        if self.min_confidence is None:
            return self
        if self.positions is None:
            raise ValueError("min_confidence belongs to classes, so it needs positions")
        if self.outputs is None:
            raise ValueError('min_confidence needs outputs = "logits" or outputs = "probabilities"')
        if isinstance(self.min_confidence, tuple) and len(self.min_confidence) != len(self.positions):
            raise ValueError(f"min_confidence needs one number, or one for each of the {len(self.positions)} classes")
        return self


def softmax(logits: Floats) -> Floats:
    powers: Floats = np.exp(logits - logits.max(1, keepdims=True))
    powers /= powers.sum(1, keepdims=True)
    return powers


def in_unit_range(outputs: Floats) -> bool:
    """Allows for the rounding of half precision."""
    return bool(((outputs >= 0) & (outputs <= 1.001)).all())


def are_probabilities(outputs: Floats) -> bool:
    return in_unit_range(outputs) and (outputs.shape[1] == 1 or bool((abs(outputs.sum(1) - 1) < 0.01).all()))


def class_scores(outputs: Floats, rule: DecisionSettings) -> Floats:
    """One column for each class. A binary model's single output stands for its second class."""
    width = outputs.shape[1]
    if rule.positions is None or width == len(rule.positions):
        return outputs
    if (width, len(rule.positions)) != (1, 2):
        hint = "For a score, set entry in its place." if width == 1 else "Give one position for each class."
        raise BadInput(f"[decision] positions has {len(rule.positions)} entries, and the model gives {width}. {hint}")
    if rule.outputs is None:
        raise BadInput('[decision] one output for two classes needs outputs = "logits" or outputs = "probabilities"')
    return np.hstack([1 - outputs if rule.outputs == "probabilities" else np.zeros_like(outputs), outputs])


def score_of(outputs: Floats, rule: DecisionSettings) -> Floats:
    width = outputs.shape[1]
    if (rule.score_output is None and width > 1) or (rule.score_output or 0) >= width:
        raise BadInput(f"[decision] score_output must say which of the model's outputs is the score: 0 to {width - 1}")
    return outputs[:, rule.score_output or 0]


def by_thresholds(score: Floats, entry: float, leave: float, starts: NDArray[np.bool_]) -> Positions:
    """Long from a score above `entry` until it falls to `leave`. Short is the mirror image."""

    def held(signed: Floats) -> NDArray[np.bool_]:
        enters = signed > entry
        settled = enters | (signed <= leave) | starts
        state: NDArray[np.bool_] = enters[settled][np.cumsum(settled) - 1]
        return state

    return held(score).astype(np.float64) - held(-score)


def by_rank(score: Floats, top: int, bottom: int, sections: CrossSections) -> Positions:
    """Long each time's highest scores, and short its lowest. A symbol that is among both is flat."""
    ranks = sections.ranks(score[sections.places])
    return sections.for_rows((ranks < top).astype(np.float64) - (ranks >= sections.sizes[sections.number] - bottom))
