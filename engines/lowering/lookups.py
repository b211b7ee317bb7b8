"""Nodes that pick values by an index that depends on the features. An index out of range is an error, as in torch."""

import operator
from dataclasses import replace

import numpy as np

from sparsegate.engines.graph import Lookup
from sparsegate.engines.lowering.compute import moved, pointwise, reduction, shape_of
from sparsegate.engines.lowering.layout import compact
from sparsegate.engines.lowering.node import Array, Node, Operand, Value, View


def lookup(node: Node) -> list[Value]:
    """Gather, GatherElements and GatherND."""
    data, numbers, axis = node.operand(0), node.view(1), node.attributes.get("axis", 0)
    shape = shape_of(data)
    axis %= len(shape)
    if node.kind == "GatherElements":
        within = tuple(slice(None if at == axis else size) for at, size in enumerate(numbers.index.shape))
        choices = moved(data, lambda values: values[within][..., None].swapaxes(axis, -1))
        return [replace(_chosen(node, choices, numbers), dtype=node.dtype)]
    if node.kind == "GatherND":
        node.require(batch_dims=0)
        return [_indexed(node, data, numbers)]
    data, rank = moved(data, lambda values: np.moveaxis(values, axis, 0)), numbers.index.ndim
    found = _rows(node, data, numbers)
    return [replace(found, index=np.moveaxis(found.index, range(rank), range(axis, axis + rank)), dtype=node.dtype)]


def one_hot(node: Node) -> list[Value]:
    off, on = node.constant(2)
    found = _rows(node, np.where(np.eye(int(node.constant(1).item())), on, off), node.view())
    return [replace(found, index=np.moveaxis(found.index, -1, node.attributes.get("axis", -1)), dtype=node.type_of(2))]


def scatter_by_features(node: Node) -> View:
    """ScatterElements, as in a top-k mask or a mixture of experts. Of several writes to one place, the last counts."""
    if node.kind != "ScatterElements":
        raise node.refuse("writes by an index that depends on the features: use torch.where or torch.scatter")
    axis, how = node.attributes.get("axis", 0), node.attributes.get("reduction", "none")
    if how not in ("none", "add"):
        raise node.refuse(f"has reduction={how}, which the native engines do not run")
    data, numbers, updates = (moved(one, lambda values: np.moveaxis(values, axis, -1)) for one in node.operands())
    if shape_of(numbers)[:-1] != shape_of(data)[:-1]:
        raise node.refuse("writes by an index that depends on the features, and covers only part of its other axes")
    every = np.arange(shape_of(data)[-1])
    numbers = _rows(node, every, numbers)
    numbers, updates = (moved(one, lambda values: values[..., None, :]) for one in (numbers, updates))
    if how == "add":
        added = reduction(node, "sum", lambda n, own, x: n.equals(own).where(x, 0), numbers, every[:, None], updates)
        result = pointwise(node, operator.add, added, data)
    else:
        turns = np.arange(shape_of(numbers)[-1])
        last = reduction(
            node, "max", lambda n, own, turn: n.equals(own).where(turn, -1), numbers, every[:, None], turns
        )
        spread = replace(last, index=last.index[..., None])
        written = reduction(node, "sum", lambda last, turn, x: last.equals(turn).where(x, 0), spread, turns, updates)
        result = pointwise(node, lambda last, written, x: (last < 0).where(x, written), last, written, data)
    return replace(result, index=np.moveaxis(result.index, -1, axis), dtype=node.dtype)


def _indexed(node: Node, data: Operand, numbers: View) -> View:
    """As Python's brackets do it, with negative numbers from the end."""
    if isinstance(data, View):
        raise node.refuse("indexes values that depend on the features by several axes: use torch.gather")
    sizes, flat = shape_of(data)[: numbers.index.shape[-1]], None
    for axis, size in enumerate(sizes):
        part = replace(numbers, index=numbers.index[..., axis])
        part = pointwise(
            node, lambda n, size: ((n >= 0 - size) * (n < size)).where(n + (n < 0) * size, np.nan), part, size
        )
        flat = pointwise(node, lambda flat, n, size: flat * size + n, flat, part, size) if flat else part
    assert flat
    return replace(_rows(node, np.reshape(data, (-1, *shape_of(data)[len(sizes) :])), flat), dtype=node.dtype)


def _rows(node: Node, data: Operand, numbers: View) -> View:
    """data[numbers]"""
    rest = shape_of(data)[1:]
    if isinstance(data, View):
        spread = replace(numbers, index=numbers.index.reshape(*numbers.index.shape, *[1] * len(rest)))
        return _chosen(node, replace(data, index=np.moveaxis(data.index, 0, -1)), spread)
    table: Array = np.asarray(data, np.float32).reshape(shape_of(data)[0], -1)
    numbers, size = compact(node, numbers), table.shape[1]
    operation = Lookup(node.name, (numbers.of,), numbers.of.rows, numbers.of.width * size, table)
    index = (numbers.index[..., None] * size + np.arange(size)).reshape(numbers.index.shape + rest)
    return View(operation, index, numbers.batch)


def _chosen(node: Node, choices: Operand, numbers: View) -> View:
    """From the last axis of the choices. Looking the numbers up among themselves checks their range."""
    every = np.arange(shape_of(choices)[-1])
    numbers = _rows(node, every[:, None], numbers)
    return reduction(node, "sum", lambda number, own, x: number.equals(own).where(x, 0), numbers, every, choices)
