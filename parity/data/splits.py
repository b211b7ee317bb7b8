"""Cut market data by time into purged calibration, selection and gate rows."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np

from sparsegate.parity.data.arrays import Array, Range, chunks, computed, count_until, run_edges
from sparsegate.parity.data.market import Rows, StoredMarket
from sparsegate.parity.data.sorting import Sorting
from sparsegate.parity.errors import BadInput

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SELECTION_SHARE = 0.4  # of the rows after `trained_until`
SHARES = (0.60, 0.15, 0.25)  # of all rows, where `trained_until` cannot set the parts
ROLLING_SELECTION_SHARE = 0.2
FEWEST_TRAINED_ROWS = 1000
FEWEST_IN_A_PART = 30  # one row for each of the gate's blocks
MAY_HAVE_SEEN = "The config has no trained_until, so the dense model may have seen the gate rows."


@dataclass(frozen=True)
class StoredSplit:
    """Every row has a whole window. Each part ends before the next begins, for all symbols."""

    calibration: Array
    selection: Array
    gate: Array
    notes: list[str]

    @property
    def parts(self) -> dict[str, Array]:
        return {"calibration": self.calibration, "selection": self.selection, "gate": self.gate}


@dataclass(frozen=True)
class Split(StoredSplit):
    """A split of a market in memory."""

    calibration: Rows
    selection: Rows
    gate: Rows


def complete_rows(market: StoredMarket, window: int) -> Array:
    """The rows whose window lies within one symbol and spans no gap."""

    def complete(rows: Rows) -> Rows:
        rows = rows[rows >= window - 1]
        return rows if window == 1 else rows[market.segment[rows] == market.segment[rows + 1 - window]]

    return computed(complete, Range(len(market)))


def split(market: StoredMarket, window: int, horizon: int, trained_until: datetime | None) -> StoredSplit:
    cutter = _Cutter(market, window, horizon)
    return cutter.cut((cutter.start, *cutter.inner_edges(trained_until), cutter.end))


def after(
    market: StoredMarket, window: int, horizon: int, trained_until: datetime | None, made_until: int | None
) -> StoredSplit:
    """For a candidate that exists already: every row later than those that made it and its dense model is a gate row.

    The earlier rows stand as the calibration rows, and may be none.
    """
    cutter = _Cutter(market, window, horizon)
    known = [time for time in (made_until, _nanoseconds(trained_until) if trained_until else None) if time is not None]
    edge = max(known, default=cutter.start)
    earlier = cutter.between(cutter.start, edge)
    gate = purged(market, cutter.between(edge, cutter.end), edge, cutter.purge) if len(earlier) else cutter.rows
    return StoredSplit(earlier, cutter.rows[:0], gate, [*[MAY_HAVE_SEEN] * (not trained_until), *market.notes])


def rolling(
    market: StoredMarket, window: int, horizon: int, trained_until: datetime | None, folds: int
) -> list[StoredSplit]:
    """Consecutive periods after calibration, each as the gate rows of an equally long window just before it."""
    cutter = _Cutter(market, window, horizon)
    seen, _ = cutter.inner_edges(trained_until)
    length, count = count_until(cutter.times, seen), len(cutter.rows)
    edges = [seen, *(cutter.time_at(length, count, fold / folds, seen) for fold in range(1, folds + 1))]
    splits = []
    for begin, end in pairwise(edges):
        past = count_until(cutter.times, begin)
        calibrated = cutter.time_at(past - length, past, 1 - ROLLING_SELECTION_SHARE, begin)
        splits.append(cutter.cut((int(cutter.times[past - length]) - 1, calibrated, begin, end)))
    return splits


def purged(market: StoredMarket, rows: Array, edge: int, purge: int) -> Array:
    """Without each symbol's first rows after `edge`, whose windows an earlier row's label reaches into."""
    own, earlier = np.zeros((2, len(market.symbols)), np.int64)
    for chunk in chunks(len(market)):
        symbol = market.symbol[chunk]
        own += np.bincount(symbol, minlength=len(own))
        earlier += np.bincount(symbol[market.times[chunk] <= edge], minlength=len(own))
    first_later = own.cumsum() - own + earlier
    return computed(lambda part: part[part >= first_later[market.symbol[part]] + purge], rows)


def time_text(nanoseconds: int) -> str:
    """ISO 8601 in UTC, to the microsecond."""
    return (EPOCH + timedelta(microseconds=int(nanoseconds) // 1000)).isoformat().replace("+00:00", "Z")


def _nanoseconds(moment: datetime) -> int:
    """The last nanosecond of the microsecond, since a datetime holds none."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1) * 1000 + 999


