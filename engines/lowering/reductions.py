"""Reductions, norms, softmax, running sums and sorting."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from sparsegate.engines.expression import Expression, apply
from sparsegate.engines.graph import Normalize, Reduction
from sparsegate.engines.lowering.arithmetic import affine
from sparsegate.engines.lowering.compute import Formula, moved, pointwise, reduction
from sparsegate.engines.lowering.layout import Lanes, with_zeros
from sparsegate.engines.lowering.node import Node, Value, View

LONGEST_SCALAR_SOFTMAX = 15


def _same(x: Expression) -> Expression:
    return x


def _square(x: Expression) -> Expression:
    return x * x


# Each node's kind, its terms, and the function of the result.
REDUCTIONS: dict[str, tuple[Reduction, Formula, str | None]] = {
    "ReduceSum": ("sum", _same, None),
    "ReduceMean": ("sum", _same, None),
    "ReduceProd": ("product", _same, None),
    "ReduceMax": ("max", _same, None),
    "ReduceMin": ("min", _same, None),
    "ReduceL1": ("sum", abs, None),
    "ReduceL2": ("sum", _square, "sqrt"),
    "ReduceSumSquare": ("sum", _square, None),
    "ReduceLogSum": ("sum", _same, "log"),
}


def over(node: Node, kind: Reduction, view: View, axes: Sequence[int], formula: Formula = _same) -> View:
    """The axes are kept, with a size of one. Terms are taken in the order in which they lie in memory."""
    index = np.moveaxis(view.index, axes, range(-len(axes), 0))
    index = np.sort(index.reshape(*index.shape[: index.ndim - len(axes)], -1))
    result = reduction(node, kind, formula, replace(view, index=index))
    return replace(result, index=np.expand_dims(result.index, axes))


def reduce(node: Node) -> list[Value]:
    view = node.view()
    axes = sorted(int(axis) % view.index.ndim for axis in node.constant(1, node.attributes.get("axes", [])).ravel())
    if not axes and not node.attributes.get("noop_with_empty_axes"):
        axes = list(range(view.index.ndim))
    if node.kind == "ReduceLogSumExp":
        peak = pointwise(node, lambda x: abs(x).equals(math.inf).where(0, x), over(node, "max", view, axes))
        total = over(node, "sum", pointwise(node, lambda x, peak: apply("exp", x - peak), view, peak), axes)
        result = pointwise(node, lambda total, peak: apply("log", total) + peak, total, peak)
    else:
        kind, formula, last = REDUCTIONS[node.kind]
        result = over(node, kind, view, axes, formula)
        result = pointwise(node, functools.partial(apply, last), result) if last else result
    if node.kind == "ReduceMean":
        count = view.index.size // result.index.size
        if view.dtype.kind != "f":
            raise node.refuse("takes a mean of integers")
        result = (
            pointwise(node, operator.truediv, result, count) if node.exact else affine(node, result, 1 / count, 0.0)
        )
    index = result.index if node.attributes.get("keepdims", 1) else result.index.squeeze(tuple(axes))
    return [replace(result, index=index, dtype=view.dtype)]


def arg_extreme(node: Node) -> list[Value]:
    """ArgMax and ArgMin. NaN is the extreme, as in torch."""
    axis, last = node.attributes.get("axis", 0), node.attributes.get("select_last_index")
    view = moved(node.view(), lambda index: np.moveaxis(index, axis, -1))
    extreme = over(node, "max" if node.kind == "ArgMax" else "min", view, [-1])

    def candidate(x: Expression, extreme: Expression, number: Expression) -> Expression:
        return x.equals(x).where(x.equals(extreme), 1).where(number, -1 if last else math.inf)

    found = reduction(node, "max" if last else "min", candidate, view, extreme, np.arange(view.index.shape[-1]))
    index = np.expand_dims(found.index, axis) if node.attributes.get("keepdims", 1) else found.index
    return [replace(found, index=index, dtype=np.dtype(np.int64))]


def top_k(node: Node) -> list[Value]:
    """A value's rank is the count of those that come before it. That has no branches, and the lists are short."""
    axis, largest = node.attributes.get("axis", -1), node.attributes.get("largest", 1)
    view = moved(node.view(), lambda index: np.moveaxis(index, axis, -1))
    numbers = np.arange(view.index.shape[-1])

    def before(own: Expression, other: Expression, earlier: Expression) -> Expression:
        own, other = (x.equals(x).where(x, math.inf) for x in (own, other))
        return own.equals(other).where(earlier, other > own if largest else other < own)

    def across(operand: View) -> View:
        return replace(operand, index=operand.index[..., None, :])

    ranks = reduction(
        node, "sum", before, replace(view, index=view.index[..., None]), across(view), numbers[:, None] > numbers
    )
    wanted = np.arange(node.constant(1).item())[:, None]
    results: list[Value] = []
    for values, dtype in ((across(view), view.dtype), (numbers, np.dtype(np.int64))):
        found = reduction(node, "sum", lambda rank, r, x: rank.equals(r).where(x, 0), across(ranks), wanted, values)
        results.append(replace(found, index=np.moveaxis(found.index, -1, axis), dtype=dtype))
    return results


