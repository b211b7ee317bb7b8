"""The region that a set of rows covers, and how far outside it another row lies."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sparsegate.parity.data.market import Floats, Rows

OUTLIERS = 1e-4  # the share of rows left beyond each bound, so that a corrupt tick does not set it
CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Envelope:
    """Bounds on each feature, and on the root mean square of a row's standardized features."""

    low: Floats
    high: Floats
    center: Floats
    inverse_scale: Floats  # zero for a constant feature or a category, whose bounds are never widened
    radius: float

    @classmethod
    def of(cls, features: Floats, rows: Rows, categories: tuple[int, ...] = ()) -> Self:
        def chunks() -> Iterator[Floats]:
            return (features[part] for part in _parts(rows, features.shape[1]))

        rank = 1 + int(np.ceil(OUTLIERS * len(rows)))
        high, low = _ranked(chunks(), rank), -_ranked((-chunk for chunk in chunks()), rank)

        def mean(of: Callable[[Floats], Floats]) -> Floats:
            return np.asarray(sum(of(chunk.clip(low, high)).sum(0, np.float64) for chunk in chunks()) / len(rows))

        center = mean(lambda chunk: chunk).astype(np.float32).clip(low, high)
        scale = np.sqrt(mean(lambda chunk: np.square(chunk - center, dtype=np.float64)))
        scale[list(categories)] = 0
        inverse_scale = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1e-30).astype(np.float32)
        box = cls(low, high, center, inverse_scale, 1.0)
        return replace(box, radius=max(float(_ranked(map(box.root_mean_square, chunks()), rank)), 1.0))

    @property
    def scale(self) -> Floats:
        return np.divide(1, self.inverse_scale, out=np.zeros_like(self.center), where=self.inverse_scale > 0)

    def root_mean_square(self, rows: Floats) -> Floats:
        with np.errstate(over="ignore"):
            standardized = (rows - self.center) * self.inverse_scale
            return np.asarray(np.sqrt(np.einsum("...f,...f", standardized, standardized) / len(self.center)))

    def reach(self, rows: Floats) -> Floats:
        """For each row, how many times wider the envelope must be to hold it. The features are the last axis."""
        offset = rows - self.center
        room = np.where(offset > 0, self.high - self.center, self.center - self.low)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            each = abs(offset) / room
            if (fixed := self.inverse_scale == 0).any():
                values = rows[..., fixed]
                each[..., fixed] = np.where((values >= self.low[fixed]) & (values <= self.high[fixed]), 0, np.inf)
            return np.asarray(np.fmax(np.fmax.reduce(each, -1), self.root_mean_square(rows) / self.radius))

    def window_reach(self, features: Floats, rows: Rows, window: int) -> Floats:
        """The reach of the furthest row in each of the windows that end at `rows`."""
        from scipy.ndimage import maximum_filter1d

        each = np.concatenate([self.reach(features[part]) for part in _parts(np.arange(len(features)), len(self.low))])
        return np.asarray(maximum_filter1d(each, window, origin=(window - 1) // 2)[rows])

    def widened(self, factor: float) -> Self:
        low, high = (
            np.where(self.inverse_scale > 0, self.center + np.float32(factor) * (bound - self.center), bound)
            for bound in (self.low, self.high)
        )
        # Rounding must not leave out the values that a feature often takes, such as a flag's.
        return replace(self, low=low.clip(max=self.low), high=high.clip(min=self.high), radius=self.radius * factor)


def _parts(rows: Rows, width: int) -> list[Rows]:
    return np.array_split(rows, 1 + len(rows) * width // CHUNK_VALUES)


def _ranked(chunks: Iterable[Floats], rank: int) -> Floats:
    """The `rank`-th largest value of each column."""
    largest = None
    for chunk in chunks:
        both = chunk if largest is None else np.concatenate([largest, chunk])
        largest = np.partition(both, max(len(both) - rank, 0), axis=0)[-rank:]
    assert largest is not None
    return np.asarray(largest.min(0))
