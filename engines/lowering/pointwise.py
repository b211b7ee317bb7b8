"""Arithmetic, normalization and activations."""

from dataclasses import replace
from typing import Literal

import numpy as np

from sparsegate.engines.graph import Activate, Activation, Affine, Combine, Concat, Normalize, Pool, Slide
from sparsegate.engines.lowering.layout import Lanes, arranged, compact, in_order_of, per_sample, positions
from sparsegate.engines.lowering.node import Array, Node, Value, View


def activate(node: Node, view: View, activation: Activation) -> View:
    view = compact(node, view)
    return replace(view, of=Activate(node.name, (view.of,), view.of.rows, view.of.width, activation))


def affine(node: Node, view: View, scale: Array | float, shift: Array | float) -> View:
    terms = [np.asarray(term, np.float32) for term in (scale, shift)]
    if not all(np.isfinite(term).all() for term in terms):
        raise node.refuse("has a constant that is not finite, or divides by zero")
    view = compact(node, _broadcast(node, view, *terms))
    both = np.stack([per_sample(node, in_order_of(view, term)) for term in terms])
    if (both == both[:, :1]).all():
        both = both[:, :1]
    return replace(view, of=Affine(node.name, (view.of,), view.of.rows, view.of.width, both[0], both[1]))


def arithmetic(node: Node) -> list[Value]:
    if all(isinstance(value, View) for value in node.inputs):
        return [_combine(node, node.view(0), node.view(1))]
    on_left = isinstance(node.inputs[0], View)
    view, constant = (node.view(0), node.constant(1)) if on_left else (node.view(1), node.constant(0))
    if node.kind == "Add":
        return [affine(node, view, 1.0, constant)]
    if node.kind == "Mul":
        return [affine(node, view, constant, 0.0)]
    if node.kind == "Sub":
        return [affine(node, view, 1.0, -constant) if on_left else affine(node, view, -1.0, constant)]
    if not on_left:
        raise node.refuse("divides by a value that depends on the features")
    with np.errstate(divide="ignore"):
        return [affine(node, view, 1 / constant, 0.0)]


def negate(node: Node) -> list[Value]:
    return [affine(node, node.view(), -1.0, 0.0)]


def prelu(node: Node) -> list[Value]:
    """With a slope for each channel. A single slope is a leaky ReLU."""
    view, slope = node.view(), node.constant(1)
    above = affine(node, activate(node, view, Activation("relu")), 1 - slope, 0.0)
    return [_combine(node, above, affine(node, view, slope, 0.0))]


def clip(node: Node) -> list[Value]:
    """Clip, and Max or Min against constants."""
    if node.kind == "Clip":
        view, bounds = node.view(), [(sign, place) for sign, place in ((1, 1), (-1, 2)) if node.has(place)]
    else:
        first = next((place for place, value in enumerate(node.inputs) if isinstance(value, View)), 0)
        sign = 1 if node.kind == "Max" else -1
        view, bounds = node.view(first), [(sign, place) for place in range(len(node.inputs)) if place != first]
    for sign, place in bounds:
        if not np.isneginf(floor := sign * node.constant(place)).all():
            view = _at_least(node, view if sign > 0 else affine(node, view, -1.0, 0.0), floor)
            view = view if sign > 0 else affine(node, view, -1.0, 0.0)
    return [view]


def _at_least(node: Node, view: View, floor: Array) -> View:
    """A pool over the values and their floor is exact, where floor + relu(x - floor) would round small values away."""
    view = compact(node, _broadcast(node, view, floor))
    rows, width = view.of.rows, view.of.width
    pair = Concat(node.name, (view.of, affine(node, view, 0.0, floor).of), rows, 2 * width)
    return replace(view, of=Pool(node.name, (pair,), rows, width, Slide(rows), Slide(1, taps=2), width, "max"))


def _combine(node: Node, left: View, right: View) -> View:
    if node.kind == "Div":
        raise node.refuse("divides by a value that depends on the features")
    if node.kind == "Sub":
        right = affine(node, right, -1.0, 0.0)
    if (right.index.size, right.of.rows) > (left.index.size, left.of.rows):
        left, right = right, left
    left = compact(node, _broadcast(node, left, right.index))
    other = arranged(node.name, right.of, positions(node, in_order_of(left, right.index), right.of))
    kind: Literal["add", "multiply"] = "multiply" if node.kind == "Mul" else "add"
    return replace(left, of=Combine(node.name, (left.of, other), other.rows, other.width, kind))


def _broadcast(node: Node, view: View, *others: Array) -> View:
    try:
        return replace(view, index=np.broadcast_arrays(view.index, *others)[0])
    except ValueError as error:
        raise node.refuse(f"has shapes that do not fit every batch size: {error}") from error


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
    view = _normalize(node, "layer_norm", axes, node.attributes.get("epsilon", 1e-5))
    return [affine(node, view, node.constant(1), node.constant(2, 0.0))]


def instance_norm(node: Node) -> list[Value]:
    """torch spells GroupNorm with this too."""
    rank = node.view().index.ndim
    view = _normalize(node, "layer_norm", range(2, rank), node.attributes.get("epsilon", 1e-5))
    scale, shift = (node.constant(place).reshape(-1, *[1] * (rank - 2)) for place in (1, 2))
    return [affine(node, view, scale, shift)]


def softmax(node: Node) -> list[Value]:
    axis = node.attributes.get("axis", -1)
    return [_normalize(node, "softmax" if node.kind == "Softmax" else "log_softmax", range(axis, axis + 1), 0.0)]


def _normalize(node: Node, kind: Literal["layer_norm", "softmax", "log_softmax"], axes: range, epsilon: float) -> View:
    lanes = Lanes.of(node, node.view(), axes)
    source = lanes.rows(node.name)
    operation = Normalize(node.name, (source,), source.rows, source.width, kind, lanes.index[0].size, epsilon)
    return lanes.result(operation, lanes.index.shape[1:], axes)
