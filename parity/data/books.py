"""Which rows make one book: those of a symbol at a venue, unless two instruments trade under it at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Rows
from sparsegate.parity.data.quotes import Quotes
from sparsegate.parity.data.time_spellings import DAY, NO_TIME


class Listing(NamedTuple):
    """Each part is empty where the data does not give it."""

    symbol: str
    venue: str = ""
    instrument: str = ""


def split_books(quotes: Quotes, order: Rows, listings: list[Listing]) -> dict[Listing, Rows]:
    """The rows that have a time, in `order` within each book. The books are sorted by name."""
    order = order[quotes.times[order] != NO_TIME]
    books: dict[Listing, Rows] = {}
    symbols = [Listing(listing.symbol or listing.instrument, listing.venue) for listing in listings]
    for symbol, rows in _grouped(order, quotes.listing, symbols).items():
        listing = quotes.listing[rows]
        changes = np.count_nonzero(listing[1:] != listing[:-1])
        # A continuous symbol rolls at most once a day.
        if changes > 1 and changes > len(np.unique(listing)) + np.ptp(quotes.times[rows]) // DAY:
            books |= _grouped(rows, quotes.listing, listings)
        else:
            books[symbol] = rows
    return dict(sorted(books.items()))


def book_names(books: list[Listing]) -> tuple[str, ...]:
    """The venue and the instrument are named only where a symbol has two books."""
    short = tuple(book.symbol for book in books)
    return short if len(set(short)) == len(short) else tuple("@".join(filter(None, book)) for book in books)


def _grouped(rows: Rows, listing: NDArray[np.int32], group_of: list[Listing]) -> dict[Listing, Rows]:
    numbers = {group: number for number, group in enumerate(dict.fromkeys(group_of))}
    if len(numbers) == 1:
        parts = [rows]
    else:
        group = np.array([numbers[group] for group in group_of], np.int32)[listing[rows]]
        ends = np.cumsum(np.bincount(group, minlength=len(numbers)))
        parts = np.split(rows[np.argsort(group, kind="stable")], ends[:-1])
    return {group: part for group, part in zip(numbers, parts, strict=False) if len(part)}
