"""The rows' times and quotes: their order, which of them count, and where the gaps are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from enum import IntEnum
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, DiskArray, chunks
from sparsegate.parity.data.prices import Mask, Prices, find_leaps, stub_quotes
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.errors import BadInput

NORMALISED = (
    "Normalised prices allow no PnL, so the gate cannot judge on them. It needs each row's time and its real bid "
    "and ask. The features themselves may be normalised"
)
MOST_IRREGULAR = 0.5
NEIGHBOURS = 4096  # rows on each side of a chunk, against which its prices are held too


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


# `row` counts the rows as they were read, and `listing` is the number of the symbol, venue and instrument.
QUOTE = np.dtype(
    [("time", "i8"), ("bid", "f8"), ("ask", "f8"), ("row", "i8"), ("listing", "i4"), ("state", "i1")], True
)
Quotes = NDArray[Any]
Place = Callable[[int], str]  # where the user finds a row


class Arrangement:
    """The rows that count, by book and then by time.

    Rows with no price to trade at are left out, and a segment starts at each book, gap, halt and new instrument.
    """

    def __init__(self, books: list[Array], settings: DataSettings, name: str, place: Place) -> None:
        _refuse_unreal_quotes(books, name, place)
        self.quotes = {column: DiskArray(QUOTE[column]) for column in ("time", "bid", "ask", "row")}
        self.segment, self.symbol = DiskArray(np.int32), DiskArray(np.int32)
        self.left_out_before = DiskArray(np.int64)  # how many irregular rows precede each
        self.counts, self.sizes = Counter[str](), list[int]()  # how many rows each book keeps
        self._segments = self._left_out = self._symbols = 0
        for book in books:
            self.sizes.append(self._add(book, settings, place))
            self._symbols += self.sizes[-1] > 0
        if not self._symbols:
            raise BadInput(f"{name}: too few rows. Each is crossed, one-sided, flagged as bad or within a trading halt")

    def _add(self, book: Array, settings: DataSettings, place: Place) -> int:
        size, last, interrupted = 0, book[:0], 0  # the last row kept, and the interruptions since
        for quotes, state, own in _with_states(book):
            leaps, state = _mark_impossible_prices(quotes, state, place)[own], state[own]
            good = state == State.GOOD
            kept = quotes[own] if good.all() else quotes[own][good]
            interruptions = interrupted + np.cumsum(leaps | (state == State.HALTED) | (state == State.BAD_BOOK))
            gap = _pauses(np.r_[last["time"], kept["time"]], settings)
            gap |= np.diff(np.r_[last["listing"], kept["listing"]]) != 0
            gap |= np.diff(np.r_[np.zeros(len(last), np.int64), interruptions[good]]) != 0
            starts = np.r_[np.ones(1 - len(last), bool), gap][: len(kept)]
            found = np.bincount(state[~good], minlength=len(State))
            self.counts.update({words: int(found[kind]) for kind, words in LEFT_OUT.items()})
            self.counts.update({"gaps": int(gap.sum()), "leaps back and forth taken as gaps": int(leaps.sum())})
            for column, stored in self.quotes.items():
                stored.append(kept[column])
            self.segment.append(self._segments - 1 + starts.cumsum())
            self.symbol.append(np.full(len(kept), self._symbols))
            self.left_out_before.append(self._left_out + np.cumsum(~good)[good])
            self._segments += int(starts.sum())
            self._left_out += len(good) - len(kept)
            interrupted = interruptions[-1] - interruptions[good].max(initial=0)
            size, last = size + len(kept), kept[-1:] if len(kept) else last
        return size


def _with_states(book: Array) -> Iterator[tuple[Quotes, NDArray[np.int8], slice]]:
    """Each chunk of a book with its neighbours, their states, and where the chunk lies among them."""
    priced = _priced(book)
    for chunk in chunks(len(book)):
        start = max(chunk.start - NEIGHBOURS, 0)
        quotes = book[start : chunk.stop + NEIGHBOURS]
        state = _states(quotes["bid"], quotes["ask"], quotes["state"].copy(), priced(quotes["bid"], quotes["ask"]))
        yield quotes, state, slice(chunk.start - start, chunk.stop - start)


def _states(bid: Prices, ask: Prices, state: NDArray[np.int8], priced: Mask) -> NDArray[np.int8]:
    """The vendor's marks of one book, and its rows that are one-sided or crossed."""
    if (inherits := state == State.AS_BEFORE).any():
        before = state[np.maximum.accumulate(np.where(inherits, 0, np.arange(len(state))))]
        state[inherits] = np.where(before[inherits] == State.HALF_UPDATED, State.HALF_UPDATED, State.GOOD)
    unmarked = state == State.GOOD
    state[unmarked & (bid > ask)] = State.CROSSED
    state[unmarked & ~priced] = State.ONE_SIDED
    return state


