"""Cut the places of a loop into tiles of a few vectors, which all read in the same pattern.

The pattern is then a constant of the code, what two vectors of a tile share is loaded once, and the loop only steps
from origin to origin.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, I32, I64, Index, Value
from sparsegate.engines.cpu.kernels.linear import Place
from sparsegate.engines.cpu.kernels.matrix import Matrix
from sparsegate.engines.expression import Indices, stride_of

SUMS = 8  # vectors in a reduction's tile: two FMA units with a latency of four
SIDE_BY_SIDE, LONG_EXPRESSION = 4, 12  # vectors in any other tile, and the nodes beyond which it has half as many
WIDEST_SHUFFLE = 4  # up to this stride, loading all that lies between is quicker than loading each lane

Shift = tuple[int, int]  # rows and columns


@dataclass(frozen=True, eq=False)
class Access:
    """What a read, a table of constants or the result is at each of the places that the step computes."""

    matrix: Matrix
    index: Indices
    moves: tuple[Indices, Indices]  # of each term

    @functools.cached_property
    def stride(self) -> tuple[int, int, int]:
        return stride_of(self.index, self.matrix.width)

    def of_tiles(self, tiles: Indices) -> tuple[Indices, Indices]:
        """The tiles' origins, by (row or column, tile), and from there each vector's shift in each tile."""
        places = np.array(np.divmod(self.index.ravel()[tiles], self.matrix.width))
        return places[..., 0], places - places[..., :1]


@dataclass(frozen=True)
class LoopTile:
    """An access, in the tile that the loop has come to."""

    access: Access
    origin: list[Index]  # a row and a column
    shifts: list[Shift]  # from there to each vector's first lane
    place: Place

    @classmethod
    def of(cls, access: Access, tiles: Indices, number: Index, place: Place) -> "LoopTile":
        origins, shifts = access.of_tiles(tiles)
        origin = [_element(part, number, place) for part in origins]
        return cls(access, origin, [(int(row), int(column)) for row, column in shifts[:, 0].T], place)

    def row(self, sample: Index, term: Index, below: int) -> Value:
        matrix, moves = self.access.matrix, self.access.moves
        top, left = (self.origin[axis] + _element(moves[axis], term, self.place) for axis in range(2))
        return matrix.row(top + below).at((sample * matrix.stride + left) * 4)

    def load(self, sample: Index, term: Index, lanes: int, along_terms: bool) -> Callable[[int], Value]:
        """Gives each vector by its number. It touches nothing outside them: a source may be the caller's memory."""
        down, across = (0, int(self.access.moves[1].any())) if along_terms else self.access.stride[1:]
        row = functools.cache(functools.partial(self.row, sample, term))

        @functools.cache
        def by_lane(top: int, left: int, count: int) -> Value:
            kind = ir.vector(F32, count)
            parts = [row(top + lane * down).at((left + lane * across) * 4).load(kind) for lane in range(lanes)]
            while len(parts) > 1:
                parts = [
                    low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)
                ]
            return parts[0]

        @functools.cache
        def at(top: int, left: int) -> Value:
            if _is_near(down, across):
                columns = np.arange(lanes) * across
                span = row(top).at((left + int(columns.min())) * 4).load(ir.vector(F32, int(np.ptp(columns)) + 1))
                return span if across == 1 else span.shuffle((columns - columns.min()).tolist())
            first = left - left % SIDE_BY_SIDE  # a transpose: neighbouring vectors' lanes are neighbours in memory
            if all((top, first + column) in self.shifts for column in range(SIDE_BY_SIDE)):
                return by_lane(top, first, SIDE_BY_SIDE).shuffle(
                    range(left - first, lanes * SIDE_BY_SIDE, SIDE_BY_SIDE)
                )
            return by_lane(top, left, 1)

        return lambda vector: at(*self.shifts[vector])


def _is_near(down: int, across: int) -> bool:
    return not down and abs(across) <= WIDEST_SHUFFLE


def tiles_for(op: g.Map, accesses: list[Access], run: int, lanes: int) -> Indices:
    """By (tile, vector), the first place of each vector. Where a size does not divide, the last ones overlap others."""
    rows, width = accesses[0].index.shape
    most = SIDE_BY_SIDE // (1 if len(op.expression.nodes()) <= LONG_EXPRESSION else 2)
    most, widest = (SUMS, 2 if rows > 1 else SUMS) if isinstance(op, g.Reduce) else (most, most)
    if not all(_is_near(*access.stride[1:]) for access in accesses):
        widest = 1
    in_run = -(-run // lanes)
    size = _even_share(in_run, widest)
    if size == in_run:
        columns = np.minimum(np.arange(size) * lanes, run - lanes)[None]
    else:
        columns = _groups(run, size * lanes)[:, ::lanes]

    def shapes() -> Iterator[tuple[int, int]]:
        """Rows by runs."""
        for height in range(min(rows, most // size), 0, -1):
            yield from ((height, count) for count in range(min(width // run, most // size // height), 0, -1))

    def cost(shape: tuple[int, int]) -> float:
        """Of the loads and the arithmetic of all the tiles."""
        tiles = tiles_of(*shape)
        patterns = [access.of_tiles(tiles[:1])[1][:, 0] for access in accesses]
        return len(tiles) * (max(tiles.shape[1], most / 2) + sum(map(_loads, accesses, patterns)) / 2)

    @functools.cache
    def tiles_of(height: int, count: int) -> Indices:
        tops, lefts = _groups(rows, height) * width, _groups(width // run, count) * run
        tiles = tops[:, None, None, :, None, None] + lefts[:, None, None, :, None] + columns[:, None, None, :]
        return np.asarray(tiles.reshape(-1, height * count * size))

    def is_regular(tiles: Indices) -> bool:
        return all((shifts == shifts[:, :1]).all() for _, shifts in (access.of_tiles(tiles) for access in accesses))

    return next(filter(is_regular, (tiles_of(*shape) for shape in sorted(shapes(), key=cost))))


def _loads(access: Access, shifts: Indices) -> int:
    """For one tile."""
    if _is_near(*access.stride[1:]):
        return len(set(zip(*shifts, strict=True)))
    return 16 * len(set(zip(shifts[0], shifts[1] // SIDE_BY_SIDE, strict=True)))


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))


def _groups(count: int, size: int) -> Indices:
    return np.asarray(np.minimum(np.arange(0, count, size), count - size)[:, None] + np.arange(size))


def _element(values: Indices, number: Index, place: Place) -> Index:
    """By arithmetic if the values are evenly spaced, and otherwise from a table."""
    steps = np.diff(values)
    if not steps.any():
        return int(values[0])
    if (steps == steps[0]).all():
        return number * int(steps[0]) + int(values[0])
    return place(values.astype(np.int32)).at(number * 4).load(I32).convert("sext", I64)
