"""An engine is a list of models, each more faithful than the one before. A sample goes to the first that may answer."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
MAIN, DENSE = "main", "dense"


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

    def contains(self, rows: Floats) -> NDArray[np.bool_]:
        """For each row. The features lie along the last axis."""
        low, high, center, inverse_scale = np.array([self.low, self.high, self.center, self.inverse_scale], np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.square((rows - center) * inverse_scale).sum(-1)
        inside: NDArray[np.bool_] = ((rows >= low) & (rows <= high)).all(-1) & (squares <= self.radius**2 * len(low))
        return inside


@dataclass(frozen=True)
class Tier:
    name: str
    model: Path  # an ONNX file
    proven_range: ProvenRange | None = None  # the last tier has none: it answers whatever is left
