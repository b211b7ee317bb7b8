"""The rows' times and quotes: their order, which of them count, and where the gaps are."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Rows
from sparsegate.parity.data.prices import Mask, Prices, find_leaps, stub_quotes
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.data.time_spellings import NO_TIME
from sparsegate.parity.errors import BadInput

NORMALISED = (
    "Normalised prices allow no PnL, so the gate cannot judge on them. It needs each row's time and its real bid "
    "and ask. The features themselves may be normalised"
)
MOST_IRREGULAR = 0.5


class State(IntEnum):
    """What a row is. The vendor's marks give the first five, and its prices the rest."""

    GOOD = 0
    AS_BEFORE = 1  # a trade within an event: its book is as whole as the row before it
    HALF_UPDATED = 2
    BAD_BOOK = 3
    HALTED = 4
    ONE_SIDED = 5
    CROSSED = 6
    STUB = 7
    STRAY = 8


LEFT_OUT = {
    State.CROSSED: "crossed rows left out",
    State.ONE_SIDED: "one-sided rows left out",
    State.STUB: "stub quotes left out",
    State.STRAY: "stray prices left out",
    State.HALF_UPDATED: "half-updated books left out",
    State.BAD_BOOK: "books flagged as bad left out",
    State.HALTED: "rows in trading halts left out",
}


@dataclass(frozen=True)
class Quotes:
    """One entry for each row as it was read."""

    times: NDArray[np.int64]
    bid: Prices
    ask: Prices
    state: NDArray[np.int8]
    listing: NDArray[np.int32]  # the number of its symbol, venue and instrument


@dataclass(frozen=True)
class Arrangement:
    rows: Rows  # those that count, by book and then by time
    segment: NDArray[np.int32]
    left_out_before: Rows  # for each of `rows`, how many irregular rows precede it
    counts: dict[str, int]
    sizes: list[int]  # how many of `rows` each book has


def as_slice(rows: Rows) -> Rows | slice:
    """Consecutive rows as a slice, which copies nothing."""
    consecutive = len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all()
    return slice(rows[0], rows[-1] + 1) if consecutive else rows


def arrange(
    quotes: Quotes, books: list[Rows], settings: DataSettings, name: str, place: Callable[[int], str]
) -> Arrangement:
    """Leave out rows with no price to trade at, and start a segment at each book, gap, halt and new instrument."""
    if not books:
        raise BadInput(f"{name}: too few rows. It has none")
    states = []
    for rows in books:
        own = as_slice(rows)
        _refuse_backwards(quotes.times[own], rows, place)
        states.append(_states(quotes.bid[own], quotes.ask[own], quotes.state[own].copy()))
    _refuse_unreal_prices(quotes, books, states, name, place)
    counts = Counter({"empty rows left out": int(np.count_nonzero(quotes.times == NO_TIME))})
    starts = []
    for rows, state in zip(books, states, strict=True):
        leaps = _mark_impossible_prices(quotes, rows, state, place)
        good = state == State.GOOD
        kept = as_slice(rows[good])
        interruptions = np.cumsum(leaps | (state == State.HALTED) | (state == State.BAD_BOOK), dtype=np.int32)
        gap = _pauses(quotes.times[kept], settings) | (np.diff(interruptions[good]) != 0)
        gap |= np.diff(quotes.listing[kept]) != 0
        starts.append(np.r_[True, gap][: np.count_nonzero(good)])
        found = np.bincount(state[~good], minlength=len(State))
        counts.update({words: int(found[kind]) for kind, words in LEFT_OUT.items()})
        counts.update({"gaps": int(gap.sum()), "leaps back and forth taken as gaps": int(leaps.sum())})
    keep = np.concatenate(states) == State.GOOD
    if not keep.any():
        raise BadInput(f"{name}: too few rows. Each is crossed, one-sided, flagged as bad or within a trading halt")
    segment = np.cumsum(np.concatenate(starts), dtype=np.int32) - np.int32(1)
    left_out_before = np.cumsum(~keep, dtype=np.int64)[keep]
    return Arrangement(np.concatenate(books)[keep], segment, left_out_before, counts, list(map(len, starts)))


