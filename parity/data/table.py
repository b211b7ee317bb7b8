"""What every file format provides: named columns, read a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from lzma import LZMAError
from pathlib import Path
from types import MappingProxyType
from zipfile import BadZipFile
from zipfile import Path as ZipPath
from zlib import error as ZlibError

import pyarrow as pa

from sparsegate.parity.errors import BadInput

File = Path | ZipPath
Batch = dict[str, pa.Array]

BATCH_ROWS = 8192  # small enough that turning columns into rows stays in the cache
LONGEST_CELL = 200  # bytes of a time, a number or a symbol


class Unclear(BadInput):
    """The file can be read in two ways, and a key of `[data]` settles which."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class Table(ABC):
    name: str
    columns: list[str]
    rows: int = 0  # as far as can be told without reading the file
    hint: str = ""  # why a column that the user expects may be missing
    decimal: str | None = "."  # None where the file does not show its decimal mark
    skipped: Mapping[str, int] = MappingProxyType({})  # lines that gave no row, by kind, once all have been read

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        """Consecutive rows of these distinct columns."""

    def place(self, row: int, column: str | None = None) -> str:
        """Where the user finds a row, or one cell of it."""
        return f"{self.name}, row {row:,} (counting from 0)" + (f", column '{column}'" if column else "")


class LaterRows(Table):
    """A table from one of its rows on, for messages about a chunk of it."""

    def __init__(self, table: Table, first: int) -> None:
        self._table, self._first = table, first
        self.name, self.columns, self.decimal = table.name, table.columns, table.decimal

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        return self._table.batches(columns)

    def place(self, row: int, column: str | None = None) -> str:
        return self._table.place(self._first + row, column)


@contextmanager
def reading(name: str, kind: str) -> Iterator[None]:
    """Turn a library's complaint about a damaged file into one that names the file."""
    try:
        yield
    except BadInput:
        raise
    except UnicodeError as error:
        raise BadInput(f"{name}: cannot be decoded ({error}). Set [data] encoding, e.g. 'utf-16' or 'cp1252'") from None
    except (OSError, EOFError, ValueError, pa.ArrowException, BadZipFile, LZMAError, ZlibError) as error:
        raise BadInput(f"{name}: cannot be read as {kind}. Is it cut short or damaged? ({error})") from None
