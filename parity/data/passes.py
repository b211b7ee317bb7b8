"""Join many tables in two passes.

Each table is read twice. The first pass takes only times and quotes, which settle the rows that count and their
order. The second streams the features straight to their final rows, so that only one copy of them ever exists.
"""

from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.books import Listing, split_books
from sparsegate.parity.data.levels import fill_empty_levels
from sparsegate.parity.data.market import Rows
from sparsegate.parity.data.quotes import Quotes, arrange, as_slice
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.source import Source
from sparsegate.parity.data.time_spellings import NO_TIME
from sparsegate.parity.errors import BadInput

BYTES_BESIDE_FEATURES = 100  # a row's time, quotes and indices, at the peak


@dataclass
class _Budget:
    """Refuses data that would not fit, as soon as the count of its rows shows that."""

    name: str
    settings: DataSettings
    columns: int
    rows: int = 0

    def add(self, rows: int) -> None:
        self.rows += rows
        row_bytes = self.columns * (16 if self.settings.function else 4) + BYTES_BESIDE_FEATURES
        if (most := int(self.settings.memory_limit_gb * 1e9 / row_bytes)) < self.rows:
            raise BadInput(
                f"{self.name}: too large. It has {self.rows:,} rows or more, and {most:,} rows of {self.columns:,} "
                f"features fit in the limit of {self.settings.memory_limit_gb:g} GB. Give fewer days, or raise "
                "[data] memory_limit_gb"
            )


class JoinedTables:
    """All the tables end to end, in the order of their first times, and the rows of them that count."""

    def __init__(self, sources: list[Source], settings: DataSettings, name: str) -> None:
        self.settings, width = settings, len(sources[0].inputs)
        _Budget(name, settings, width).add(sum(source.table.rows for source in sources))
        budget, listings = _Budget(name, settings, width), dict[Listing, int]()
        read = [(source, *source.quotes(listings, budget.add)) for source in sources]
        read.sort(key=lambda one: one[1].times.min(where=one[1].times != NO_TIME, initial=-(NO_TIME + 1)))
        self.sources = [source for source, _, _ in read]
        self.starts = np.cumsum([0, *(len(order) for _, _, order in read)])
        self.quotes = Quotes(*(np.concatenate([getattr(one[1], f.name) for one in read]) for f in fields(Quotes)))
        order = np.concatenate([one[2] + start for one, start in zip(read, self.starts, strict=False)])
        del read
        books = split_books(self.quotes, order, list(listings))
        self.kept = arrange(self.quotes, list(books.values()), settings, name, self.place)
        self.sizes = {book: size for book, size in zip(books, self.kept.sizes, strict=True) if size}
        self.counts = sum((Counter(source.table.skipped) for source in sources), Counter(self.kept.counts))

    def place(self, row: int) -> str:
        which = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.sources[which].table.place(row - int(self.starts[which]))

    def values(self, rows: Rows) -> tuple[NDArray[Any], NDArray[np.float64] | None, NDArray[np.float32] | None, int]:
        """The inputs, labels and recorded outputs of `rows`, and how many of those have an empty level."""
        first, settings = self.sources[0], self.settings
        dtype = np.float64 if settings.function else np.float32
        width = len(first.inputs)
        inputs = np.empty((len(rows), width), dtype)
        outputs = np.empty((len(rows), len(first.label + first.recorded)), dtype)
        destination = np.full(self.starts[-1], -1)
        destination[rows] = np.arange(len(rows))
        with_empty_levels = 0
        for source, offset in zip(self.sources, self.starts, strict=False):
            for start, block in source.blocks(source.inputs + source.label + source.recorded, dtype):
                target = destination[offset + start :][: block.shape[1]]
                kept = target >= 0
                if settings.levels:
                    with_empty_levels += int(fill_empty_levels(block[:width], source.input_names)[kept].sum())
                if not settings.function:
                    _refuse_non_finite(source, block[:width], kept, start)
                block = block if kept.all() else block[:, kept]
                final = as_slice(target[kept])
                inputs[final], outputs[final] = block[:width].T, block[width:].T
        labels = outputs[:, 0].astype(np.float64) if first.label else None
        recorded = outputs[:, len(first.label) :].astype(np.float32) if first.recorded else None
        return inputs, labels, recorded, with_empty_levels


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
