"""One fused loop for any expression or reduction: pointwise chains, transposes, norms and products of activations.

Lanes never meet, except as a reduction's `partials`, so neither the tiles nor the vectors' length changes a bit.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, Index, Value, Variable
from sparsegate.engines.cpu.kernels import functions
from sparsegate.engines.cpu.kernels.linear import Place
from sparsegate.engines.cpu.kernels.loop_tiles import Access, LoopTile, tiles_for
from sparsegate.engines.cpu.kernels.matrix import Matrix, Step
from sparsegate.engines.expression import Apply, Constant, Read, stride_of

REDUCTIONS = {
    "sum": ("add", 0),
    "dot": ("add", 0),
    "product": ("multiply", 1),
    "max": ("maximum", -math.inf),
    "min": ("minimum", math.inf),
}


def is_strided(op: g.Gather) -> bool:
    """Whether it is a transpose or the like, which has no long runs to copy."""
    length, *stride = stride_of(op.index, op.source.width)
    return length > 2 and stride != [0, 1] and bool(op.index.min() >= 0)


def compute(op: g.Map, place: Place, step: Step) -> None:
    along_terms = isinstance(op, g.Reduce) and op.partials > 1
    leaves = [node for node in op.expression.nodes() if isinstance(node, Read | Constant)]
    accesses = {leaf: access for leaf in leaves if (access := _access(op, leaf, along_terms, place, step))}
    whole = Read.whole(0, op.rows, op.width)
    result = Access(step.target, whole.index[step.first : step.stop], whole.moves(op.width))
    every = [result, *accesses.values()]
    run = 1 if along_terms else math.gcd(*(access.stride[0] for access in every))
    lanes = min(step.lanes, 1 << run.bit_length() - 1)
    tiles = tiles_for(op, every, run, lanes)
    dot = isinstance(op, g.Reduce) and op.kind == "dot"
    parts = op.expression.arguments if dot and isinstance(op.expression, Apply) else [op.expression]

    with ir.loop(len(tiles)) as number:
        located = {access: LoopTile.of(access, tiles, number, place) for access in every}
        with ir.loop(step.samples) as sample:

            def values(term: Index, count: int) -> list[list[Value]]:
                """Of the parts, for each vector of the tile."""
                loaded = {leaf: located[own].load(sample, term, count, along_terms) for leaf, own in accesses.items()}

                def leaf(vector: int, node: Read | Constant) -> Value:
                    if isinstance(node, Constant) and node not in loaded:
                        return ir.constant(ir.vector(F32, count), node.values.item())
                    return loaded[node](vector)

                readers = (functools.partial(leaf, vector) for vector in range(tiles.shape[1]))
                return [[part.fold(reader, functions.evaluate) for part in parts] for reader in readers]

            if isinstance(op, g.Reduce):
                results = _reduce(op, values, tiles.shape[1], lanes)
            else:
                results = [value for (value,) in values(0, lanes)]
            for (row, column), value in zip(located[result].shifts, results, strict=True):
                located[result].row(sample, 0, row).at(column * 4).store(value)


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
    return results if op.partials == 1 else _by_halves(results, combine)


def _by_halves(partials: list[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
    """Each vector's lanes combined, the first half with the second. Two half-empty vectors share an instruction."""
    count, size = len(partials), partials[0].lanes
    while size > 1:
        pairs = list(zip(partials[::2], [*partials[1::2], partials[-1]], strict=False))
        size, lanes = size // 2, partials[0].lanes * min(len(partials), 2)
        firsts = [lane for lane in range(lanes) if not lane & size]
        partials = [
            combine(*(one.shuffle(np.add(firsts, half).tolist(), other) for half in (0, size))) for one, other in pairs
        ]
    return [vector.shuffle([lane]) for vector in partials for lane in range(vector.lanes)][:count]


def _access(op: g.Map, leaf: Read | Constant, along_terms: bool, place: Place, step: Step) -> Access | None:
    """None for a single number, which is part of the code."""
    if isinstance(leaf, Constant):
        if leaf.values.size == 1:
            return None
        order = (0, 1, 2) if along_terms else (2, 0, 1)  # the lanes of a vector are neighbours
        table = np.ascontiguousarray(leaf.values.transpose(order))
        positions = np.arange(table.size).reshape(table.shape).transpose(np.argsort(order))
        matrix = Matrix(place(table), 1, table.size, 0, 1, 0, 0)
        leaf = Read(0, np.broadcast_to(positions[..., 0], (op.rows, op.width)), positions[0, 0])
    else:
        matrix = step.sources[leaf.source]
    return Access(matrix, leaf.index[step.first : step.stop], leaf.moves(matrix.width))
