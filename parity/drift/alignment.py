"""Find the row of the book that each row of a live log was made from."""

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.columns import listed
from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.errors import BadInput

RESOLUTIONS = (10**9, 10**6, 10**3)  # nanoseconds; a log's times may be rounded to any of these
SPREAD_SHARE = 1e-3  # float32 arithmetic in another order stays below this share of a feature's standard deviation
SIX_DIGITS = 6e-6  # what printf's %g loses
SPREAD_ROWS = 100_000


class Tolerance:
    """Whether logged features differ from the book's by more than rounding."""

    def __init__(self, book: Market) -> None:
        self._allowed = SPREAD_SHARE * book.features[:: -(-len(book) // SPREAD_ROWS)].std(0, np.float64) + 1e-12

    def exceeded(self, logged: Floats, computed: Floats) -> NDArray[np.bool_]:
        return np.asarray(abs(logged - computed) > self._allowed.astype(np.float32) + SIX_DIGITS * abs(computed))


def align(log: Market, book: Market, tolerance: Tolerance) -> tuple[Rows, Rows]:
    """Rows of the log, and the book's row for each: the one with its symbol and its time.

    Rows that share a time go by their order. If the log skipped some of them, each goes to the most alike.
    """
    first, count, repeat, repeats = _candidates(log, book)
    if not count.any():
        raise BadInput(
            f"{log.source}: no row has the time and the symbol of a row of {book.source}. Log the time of the market "
            "data's row, not of your own clock, and check its zone"
        )
    found = first + np.minimum(repeat, count - 1)
    sure, unsure = np.flatnonzero(count == repeats), np.flatnonzero((count > 1) & (count != repeats))
    # A feature that is wrong on other rows says little about which row this is.
    weight = 1 / (1 + tolerance.exceeded(log.features[sure], book.features[found[sure]]).sum(0))
    least = np.full(len(log), np.inf)
    for offset in range(int(count.max())):
        unsure = unsure[(count[unsure] > offset) & (least[unsure] > 0)]
        cost = tolerance.exceeded(log.features[unsure], book.features[first[unsure] + offset]) @ weight
        better = unsure[cost < least[unsure]]
        found[better], least[unsure] = first[better] + offset, np.minimum(cost, least[unsure])
    return np.flatnonzero(count), found[count > 0]


def _candidates(log: Market, book: Market) -> NDArray[np.int64]:
    """For each row of the log: the first and the number of the book's rows at its time, and its place among and the
    number of the log's own."""
    resolution = next((step for step in RESOLUTIONS if not (log.times % step).any()), 1)
    if "" in (*log.symbols, *book.symbols) and len(log.symbols) + len(book.symbols) > 2:
        named, bare = (log, book) if len(log.symbols) > 1 else (book, log)
        raise BadInput(f"{named.source} has the symbols {listed(named.symbols)}, and {bare.source} names none")
    found = np.zeros((4, len(log)), np.int64)
    for code, symbol in enumerate(log.symbols):
        if symbol in book.symbols or "" in (symbol, *book.symbols):
            ours, theirs = (
                _rows_of(log, code),
                _rows_of(book, book.symbols.index(symbol) if symbol in book.symbols else 0),
            )
            times, book_times = log.times[ours], book.times[theirs]
            first, end = np.searchsorted(book_times, [times - resolution + 1, times + resolution])
            own_first, own_end = np.searchsorted(times, [times, times + 1])
            found[:, ours] = theirs.start + first, end - first, np.arange(len(times)) - own_first, own_end - own_first
    return found


def _rows_of(market: Market, symbol: int) -> slice:
    return slice(*np.searchsorted(market.symbol, [symbol, symbol + 1]).tolist())