def _states(bid: Prices, ask: Prices, state: NDArray[np.int8]) -> NDArray[np.int8]:
    """The vendor's marks of one book, and its rows that are one-sided or crossed."""
    if (inherits := state == State.AS_BEFORE).any():
        before = state[np.maximum.accumulate(np.where(inherits, 0, np.arange(len(state))))]
        state[inherits] = np.where(before[inherits] == State.HALF_UPDATED, State.HALF_UPDATED, State.GOOD)
    priced = (bid > 0) & (ask > 0)
    if not priced.all() and _trades_below_zero(bid, ask):
        priced = ~np.isnan(bid + ask)
        if (bid < ask).any():  # else these are bars, whose one price may be zero
            priced &= (bid != 0) | (ask != 0)
    unmarked = state == State.GOOD
    state[unmarked & (bid > ask)] = State.CROSSED
    state[unmarked & ~priced] = State.ONE_SIDED
    return state


def _trades_below_zero(bid: Prices, ask: Prices) -> bool:
    """A mark for a missing quote, such as -1, is one whole number on both sides."""
    below = (ask < 0) & (bid <= ask)
    prices = np.unique(np.r_[bid[below], ask[below]])
    return len(prices) > 1 or bool((prices % 1).any())


def _mark_impossible_prices(quotes: Quotes, rows: Rows, state: NDArray[np.int8], place: Callable[[int], str]) -> Mask:
    """Marks one book's stub quotes and stray prices in `state`. Returns the rows at which it leaps back and forth."""
    good = np.flatnonzero(state == State.GOOD)
    own = as_slice(rows[good])
    times, bid, ask = quotes.times[own], quotes.bid[own], quotes.ask[own]
    if (stub := stub_quotes(bid, ask)).any():
        state[good[stub]] = State.STUB
        good, times, bid, ask = good[~stub], times[~stub], bid[~stub], ask[~stub]
    leaps = find_leaps(times, bid, ask)
    if (at := leaps.mixed_at) is not None:
        raise BadInput(
            f"{place(int(rows[good[at]]))}: the bid leaps from {bid[at - 1]:.10g} to {bid[at]:.10g}, and goes on "
            "leaping back and forth, so the rows cannot be one market. Name the column that tells the instruments "
            "apart in [data] symbol, or set symbol_in_path"
        )
    state[good[leaps.stray]] = State.STRAY
    leaping = np.zeros(len(rows), bool)
    leaping[good[leaps.back_and_forth]] = True
    return leaping


def _pauses(times: NDArray[np.int64], settings: DataSettings) -> Mask:
    spacing = np.diff(times)
    long = spacing > settings.gap_seconds * 1e9
    return long & (spacing > settings.gap_spacings * float(np.median(spacing))) if long.any() else long


def _refuse_backwards(times: NDArray[np.int64], rows: Rows, place: Callable[[int], str]) -> None:
    if (backwards := times[1:] < times[:-1]).any():
        at = int(backwards.argmax())
        raise BadInput(
            f"{place(int(rows[at + 1]))}: time runs backwards by {(times[at] - times[at + 1]) / 1e9:.9g} s, to "
            f"{time_text(times[at + 1])} from {time_text(times[at])} at {place(int(rows[at]))}. Sort the rows by time "
            "and remove files that overlap. If they hold several symbols, set [data] symbol or symbol_in_path"
        )


def _refuse_unreal_prices(
    quotes: Quotes, books: list[Rows], states: list[NDArray[np.int8]], name: str, place: Callable[[int], str]
) -> None:
    bid, ask, state = quotes.bid, quotes.ask, np.concatenate(states)
    if (negative := float(np.mean((bid < 0) & (ask < 0)))) > 0.01:
        # Sides that were scaled each on its own cross, or meet, on many rows.
        no_spread = np.mean(bid >= ask) > 0.1 and (bid > ask).any()
        if no_spread or (abs(np.nanmean(bid)) < 0.05 and abs(np.nanstd(bid) - 1) < 0.05):
            raise BadInput(f"{name}: bid and ask are negative on {negative:.0%} of rows, as z-scores are. {NORMALISED}")
    if all(side.min() == 0 and side.max() == 1 for side in (bid, ask)):
        raise BadInput(f"{name}: bid and ask each run from exactly 0 to 1, as after min-max scaling. {NORMALISED}")
    for kind, problem, advice in (
        (State.CROSSED, "the bid is above the ask", "Are [data] bid and ask swapped, or the prices normalised?"),
        (State.ONE_SIDED, "the bid or the ask is missing or not positive", "Check [data] bid and ask."),
    ):
        if (found := state == kind).mean() > MOST_IRREGULAR:
            first = place(int(np.concatenate(books)[found.argmax()]))
            raise BadInput(f"{name}: {problem} on {found.mean():.0%} of rows, first at {first}. {advice} {NORMALISED}")