def running_sum(node: Node) -> list[Value]:
    """In doubling steps, after Hillis and Steele: each adds what lies twice as far back as the last did."""
    view, axis = node.view(), int(node.constant(1).item())
    length, direction = view.index.shape[axis], -1 if node.attributes.get("reverse") else 1

    def earlier(view: View, steps: int) -> View:
        index = np.roll(view.index, direction * steps, axis)
        np.moveaxis(index, axis, 0)[::direction][:steps] = -1
        return with_zeros(node, view, index)

    total = earlier(view, 1) if node.attributes.get("exclusive") else view
    for doublings in range((length - 1).bit_length()):
        total = pointwise(node, operator.add, total, earlier(total, 1 << doublings))
    return [replace(total, dtype=view.dtype)]


def batch_norm(node: Node) -> list[Value]:
    node.require(training_mode=0)
    view = node.view()
    shape = (-1, *[1] * (view.index.ndim - 2))
    weight, bias, mean, variance = (node.constant(place).astype(np.float64).reshape(shape) for place in range(1, 5))
    scale = weight / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return [affine(node, affine(node, view, 1.0, -mean), scale, bias)]


def layer_norm(node: Node) -> list[Value]:
    rank = node.view().index.ndim
    axes = range(node.attributes.get("axis", -1) % rank, rank)
    view = _normalize(node, node.view(), "layer_norm", axes)
    scale, shift = node.operand(1), node.operand(2) if node.has(2) else 0.0
    if isinstance(scale, View) or isinstance(shift, View):
        return [pointwise(node, functools.partial(apply, "fma"), view, scale, shift)]
    return [affine(node, view, scale, shift)]


def instance_norm(node: Node) -> list[Value]:
    """torch spells GroupNorm with this too."""
    rank = node.view().index.ndim
    scale, shift = (node.constant(place).reshape(-1, *[1] * (rank - 2)) for place in (1, 2))
    return [affine(node, _normalize(node, node.view(), "layer_norm", range(2, rank)), scale, shift)]


def softmax(node: Node) -> list[Value]:
    view, axis = node.view(), node.attributes.get("axis", -1)
    length, logarithm = view.index.shape[axis], node.kind == "LogSoftmax"
    alone, short = view.index.size == view.batch * length, length <= LONGEST_SCALAR_SOFTMAX
    if (alone and (short or node.final)) or (short and logarithm):
        return [_normalize(node, view, "log_softmax" if logarithm else "softmax", range(axis, axis + 1))]
    peak = over(node, "max", view, [axis])
    grown = pointwise(node, lambda x, peak: apply("exp", x - peak), view, peak)
    total = over(node, "sum", grown, [axis])
    if logarithm:
        total = pointwise(node, functools.partial(apply, "log"), total)
        return [pointwise(node, lambda x, peak, total: x - peak - total, view, peak, total)]
    return [pointwise(node, operator.truediv, grown, total)]


def _normalize(node: Node, view: View, kind: Literal["layer_norm", "softmax", "log_softmax"], axes: range) -> View:
    lanes, epsilon = Lanes.of(node, view, axes), node.attributes.get("epsilon", 1e-5) if kind == "layer_norm" else 0.0
    source = lanes.rows(node.name)
    operation = Normalize(node.name, (source,), source.rows, source.width, kind, lanes.index[0].size, epsilon)
    return lanes.result(operation, lanes.index.shape[1:], axes)
