"""Arrays with an entry for each row, which are worked on a chunk at a time and kept on disk when they are long.

Every function here gives the same result for any size of chunk. On rows that fit in one, it gives a NumPy array.
"""

import tempfile
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from math import prod
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

CHUNK_ROWS = 1 << 19
CHUNK_VALUES = 1 << 25  # makes the chunks of wide rows shorter
SPOOLED_BYTES = 1 << 21  # a smaller array never reaches the disk
READ_BYTES, SKIPPED_BYTES = 1 << 23, 1 << 14  # one read covers at most the first, and no hole longer than the second

Indices = NDArray[np.integer[Any]]
Key = int | slice | Indices


class LazyArray(ABC):
    """Indexed on its first axis like a NumPy array, and never in memory as a whole."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, key: Key) -> NDArray[Any]: ...

    def __array__(self, *_: Any, **__: Any) -> NDArray[Any]:
        raise TypeError("this array may not fit in memory: index it, a chunk at a time")

    @property
    def dtype(self) -> np.dtype[Any]:
        return self[:0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self[:0].shape[1:]


Array = NDArray[Any] | LazyArray


class Derived(LazyArray):
    """A function of the same rows of other arrays, worked out when they are asked for."""

    def __init__(self, function: Callable[..., Any], *arrays: Array) -> None:
        self._function, self._arrays = function, arrays

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, key: Key) -> NDArray[Any]:
        found: NDArray[Any] = self._function(*(array[key] for array in self._arrays))
        return found


class Range(LazyArray):
    """The numbers from zero up."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Key) -> NDArray[Any]:
        return np.arange(*key.indices(self._count)) if isinstance(key, slice) else np.mod(key, self._count)


