"""Linear layers, convolutions and pooling."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sparsegate.engines.graph import Dense, Linear, Operation, Pool, Slide
from sparsegate.engines.lowering.arithmetic import affine
from sparsegate.engines.lowering.compute import moved, reduction
from sparsegate.engines.lowering.layout import Lanes, arranged, with_zeros
from sparsegate.engines.lowering.node import Array, Node, QuantizedWeight, Value, View


def on_rows(source: Operation, layer: Linear) -> Dense:
    """A linear layer on each group of inputs in each row."""
    outputs, inputs = layer.weight.shape
    time, across = Slide(source.rows), Slide(source.width // inputs)
    return Dense(layer.name, (source,), source.rows, across.places * outputs, time, across, inputs, layer)


def linear(node: Node, view: View, weight: Array, scale: Array | None, bias: Array | None = None) -> View:
    """On the view's last axis."""
    if weight.shape[1] != view.index.shape[-1]:
        raise node.refuse(f"has weights of shape {weight.shape} for inputs of shape {view.index.shape}")
    lanes = Lanes.of(node, view, [-1])
    order = np.argsort(lanes.index[0], kind="stable")
    if (np.diff(order) != 1).any():  # reorder the weights once, and not the inputs on every call
        weight, lanes = weight[:, order], Lanes(view, lanes.index[:, order], lanes.rank)
    layer = _layer(node, view, weight, scale, np.zeros(len(weight)) if bias is None else bias)
    return lanes.result(on_rows(lanes.rows(node.name), layer), [len(weight)], [-1])


def conv(node: Node) -> list[Value]:
    view, groups = node.view(rounded=True), node.attributes.get("group", 1)
    weight, scale = weight_of(node, view, 0)
    weight = _ungrouped(weight, groups)
    slides = _slides(node, view, weight.shape[2:])
    return [_convolve(node, view, weight, scale, slides, groups)]


def conv_transpose(node: Node) -> list[Value]:
    """A convolution with the kernel reversed, over the input with zeros between its values."""
    node.require(auto_pad="NOTSET", output_shape=None)
    view, groups, weight = node.view(), node.attributes.get("group", 1), node.constant(1)
    weight = np.flip(_ungrouped(weight, groups).swapaxes(0, 1), tuple(range(2, weight.ndim))).astype(np.float32)
    ones = [1] * (weight.ndim - 2)
    strides, dilations = (node.attributes.get(name, ones) for name in ("strides", "dilations"))
    pads, extras = (node.attributes.get(name, [0] * 2 * len(ones)) for name in ("pads", "output_padding"))
    sizes = [(size - 1) * stride + 1 for size, stride in zip(view.index.shape[2:], strides, strict=True)]
    index = np.full((*view.index.shape[:2], *sizes), -1)
    index[tuple(slice(None, None, stride) for stride in (1, 1, *strides))] = view.index
    slides = []
    for axis, taps in enumerate(weight.shape[2:]):
        reach, (before, after) = (taps - 1) * dilations[axis], pads[axis :: len(ones)]
        slides.append(
            Slide(sizes[axis] + reach - before - after + extras[axis], taps, 1, dilations[axis], reach - before)
        )
    return [_convolve(node, with_zeros(node, view, index), weight, None, slides, groups)]


def _convolve(node: Node, view: View, weight: Array, scale: Array | None, slides: list[Slide], groups: int) -> View:
    channels, bias = view.index.shape[1], node.constant(2, np.zeros(len(weight)))
    if weight.shape[1] != channels:
        raise node.refuse(f"has weights for {weight.shape[1]} channels, and an input with {channels}")
    if not (found := _patches(node, view, slides)):
        index = np.moveaxis(_unfolded(view, slides), 1, -1)
        patches = with_zeros(node, view, index.reshape(*index.shape[:-2], -1))
        result = linear(node, patches, np.moveaxis(weight, 1, -1).reshape(len(weight), -1), scale, bias)
        return replace(result, index=np.moveaxis(result.index, -1, 1))
    time, across = found.slides
    layer = _layer(node, view, weight.transpose(0, *found.axes).reshape(len(weight), -1), scale, bias)
    rows, width = time.places, across.places * len(weight)
    return found.result(Dense(node.name, (found.source,), rows, width, time, across, channels, layer, groups))


