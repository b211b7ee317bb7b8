"""One fused loop for any expression or reduction: pointwise chains, transposes, norms and products of activations.

The places of the result are cut into tiles of a few vectors, which all read in the same pattern. So the pattern is a
constant of the code, what two vectors of a tile share is loaded once, and the loop only steps from origin to origin.
Lanes never meet, except as a reduction's `partials`, so neither the tiles nor the vectors' length changes a bit.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, I32, I64, Index, Value, Variable
from sparsegate.engines.cpu.kernels import functions
from sparsegate.engines.cpu.kernels.linear import Place
from sparsegate.engines.cpu.kernels.matrix import Matrix, Step
from sparsegate.engines.expression import Apply, Constant, Indices, Read, stride_of

SUMS = 8  # vectors in a reduction's tile: two FMA units with a latency of four
SIDE_BY_SIDE, LONG_EXPRESSION = 4, 12  # vectors in any other tile, and the nodes beyond which it has half as many
WIDEST_SHUFFLE = 4  # up to this stride, loading all that lies between is quicker than loading each lane
REDUCTIONS = {
    "sum": ("add", 0),
    "dot": ("add", 0),
    "product": ("multiply", 1),
    "max": ("maximum", -math.inf),
    "min": ("minimum", math.inf),
}

Shift = tuple[int, int]  # rows and columns


@dataclass(frozen=True, eq=False)
class _Access:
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


def is_strided(op: g.Gather) -> bool:
    """Whether it is a transpose or the like, which has no long runs to copy."""
    length, *stride = stride_of(op.index, op.source.width)
    return length > 2 and stride != [0, 1] and bool(op.index.min() >= 0)


def compute(op: g.Map, place: Place, step: Step) -> None:
    along_terms = isinstance(op, g.Reduce) and op.partials > 1
    dot = isinstance(op, g.Reduce) and op.kind == "dot"
    parts = op.expression.arguments if dot and isinstance(op.expression, Apply) else [op.expression]
    leaves = [node for node in op.expression.nodes() if isinstance(node, Read | Constant)]
    accesses = {leaf: access for leaf in leaves if (access := _access(op, leaf, along_terms, place, step))}
    result = _access(op, Read.whole(0, op.rows, op.width), False, place, step, step.target)
    assert result
    every = [result, *accesses.values()]
    run = 1 if along_terms else math.gcd(*(access.stride[0] for access in every))
    lanes = min(step.lanes, 1 << run.bit_length() - 1)
    tiles = _tiles(op, every, run, lanes)
    layouts = {access: access.of_tiles(tiles) for access in every}
    shifts = {access: [(int(r), int(c)) for r, c in layout[1][:, 0].T] for access, layout in layouts.items()}

    with ir.loop(len(tiles)) as tile:
        origins = {access: [_element(part, tile, place) for part in layout[0]] for access, layout in layouts.items()}
        with ir.loop(step.samples) as sample:

            def values(term: Index, count: int) -> list[list[Value]]:
                """Of the parts, for each vector of the tile."""

                @functools.cache
                def pointer(access: _Access, row: int) -> Value:
                    top, left = (
                        origin + _element(moves, term, place)
                        for origin, moves in zip(origins[access], access.moves, strict=True)
                    )
                    return access.matrix.row(top + row).at((sample * access.matrix.stride + left) * 4)

                @functools.cache
                def load(access: _Access, shift: Shift) -> Value:
                    stride = (0, int(access.moves[1].any())) if along_terms else access.stride[1:]
                    return _load(functools.partial(pointer, access), shift, stride, count)

                def leaf(number: int, node: Read | Constant) -> Value:
                    if node in accesses:
                        return load(accesses[node], shifts[accesses[node]][number])
                    assert isinstance(node, Constant)
                    return ir.constant(ir.vector(F32, count), node.values.item())

                return [
                    [part.fold(functools.partial(leaf, number), functions.evaluate) for part in parts]
                    for number in range(tiles.shape[1])
                ]

            if isinstance(op, g.Reduce):
                results = _reduce(op, values, tiles.shape[1], lanes)
            else:
                results = [value for (value,) in values(0, lanes)]
            top, left = origins[result]
            for (row, column), value in zip(shifts[result], results, strict=True):
                step.target.row(top + row).at((sample * step.target.stride + left + column) * 4).store(value)


def _reduce(op: g.Reduce, values: Callable[[Index, int], list[list[Value]]], vectors: int, lanes: int) -> list[Value]:
    name, identity = REDUCTIONS[op.kind]
    combine, count = functions.FUNCTIONS[name], lanes if op.partials == 1 else op.partials
    totals = [Variable(ir.constant(ir.vector(F32, count), float(identity))) for _ in range(vectors)]

    def add(term: Index, seen: int = 0) -> None:
        for total, (x, *factor) in zip(totals, values(term, count), strict=True):
            new = x.fma(factor[0], total.value) if factor else combine(total.value, x)
            total.value = ir.first_lanes(seen, count).select(total.value, new) if seen else new

    for term, _ in ir.blocks(op.terms, [op.partials]):
        add(term)
    if op.terms % op.partials:  # the last vector overlaps the one before
        add(op.terms - op.partials, -op.terms % op.partials)
    results = [total.value for total in totals]
    while results[0].lanes > lanes:
        half = results[0].lanes // 2
        results = [combine(one.shuffle(range(half)), one.shuffle(range(half, 2 * half))) for one in results]
    return results


def _access(
    op: g.Map, leaf: Read | Constant, along_terms: bool, place: Place, step: Step, matrix: Matrix | None = None
) -> _Access | None:
    """None for a single number, which is part of the code."""
    if isinstance(leaf, Constant):
        if leaf.values.size == 1:
            return None
        order = (0, 1, 2) if along_terms else (2, 0, 1)  # the lanes of a vector are neighbours
        table = np.ascontiguousarray(leaf.values.transpose(order))
        positions = np.arange(table.size).reshape(table.shape).transpose(np.argsort(order))
        matrix = Matrix(place(table), 1, table.size, 0, 1, 0, 0)
        leaf = Read(0, np.broadcast_to(positions[..., 0], (op.rows, op.width)), positions[0, 0])
    matrix = matrix or step.sources[leaf.source]
    return _Access(matrix, leaf.index[step.first : step.stop], leaf.moves(matrix.width))


def _tiles(op: g.Map, accesses: list[_Access], run: int, lanes: int) -> Indices:
    """By (tile, vector), the first place of each vector. Where a size does not divide, the last ones overlap others."""
    rows, width = accesses[0].index.shape
    most = SIDE_BY_SIDE // (1 if len(op.expression.nodes()) <= LONG_EXPRESSION else 2)
    most, widest = (SUMS, 2 if rows > 1 else SUMS) if isinstance(op, g.Reduce) and op.partials == 1 else (most, most)
    in_run = -(-run // lanes)
    size = _even_share(in_run, widest)
    if size == in_run:
        columns = np.minimum(np.arange(size) * lanes, run - lanes)[None]
    else:
        columns = _groups(run, size * lanes)[:, ::lanes]

    def shapes() -> Iterator[tuple[int, int]]:
        for height in dict.fromkeys((_even_share(rows, most // size), 1)):
            room = most // size // height
            yield from ((height, count) for count in range(_even_share(width // run, room), 0, -1))

    for height, count in shapes():
        tops, lefts = _groups(rows, height) * width, _groups(width // run, count) * run
        tiles = tops[:, None, None, :, None, None] + lefts[:, None, None, :, None] + columns[:, None, None, :]
        tiles = tiles.reshape(-1, height * count * size)
        if all((shifts == shifts[:, :1]).all() for _, shifts in (access.of_tiles(tiles) for access in accesses)):
            break
    return np.asarray(tiles)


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


def _load(row: Callable[[int], Value], first: Shift, stride: Shift, lanes: int) -> Value:
    """It touches nothing outside its first and last lane, since the source may be the caller's memory."""
    (top, left), (down, across) = first, stride
    if not down and abs(across) <= WIDEST_SHUFFLE:
        columns = np.arange(lanes) * across
        span = row(top).at((left + int(columns.min())) * 4).load(ir.vector(F32, int(np.ptp(columns)) + 1))
        return span if across == 1 else span.shuffle((columns - columns.min()).tolist())
    parts = [row(top + lane * down).at((left + lane * across) * 4).load(ir.vector(F32, 1)) for lane in range(lanes)]
    while len(parts) > 1:
        parts = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