class DiskArray(LazyArray):
    """In a temporary file that has no name. It is read and not mapped, so its pages never count as the process's."""

    def __init__(self, dtype: DTypeLike, row_shape: tuple[int, ...] = (), rows: int = 0) -> None:
        self._dtype, self._row_shape, self._rows = np.dtype(dtype), row_shape, rows
        self._row_bytes = max(self._dtype.itemsize * prod(row_shape), 1)
        self._file = tempfile.SpooledTemporaryFile(SPOOLED_BYTES)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return self._rows

    def append(self, values: NDArray[Any]) -> None:
        self._write(self._rows, values)
        self._rows += len(values)

    def __setitem__(self, key: slice | Indices, values: NDArray[Any]) -> None:
        if isinstance(key, slice):
            return self._write(key.start, values)
        for start, stop in pairwise([*np.flatnonzero(np.diff(key, prepend=-2) != 1).tolist(), len(key)]):
            self._write(int(key[start]), values[start:stop])
        return None

    def __getitem__(self, key: Key) -> NDArray[Any]:
        if isinstance(key, slice):
            start, stop, step = key.indices(self._rows)
            return self._read(start, max(stop, start)) if step == 1 else self._take(np.arange(start, stop, step))
        rows = np.asarray(key).ravel()
        if len(rows) and not -self._rows <= (least := rows.min()) <= rows.max() < self._rows:
            raise IndexError(f"an index is out of bounds for {self._rows} rows")
        rows = rows % self._rows if len(rows) and least < 0 else rows
        if (rows[1:] >= rows[:-1]).all():
            found = self._take(rows)
        else:
            order = np.argsort(rows, kind="stable")
            found = np.empty((len(rows), *self._row_shape), self._dtype)
            found[order] = self._take(rows[order])
        return found.reshape(np.shape(key) + self._row_shape)[()]

    def _take(self, rows: Indices) -> NDArray[Any]:
        """`rows` are in order."""
        if not len(rows):
            return self._read(0, 0)
        if ((steps := np.diff(rows)) == 1).all():
            return self._read(int(rows[0]), int(rows[-1]) + 1)
        found = np.empty((len(rows), *self._row_shape), self._dtype)
        blocks = np.arange(rows[0], rows[-1] + 1, max(READ_BYTES // self._row_bytes, 1))
        holes = np.flatnonzero(steps > SKIPPED_BYTES // self._row_bytes + 1) + 1
        for start, stop in pairwise([*np.union1d(holes, rows.searchsorted(blocks)).tolist(), len(rows)]):
            first, last = int(rows[start]), int(rows[stop - 1])
            self._read(first, last + 1).take(rows[start:stop] - first, 0, found[start:stop], "clip")
        return found

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        found = np.empty((stop - start, *self._row_shape), self._dtype)
        self._file.seek(start * self._row_bytes)
        self._file.readinto(found.reshape(-1).view(np.uint8).data)
        return found

    def _write(self, start: int, values: NDArray[Any]) -> None:
        if values.shape[1:] != self._row_shape:
            raise ValueError(f"rows of shape {values.shape[1:]} follow rows of shape {self._row_shape}")
        try:
            if (start + len(values)) * self._row_bytes > SPOOLED_BYTES:
                self._file.rollover()
            self._file.seek(start * self._row_bytes)
            self._file.write(np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            advice = "Long data is kept there while it is judged: set TMPDIR to a folder with room for it"
            raise OSError(error.errno, f"{error.strerror} in {tempfile.gettempdir()}. {advice}") from error


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, it tries the write that failed once more
        file.close()


def chunk_rows(width: int = 1) -> int:
    """The most rows in a chunk, where each has `width` values."""
    return min(CHUNK_ROWS, max(CHUNK_VALUES // max(width, 1), 1))


def chunks(count: int, size: int | None = None) -> Iterator[slice]:
    """Consecutive slices of about equal length that cover `count` rows. There is one even for no rows."""
    parts = max(-(-count // min(size or CHUNK_ROWS, CHUNK_ROWS)), 1)
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def whole_runs(values: Array, size: int | None = None) -> Iterator[slice]:
    """Like `chunks`, but a run of equal values is never cut."""
    start, count = 0, len(values)
    for chunk in chunks(count, size):
        stop, step = chunk.stop, 64
        if stop <= start:
            continue
        while stop < count:
            ahead = values[stop - 1 : stop + step]
            same = int(np.append(ahead[1:] != ahead[0], True).argmax())
            stop, step = stop + same, min(2 * step, CHUNK_ROWS)
            if same < len(ahead) - 1:
                break
        yield slice(start, stop)
        start = stop


def allocate(rows: int, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> NDArray[Any] | DiskArray:
    """Every row must be written before it is read."""
    fits = rows <= chunk_rows(prod(row_shape))
    return np.empty((rows, *row_shape), dtype) if fits else DiskArray(dtype, row_shape, rows)


def joined(parts: Iterable[NDArray[Any]]) -> Array:
    """At least one part, end to end."""
    held: list[NDArray[Any]] = []
    remaining, rows = iter(parts), 0
    for part in remaining:
        held.append(part)
        if (rows := rows + len(part)) > chunk_rows(prod(part.shape[1:])):
            stored = DiskArray(part.dtype, part.shape[1:])
            while held:
                stored.append(held.pop(0))
            for later in remaining:
                stored.append(later)
            return stored
    return held[0] if len(held) == 1 else np.concatenate(held)


def computed(function: Callable[..., Any], *arrays: Array, size: int | None = None) -> Array:
    """A function that takes each row by itself. It may leave rows out."""
    return joined(function(*(array[chunk] for array in arrays)) for chunk in chunks(len(arrays[0]), size))


def taken(values: Array, rows: Array) -> LazyArray:
    return Derived(values.__getitem__, rows)


def sliced(values: Array, start: int, stop: int) -> LazyArray:
    return Derived(lambda places: values[places + start], Range(stop - start))


def thinned(values: Array, most: int) -> NDArray[Any]:
    """Evenly spaced rows."""
    return values[:: max(-(-len(values) // most), 1)]


def total(values: Array) -> NDArray[np.float64]:
    return np.sum([values[chunk].sum(0, np.float64) for chunk in chunks(len(values))], 0)  # type: ignore[no-any-return]


def largest(values: Array) -> tuple[float, int]:
    """The largest value, and the first place that has it."""
    found = [(float((part := values[chunk]).max()), chunk.start + int(part.argmax())) for chunk in chunks(len(values))]
    return found[int(np.argmax([value for value, _ in found]))]  # unlike `max`, it keeps a NaN in any chunk


def equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and all(np.array_equal(first[part], second[part]) for part in chunks(len(first)))


def highest(values: Array, count: int) -> Indices:
    """The places of the largest values, the earlier of equal ones first."""
    places, best = np.zeros(0, np.int64), values[:0]
    for chunk in chunks(len(values)):
        places, best = np.r_[places, np.arange(chunk.start, chunk.stop)], np.r_[best, values[chunk]]
        order = np.argsort(-best, kind="stable")[:count]
        places, best = places[order], best[order]
    return places


def extent(values: Array) -> tuple[int, int]:
    """The least and the largest of whole numbers."""
    lows, highs = zip(*(((part := values[chunk]).min(), part.max()) for chunk in chunks(len(values))), strict=True)
    return int(min(lows)), int(max(highs))


def cumulative(values: Array, dtype: DTypeLike) -> Array:
    """The sum before each place, and after the last."""
    sums, last = allocate(len(values) + 1, dtype), np.zeros(1, dtype)
    for chunk in chunks(len(values)):
        part = np.concatenate([last, values[chunk]], dtype=dtype)
        sums[chunk.start : chunk.stop + 1] = np.cumsum(part, out=part)
        last = part[-1:]
    return sums


def sums_between(values: Array, edges: Indices) -> NDArray[np.float64]:
    """For rising `edges`, from zero to the count of the values."""
    sums = np.zeros(len(edges) - 1)
    for chunk in chunks(len(values)):
        first, end = edges.searchsorted(chunk.start, "right") - 1, edges.searchsorted(chunk.stop)
        sums[first:end] += np.add.reduceat(values[chunk], (edges[first:end] - chunk.start).clip(0), dtype=np.float64)
    return sums


def count_until(values: Array, most: int) -> int:
    """How many of the sorted `values` are no larger."""
    return bisect_right(range(len(values)), most, key=lambda place: int(values[place]))


def search_sorted(values: Array, wanted: Indices) -> NDArray[np.int64]:
    """`np.searchsorted`, which reads only from the least that is wanted to the largest."""
    start, stop = count_until(values, wanted.min() - 1), count_until(values, wanted.max() - 1)
    found = np.full(wanted.shape, start, np.int64)
    for chunk in chunks(stop - start):
        found += values[start + chunk.start : start + chunk.stop].searchsorted(wanted)
    return found


def updated(values: Array, places: Array, others: Array) -> Array:
    """A copy of `values` with `others` at `places`."""
    copy = allocate(len(values), values.dtype, values.shape[1:])
    for chunk in chunks(len(values)):
        copy[chunk] = values[chunk]
    for chunk in chunks(len(places)):
        copy[places[chunk]] = others[chunk]
    return copy


def run_edges(values: Array) -> NDArray[np.int64]:
    """Where each run of equal values starts, and where the last one ends."""
    parts = ((chunk.start, values[chunk.start : chunk.stop + 1]) for chunk in chunks(len(values)))
    starts = [start + 1 + np.flatnonzero(part[1:] != part[:-1]) for start, part in parts]
    return np.concatenate([[0], *starts, [len(values)]])


def row_maxima(values: NDArray[Any]) -> NDArray[Any]:
    """`values.max(1)`, which NumPy is ten times slower at where the columns are few."""
    return reduce(np.maximum, values.T) if values.shape[1] < 16 else np.asarray(values.max(1))
