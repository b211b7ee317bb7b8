"""Cut market data by time into purged calibration, selection and gate rows."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Market, Rows
from sparsegate.parity.errors import BadInput

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SELECTION_SHARE = 0.4  # of the rows after `trained_until`
SHARES = (0.60, 0.15, 0.25)  # of all rows, where `trained_until` cannot set the parts
ROLLING_SELECTION_SHARE = 0.2
FEWEST_TRAINED_ROWS = 1000
FEWEST_IN_A_PART = 30  # one row for each of the gate's blocks
MAY_HAVE_SEEN = "The config has no trained_until, so the dense model may have seen the gate rows."


@dataclass(frozen=True)
class Split:
    """Every row has a whole window. Each part ends before the next begins, for all symbols."""

    calibration: Rows
    selection: Rows
    gate: Rows
    notes: list[str]


def complete_rows(market: Market, window: int) -> Rows:
    """The rows whose window lies within one symbol and spans no gap."""
    rows = np.arange(window - 1, len(market), dtype=np.int64)
    unbroken: NDArray[np.bool_] = market.segment[window - 1 :] == market.segment[: len(rows)]
    return rows[unbroken]


def split(market: Market, window: int, horizon: int, trained_until: datetime | None) -> Split:
    cutter = _Cutter(market, window, horizon)
    return cutter.cut((cutter.start, *cutter.inner_edges(trained_until), cutter.end))


def after(market: Market, window: int, horizon: int, trained_until: datetime | None, made_until: int | None) -> Split:
    """For a candidate that exists already: every row later than those that made it and its dense model is a gate row.

    The earlier rows stand as the calibration rows, and may be none.
    """
    cutter = _Cutter(market, window, horizon)
    known = [time for time in (made_until, _nanoseconds(trained_until) if trained_until else None) if time is not None]
    edge = max(known, default=cutter.start)
    later = market.times[cutter.rows] > edge
    gate = purged(market, cutter.rows[later], edge, cutter.purge) if not later.all() else cutter.rows
    return Split(cutter.rows[~later], cutter.rows[:0], gate, [*[MAY_HAVE_SEEN] * (not trained_until), *market.notes])


def rolling(market: Market, window: int, horizon: int, trained_until: datetime | None, folds: int) -> list[Split]:
    """Consecutive periods after calibration, each as the gate rows of an equally long window just before it."""
    cutter = _Cutter(market, window, horizon)
    seen, _ = cutter.inner_edges(trained_until)
    times = cutter.times
    later, length = times[times > seen], int((times <= seen).sum())
    edges = [seen, *(_time_at(later, fold / folds, seen) for fold in range(1, folds + 1))]
    splits = []
    for begin, end in pairwise(edges):
        past = times[times <= begin][-length:]
        calibrated = _time_at(past, 1 - ROLLING_SELECTION_SHARE, begin)
        splits.append(cutter.cut((int(past[0]) - 1, calibrated, begin, end)))
    return splits


def purged(market: Market, rows: Rows, edge: int, purge: int) -> Rows:
    """Without each symbol's first rows after `edge`, whose windows an earlier row's label reaches into."""
    symbol, count = market.symbol, len(market.symbols)
    earlier = np.bincount(symbol[market.times <= edge], minlength=count)
    first_later = np.searchsorted(symbol, np.arange(count)) + earlier
    return rows[rows >= first_later[symbol[rows]] + purge]


def time_text(nanoseconds: int) -> str:
    """ISO 8601 in UTC, to the microsecond."""
    return (EPOCH + timedelta(microseconds=int(nanoseconds) // 1000)).isoformat().replace("+00:00", "Z")


def _nanoseconds(moment: datetime) -> int:
    """The last nanosecond of the microsecond, since a datetime holds none."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1) * 1000 + 999


def _time_at(times: NDArray[np.int64], share: float, default: int) -> int:
    """The time by which `share` of the sorted `times` have passed."""
    return int(times[max(round(share * len(times)) - 1, 0)]) if len(times) else default


class _Cutter:
    def __init__(self, market: Market, window: int, horizon: int) -> None:
        self.market, self.window, self.purge = market, window, window + horizon
        self.rows = complete_rows(market, window)
        if not len(self.rows):
            longest = int(np.bincount(market.segment).max(initial=0))
            raise BadInput(
                f"{market.source}: too few rows. A window takes {window:,}, and the longest stretch without a gap "
                f"has {longest:,}. Give more data, or check [data] window and gap_seconds"
            )
        self.times = np.sort(market.times[self.rows])
        self.start, self.end = int(self.times[0]) - 1, int(self.times[-1])
        self.notes: list[str] = []

    def inner_edges(self, trained_until: datetime | None) -> tuple[int, int]:
        """The last times of the calibration rows and of the selection rows."""
        seen, chosen = (_time_at(self.times, sum(SHARES[:parts]), self.end) for parts in (1, 2))
        if trained_until is None:
            self.notes.append(MAY_HAVE_SEEN)
            return seen, chosen
        until = _nanoseconds(trained_until)
        if until >= self.end:
            raise BadInput(
                f"{self.market.source}: no rows follow [data] trained_until ({time_text(until)}): the data ends at "
                f"{time_text(self.end)}. The gate needs rows that the dense model has not seen"
            )
        trained = int((self.times <= until).sum())
        if trained >= FEWEST_TRAINED_ROWS or until >= seen:
            return until, _time_at(self.times[trained:], SELECTION_SHARE, until)
        self.notes.append(f"Only {trained:,} rows precede trained_until, so the rows are split 60%, 15% and 25%.")
        return seen, chosen

    def cut(self, edges: tuple[int, int, int, int]) -> Split:
        """Each part holds the rows after one edge, up to and including the next."""
        times = self.market.times[self.rows]
        parts = [self.rows[(times > begin) & (times <= end)] for begin, end in pairwise(edges)]
        calibration = parts[0]
        selection, gate = (purged(self.market, parts[part], edges[part], self.purge) for part in (1, 2))
        if min(len(calibration), len(selection), len(gate)) < FEWEST_IN_A_PART:
            raise BadInput(
                f"{self.market.source}: too few rows. Its {len(self.market):,} rows leave {len(calibration):,} for "
                f"calibration, {len(selection):,} for selection and {len(gate):,} for the gate, with {self.purge:,} "
                f"(window + horizon) left out between the parts. Each part needs {FEWEST_IN_A_PART}, and a pass needs "
                "3,000 gate rows by default. Give more data after [data] trained_until"
            )
        return Split(calibration, selection, gate, [*self.notes, *self.market.notes])
