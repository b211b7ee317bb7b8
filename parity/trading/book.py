"""The rows that a rule decides on, and the same rows grouped by time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, Indices
from sparsegate.parity.data.market import Rows, StoredMarket

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMNS = ("time", "symbol", "bid", "ask", "mid")
POSITION = "position"


@dataclass(frozen=True)
class Book:
    """Some of a market's rows, in order: one for each row of outputs."""

    market: StoredMarket
    rows: Array

    def __getitem__(self, which: slice | Indices) -> "Book":
        return Book(self.market, self.rows[which])

    def frame(self) -> "DataFrame":
        """What the user's rule sees: nothing of other rows, and no labels, which are made from later prices."""
        import pandas as pd  # not at the top, because a plain install reads verdicts without pandas

        market, rows = self.market, self.rows[:]
        bid, ask = market.bid[rows], market.ask[rows]
        times = pd.to_datetime(market.times[rows], utc=True).tz_convert(market.zone)
        symbols = np.array(market.symbols, object)[market.symbol[rows]]
        own = pd.DataFrame(dict(zip(COLUMNS, (times, symbols, bid, ask, (bid + ask) / 2), strict=True)))
        features = market.feature_names[: -market.state or None]
        names = [f"feature_{name}" if name in (*COLUMNS, POSITION) else name for name in features]
        return pd.concat([own, pd.DataFrame(market.features[rows][:, : len(names)], columns=names)], axis=1)


class CrossSections:
    """For each time, the last row of each symbol that has one there. No earlier row of that time can trade.

    `places` lists them among the book's rows, by time and then by the symbol's name, and `edges` cuts that by time.
    """

    def __init__(self, book: Book) -> None:
        market, rows = book.market, book.rows[:]
        times, symbol = market.times[rows], market.symbol[rows]
        last = np.flatnonzero(np.r_[(np.diff(times) != 0) | (np.diff(symbol) != 0), True][: len(rows)])
        order = np.lexsort((np.argsort(np.argsort(market.symbols))[symbol[last]], times[last]))
        self.places = last[order]
        self.times, starts, self.number = np.unique(times[self.places], return_index=True, return_inverse=True)
        self.edges = np.append(starts, len(last))
        self.sizes = np.diff(self.edges)
        self._of_row = np.argsort(order)[last.searchsorted(np.arange(len(rows)))]

    def __iter__(self) -> Iterator[slice]:
        return (slice(start, stop) for start, stop in pairwise(self.edges.tolist()))

    def for_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """From a value for each of `places` to one for each of the book's rows."""
        return values[self._of_row]

    def reduce(self, operation: np.ufunc, values: NDArray[Any]) -> NDArray[np.float64]:
        """From a value for each of `places` to one for each time."""
        return np.asarray(operation.reduceat(values.astype(np.float64), self.edges[:-1]))

    def ranks(self, scores: NDArray[Any]) -> Indices:
        """From 0 for each time's highest score. Of equal scores, the first name ranks higher."""
        return np.asarray(np.argsort(np.lexsort((-scores, self.number))) - self.edges[self.number])


def in_runs(rows: Rows, count: int, length: int) -> Rows:
    """About `count` of the rows, in evenly spaced runs."""
    length = min(length, len(rows))
    starts = np.linspace(0, len(rows) - length, count // length).astype(np.int64)
    return rows.take(np.unique(starts[:, None] + np.arange(length)))


def at_whole_times(market: StoredMarket, rows: Rows, count: int, fewest_times: int = 1) -> Rows:
    """About `count` of the rows: all those of some evenly spaced times."""
    times, number = np.unique(market.times[rows], return_inverse=True)
    wanted = max(-(-count * len(times) // len(rows)), fewest_times)
    return rows[np.isin(number, ((np.arange(wanted) + 0.5) * len(times) / wanted).astype(np.int64))]
