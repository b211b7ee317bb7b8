"""Nodes that move values without changing them, and the Q/DQ markers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sparsegate.engines.expression import apply
from sparsegate.engines.graph import Concat, Operation
from sparsegate.engines.lowering.compute import moved, pointwise, shape_of
from sparsegate.engines.lowering.layers import linear
from sparsegate.engines.lowering.layout import arranged, compact, with_zeros
from sparsegate.engines.lowering.lookups import lookup, scatter_by_features
from sparsegate.engines.lowering.node import Array, Node, QuantizedWeight, Value, View

MOVES = (
    "Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "GatherND", "Split",
    "Expand", "Tile", "GatherElements", "DepthToSpace", "SpaceToDepth", "Compress",
)  # fmt: skip


def move(node: Node) -> list[Value]:
    if node.kind.startswith("Gather") and isinstance(node.inputs[1], View):
        return lookup(node)
    view = node.inputs[0]
    if not isinstance(view, View):
        raise node.refuse("has a shape or a range that depends on the features")
    if node.kind == "GatherElements":  # ONNX's own takes no long axis
        return [replace(view, index=view.index[_elements(node)])]
    return [replace(view, index=index) for index in node.evaluate({0: view.index})]


def _elements(node: Node) -> tuple[Array, ...]:
    """The index of a GatherElements or a ScatterElements, as NumPy takes it."""
    index: list[Array] = list(np.indices(node.constant(1).shape))
    index[node.attributes.get("axis", 0)] = node.constant(1)
    return tuple(index)


def shape(node: Node) -> list[Value]:
    view = node.inputs[0]
    assert isinstance(view, View)
    return [*node.evaluate({0: view.index})]


def dropout(node: Node) -> list[Value]:
    if node.constant(2, False).any():
        raise node.refuse("is in training mode")
    return [node.view()]


def concat(node: Node) -> list[Value]:
    axis, operands = node.attributes["axis"], node.operands()
    filled = [operand for operand in operands if shape_of(operand)[axis]]
    if not (views := [operand for operand in filled if isinstance(operand, View)]):
        return [np.concatenate([np.asarray(one) for one in filled], axis)]
    # A constant becomes a map of a part of a view, which says what belongs to which sample.
    beside = moved(views[0], lambda index: index.take([0], axis))
    views = [
        one if isinstance(one, View) else pointwise(node, lambda x, c: apply("where", 1, c, x), beside, one)
        for one in filled
    ]
    return [replace(joined(node, views, lambda parts: np.concatenate(parts, axis)), dtype=node.dtype)]


def joined(node: Node, views: Sequence[View], arrange: Callable[[list[Array]], Array]) -> View:
    """One view of all their values. `arrange` is given an index for each of them."""
    sizes = {view.index.size for view in views}
    if all(view.of is views[0].of for view in views) and (len(views) == 1 or (len(sizes) > 1 and views[0].of.rows > 1)):
        return replace(views[0], index=arrange([view.index for view in views]))
    views = [compact(node, view) for view in views]
    sources: list[Operation] = [view.of for view in views]
    stacked = len({source.rows for source in sources}) > 1
    if stacked:
        sources = [arranged(node.name, source, np.arange(source.size)[None]) for source in sources]
    operation: Operation = Concat(node.name, tuple(sources), sources[0].rows, sum(source.width for source in sources))
    parts, start = [], 0
    for view, source in zip(views, sources, strict=True):
        parts.append(view.index // source.width * operation.width + start + view.index % source.width)
        start += source.width
    if stacked and not operation.size % (width := max(views, key=lambda view: view.of.rows).of.width):
        operation = arranged(node.name, operation, np.arange(operation.size).reshape(-1, width))  # time stays in rows
    return View(operation, arrange(parts), views[0].batch)


def scatter(node: Node) -> list[Value]:
    """ScatterND and ScatterElements, which torch writes for an assignment to a slice."""
    data, updates = node.operand(0), node.operand(2)
    if isinstance(node.inputs[1], View):
        return [scatter_by_features(node)]
    node.require(reduction="none")
    where = _elements(node) if node.kind == "ScatterElements" else tuple(np.moveaxis(node.constant(1), -1, 0))

    def written(parts: Sequence[Array]) -> Array:
        result = np.array(parts[0])
        result[where] = parts[1]
        return result

    if isinstance(data, View) and isinstance(updates, View):
        return [replace(joined(node, [data, updates], written), dtype=node.dtype)]
    view = data if isinstance(data, View) else node.view(2)
    index = written([one.index if isinstance(one, View) else np.full(one.shape, -1) for one in (data, updates)])
    values = written(
        [np.zeros(one.index.shape) if isinstance(one, View) else one.astype(float) for one in (data, updates)]
    )
    return [_with_constants(node, view, index, values)]


def _with_constants(node: Node, view: View, index: Array, values: Array) -> View:
    result = with_zeros(node, view, index)
    if not values.any():
        return result
    return pointwise(node, lambda x, free, value: free.where(value, x), result, index < 0, values, dtype=view.dtype)


def pad(node: Node) -> list[Value]:
    view, mode = node.view(rounded=True), node.attributes.get("mode", "constant")
    widths = np.zeros((view.index.ndim, 2), np.int64)
    widths[node.constant(3, range(view.index.ndim))] = node.constant(1).reshape(2, -1).T
    kept = view.index[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)]
    if mode != "constant":
        return [replace(view, index=np.pad(kept, widths.clip(0), mode))]
    index, value = np.pad(kept + 1, widths.clip(0)) - 1, node.constant(2, 0)
    return [_with_constants(node, node.view() if value.any() else view, index, np.where(index < 0, value, 0))]


def resize(node: Node) -> list[Value]:
    """Each axis is interpolated on its own, so ONNX's own node shows its weights on an identity matrix."""
    view = node.view()
    node.require(axes=None, keep_aspect_ratio_policy="stretch")
    if node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise node.refuse("crops")
    by_size = node.has(3) and node.constant(3).size > 0
    for axis, (size, target) in enumerate(zip(view.index.shape, node.constant(2 + by_size), strict=True)):
        if target != (size if by_size else 1):
            wanted = np.array([size if by_size else 1, target], target.dtype)
            weight = node.evaluate({0: np.eye(size, dtype=np.float32), 2 + by_size: wanted})[0].T
            index = np.moveaxis(view.index, axis, -1)
            if (weight.max(1) == 1).all() and np.count_nonzero(weight) == len(weight):
                view = replace(view, index=index[..., weight.argmax(1)])
            else:
                view = linear(node, replace(view, index=index), weight, None)
            view = replace(view, index=np.moveaxis(view.index, -1, axis))
    return [view]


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
