"""Walk an ONNX graph at one batch size, and collect the operations that its output needs."""

import math
from collections.abc import Callable
from graphlib import TopologicalSorter

import numpy as np
import onnx

from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Input, Operation
from sparsegate.engines.lowering import layers, pointwise, shapes
from sparsegate.engines.lowering.activations import Curves
from sparsegate.engines.lowering.layout import MIXES_SAMPLES, arranged, positions
from sparsegate.engines.lowering.node import Node, Value, Values, View
from sparsegate.engines.lowering.recurrent import recurrent
from sparsegate.engines.signature import fed_inputs

OLDEST_OPSET = 13  # before it, Softmax and Squeeze meant something else

RULES: dict[str, Callable[[Node], list[Value]]] = {
    **dict.fromkeys(shapes.MOVES, shapes.move),
    **dict.fromkeys(("Shape", "Size"), shapes.shape),
    **dict.fromkeys(("Cast", "Dropout"), shapes.unchanged),
    "Concat": shapes.concat,
    "Pad": shapes.pad,
    "QuantizeLinear": shapes.quantize,
    "DequantizeLinear": shapes.dequantize,
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), pointwise.arithmetic),
    **dict.fromkeys(("Clip", "Max", "Min"), pointwise.clip),
    "PRelu": pointwise.prelu,
    "InstanceNormalization": pointwise.instance_norm,
    "Neg": pointwise.negate,
    "BatchNormalization": pointwise.batch_norm,
    "LayerNormalization": pointwise.layer_norm,
    **dict.fromkeys(("Softmax", "LogSoftmax"), pointwise.softmax),
    **dict.fromkeys(("Gemm", "MatMul"), layers.matmul),
    "Conv": layers.conv,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), layers.pool),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax"), layers.reduce),
    **dict.fromkeys(("LSTM", "GRU"), recurrent),
}


def convert(proto: onnx.ModelProto, shape: tuple[int, ...], window: int, features_first: bool) -> list[Operation]:
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset < OLDEST_OPSET:
        raise Unsupported(f"the file has opset {opset}. Export it with opset {OLDEST_OPSET} or later")
    batch, name = shape[0], fed_inputs(proto)[0].name
    sample = Input(name, (), window, math.prod(shape[1:]) // window)
    index = np.arange(batch * sample.size).reshape(batch, window, -1)
    values: Values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    values |= {"": None, name: View(sample, (index.swapaxes(1, 2) if features_first else index).reshape(shape), batch)}
    curves = Curves(opset)
    for node in proto.graph.node:
        error = Node(node, [], opset).refuse("has a further output in use, which the native engines do not give")
        results: list[Value] = []
        try:
            results = _lower(node, values, curves, opset)
        except Unsupported as refusal:
            error = refusal
        values |= {out: results[at] if at < len(results) else error for at, out in enumerate(node.output) if out}
    return in_order(_output(proto.graph.output[0].name, values, opset))


def in_order(output: Operation) -> list[Operation]:
    """All that the output depends on, sources first."""
    sources: dict[Operation, tuple[Operation, ...]] = {}
    waiting = [output]
    while waiting:
        if (operation := waiting.pop()) not in sources:
            sources[operation] = operation.sources
            waiting.extend(operation.sources)
    return list(TopologicalSorter(sources).static_order())


def _lower(proto: onnx.NodeProto, values: Values, curves: Curves, opset: int) -> list[Value]:
    inputs = [values[name] for name in proto.input]
    if proto.domain not in ("", "ai.onnx") or "Random" in proto.op_type or any(a.g.node for a in proto.attribute):
        raise Node(proto, [], opset).refuse("is not an operation that the native engines run")
    varies = any(isinstance(value, View | Unsupported) for value in inputs)
    if varies and (match := curves.match(proto, values)):
        node = _node(proto, [values[match[0]]], opset)
        return [pointwise.activate(node, node.view(), match[1])]
    node = _node(proto, inputs, opset)
    if not varies and node.kind != "DequantizeLinear":
        return [*node.evaluate()]
    if node.kind not in RULES:
        raise node.refuse("is not an operation that the native engines run")
    return RULES[node.kind](node)


def _node(proto: onnx.NodeProto, inputs: list[Value | Unsupported], opset: int) -> Node:
    values = []
    for value in inputs:
        if isinstance(value, Unsupported):
            raise value
        values.append(value)
    return Node(proto, values, opset)


def _output(name: str, values: Values, opset: int) -> Operation:
    node = _node(onnx.helper.make_node("output", [], [name]), [values[name]], opset)
    view = node.view()
    if view.index.shape[:1] != (view.batch,):
        raise node.refuse(MIXES_SAMPLES)
    return arranged(name, view.of, positions(node, view.index.reshape(view.batch, 1, -1), view.of))
