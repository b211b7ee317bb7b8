"""Market data, on disk or in memory, and the model's inputs cut from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, Indices, LazyArray, extent, taken

Floats = NDArray[np.float32]
Rows = NDArray[np.int64]

SIMULATED = "SIMULATED"  # the demo book's symbol, which marks it in whatever format it is saved


@dataclass(frozen=True)
class StoredMarket:
    """One entry for each row, ordered by symbol and then by time. Its arrays may be too long for memory."""

    source: str
    times: Array  # nanoseconds since the epoch, UTC
    bid: Array
    ask: Array
    features: Array  # (rows, features), all finite
    feature_names: tuple[str, ...]
    segment: Array  # rises by one at each gap and each new symbol
    symbol: Array  # an index into `symbols`
    symbols: tuple[str, ...] = ("",)
    labels: Array | None = None  # a class index or a score, NaN where unknown
    recorded: Array | None = None  # (rows, outputs) from the user's own model, NaN where it gave none
    counts: dict[str, int] = field(default_factory=dict)  # irregular rows by kind, for the report
    simulated: bool = False
    notes: tuple[str, ...] = ()  # what the verdict should say about the data
    zone: str = "UTC"  # the data's own time zone, in which times are shown and days are counted
    categories: tuple[int, ...] = ()  # features that name a category, which no made-up row may move
    state: int = 0  # the last features are the dense model's state before the row

    def __len__(self) -> int:
        return len(self.times)

    @property
    def columns(self) -> dict[str, Array]:
        """The fields that have an entry for each row."""
        return {name: values for name, values in vars(self).items() if isinstance(values, np.ndarray | LazyArray)}

    def time_range(self, rows: Array) -> tuple[int, int]:
        return extent(taken(self.times, rows))

    def with_features(self, features: Array) -> "StoredMarket":
        return replace(StoredMarket(**vars(self)), features=features)

    def load(self, rows: Rows | slice = slice(None)) -> "Market":
        """These rows in memory, which must be in order. A hole among them becomes a gap."""
        loaded: dict[str, Any] = {name: values[rows] for name, values in self.columns.items()}
        if not isinstance(rows, slice):
            starts = (np.diff(rows) != 1) | (np.diff(loaded["segment"]) != 0)
            loaded["segment"] = np.r_[0, starts.cumsum()][: len(rows)].astype(np.int32)
        return Market(**vars(self) | loaded)

    def load_windows(self, rows: Rows, window: int) -> tuple["Market", Rows]:
        """Only the windows that end at `rows`, and the numbers that `rows` have there."""
        runs = np.flatnonzero(np.diff(rows) > window)
        starts, stops = rows[np.r_[0, runs + 1]] + 1 - window, rows[np.r_[runs, -1]] + 1
        needed = np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)])
        return self.load(needed), needed.searchsorted(rows)


@dataclass(frozen=True)
class Market(StoredMarket):
    """A market in memory."""

    times: NDArray[np.int64]
    bid: NDArray[np.float64]
    ask: NDArray[np.float64]
    features: Floats
    segment: NDArray[np.int32]
    symbol: NDArray[np.int32]
    labels: NDArray[np.float64] | None = None
    recorded: Floats | None = None

    @property
    def mid(self) -> NDArray[np.float64]:
        return (self.bid + self.ask) / 2


@dataclass(frozen=True)
class StoredSamples:
    """The windows that end at `rows`, shaped for the model."""

    market: StoredMarket
    rows: Array
    window: int
    shape: tuple[int, ...]
    features_first: bool = False  # the model wants (features, time), as Conv1d does

    def __len__(self) -> int:
        return len(self.rows)

    def load(self, places: slice | Indices) -> "Samples":
        """Those at `places` among `rows`, which must be in order, with only as much of the market as they need."""
        loaded = self.market.load_windows(self.rows[places], self.window)
        return Samples(*loaded, self.window, self.shape, self.features_first)


@dataclass(frozen=True)
class Samples(StoredSamples):
    """Of a market in memory. The windows are copied out only on request."""

    market: Market
    rows: Rows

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
