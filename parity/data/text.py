"""Delimited text. The first lines show where the header is, and Arrow parses the rest."""

import bz2
import csv
import gzip
import io
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from sparsegate.parity.data.cells import NUMBER, decimal_mark
from sparsegate.parity.data.columns import folded
from sparsegate.parity.data.quotes import NORMALISED
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.table import Batch, File, Table, reading
from sparsegate.parity.errors import BadInput

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.CompressedInputStream(stream, "zstd"),
    ".lz4": lambda stream: pa.CompressedInputStream(stream, "lz4"),
}
SEPARATORS = ";\t|, "  # where two cut a table evenly, the first is the likelier
HEAD_LINES = 100
LONGEST_LINE = 1 << 20
HEAD_CHARACTERS = 3 * LONGEST_LINE
BLOCK_CHARACTERS = 1 << 22
MOST_EMPTY_LINES = 1 << 21  # twice a spreadsheet's rows
LINES_IN_A_CELL = 100
FEWEST_COLUMNS = 3  # a time, a price and one more
FI_2010_SERIES = 149


class TextTable(Table):
    kind = "delimited text"

    def __init__(
        self, file: File, settings: DataSettings, names: Callable[[int], list[str] | None] | None = None
    ) -> None:
        """`names` gives the columns of a layout that needs no header, from their number."""
        self.file, self.name, self.encoding = file, str(file), settings.encoding
        head: list[str] = []
        with self._open() as text:
            size, lines = 0, HEAD_LINES + (settings.header_line or 0)
            while len(head) < lines and size < HEAD_CHARACTERS and (line := self._line(text, len(head) + 1)):
                head.append(line)
                size += len(line)
        if not any(line.strip() for line in head):
            raise BadInput(f"{self.name}: the file is empty")
        head[0] = head[0].lstrip("\ufeff")
        if not names:
            self._refuse_bare_numbers(head[0])
        self.separator, first, records = self._find_table(head, settings)
        self._title_lines = first
        known = names(len(records[first])) if names else None
        # A header with the layout's own names gives their order.
        if known and not set(known) - {""} <= set(map(folded, records[first])):
            self.columns = known
            self.skip = first if any(re.fullmatch(r"[^A-Za-z]*\d", cell) for cell in records[first]) else first + 1
        else:
            self.columns, self.skip = [name.strip() for name in records[first]], first + 1
            self.hint = (
                f"The header was taken from line {self.skip}, split at {self.separator!r}. "
                "If that is wrong, set [data] header_line or separator"
            )
            if all(re.fullmatch(NUMBER, name) for name in self.columns):
                self.hint = "It has no header. Add one, or give LOBSTER's and Binance's files their original names"
        cells = (cell.strip() for record in records[self.skip :] for cell in record)
        self.decimal = settings.decimal or decimal_mark(cells, self.separator)
        if isinstance(file, Path) and file.suffix.lower() not in DECOMPRESSORS:
            # An underestimate, so that no file within the limit is refused on it.
            self.rows = int(0.8 * file.stat().st_size / max(len(line.encode(self.encoding)) for line in head))

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        # Columns go by position, because unused ones may have no name or the same name.
        keys = [str(self.columns.index(column)) for column in columns]
        options = (
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(len(self.columns)))),
                use_threads=False,
                block_size=8 * BLOCK_CHARACTERS,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, invalid_row_handler=self._skip_if_blank
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                include_columns=keys,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        empty = 0
        for first_line, lines, block in self._blocks():
            try:
                table = pyarrow.csv.read_csv(pa.BufferReader(block), *options)
            except pa.ArrowInvalid as error:
                self._empty_lines(block, first_line)
                raise BadInput(f"{self.name}: cannot be read as delimited text ({error})") from None
            if table.num_rows != lines:
                # Only a quote can join lines.
                empty += self._empty_lines(block, first_line) if b'"' in block else lines - table.num_rows
            if empty > MOST_EMPTY_LINES:
                raise BadInput(f"{self.name}: more empty lines than the limit of {MOST_EMPTY_LINES:,}")
            for batch in table.to_batches():
                yield dict(zip(columns, batch.columns, strict=True))
        self.skipped = {"title lines left out": self._title_lines, "empty rows left out": empty}

    def place(self, row: int, column: str | None = None) -> str:
        records = (record for line, _, block in self._blocks() for record in self._records(block, line))
        lines = (line for line, cells in records if len(cells) == len(self.columns))
        return f"{self.name}, line {next(islice(lines, row, None), '?')}" + (f", column '{column}'" if column else "")

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        decompress = DECOMPRESSORS.get(self.file.suffix.lower())
        with self.file.open("rb") as stream:
            yield decompress(stream) if decompress else stream

    @contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        with reading(self.name, self.kind), self._bytes() as stream:
            yield io.TextIOWrapper(stream, self.encoding)

    def _line(self, text: io.TextIOWrapper, number: int) -> str:
        line = text.readline(LONGEST_LINE + 1)
        self._refuse_long_lines(line, number)
        return line

    def _refuse_long_lines(self, block: str, first_line: int) -> None:
        for probe in range(LONGEST_LINE, len(block), LONGEST_LINE):  # a longer line covers one of these
            start = block.rfind("\n", 0, probe) + 1
            if len(block) - start > LONGEST_LINE and block.find("\n", start, start + LONGEST_LINE + 1) < 0:
                line = first_line + block.count("\n", 0, start)
                raise BadInput(f"{self.name}, line {line}: longer than the limit of {LONGEST_LINE:,} characters")

    def _blocks(self) -> Iterator[tuple[int, int, bytes]]:
        """Whole records after the header, with the number of their first line and the count of their lines."""
        with self._open() as text:
            for number in range(self.skip):
                self._line(text, number + 1)
            first_line = self.skip + 1
            while block := text.read(BLOCK_CHARACTERS):
                block += text.readline(LONGEST_LINE + 1)
                if '"' in block and block.count('"') % 2:  # a quoted cell goes on in the next lines
                    block += _rest_of_cell(text)
                self._refuse_long_lines(block, first_line)
                if f"\n{self.separator * 2}" in block or block.startswith(self.separator * 2):
                    # A spreadsheet's empty rows stay lines, to be counted.
                    block = re.sub(f"(?m)^[{re.escape(self.separator)} ]+$\n?", "\n", block)
                encoded = block.encode()
                # NumPy counts ten times as fast as `bytes.count`.
                lines = int(np.count_nonzero(np.frombuffer(encoded, np.uint8) == ord("\n"))) + (block[-1] != "\n")
                yield first_line, lines, encoded
                first_line += lines

    def _records(self, block: bytes, first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Each record with its first line's number. Slow, so only for blocks that are in doubt."""
        lines = io.StringIO(block.decode()).readlines()
        reader, start = csv.reader(lines, delimiter=self.separator), 0

        def open_quote() -> BadInput:
            return BadInput(f"{self.name}, line {first_line + start}: a quote is not closed. Mend or remove it")

        try:
            for cells in reader:
                # A cell may hold line breaks, but not whole rows.
                whole = (line.count(self.separator) >= len(self.columns) - 1 for line in lines[start : reader.line_num])
                if reader.line_num - start > 1 and sum(whole) > 1:
                    raise open_quote()
                yield first_line + start, cells
                start = reader.line_num
        except csv.Error:  # its limit on a cell's length
            raise open_quote() from None

    def _empty_lines(self, block: bytes, first_line: int) -> int:
        """Count them, and refuse any other line that is not part of one row."""
        empty = 0
        for line, cells in self._records(block, first_line):
            if len(cells) != len(self.columns):
                if "".join(cells).strip():
                    raise BadInput(
                        f"{self.name}, line {line}: {len(cells)} fields where the table has {len(self.columns)}, "
                        f"starting {self.separator.join(cells)[:40]!r}. Mend or remove the line"
                    )
                empty += 1
        return empty

    def _skip_if_blank(self, row: Any) -> str:
        return "error" if row.text.replace(self.separator, "").strip() else "skip"

    def _refuse_bare_numbers(self, line: str) -> None:
        cells = re.split(r"[\s,]+", line.strip(", \n"))[:FI_2010_SERIES]
        if len(cells) == FI_2010_SERIES and all(re.fullmatch(NUMBER, cell) for cell in cells):
            raise BadInput(f"{self.name}: bare numbers with no column names or times, as in FI-2010. {NORMALISED}")

    def _find_table(self, head: list[str], settings: DataSettings) -> tuple[str, int, list[list[str]]]:
        """The separator, the index of the table's first line, and the head's cells.

        The table starts at the first line that is as wide as most lines and mostly filled, which no title is.
        """
        found = []
        for separator in settings.separator or SEPARATORS:
            records = [_split(line, separator) for line in head]
            if settings.header_line:
                starts = [i for i, record in enumerate(records) if i + 1 == settings.header_line and len(record) > 1]
            else:
                widths = Counter(len(record) for record in reversed(records) if len(record) >= FEWEST_COLUMNS)
                width = widths.most_common(1)[0][0] if widths else FEWEST_COLUMNS
                starts = [i for i, r in enumerate(records) if len(r) == width < 2 * sum(bool(c.strip()) for c in r)]
            if starts:
                found.append((separator, starts[0], records))
        if not found:
            raise BadInput(
                f"{self.name}: no table of {FEWEST_COLUMNS} or more columns starts in the first {len(head)} lines. "
                f"The first is {head[0][:60]!r}. Set [data] separator or header_line"
            )
        # Spaces and decimal commas also cut lines evenly, but they do not cut the header as they cut the rest.
        return min(found, key=lambda table: (table[0] == " ", table[1]))


def _rest_of_cell(text: io.TextIOWrapper) -> str:
    rest = ""
    for _ in range(LINES_IN_A_CELL):
        rest += text.readline(LONGEST_LINE + 1)
        if rest.count('"') % 2 or len(rest) > LONGEST_LINE:
            break
    return rest


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip("\n")], delimiter=separator), [])
    except csv.Error:  # a field too long to be one: this is not the separator
        return []
