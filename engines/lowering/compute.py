"""Turn an expression over views and constants, which broadcast against each other, into a Map or a Reduce."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsegate.engines.expression import Constant, Expression, Indices, Read, stride_of
from sparsegate.engines.graph import Map, Operation, Reduce, Reduction
from sparsegate.engines.lowering.layout import MIXES_SAMPLES, Lanes, arranged, by_time, per_sample, positions
from sparsegate.engines.lowering.node import Array, Node, Operand, View

Formula = Callable[..., Expression]
FEWEST_PARTIALS, MOST_PARTIALS = 8, 16


def pointwise(node: Node, formula: Formula, *operands: Operand, dtype: Any = np.float32) -> View:
    """The result is laid out like its largest view, so that the rows go on following time."""
    views = [operand for operand in operands if isinstance(operand, View)]
    lead = max(views, key=lambda view: (min(view.index.size, view.batch * view.of.size), view.of.rows))
    shape = broadcast_shape(node, *map(shape_of, operands))
    keys = [np.broadcast_to(view.index, shape) for view in (lead, *(view for view in views if view is not lead))]
    order = _order(node, lead, keys, lambda index: positions(node, index, lead.of))
    sources: list[Operation] = []
    leaves: dict[int, Expression] = {}
    for key, operand in {id(operand): operand for operand in operands}.items():
        if isinstance(operand, View):
            sources.append(
                arranged(node.name, operand.of, positions(node, _take(operand.index, shape, order), operand.of))
            )
            leaves[key] = Read.whole(len(sources) - 1, *order.shape[1:])
        else:
            values = np.asarray(operand, np.float32)
            values = values.reshape(1, 1) if values.size == 1 else per_sample(node, _take(values, shape, order))
            leaves[key] = Constant.of(values[..., None])
    expression = formula(*(leaves[id(operand)] for operand in operands))
    operation = Map(node.name, tuple(sources), order.shape[1], order.shape[2], expression)
    return replace(_view(operation, order, shape), dtype=np.dtype(dtype))


def reduction(node: Node, kind: Reduction, formula: Formula, *operands: Operand) -> View:
    """Along the operands' last axis, which the result lacks. It is laid out like the first view."""
    *outer, terms = broadcast_shape(node, *map(shape_of, operands))
    shape = tuple(outer)
    lanes = {at: Lanes.of(node, view, [-1]) for at, view in enumerate(operands) if isinstance(view, View)}
    lead = next(iter(lanes.values()))

    def own(of: Lanes, ranks: Indices) -> Indices:
        """The lanes that every sample takes from itself."""
        offsets = np.arange(len(ranks)).reshape(-1, *[1] * (ranks.ndim - 1)) * len(of.index)
        numbers = per_sample(node, ranks - offsets)
        if numbers.min() < 0 or numbers.max() >= len(of.index):
            raise node.refuse(MIXES_SAMPLES)
        return numbers

    keys = [np.broadcast_to(one.rank, shape) for one in lanes.values()]
    order = _order(node, lead.view, keys, lambda ranks: lead.index[own(lead, ranks), 0])
    # Vectors run along the terms where those are neighbours, unless each is worth keeping for several results.
    neighbours = all((np.diff(one.index) == 1).all() and _in_one_row(one) for one in lanes.values())
    read_once = any(one.index.shape == (order[0].size, terms) for one in lanes.values())
    along_terms = neighbours and read_once and terms >= FEWEST_PARTIALS
    sources: list[Operation] = []
    leaves: list[Expression] = []
    for at, operand in enumerate(operands):
        if isinstance(operand, View):
            source, read = _read(node, lanes[at], own(lanes[at], _take(lanes[at].rank, shape, order)), along_terms)
            sources.append(source)
            leaves.append(replace(read, source=len(sources) - 1))
        else:
            leaves.append(_constant_terms(node, np.atleast_1d(np.asarray(operand, np.float32)), shape, order))
    partials = 1 if not along_terms else MOST_PARTIALS if terms >= 2 * MOST_PARTIALS else FEWEST_PARTIALS
    rows, width = order.shape[1:]
    return _view(Reduce(node.name, tuple(sources), rows, width, formula(*leaves), kind, terms, partials), order, shape)


def shape_of(operand: Operand) -> tuple[int, ...]:
    return np.shape(operand.index if isinstance(operand, View) else operand)


def moved(operand: Operand, how: Callable[[Array], Array]) -> Any:
    """A view or a constant, rearranged by a NumPy function."""
    return replace(operand, index=how(operand.index)) if isinstance(operand, View) else how(np.asarray(operand))


def broadcast_shape(node: Node, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError as error:
        raise node.refuse(f"has shapes that do not fit every batch size: {error}") from error


def _order(node: Node, lead: View, keys: Sequence[Indices], own: Callable[[Indices], Indices]) -> Indices:
    """By (sample, row, column) of the result, the number of its element in ONNX's order. `own` is where a key reads."""
    if not keys[0].size or keys[0].size % lead.batch:
        raise node.refuse(MIXES_SAMPLES)
    order = np.lexsort([key.ravel() for key in reversed(keys)]).reshape(lead.batch, -1)
    return order.reshape(lead.batch, *by_time(lead.of, own(keys[0].ravel()[order])[:, None]).shape)


def _take(values: Array, shape: tuple[int, ...], order: Indices) -> Array:
    return np.broadcast_to(values, shape).ravel()[order]


def _view(operation: Operation, order: Indices, shape: tuple[int, ...]) -> View:
    index = np.empty(order.size, np.int64)
    index[order.ravel()] = np.arange(order.size)
    return View(operation, index.reshape(shape), len(order))


def _in_one_row(lanes: Lanes) -> bool:
    return not np.ptp(lanes.index // lanes.view.of.width, axis=1).any()


def _read(node: Node, lanes: Lanes, numbers: Indices, along_terms: bool) -> tuple[Operation, Read]:
    """Where the lanes lie, unless they lie unevenly, or so that no vector can load what is read again and again."""
    source = lanes.view.of
    if read := Read.of(0, lanes.index[None], source.width):
        read = replace(read, index=read.index[0, numbers])
        _, down, across = stride_of(read.index, source.width)
        if along_terms or len(lanes.index) == numbers.size or (not down and across in (0, 1)):
            return source, read
    if along_terms:
        return lanes.rows(node.name), Read(0, numbers * lanes.index.shape[1], np.arange(lanes.index.shape[1]))
    by_first_use = np.argsort(np.unique(numbers, return_index=True)[1])
    copy = arranged(node.name, source, lanes.index[by_first_use].T)
    return copy, Read(0, np.argsort(by_first_use)[numbers], np.arange(copy.rows) * copy.width)


def _constant_terms(node: Node, values: Array, shape: tuple[int, ...], order: Indices) -> Constant:
    distinct, numbers = np.unique(values.reshape(-1, values.shape[-1]), axis=0, return_inverse=True)
    numbers = per_sample(node, _take(numbers.reshape(values.shape[:-1]), shape, order))
    return Constant.of(distinct[numbers[:1] if (numbers == numbers[0]).all() else numbers])
