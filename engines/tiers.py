"""An engine is a list of models, each more faithful than the one before. A sample goes to the first that may answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

FAST, MAIN, DENSE = "fast", "main", "dense"


@dataclass(frozen=True)
class ProvenRange:
    """The rows on which a model was shown to be right. Each tuple has one float32 value for each feature of a row.

    A row is inside if every feature lies from `low` to `high`, and the root mean square of
    (feature - center) * inverse_scale is at most `radius`. A NaN is outside. A window is inside if all its rows are.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    center: tuple[float, ...]
    inverse_scale: tuple[float, ...]
    radius: float

    @classmethod
    def of_finite_rows(cls, features: int) -> Self:
        largest, zeros = float(np.finfo(np.float32).max), (0.0,) * features
        return cls((-largest,) * features, (largest,) * features, zeros, zeros, 1.0)

    @cached_property
    def bounds(self) -> NDArray[np.float32]:
        """(4, features): low, high, center and inverse_scale."""
        return np.array([self.low, self.high, self.center, self.inverse_scale], np.float32)

    @property
    def sure_sum_of_squares(self) -> float:
        """A row whose float32 sum of squares is at most this is within the radius, in whatever order it was summed."""
        features, float32 = len(self.low), np.finfo(np.float32)
        return min(self.radius**2 * features, float(float32.max)) * (1 - 2 * (features + 4) * float(float32.eps))

    def contains(self, rows: NDArray[np.float32]) -> NDArray[np.bool_]:
        """For each row. The features lie along the last axis."""
        low, high, center, inverse_scale = self.bounds
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.square((rows - center) * inverse_scale).sum(-1)
        inside: NDArray[np.bool_] = ((rows >= low) & (rows <= high)).all(-1) & (squares <= self.radius**2 * len(low))
        return inside


Face = tuple[float, ...]  # a weight for each output, and then an offset
Region = tuple[Face, ...]


@dataclass(frozen=True)
class NearTies:
    """The outputs that lie within `margin` of the edge of a region, across which the decision changes.

    The depth in a region is the least of weights · outputs + offset over its faces. It is negative outside.
    """

    regions: tuple[Region, ...]
    softmax: bool = False  # the regions are of the outputs' softmax
    margin: float = 0.0

    def distance(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """For each row of outputs, to the nearest edge."""
        if self.softmax:
            powers = np.exp(outputs - outputs.max(1, keepdims=True))
            outputs = powers / powers.sum(1, keepdims=True)
        faces = (np.array(region, np.float32) for region in self.regions)
        nearest: NDArray[np.float32] = np.min([abs((outputs @ one[:, :-1].T + one[:, -1]).min(1)) for one in faces], 0)
        return nearest

    def contains(self, outputs: NDArray[np.float32]) -> NDArray[np.bool_]:
        return ~(self.distance(outputs) >= self.margin)


@dataclass(frozen=True)
class Tier:
    name: str
    model: Path  # an ONNX file
    proven_range: ProvenRange | None = None  # the last tier has none: it answers whatever is left
    near_ties: NearTies | None = None  # only a fast tier has them: it hands over where its own outputs are among them


def answering_tier(tiers: Sequence[Tier], rows: NDArray[np.float32]) -> NDArray[np.intp]:
    """For each sample of `rows`, which is (sample, row, feature), the place of the first tier whose range holds it.

    That tier answers, unless it is a fast one that finds a near tie.
    """
    allowed = [tier.proven_range.contains(rows).all(1) for tier in tiers if tier.proven_range]
    places: NDArray[np.intp] = np.argmax([*allowed, np.ones(len(rows), bool)], 0)
    return places
