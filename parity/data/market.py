"""Market data in memory, and the model's inputs cut from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Rows = NDArray[np.int64]

SIMULATED = "SIMULATED"  # the demo book's symbol, which marks it in whatever format it is saved


@dataclass(frozen=True)
class Market:
    """One entry for each row, ordered by symbol and then by time."""

    source: str
    times: NDArray[np.int64]  # nanoseconds since the epoch, UTC
    bid: NDArray[np.float64]
    ask: NDArray[np.float64]
    features: Floats  # (rows, features), all finite
    feature_names: tuple[str, ...]
    segment: NDArray[np.int32]  # rises by one at each gap and each new symbol
    symbol: NDArray[np.int32]  # an index into `symbols`
    symbols: tuple[str, ...] = ("",)
    labels: NDArray[np.float64] | None = None  # a class index or a score, NaN where unknown
    recorded: Floats | None = None  # (rows, outputs) from the user's own model, NaN where it gave none
    counts: dict[str, int] = field(default_factory=dict)  # irregular rows by kind, for the report
    simulated: bool = False
    notes: tuple[str, ...] = ()  # what the verdict should say about the data
    zone: str = "UTC"  # the data's own time zone, in which times are shown and days are counted

    def __len__(self) -> int:
        return len(self.times)

    @property
    def mid(self) -> NDArray[np.float64]:
        return (self.bid + self.ask) / 2

    def time_range(self, rows: Rows) -> tuple[int, int]:
        times = self.times[rows]
        return int(times.min()), int(times.max())


@dataclass(frozen=True)
class Samples:
    """The windows that end at `rows`, shaped for the model and copied out only on request."""

    market: Market
    rows: Rows
    window: int
    shape: tuple[int, ...]
    features_first: bool = False  # the model wants (features, time), as Conv1d does

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Rows | slice) -> Floats:
        windows = self.market.features[self.rows[which, None] + np.arange(1 - self.window, 1)]
        if self.features_first:
            windows = windows.transpose(0, 2, 1)
        return np.ascontiguousarray(windows).reshape(len(windows), *self.shape)

    def batches(self, size: int) -> Iterator[Floats]:
        for start in range(0, len(self), size):
            yield self[start : start + size]

    def spread(self, count: int) -> Floats:
        """Up to `count` samples, evenly spaced."""
        return self[np.linspace(0, len(self) - 1, min(count, len(self))).astype(np.int64)]
