"""Linear layers, convolutions and pooling."""

from typing import Literal

import numpy as np

from sparsegate.engines.graph import Dense, Linear, Operation, Pool, Slide
from sparsegate.engines.lowering.layout import Lanes, arranged
from sparsegate.engines.lowering.node import Array, Node, QuantizedWeight, Value, View
from sparsegate.engines.lowering.pointwise import affine
from sparsegate.engines.lowering.shapes import time_axis


def on_rows(source: Operation, layer: Linear) -> Dense:
    """A linear layer on each group of inputs in each row."""
    outputs, inputs = layer.weight.shape
    time, across = Slide(source.rows), Slide(source.width // inputs)
    return Dense(layer.name, (source,), source.rows, across.places * outputs, time, across, inputs, layer)


def matmul(node: Node) -> list[Value]:
    node.require(transA=0)
    if isinstance(node.inputs[1], View):
        raise node.refuse("multiplies by a matrix that depends on the features, as attention does")
    view = node.view(rounded=True)
    weight, scale = _weight(node, view, 0 if node.attributes.get("transB") else 1)
    if weight.ndim != 2 or weight.shape[1] != view.index.shape[-1]:
        raise node.refuse(f"has weights of shape {weight.shape} for inputs of shape {view.index.shape}")
    lanes = Lanes.of(node, view, [-1])
    order = np.argsort(lanes.index[0], kind="stable")
    if (np.diff(order) != 1).any():  # reorder the weights once, and not the inputs on every call
        weight, lanes = weight[:, order], Lanes(view, lanes.index[:, order], lanes.rank)
    operation = on_rows(lanes.rows(node.name), _linear(node, view, weight, scale, np.zeros(len(weight))))
    result = lanes.result(operation, [len(weight)], [-1])
    alpha, beta = node.attributes.get("alpha", 1.0), node.attributes.get("beta", 1.0)
    return [affine(node, result, alpha, beta * node.constant(2, 0.0))]


def conv(node: Node) -> list[Value]:
    view = node.view(rounded=True)
    weight, scale = _weight(node, view, 0)
    lanes, axes, source, (time, across) = _patches(node, view, weight.shape[2:])
    channels = view.index.shape[1]
    weight = _ungrouped(weight, node.attributes.get("group", 1))
    if weight.shape[1] != channels:
        raise node.refuse(f"has weights for {weight.shape[1]} channels, and an input with {channels}")
    weight = weight.transpose(0, *axes).reshape(len(weight), -1)
    layer = _linear(node, view, weight, scale, node.constant(2, np.zeros(len(weight))))
    operation = Dense(node.name, (source,), time.places, across.places * len(weight), time, across, channels, layer)
    shape = [time.places, across.places][: len(axes) - 1]
    return [lanes.result(operation, [*shape, len(weight)], axes)]


def pool(node: Node) -> list[Value]:
    node.require(ceil_mode=0)
    view = node.view()
    kernel = node.attributes.get("kernel_shape", view.index.shape[2:])
    lanes, axes, source, (time, across) = _patches(node, view, kernel)
    kind: Literal["max", "sum"] = "max" if "Max" in node.kind else "sum"
    channels = view.index.shape[1]
    operation = Pool(node.name, (source,), time.places, across.places * channels, time, across, channels, kind)
    shape = [time.places, across.places][: len(axes) - 1]
    result = lanes.result(operation, [*shape, channels], axes)
    if kind == "max":
        return [result]
    if node.attributes.get("count_include_pad"):
        return [affine(node, result, 1 / (time.taps * across.taps), 0.0)]
    down, along = (
        ((slide.reads() >= 0) & (slide.reads() < limit)).sum(axis=1)
        for slide, limit in ((time, source.rows), (across, source.width // channels))
    )
    counts = np.outer(down, along).reshape(shape)
    return [affine(node, result, 1 / (counts if axes[0] == 2 else counts.T), 0.0)]


def reduce(node: Node) -> list[Value]:
    node.require(noop_with_empty_axes=0)
    view = node.view()
    given = node.constant(1, node.attributes.get("axes", [])).ravel()
    axes = sorted(int(axis) % view.index.ndim for axis in given) or list(range(view.index.ndim))
    lanes = Lanes.of(node, view, axes)
    index = np.sort(lanes.index.reshape(len(lanes.index), -1), axis=1)
    source = arranged(node.name, view.of, index.T)
    kind: Literal["max", "sum"] = "max" if node.kind == "ReduceMax" else "sum"
    operation = Pool(node.name, (source,), 1, source.width, Slide(1, source.rows), Slide(1), source.width, kind)
    index = np.expand_dims(lanes.rank, axes) if node.attributes.get("keepdims", 1) else lanes.rank
    result = View(operation, index, view.batch)
    return [affine(node, result, 1 / source.rows, 0.0) if node.kind == "ReduceMean" else result]


def _weight(node: Node, view: View, output_axis: int) -> tuple[Array, Array | None]:
    """The weights with their outputs first, and their scales if the layer is INT8."""
    weight = node.inputs[1]
    if node.constant(1).ndim < 2:
        raise node.refuse("multiplies by a vector, and not by a matrix")
    if view.int8_scale is None:
        return np.moveaxis(node.constant(1), output_axis, 0).astype(np.float32, copy=False), None
    if not isinstance(weight, QuantizedWeight) or weight.scale.size != weight.scale.shape[output_axis]:
        raise node.refuse("has INT8 inputs, so it needs int8 weights in [-127, 127] with a scale for each output")
    integers = np.moveaxis(weight.integers, output_axis, 0)
    return integers, np.broadcast_to(weight.scale.ravel(), len(integers)).copy()


def _linear(node: Node, view: View, weight: Array, scale: Array | None, bias: Array) -> Linear:
    return Linear(node.name, np.ascontiguousarray(weight), scale, bias.astype(np.float32), None, view.int8_scale)


def _ungrouped(weight: Array, groups: int) -> Array:
    """The same convolution as one group, with zeros between the groups."""
    outputs, inputs = len(weight) // groups, weight.shape[1]
    full = np.zeros((len(weight), inputs * groups, *weight.shape[2:]), weight.dtype)
    for group in range(groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        full[rows, group * inputs : (group + 1) * inputs] = weight[rows]
    return full


def _patches(node: Node, view: View, kernel: tuple[int, ...]) -> tuple[Lanes, list[int], Operation, list[Slide]]:
    """The lanes, their ONNX axes as (time, across, channel), an operation in that order, and the two slides."""
    rank = view.index.ndim
    if rank not in (3, 4) or len(kernel) != rank - 2:
        raise node.refuse("is neither one- nor two-dimensional")
    time = time_axis(view, range(2, rank))
    axes = [time, *(axis for axis in range(2, rank) if axis != time), 1]
    lanes = Lanes.of(node, view, axes)
    if len(lanes.index) != 1:
        raise node.refuse("has another axis folded into its batch")
    source = arranged(node.name, view.of, lanes.index.reshape(view.index.shape[time], -1))
    slides = [_slide(node, view.index.shape[axis], kernel, axis - 2) for axis in axes[:-1]]
    return lanes, axes, source, [*slides, Slide(1)][:2]


def _slide(node: Node, length: int, kernel: tuple[int, ...], axis: int) -> Slide:
    stride, dilation = (node.attributes.get(name, [1, 1])[axis] for name in ("strides", "dilations"))
    before, after = node.attributes.get("pads", [0] * 2 * len(kernel))[axis :: len(kernel)]
    reach, mode = (kernel[axis] - 1) * dilation + 1, node.attributes.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        total = max(0, (-(-length // stride) - 1) * stride + reach - length)
        before = (total + (mode == "SAME_LOWER")) // 2
        after = total - before
    if length + before + after < reach:
        raise node.refuse(f"has a kernel that reaches over {reach} places, and an input of {length}")
    return Slide((length + before + after - reach) // stride + 1, kernel[axis], stride, dilation, before)
