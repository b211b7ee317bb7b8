"""Find the row of the book that each row of a live log was made from."""

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import (
    Array,
    chunk_rows,
    chunks,
    count_until,
    extent,
    joined,
    search_sorted,
    sliced,
    thinned,
    whole_runs,
)
from sparsegate.parity.data.columns import listed
from sparsegate.parity.data.market import Floats, Rows, StoredMarket
from sparsegate.parity.errors import BadInput

RESOLUTIONS = (10**9, 10**6, 10**3)  # nanoseconds; a log's times may be rounded to any of these
SPREAD_SHARE = 1e-3  # float32 arithmetic in another order stays below this share of a feature's standard deviation
SIX_DIGITS = 6e-6  # what printf's %g loses
SPREAD_ROWS = 100_000
UNMATCHED = -1


class Tolerance:
    """Whether logged features differ from the book's by more than rounding."""

    def __init__(self, book: StoredMarket) -> None:
        self._allowed = SPREAD_SHARE * thinned(book.features, SPREAD_ROWS).std(0, np.float64) + 1e-12

    def exceeded(self, logged: Floats, computed: Floats) -> NDArray[np.bool_]:
        return np.asarray(abs(logged - computed) > self._allowed.astype(np.float32) + SIX_DIGITS * abs(computed))


def align(log: StoredMarket, book: StoredMarket, tolerance: Tolerance) -> Array:
    """For each row of the log, the book's row with its symbol and its time, or UNMATCHED.

    Rows that share a time go by their order. If the log skipped some of them, each goes to the most alike.
    """
    if "" in (*log.symbols, *book.symbols) and len(log.symbols) + len(book.symbols) > 2:
        named, bare = (log, book) if len(log.symbols) > 1 else (book, log)
        raise BadInput(f"{named.source} has the symbols {listed(named.symbols)}, and {bare.source} names none")
    rounded = (step for step in RESOLUTIONS if not any((log.times[part] % step).any() for part in chunks(len(log))))
    resolution = next(rounded, 1)
    found = joined(
        _matched(log.features[chunk], book, tolerance, *_candidates(log, chunk, book, resolution))
        for chunk in whole_runs(log.times, chunk_rows(4 * len(log.feature_names)))
    )
    if extent(found)[1] == UNMATCHED:
        raise BadInput(
            f"{log.source}: no row has the time and the symbol of a row of {book.source}. Log the time of the market "
            "data's row, not of your own clock, and check its zone"
        )
    return found


def _matched(logged: Floats, book: StoredMarket, tolerance: Tolerance, *candidates: Rows) -> Rows:
    first, count, repeat, repeats = candidates
    found = first + np.minimum(repeat, count - 1)
    sure, unsure = np.flatnonzero((count == repeats) & (count > 0)), np.flatnonzero((count > 1) & (count != repeats))
    # A feature that is wrong on other rows says little about which row this is.
    weight = 1 / (1 + tolerance.exceeded(logged[sure], book.features[found[sure]]).sum(0))
    least = np.full(len(logged), np.inf)
    for offset in range(int(count.max())):
        unsure = unsure[(count[unsure] > offset) & (least[unsure] > 0)]
        cost = tolerance.exceeded(logged[unsure], book.features[first[unsure] + offset]) @ weight
        better = unsure[cost < least[unsure]]
        found[better], least[unsure] = first[better] + offset, np.minimum(cost, least[unsure])
    return np.where(count > 0, found, UNMATCHED)


def _candidates(log: StoredMarket, chunk: slice, book: StoredMarket, resolution: int) -> NDArray[np.int64]:
    """For each row of the log: the first and the number of the book's rows at its time, and its place among and the
    number of the log's own."""
    codes, every_time = log.symbol[chunk], log.times[chunk]
    found = np.zeros((4, len(codes)), np.int64)
    for code in np.unique(codes):
        if (symbol := log.symbols[code]) in book.symbols or "" in (symbol, *book.symbols):
            ours = slice(*codes.searchsorted([code, code + 1]))
            theirs = book.symbols.index(symbol) if symbol in book.symbols else 0
            start, stop = (count_until(book.symbol, last) for last in (theirs - 1, theirs))
            times, book_times = every_time[ours], sliced(book.times, start, stop)
            first, end = search_sorted(book_times, np.array([times - resolution + 1, times + resolution]))
            own_first, own_end = np.searchsorted(times, [times, times + 1])
            found[:, ours] = start + first, end - first, np.arange(len(times)) - own_first, own_end - own_first
    return found