def _priced(book: Array) -> Callable[[Prices, Prices], Mask]:
    """The test for a price on both sides, which depends on whether the book trades below zero at any time."""
    prices, bars = np.zeros(0), True
    for chunk in chunks(len(book)):
        bid, ask = itemgetter("bid", "ask")(book[chunk])
        below = (ask < 0) & (bid <= ask)
        prices, bars = np.unique(np.r_[prices, bid[below], ask[below]])[:2], bars and not (bid < ask).any()
    # A mark for a missing quote, such as -1, is one whole number on both sides.
    if len(prices) < 2 and not (prices % 1).any():
        return lambda bid, ask: (bid > 0) & (ask > 0)
    return lambda bid, ask: ~np.isnan(bid + ask) & ((bid != 0) | (ask != 0) | bars)  # a bar's one price may be zero


def _mark_impossible_prices(quotes: Quotes, state: NDArray[np.int8], place: Place) -> Mask:
    """Marks one book's stub quotes and stray prices in `state`. Returns the rows at which it leaps back and forth."""
    good = np.flatnonzero(state == State.GOOD)
    rows, times, bid, ask = quotes["row"], quotes["time"][good], quotes["bid"][good], quotes["ask"][good]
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


def _refuse_backwards(quotes: Quotes, place: Place) -> None:
    times, rows = quotes["time"], quotes["row"]
    if (backwards := times[1:] < times[:-1]).any():
        at = int(backwards.argmax())
        raise BadInput(
            f"{place(int(rows[at + 1]))}: time runs backwards by {(times[at] - times[at + 1]) / 1e9:.9g} s, to "
            f"{time_text(times[at + 1])} from {time_text(times[at])} at {place(int(rows[at]))}. Sort the rows by time "
            "and remove files that overlap. If they hold several symbols, set [data] symbol or symbol_in_path"
        )


def _refuse_unreal_quotes(books: list[Array], name: str, place: Place) -> None:
    rows, sums, first = sum(map(len, books)), defaultdict[str, float](float), dict[State, int]()
    lows, highs = np.full(2, np.inf), np.full(2, -np.inf)
    for quotes, state, own in (chunk for book in books for chunk in _with_states(book)):
        _refuse_backwards(quotes, place)
        bid, ask = quotes["bid"][own].copy(), quotes["ask"][own].copy()
        summed = {"negative": (bid < 0) & (ask < 0), "no spread": bid >= ask, "crossed": bid > ask}
        summed |= {"bids": ~np.isnan(bid), "sum": np.nan_to_num(bid), "squares": np.nan_to_num(bid) ** 2}
        for kind in (State.CROSSED, State.ONE_SIDED):
            summed[kind.name] = found = state[own] == kind
            if found.any():
                first.setdefault(kind, int(quotes["row"][own][found.argmax()]))
        for key, values in summed.items():
            sums[key] += float(values.sum())
        lows, highs = np.minimum(lows, [bid.min(), ask.min()]), np.maximum(highs, [bid.max(), ask.max()])
    if (negative := sums["negative"] / rows) > 0.01:
        # Sides that were scaled each on its own cross, or meet, on many rows.
        no_spread, mean = sums["no spread"] / rows > 0.1 and sums["crossed"], sums["sum"] / sums["bids"]
        if no_spread or (abs(mean) < 0.05 and abs(abs(sums["squares"] / sums["bids"] - mean**2) ** 0.5 - 1) < 0.05):
            raise BadInput(f"{name}: bid and ask are negative on {negative:.0%} of rows, as z-scores are. {NORMALISED}")
    if (lows == 0).all() and (highs == 1).all():
        raise BadInput(f"{name}: bid and ask each run from exactly 0 to 1, as after min-max scaling. {NORMALISED}")
    for kind, problem, advice in (
        (State.CROSSED, "the bid is above the ask", "Are [data] bid and ask swapped, or the prices normalised?"),
        (State.ONE_SIDED, "the bid or the ask is missing or not positive", "Check [data] bid and ask."),
    ):
        if (share := sums[kind.name] / rows) > MOST_IRREGULAR:
            where = place(first[kind])
            raise BadInput(f"{name}: {problem} on {share:.0%} of rows, first at {where}. {advice} {NORMALISED}")