def pool(node: Node) -> list[Value]:
    view = node.view()
    if np.diff(view.index // view.of.size, axis=1).any():  # torch took the batch for the channels
        swap = functools.partial(np.swapaxes, axis1=0, axis2=1)
        return [moved(_pooled(node, moved(view, swap)), swap)]
    return [_pooled(node, view)]


def _pooled(node: Node, view: View) -> View:
    slides = _slides(node, view, node.attributes.get("kernel_shape", view.index.shape[2:]))
    kind: Literal["max", "sum"] = "max" if "Max" in node.kind else "sum"
    if found := _patches(node, view, slides):
        (time, across), channels = found.slides, view.index.shape[1]
        rows, width = time.places, across.places * channels
        result = found.result(Pool(node.name, (found.source,), rows, width, time, across, channels, kind))
    else:
        index, padding = _unfolded(view, slides), -math.inf if kind == "max" else 0
        result = reduction(
            node, kind, lambda x, real: real.where(x, padding), with_zeros(node, view, index), index >= 0
        )
    if kind == "max":
        return result
    counts = np.ones(())
    for axis, (slide, length) in enumerate(zip(slides, view.index.shape[2:], strict=True)):
        before, after = _padding(node, length, slide, axis) if node.attributes.get("count_include_pad") else (0, 0)
        counts = np.multiply.outer(counts, ((slide.reads() >= -before) & (slide.reads() < length + after)).sum(axis=1))
    return affine(node, result, 1 / counts, 0.0)


def weight_of(node: Node, view: View, output_axis: int) -> tuple[Array, Array | None]:
    """The weights with their outputs first, and their scales if the layer is INT8."""
    weight = node.inputs[1]
    if view.int8_scale is None:
        return np.moveaxis(node.constant(1), output_axis, 0).astype(np.float32, copy=False), None
    if not isinstance(weight, QuantizedWeight) or weight.scale.size != weight.scale.shape[output_axis]:
        raise node.refuse("has INT8 inputs, so it needs int8 weights in [-127, 127] with a scale for each output")
    integers = np.moveaxis(weight.integers, output_axis, 0)
    return integers, np.broadcast_to(weight.scale.ravel(), len(integers)).copy()


def _layer(node: Node, view: View, weight: Array, scale: Array | None, bias: Array) -> Linear:
    return Linear(node.name, np.ascontiguousarray(weight), scale, bias.astype(np.float32), None, view.int8_scale)


def _ungrouped(weight: Array, groups: int) -> Array:
    """The same convolution as one group, with zeros between the groups."""
    outputs, inputs = len(weight) // groups, weight.shape[1]
    full = np.zeros((len(weight), inputs * groups, *weight.shape[2:]), weight.dtype)
    for group in range(groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        full[rows, group * inputs : (group + 1) * inputs] = weight[rows]
    return full


@dataclass(frozen=True)
class _Patches:
    """An input laid out as `Patches` read it."""

    source: Operation
    slides: tuple[Slide, Slide]
    axes: list[int]  # ONNX's, for time, across if it has one, and the channel
    lanes: Lanes

    def result(self, operation: Operation) -> View:
        (time, across), count = self.slides, len(self.lanes.index)
        index = np.arange(operation.size).reshape(time.places, count, across.places // count, -1).swapaxes(0, 1)
        samples, own = np.divmod(self.lanes.rank, count)
        index = samples[:, None, None, None] * operation.size + index[own]
        index = index if len(self.axes) == 3 else index[:, :, 0]
        return View(operation, np.moveaxis(index, range(1, index.ndim), self.axes), self.lanes.view.batch)


def _patches(node: Node, view: View, slides: list[Slide]) -> _Patches | None:
    """None if that takes more than two axes. One that is folded into the batch counts."""
    spatial = range(2, view.index.ndim)
    time = next((axis for axis in spatial if np.diff(view.index // view.of.width, axis=axis).any()), 2)
    axes = [time, *(axis for axis in spatial if axis != time), 1]
    lanes = Lanes.of(node, view, axes)
    if len(slides) + (len(lanes.index) > 1) > 2:
        return None
    source = arranged(node.name, view.of, lanes.index.swapaxes(0, 1).reshape(view.index.shape[time], -1))
    across = slides[axes[1] - 2] if len(slides) == 2 else Slide(len(lanes.index))
    return _Patches(source, (slides[time - 2], across), axes, lanes)


def _unfolded(view: View, slides: list[Slide]) -> Array:
    """The index by (batch, channel, *places, tap), with -1 for padding."""
    index = view.index
    for axis, slide in enumerate(slides, 2):
        reads = np.where((slide.reads() >= 0) & (slide.reads() < index.shape[axis]), slide.reads(), -1)
        padded = np.concatenate([index, np.full_like(index.take([0], axis), -1)], axis)
        index = np.moveaxis(padded.take(reads, axis), axis + 1, -1)
    return index.reshape(*index.shape[: view.index.ndim], -1)


def _slides(node: Node, view: View, kernel: tuple[int, ...]) -> list[Slide]:
    if len(kernel) != view.index.ndim - 2:
        raise node.refuse(f"has a kernel of {len(kernel)} axes, and an input of shape {view.index.shape}")
    slides = []
    for axis, (length, taps) in enumerate(zip(view.index.shape[2:], kernel, strict=True)):
        stride, dilation = (node.attributes.get(name, [1] * len(kernel))[axis] for name in ("strides", "dilations"))
        before, after = _padding(node, length, Slide(0, taps, stride, dilation), axis)
        room = length + before + after - (reach := (taps - 1) * dilation + 1)
        # With ceil_mode, a last patch may overhang the padding, if it starts before that.
        overhangs = (
            node.attributes.get("ceil_mode") and room % stride and room - room % stride + stride < length + before
        )
        if (places := room // stride + 1 + bool(overhangs)) < 1:
            raise node.refuse(f"has a kernel that reaches over {reach} places, and an input of {length}")
        slides.append(Slide(places, taps, stride, dilation, before))
    return slides


def _padding(node: Node, length: int, slide: Slide, axis: int) -> tuple[int, int]:
    mode, pads = node.attributes.get("auto_pad", "NOTSET"), node.attributes.get("pads")
    if not mode.startswith("SAME"):
        return (pads[axis], pads[axis + len(pads) // 2]) if pads else (0, 0)
    total = max(0, (-(-length // slide.stride) - 1) * slide.stride + (slide.taps - 1) * slide.dilation + 1 - length)
    before = (total + (mode == "SAME_LOWER")) // 2
    return before, total - before
