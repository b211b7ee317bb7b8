"""Which rows make one book: those of a symbol at a venue, unless two instruments trade under it at once."""

from collections import Counter
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, Indices, Range, chunks, extent, run_edges, sliced
from sparsegate.parity.data.quotes import Quotes
from sparsegate.parity.data.sorting import Sorting
from sparsegate.parity.data.time_spellings import DAY


class Listing(NamedTuple):
    """Each part is empty where the data does not give it."""

    symbol: str
    venue: str = ""
    instrument: str = ""


def split_books(quotes: Array, listings: list[Listing], file_starts: Indices) -> dict[Listing, Array]:
    """Each book's quotes, with its files in order of time. The books are sorted by name."""
    symbols = [Listing(listing.symbol or listing.instrument, listing.venue) for listing in listings]
    books, listed = _grouped(quotes, symbols, file_starts), Counter(symbols)
    mixed = {symbol for symbol, own in books.items() if listed[symbol] > 1 and _trade_at_once(own)}
    if not mixed:
        return books
    apart = [listing if symbol in mixed else symbol for listing, symbol in zip(listings, symbols, strict=True)]
    return _grouped(quotes, apart, file_starts)


def book_names(books: list[Listing]) -> tuple[str, ...]:
    """The venue and the instrument are named only where a symbol has two books."""
    short = tuple(book.symbol for book in books)
    return short if len(set(short)) == len(short) else tuple("@".join(filter(None, book)) for book in books)


def _trade_at_once(quotes: Array) -> bool:
    """A continuous symbol rolls at most once a day, and never back in time."""
    changes, seen = 0, set[int]()
    for chunk in chunks(len(quotes)):
        part = quotes[chunk.start : chunk.stop + 1]
        changed = np.diff(part["listing"]) != 0
        if (np.diff(part["time"])[changed] < 0).any():
            return True
        changes += int(changed.sum())
        seen.update(np.unique(part["listing"]).tolist())
    first, last = extent(Derived(itemgetter("time"), quotes))
    return changes > 1 and changes > len(seen) + (last - first) // DAY


def _grouped(quotes: Array, book_of: list[Listing], file_starts: Indices) -> dict[Listing, Array]:
    names = sorted(set(book_of))
    numbers = {name: number for number, name in enumerate(names)}
    number_of = np.array([numbers[book] for book in book_of], np.int64)

    def books(part: Quotes) -> Indices:
        return np.asarray(number_of[part["listing"]])

    quotes = Sorting(Derived(books, quotes)).ordered(quotes)
    edges = run_edges(Derived(books, quotes))
    found = zip(books(quotes[edges[:-1]]), pairwise(edges.tolist()), strict=True)
    return {names[book]: _files_in_time(sliced(quotes, *ends), file_starts) for book, ends in found}


def _files_in_time(book: Array, file_starts: Indices) -> Array:
    """By this book's own times: in files that were cut from rows sorted by symbol, each book has another order."""
    edges = run_edges(Derived(lambda part: file_starts.searchsorted(part["row"], "right"), book))
    order = np.lexsort((book[edges[1:] - 1]["time"], book[edges[:-1]]["time"]))
    if (np.diff(order) > 0).all():
        return book
    starts = np.r_[0, np.diff(edges)[order].cumsum()[:-1]]
    moves = edges[order] - starts
    return Derived(lambda places: book[places + moves[starts.searchsorted(places, "right") - 1]], Range(len(book)))