class _Cutter:
    def __init__(self, market: StoredMarket, window: int, horizon: int) -> None:
        self.market, self.window, self.purge = market, window, window + horizon
        self.rows = complete_rows(market, window)
        if not len(self.rows):
            longest = int(np.diff(run_edges(market.segment)).max())
            raise BadInput(
                f"{market.source}: too few rows. A window takes {window:,}, and the longest stretch without a gap "
                f"has {longest:,}. Give more data, or check [data] window and gap_seconds"
            )
        self._own_times = computed(market.times.__getitem__, self.rows)
        self.times = Sorting(self._own_times).ordered(self._own_times)
        self.start, self.end = int(self.times[0]) - 1, int(self.times[-1])
        self.notes: list[str] = []

    def time_at(self, first: int, end: int, share: float, default: int) -> int:
        """The time by which `share` of the rows from `first` to `end` have passed, counting in order of time."""
        return int(self.times[first + max(round(share * (end - first)) - 1, 0)]) if end > first else default

    def between(self, begin: int, end: int) -> Array:
        return computed(lambda rows, times: rows[(times > begin) & (times <= end)], self.rows, self._own_times)

    def inner_edges(self, trained_until: datetime | None) -> tuple[int, int]:
        """The last times of the calibration rows and of the selection rows."""
        seen, chosen = (self.time_at(0, len(self.rows), sum(SHARES[:parts]), self.end) for parts in (1, 2))
        if trained_until is None:
            self.notes.append(MAY_HAVE_SEEN)
            return seen, chosen
        until = _nanoseconds(trained_until)
        if until >= self.end:
            raise BadInput(
                f"{self.market.source}: no rows follow [data] trained_until ({time_text(until)}): the data ends at "
                f"{time_text(self.end)}. The gate needs rows that the dense model has not seen"
            )
        trained = count_until(self.times, until)
        if trained >= FEWEST_TRAINED_ROWS or until >= seen:
            return until, self.time_at(trained, len(self.rows), SELECTION_SHARE, until)
        self.notes.append(f"Only {trained:,} rows precede trained_until, so the rows are split 60%, 15% and 25%.")
        return seen, chosen

    def cut(self, edges: tuple[int, int, int, int]) -> StoredSplit:
        """Each part holds the rows after one edge, up to and including the next."""
        parts = [self.between(begin, end) for begin, end in pairwise(edges)]
        calibration = parts[0]
        selection, gate = (purged(self.market, parts[part], edges[part], self.purge) for part in (1, 2))
        if min(len(calibration), len(selection), len(gate)) < FEWEST_IN_A_PART:
            raise BadInput(
                f"{self.market.source}: too few rows. Its {len(self.market):,} rows leave {len(calibration):,} for "
                f"calibration, {len(selection):,} for selection and {len(gate):,} for the gate, with {self.purge:,} "
                f"(window + horizon) left out between the parts. Each part needs {FEWEST_IN_A_PART}, and a pass needs "
                "3,000 gate rows by default. Give more data after [data] trained_until"
            )
        return StoredSplit(calibration, selection, gate, [*self.notes, *self.market.notes])
