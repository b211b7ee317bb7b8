"""Nodes that move values without changing them, and the Q/DQ markers."""

from dataclasses import replace

import numpy as np

from sparsegate.engines.graph import Concat, Gather, Operation
from sparsegate.engines.lowering.layout import Lanes, arranged, compact
from sparsegate.engines.lowering.node import Array, Node, QuantizedWeight, Value, View
from sparsegate.engines.lowering.pointwise import affine

MOVES = (
    "Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "GatherND", "Split",
    "Expand",
)  # fmt: skip


def move(node: Node) -> list[Value]:
    view = node.inputs[0]
    if not isinstance(view, View):
        raise node.refuse("looks values up by the features")
    return [replace(view, index=index) for index in node.evaluate({0: view.index})]


def shape(node: Node) -> list[Value]:
    view = node.inputs[0]
    assert isinstance(view, View)
    return [*node.evaluate({0: view.index})]


def unchanged(node: Node) -> list[Value]:
    if node.kind == "Cast":
        node.require(to=1)  # float32
    elif node.constant(2, False).any():
        raise node.refuse("is in training mode")
    return [node.view()]


def concat(node: Node) -> list[Value]:
    views = [compact(node, _as_view(node, place)) for place in range(len(node.inputs))]
    sources: list[Operation] = [view.of for view in views]
    if len({source.rows for source in sources}) > 1:
        sources = [arranged(node.name, source, np.arange(source.size)[None]) for source in sources]
    operation = Concat(node.name, tuple(sources), sources[0].rows, sum(source.width for source in sources))
    parts, start = [], 0
    for view, source in zip(views, sources, strict=True):
        parts.append(view.index // source.width * operation.width + start + view.index % source.width)
        start += source.width
    return [View(operation, np.concatenate(parts, node.attributes["axis"]), views[0].batch)]


def _as_view(node: Node, place: int) -> View:
    """A constant among the inputs of a Concat becomes zero times a part of another input, plus that constant."""
    if isinstance(node.inputs[place], View):
        return node.view(place)
    view = node.view(next(at for at, value in enumerate(node.inputs) if isinstance(value, View)))
    return affine(node, replace(view, index=view.index.take([0], node.attributes["axis"])), 0.0, node.constant(place))


def pad(node: Node) -> list[Value]:
    view = node.view(rounded=True)
    if node.attributes.get("mode", "constant") != "constant":
        return move(node)
    if node.constant(2, 0).any() or node.constant(1).min() < 0:
        raise node.refuse("crops, or pads with a value other than zero")
    padded = node.evaluate({0: view.index + 1, 2: np.zeros((), np.int64)})[0] - 1
    if len(padded) != view.batch or view.index.ndim < 2:
        raise node.refuse("pads along the batch")
    time = time_axis(view, range(1, view.index.ndim))
    # The channels of a convolution come last in a row, so this order leaves the next one nothing to rearrange.
    axes = [time, *(axis for axis in (*range(2, padded.ndim), 1) if axis != time)]
    lanes = Lanes.of(node, view, axes)
    index = np.moveaxis(
        padded[padded.reshape(view.batch, -1).max(axis=1).argmin()], np.subtract(axes, 1), range(len(axes))
    )
    operation = Gather(node.name, (view.of,), len(index), index[0].size, index.reshape(len(index), -1))
    return [replace(lanes.result(operation, index.shape, axes), int8_scale=view.int8_scale)]


def time_axis(view: View, axes: range) -> int:
    """The first of `axes` along which the rows of the view's operation change, or else the first of them."""
    rows = view.index // view.of.width
    return next((axis for axis in axes if np.diff(rows, axis=axis).any()), axes[0])


def quantize(node: Node) -> list[Value]:
    zero = node.constant(2, np.uint8(0))
    if zero.dtype != np.int8 or zero.any():
        raise node.refuse("is not symmetric INT8: it needs an int8 zero point of 0")
    return [replace(node.view(), int8_scale=_scale(node), integers=True)]


def dequantize(node: Node) -> list[Value]:
    value = node.inputs[0]
    if not isinstance(value, View):
        return [_weight(node)]
    if not value.integers or value.int8_scale != _scale(node) or node.constant(2, 0).any():
        raise node.refuse("does not undo the QuantizeLinear before it")
    return [replace(value, integers=False)]


def _scale(node: Node) -> float:
    scale = node.constant(1)
    if scale.size != 1 or scale.dtype != np.float32 or not 0 < scale.item() < np.inf:
        raise node.refuse("needs one positive float32 scale for all its activations")
    return float(scale.item())


def _weight(node: Node) -> QuantizedWeight | Array:
    integers, scale = node.constant(0), node.constant(1)
    symmetric = integers.dtype == np.int8 and not node.constant(2, 0).any() and integers.min() >= -127
    if not symmetric or scale.ndim > 1 or scale.dtype != np.float32 or not (scale > 0).all():
        return node.evaluate()[0]
    shape = [1] * integers.ndim
    if scale.size > 1:
        shape[node.attributes.get("axis", 1)] = -1
    return QuantizedWeight(integers, scale.reshape(shape))
