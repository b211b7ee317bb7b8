"""LOBSTER's pair of row-aligned files with no header: the messages hold the time, the order book the levels."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparsegate.parity.data.levels import FIELDS
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.table import Batch, File, Table
from sparsegate.parity.data.text import TextTable
from sparsegate.parity.errors import BadInput

FILE_NAME = re.compile(r"(.+?)_\d{4}-\d\d-\d\d_(?:\d+_\d+_)?(message|orderbook)(?:_\d+)?(?=\.csv)", re.IGNORECASE)
MESSAGE_COLUMNS = ["time", "event_type", "order_id", "event_size", "event_price", "direction"]
HALT_EVENT = 7


def pair_of(file: File) -> tuple[File, File] | None:
    """The message and order-book files, where `file` is one of them. Each may be compressed in its own way."""
    named = FILE_NAME.match(file.name)
    if not named:
        return None
    is_message = named[2].lower() == "message"
    other = file.name[: named.start(2)] + ("orderbook" if is_message else "message") + named[0][named.end(2) :]
    folder = cast(File, file.parent)
    alike = folder / (other + file.name[named.end() :])
    nearby: Iterable[File] = [alike] if alike.exists() else folder.iterdir()
    partners = [near for near in nearby if near.name.lower().startswith(f"{other.lower()}.csv")]
    partners.sort(key=str)
    if partners:
        return (file, partners[0]) if is_message else (partners[0], file)
    if re.search(r"_\d+_\d+_[a-z]+_\d+$", named[0], re.IGNORECASE):
        raise BadInput(f"{file}: LOBSTER's files come in pairs, and {alike.name} is not beside it")
    return None


class LobsterTable(Table):
    def __init__(self, messages: File, book: File, settings: DataSettings) -> None:
        self.name = str(book)
        self._messages = TextTable(messages, settings, self._message_columns)
        self._book = TextTable(book, settings, self._book_columns)
        self.columns, self.rows = MESSAGE_COLUMNS + self._book.columns, self._book.rows
        self.decimal = self._messages.decimal

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        from_book = [column for column in columns if column not in MESSAGE_COLUMNS] or self._book.columns[:1]
        from_messages = [column for column in columns if column in MESSAGE_COLUMNS]
        if not from_messages:
            yield from self._book.batches(from_book)
            return
        messages, books = (self._messages.batches(from_messages), self._book.batches(from_book))
        waiting = pa.schema(dict.fromkeys(from_messages, pa.string())).empty_table()
        rows = 0
        for batch in books:
            count = len(batch[from_book[0]])
            while len(waiting) < count and (more := next(messages, None)):
                waiting = pa.concat_tables([waiting, pa.table(more)])
            if len(waiting) < count:
                raise self._unmatched(self._messages, rows + len(waiting))
            batch |= {column: waiting[column][:count].combine_chunks() for column in from_messages}
            waiting, rows = waiting[count:], rows + count
            yield {column: batch[column] for column in columns}
        if len(waiting) or next(messages, None):
            raise self._unmatched(self._book, rows)
        self.skipped = self._book.skipped

    def place(self, row: int, column: str | None = None) -> str:
        return (self._messages if column in MESSAGE_COLUMNS else self._book).place(row, column)

    def _unmatched(self, shorter: Table, rows: int) -> BadInput:
        return BadInput(f"{shorter.name} ends after {rows:,} rows. LOBSTER's two files must match row for row")

    def _message_columns(self, count: int) -> list[str]:
        if count < len(MESSAGE_COLUMNS):
            raise BadInput(f"{self.name}: its message file has {count} columns, where LOBSTER's have at least 6")
        return MESSAGE_COLUMNS + [""] * (count - len(MESSAGE_COLUMNS))

    def _book_columns(self, count: int) -> list[str]:
        if count % len(FIELDS) > 1:  # one more is a separator at the end of each line
            raise BadInput(f"{self.name}: {count} columns, where a LOBSTER order book has 4 for each level")
        names = [f"{field}_{level + 1}" for level in range(count // len(FIELDS)) for field in FIELDS]
        return names + [""] * (count - len(names))


def halted_rows(event_type: NDArray[np.float64], event_price: NDArray[np.float64]) -> NDArray[np.bool_]:
    """From each halt to the resumption of trading, both included. A halt event's price is -1, 0 (quoting) or 1."""
    marker = event_type == HALT_EVENT
    if not marker.any():
        return np.zeros(len(marker), bool)
    prices = event_price[marker]
    halted_after = np.r_[prices[0] >= 0, prices <= 0]  # a file can begin during a halt
    halted: NDArray[np.bool_] = halted_after[np.cumsum(marker)] | marker
    return halted
