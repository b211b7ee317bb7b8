"""Join many tables in two passes.

Each table is read twice. The first pass takes only times and quotes, which settle the rows that count and their
order. The second streams the features straight to their final rows, which are on disk if they are many.
"""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, DiskArray, Range, allocate, chunk_rows, computed
from sparsegate.parity.data.books import Listing, split_books
from sparsegate.parity.data.budget import Budget
from sparsegate.parity.data.levels import fill_empty_levels
from sparsegate.parity.data.quotes import QUOTE, Arrangement
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.sorting import Sorting
from sparsegate.parity.data.source import Source
from sparsegate.parity.data.time_spellings import NO_TIME
from sparsegate.parity.errors import BadInput


class JoinedTables:
    """All the tables, joined in order of time, and the rows of them that count."""

    def __init__(self, sources: list[Source], settings: DataSettings, name: str, budget: Budget) -> None:
        self.sources, self.settings = sources, settings
        replace(budget).add(sum(source.table.rows for source in sources))
        quotes, listings, starts = DiskArray(QUOTE), dict[Listing, int](), [0]
        last_times = np.full(len(sources), NO_TIME)
        for number, source in enumerate(sources):
            for part in source.quotes(listings, budget.add):
                part["row"] += starts[-1]
                timed = part["time"] != NO_TIME
                last_times[number] = part["time"].max(initial=last_times[number])
                quotes.append(part if timed.all() else part[timed])
            starts.append(budget.rows)
        if not len(quotes):
            raise BadInput(f"{name}: too few rows. It has none")
        self.starts, self.zone = np.array(starts), sources[last_times.argmax()].zone
        books = split_books(quotes, list(listings), self.starts)
        self.kept = Arrangement(list(books.values()), settings, name, self.place)
        self.sizes = {book: size for book, size in zip(books, self.kept.sizes, strict=True) if size}
        counts = Counter({"empty rows left out": budget.rows - len(quotes)}) + self.kept.counts
        self.counts = sum((Counter(source.table.skipped) for source in sources), counts)

    def place(self, row: int) -> str:
        which = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.sources[which].table.place(row - int(self.starts[which]))

    def values(self) -> tuple[Array, Array | None, Array | None, int]:
        """The inputs, labels and recorded outputs of the rows that count, and how many of those have an empty level."""
        first, settings, read_as = self.sources[0], self.settings, self.kept.quotes["row"]
        dtype, width = np.float64 if settings.function else np.float32, len(first.inputs)
        inputs = allocate(len(read_as), dtype, (width,))
        outputs = allocate(len(read_as), dtype, (len(first.label + first.recorded),))
        as_read = Sorting(read_as)
        rows, destinations = as_read.ordered(read_as), as_read.ordered(Range(len(read_as)))
        done = with_empty_levels = 0
        for source, (offset, end) in zip(self.sources, pairwise(self.starts), strict=True):
            for start, block in source.blocks(source.inputs + source.label + source.recorded, dtype, end - offset):
                own = rows[done : done + block.shape[1]] - (offset + start)
                own, kept = own[own < block.shape[1]], np.zeros(block.shape[1], bool)
                kept[own] = True
                if settings.levels:
                    with_empty_levels += int(fill_empty_levels(block[:width], source.input_names)[kept].sum())
                if not settings.function:
                    _refuse_non_finite(source, block[:width], kept, start)
                final, done = destinations[done : done + len(own)], done + len(own)
                if as_read.moves_rows or not kept.all():
                    order = np.argsort(final)
                    block, final = block[:, own[order]], final[order]
                inputs[final], outputs[final] = block[:width].T, block[width:].T
        labels = computed(lambda part: part[:, 0].astype(np.float64), outputs) if first.label else None
        return inputs, labels, self._recorded(outputs) if first.recorded else None, with_empty_levels

    def _recorded(self, outputs: Array) -> Array:
        """The user's own model saw the rows that were left out, so its output for a window across one is no check."""
        left_out, first = self.kept.left_out_before, len(self.sources[0].label)

        def checked(part: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[np.float32]:
            whole = left_out[rows] == left_out[np.maximum(rows - self.settings.window + 1, 0)]
            return np.where(whole[:, None], part[:, first:], np.nan).astype(np.float32)

        return computed(checked, outputs, Range(len(outputs)), size=chunk_rows(outputs.shape[1]))


def _refuse_non_finite(source: Source, block: NDArray[Any], kept: NDArray[np.bool_], start: int) -> None:
    faulty = ~np.isfinite(block).all(axis=0) & kept
    if faulty.any():
        row = int(faulty.argmax())
        column = int(np.isfinite(block[:, row]).argmin())
        value = "missing or NaN" if np.isnan(block[column, row]) else "infinite, or too large for float32"
        advice = (
            ", or use [data] levels, which fills empty levels"
            if source.vendor.name and not source.settings.levels
            else ""
        )
        raise BadInput(
            f"{source.table.place(start + row, source.inputs[column])}: the value is {value}, and every feature "
            f"must be finite. Mend or remove the row{advice}"
        )
