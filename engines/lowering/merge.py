"""Merge each pointwise operation into the one loop that reads it, so that its values never pass through memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparsegate.engines.expression import Apply, Constant, Expression, Read, apply, stride_of
from sparsegate.engines.graph import Dense, Gather, Map, Operation, Reduce
from sparsegate.engines.lowering.arithmetic import Activate, Affine
from sparsegate.engines.lowering.convert import in_order
from sparsegate.engines.lowering.grouped import without_zeros

SHORTEST_RUN = 8  # a merge may not leave shorter vectors than this, or than there were
MOST_NODES = 64  # a longer expression runs out of registers


def as_maps(operations: list[Operation]) -> list[Operation]:
    """With the scales and activations that no layer absorbed as maps."""
    return _replaced(operations, _as_map)


def merge_loops(operations: list[Operation]) -> list[Operation]:
    operations = _replaced(operations, lambda op: without_zeros(op) if isinstance(op, Dense) else op)
    readers: dict[Operation, set[Operation]] = defaultdict(set)
    for operation in operations:
        for source in operation.sources:
            readers[source].add(operation)
    for loop in reversed(operations):
        if not isinstance(loop, Map) or not (readers[loop] or loop is operations[-1]):
            continue
        _tidy(loop)
        while merged := next((one for one in loop.sources if _merge(loop, one, readers[one] == {loop})), None):
            readers[merged].remove(loop)
            for earlier in merged.sources:
                readers[earlier].add(loop)
                if not readers[merged]:
                    readers[earlier].discard(merged)
    return in_order(operations[-1])


def _replaced(operations: list[Operation], rule: Callable[[Operation], Operation]) -> list[Operation]:
    new: dict[Operation, Operation] = {}
    for operation in operations:
        operation.sources = tuple(new[source] for source in operation.sources)
        new[operation] = rule(operation)
    return in_order(new[operations[-1]])


def _as_map(op: Operation) -> Operation:
    if not isinstance(op, Affine | Activate):
        return op
    x = Read.whole(0, op.rows, op.width)
    if isinstance(op, Activate):
        expression = apply(op.activation.kind, x, alpha=op.activation.alpha)
    else:
        expression = apply("fma", x, Constant.of(op.scale[..., None]), Constant.of(op.shift[..., None]))
    return Map(op.name, op.sources, op.rows, op.width, expression)


def _merge(loop: Map, source: Operation, only_reader: bool) -> bool:
    """Have the loop compute the source's values itself, if that saves work."""
    reads = [read for read in loop.expression.reads() if loop.sources[read.source] is source]
    if isinstance(source, Gather) and source.index.min() >= 0:
        inner: Expression = Read.at(0, source.index)
    elif type(source) is Map and only_reader:
        inner = source.expression
    else:
        return False
    # A reduction reads much of its source again and again, or across rows that a stream would have kept.
    read_in_all = sum(read.index.size * len(read.offsets) for read in reads)
    if read_in_all > source.size and (isinstance(loop, Reduce) or isinstance(inner, Apply)):
        return False
    if isinstance(inner, Apply) and any(read.moves(source.width)[0].any() for read in reads):
        return False
    if len(loop.expression.nodes()) + len(reads) * len(inner.nodes()) > MOST_NODES:
        return False
    merged = {read: _through(loop, read, source, inner) for read in reads}
    if None in merged.values():
        return False
    loop.expression = loop.expression.with_leaves(lambda leaf: merged.get(leaf) or leaf)  # type: ignore[arg-type]
    loop.sources += source.sources
    _tidy(loop)
    return True


def _through(loop: Map, read: Read, source: Operation, inner: Expression) -> Expression | None:
    """The source's expression at the places that are read, unless it would load worse vectors."""
    positions = read.positions
    leaves: dict[Expression, Expression] = {}
    for leaf in inner.nodes():
        if isinstance(leaf, Constant) and leaf.values.size > 1:
            values = np.broadcast_to(leaf.values[..., 0], (source.rows, source.width))
            leaves[leaf] = Constant.of(values.ravel()[positions])
        elif isinstance(leaf, Read):
            width = source.sources[leaf.source].width
            new = Read.of(len(loop.sources) + leaf.source, leaf.index.ravel()[positions], width)
            if new is None or not _loads_well(
                loop, new, width, min(_run(read, source.width), _run(leaf, width, source))
            ):
                return None
            leaves[leaf] = new
    return inner.with_leaves(lambda leaf: leaves.get(leaf, leaf))


def _run(read: Read, width: int, of: Operation | None = None) -> int:
    """A gather's runs do not count: it copies them whatever their lengths."""
    return SHORTEST_RUN if isinstance(of, Gather) else stride_of(read.index, width)[0]


def _loads_well(loop: Map, read: Read, width: int, run: int) -> bool:
    if isinstance(loop, Reduce) and loop.partials > 1:
        rows, columns = read.moves(width)
        return not rows.any() and (not columns.any() or bool((np.diff(columns) == 1).all()))
    length, *stride = stride_of(read.index, width)
    return length >= min(run, SHORTEST_RUN) or (length > 1 and stride == [0, 0]) or (length >= 4 and stride == [0, 1])


def _tidy(loop: Map) -> None:
    """Keep each source that is read, and each read, once."""
    sources: dict[Operation, int] = {}
    reads: dict[tuple[int, bytes, bytes], Read] = {}

    def leaf(node: Read | Constant) -> Expression:
        if isinstance(node, Constant):
            return node
        number = sources.setdefault(loop.sources[node.source], len(sources))
        return reads.setdefault((number, node.index.tobytes(), node.offsets.tobytes()), replace(node, source=number))

    loop.expression = loop.expression.with_leaves(leaf)
    loop.sources = tuple(sources)
