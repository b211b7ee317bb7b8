"""Tables whose columns have types: Parquet, Feather, NPZ and a live DataFrame."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from numpy.lib import format as npy
from numpy.typing import NDArray

from sparsegate.parity.data.cells import VARIABLE_LENGTH, long_cell, refuse_long_cells
from sparsegate.parity.data.table import BATCH_ROWS, LONGEST_CELL, Batch, File, Table, reading
from sparsegate.parity.errors import BadInput

WIDEST_ARRAY = 100_000


class ParquetTable(Table):
    def __init__(self, file: File) -> None:
        self.file, self.name = file, str(file)
        with reading(self.name, "Parquet"), file.open("rb") as stream:
            parquet = pq.ParquetFile(stream)
            self.columns, self.rows = parquet.schema_arrow.names, parquet.metadata.num_rows
            self._text = [field.name for field in parquet.schema_arrow if field.type in VARIABLE_LENGTH]

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        with reading(self.name, "Parquet"), self.file.open("rb") as stream:
            # A small buffer reads page by page. Without one, a whole row group sits in memory.
            parquet = pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            if text := [column for column in columns if column in self._text]:
                self._refuse_long_text(
                    pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16, read_dictionary=text), text
                )
            for batch in parquet.iter_batches(BATCH_ROWS, columns=list(columns), use_threads=False):
                yield {column: batch[column] for column in columns}

    def _refuse_long_text(self, parquet: pq.ParquetFile, columns: list[str]) -> None:
        """By each row group's sizes and dictionaries, before one huge cell is copied into every row."""
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            most = 2 * LONGEST_CELL * (group.num_rows + BATCH_ROWS)  # with room for unused dictionary entries
            for chunk in map(group.column, range(group.num_columns)):
                if chunk.path_in_schema in columns and chunk.total_uncompressed_size > most:
                    raise long_cell(self, chunk.path_in_schema)
            for first_row in islice(parquet.iter_batches(1, [number], columns, use_threads=False), 1):
                for column in columns:
                    refuse_long_cells(first_row[column], self, column)


class FeatherTable(Table):
    def __init__(self, file: File) -> None:
        self.file, self.name = file, str(file)
        with reading(self.name, "Feather"), file.open("rb") as stream:
            self.columns = pa.ipc.open_file(stream).schema.names
            self.rows = pyarrow.dataset.IpcFileFormat().make_fragment(stream).count_rows()

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        for batch in self._stored_batches(columns):
            for start in range(0, batch.num_rows, BATCH_ROWS):
                yield {column: batch[column].slice(start, BATCH_ROWS) for column in columns}

    def _stored_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        options = pa.ipc.IpcReadOptions(included_fields=[self.columns.index(c) for c in columns], use_threads=False)
        with reading(self.name, "Feather"), self.file.open("rb") as stream:
            reader = pa.ipc.open_file(stream, options=options)
            yield from map(reader.get_batch, range(reader.num_record_batches))


class NpzTable(Table):
    """A vector is a column. A matrix `x` gives the columns `x[0]`, `x[1]`..., and a record array its fields."""

    def __init__(self, file: File, memory_limit_gb: float) -> None:
        self.file, self.name, self._limit_gb = file, str(file), memory_limit_gb
        with reading(self.name, "NPZ"), file.open("rb") as stream, ZipFile(stream) as archive:
            headers = {name[:-4]: _header(archive, name) for name in archive.namelist() if name.endswith(".npy")}
        self.rows = max((shape[0] for shape, _ in headers.values() if shape), default=0)
        self._bytes = {key: math.prod(shape) * dtype.itemsize for key, (shape, dtype) in headers.items()}
        self._parts: dict[str, tuple[str, Any]] = {}  # each column's array, and its index there
        left_out = []
        for key, (shape, dtype) in headers.items():
            if dtype.hasobject:
                left_out.append(f"'{key}' holds pickled objects, which are never loaded")
            elif shape == (self.rows,) and dtype.names:
                self._parts |= {field: (key, field) for field in dtype.names}
            elif shape == (self.rows,):
                self._parts[key] = (key, slice(None))
            elif len(shape) == 2 and shape[0] == self.rows and shape[1] <= WIDEST_ARRAY:
                self._parts |= {f"{key}[{i}]": (key, (slice(None), i)) for i in range(shape[1])}
            else:
                left_out.append(f"'{key}' has shape {shape}, not ({self.rows},) or ({self.rows}, columns)")
        self.columns = list(self._parts)
        self.hint = f"Of its other arrays, {'; '.join(left_out)}" if left_out else ""

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        parts = {column: self._parts[column] for column in columns}
        keys = {key for key, _ in parts.values()}
        if (gigabytes := sum(self._bytes[key] for key in keys) / 1e9) > self._limit_gb:
            raise BadInput(
                f"{self.name}: too large. Its arrays {sorted(keys)} take {gigabytes:.3g} GB, and are loaded whole. "
                "Save it as Parquet, or raise [data] memory_limit_gb"
            )
        with reading(self.name, "NPZ"), self.file.open("rb") as stream, np.load(stream) as archive:
            arrays = {key: _for_arrow(archive[key]) for key in keys}
            for start in range(0, self.rows, BATCH_ROWS):
                rows = slice(start, start + BATCH_ROWS)
                yield {column: pa.array(arrays[key][rows][part]) for column, (key, part) in parts.items()}


def _for_arrow(array: NDArray[Any]) -> NDArray[Any]:
    """Arrow has no unit of time as coarse as NumPy's minutes."""
    return array.astype("M8[ns]") if array.dtype.kind == "M" else array


def _header(archive: ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
    with archive.open(name) as member:
        read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(member)
    return shape, dtype


class FrameTable(Table):
    """A named or datetime index counts as columns."""

    name = "the DataFrame"

    def __init__(self, frame: pd.DataFrame) -> None:
        named: list[tuple[str, pd.Series | pd.Index]] = [(str(name), values) for name, values in frame.items()]
        for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
            if level.name not in frame.columns and (level.name is not None or isinstance(level, pd.DatetimeIndex)):
                named.append(("index" if level.name is None else str(level.name), level))
        self.columns, self.rows = [name for name, _ in named], len(frame)
        self._values = {name: values.array for name, values in named}

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        arrays = {column: self._array(column) for column in columns}
        for start in range(0, self.rows, BATCH_ROWS):
            yield {column: array.slice(start, BATCH_ROWS) for column, array in arrays.items()}

    def _array(self, column: str) -> pa.Array:
        try:
            array = pa.array(pd.Series(self._values[column], copy=False))
        except pa.ArrowException as error:
            raise BadInput(f"{self.name}, column '{column}': its values are not all of one type ({error})") from None
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
