"""The built-in rules that turn a model's outputs into positions, for a serving program."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class DecisionRule:
    """A built-in rule of `[decision]`: classes with their `positions`, or a score with its `entry` or `top`."""

    positions: tuple[float, ...] | None = None
    outputs: str | None = None  # "logits" or "probabilities"
    min_confidence: tuple[float, ...] | None = None  # one for each class
    entry: float | None = None
    exit: float | None = None
    score_output: int | None = None
    top: int | None = None
    bottom: int | None = None

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> Self | None:
        """From a valid `[decision]`. None where it names the user's own function."""
        if section["function"]:
            return None
        positions, needed = section["positions"] and tuple(section["positions"]), section["min_confidence"]
        each = None if needed is None else tuple(np.broadcast_to(needed, len(positions)).tolist())
        score = (section.get(key) for key in ("entry", "exit", "score_output", "top", "bottom"))
        return cls(positions, section["outputs"], each, *score)

    def fits(self, outputs: int) -> bool:
        if self.positions is None:
            return (self.entry is not None or self.top is not None) and 0 <= (self.score_output or 0) < outputs
        classes = len(self.positions)
        return classes == max(outputs, 2) and len(self.min_confidence or self.positions) == classes

    def decide(self, outputs: NDArray[np.float32], previous: float) -> NDArray[np.float64]:
        """For consecutive rows of outputs, after the position `previous`. A ranking takes one time's symbols."""
        if self.positions is not None:
            return self._by_class(outputs)
        score = outputs[:, self.score_output or 0]
        if self.top:
            ranks = np.argsort(np.argsort(-score, kind="stable"))
            return (ranks < self.top).astype(np.float64) - (ranks >= len(ranks) - (self.bottom or 0))
        return self._held(score, previous > 0).astype(np.float64) - self._held(-score, previous < 0)

    def _held(self, score: NDArray[np.float32], before: bool) -> NDArray[np.bool_]:
        """From a score above `entry` until it falls to `exit`."""
        enters = score > (self.entry or 0.0)
        settles = enters | (score <= ((self.entry or 0.0) if self.exit is None else self.exit))
        return np.append(before, enters[settles])[np.cumsum(settles)]

    def _by_class(self, scores: NDArray[Any]) -> NDArray[np.float64]:
        probabilities = self.outputs == "probabilities"
        if scores.shape[1] == 1:  # a binary model's single output stands for its second class
            scores = np.hstack([1 - scores if probabilities else np.zeros_like(scores), scores])
        best = scores.argmax(1)
        taken: NDArray[np.float64] = np.array(self.positions, np.float64)[best]
        if self.min_confidence is not None:
            top = scores.max(1)
            confidence = top if probabilities else 1 / np.exp(scores - top[:, None]).sum(1)
            taken[confidence < np.array(self.min_confidence, np.float32)[best]] = 0
        return taken
