"""Turn a column of cells into numbers, or name the cell that is not one."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparsegate.parity.data.table import LONGEST_CELL, Table, Unclear
from sparsegate.parity.errors import BadInput

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"])
THOUSANDS = {".": "[,'\u00a0\u202f]", ",": "[.'\u00a0\u202f]"}  # by decimal mark; a plain space is damage
VARIABLE_LENGTH = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())

Converted = TypeVar("Converted")


def is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def plain(cells: pa.Array) -> pa.Array:
    """Without dictionary encoding, and with one type for all text."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if pa.types.is_binary(cells.type):
        return pa.array([cell and cell.decode(errors="replace") for cell in cells.to_pylist()], pa.string())
    return cells.cast(pa.string()) if is_text(cells) else cells


def trimmed(cells: pa.Array) -> pa.Array:
    """Text without the spaces around it, and null where it spells a missing value."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), MISSING), None, cells)


def numbers(cells: pa.Array, table: Table, column: str, start: int = 0) -> NDArray[np.floating[Any]]:
    """NaN where a cell is empty. `start` is the row of the first cell."""
    if pa.types.is_dictionary(cells.type):
        refuse_long_cells(cells, table, column)
    cells = plain(cells)
    if is_text(cells):
        fault, key = "is not a number. Mend the cell, or leave the column out", None
        if table.decimal is None:
            fault = 'is unclear: the file does not show its decimal mark. Set [data] decimal = "." or ","'
            key = "decimal"
        cells = converted(cells, lambda part: _parse(part, table.decimal), table, column, fault, start, key)
    elif pa.types.is_temporal(cells.type) or pa.types.is_nested(cells.type):
        raise BadInput(f"{table.name}, column '{column}': it holds {cells.type}, where plain numbers are needed")
    elif cells.type != pa.float32():
        cells = cells.cast(pa.float64(), safe=False)
    values: NDArray[np.floating[Any]] = cells.to_numpy(zero_copy_only=False)
    return values


def converted(
    cells: pa.Array,
    convert: Callable[[pa.Array], Converted],
    table: Table,
    column: str,
    fault: str,
    start: int = 0,
    key: str | None = None,
) -> Converted:
    """`convert(cells)`, or an error for the first cell that it rejects, found by halving. `key` settles it."""
    try:
        return convert(cells)
    except (ValueError, OverflowError):
        good, bad = 0, len(cells)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(cells[good:middle])
            good = middle
        except (ValueError, OverflowError):
            bad = middle
    message = f"{table.place(start + good, column)}: {str(cells[good].as_py())[:60]!r} {fault}"
    raise Unclear(message, key) if key else BadInput(message)


def refuse_long_cells(cells: pa.Array, table: Table, column: str) -> None:
    """Before they are decoded or kept: a small file can repeat one huge cell on every row."""
    cells = cells.dictionary if pa.types.is_dictionary(cells.type) else cells
    if cells.type in VARIABLE_LENGTH and (pc.max(pc.binary_length(cells)).as_py() or 0) > LONGEST_CELL:
        raise long_cell(table, column)


def long_cell(table: Table, column: str) -> BadInput:
    return BadInput(f"{table.name}, column '{column}': a cell is longer than the limit of {LONGEST_CELL:,} bytes")


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The mark that these cells show. None where each, as in 1,234 or 1.234, could as well mark thousands."""
    marked = [cell for cell in cells if re.fullmatch(r"[-+]?[\d.,'\u00a0\u202f]*[.,]\d+([eE][-+]?\d+)?", cell)]
    could_be_thousands = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
    last_marks = (re.findall("[.,]", cell) for cell in marked if not could_be_thousands.fullmatch(cell))
    shown = [marks[-1] for marks in last_marks if marks.count(marks[-1]) == 1]
    if shown:
        return max(".,", key=shown.count)
    # Semicolons are the sign of a locale that marks thousands with a point.
    return None if separator != "," and any("," in cell or separator == ";" for cell in marked) else "."


def _parse(cells: pa.Array, decimal: str | None) -> pa.Array:
    if decimal == ".":
        try:
            return cells.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    return plain_digits(cells, decimal).cast(pa.float64())


def plain_digits(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Numbers as Arrow reads them: with a point, and without thousands marks."""
    cells = pc.replace_substring(trimmed(cells), "\u2212", "-")
    if decimal:
        mark = THOUSANDS[decimal]
        grouped = pc.match_substring_regex(cells, rf"^[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{decimal}]\d*)?$")
        cells = pc.if_else(grouped, pc.replace_substring_regex(cells, mark, ""), cells)
    if decimal != "." and pc.any(pc.match_substring(cells, ".")).as_py():
        raise ValueError("a point that is not known to be a decimal mark")
    if decimal == ",":
        cells = pc.replace_substring(cells, ",", ".")
    for word, value in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(pc.utf8_lower(cells), word), value, cells)
    return cells
