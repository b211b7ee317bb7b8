"""Walk an ONNX graph at one batch size, and collect the operations that its output needs."""

import math
from collections.abc import Callable
from dataclasses import replace
from graphlib import TopologicalSorter

import numpy as np
import onnx

from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Input, Operation
from sparsegate.engines.lowering import arithmetic, layers, lookups, products, reductions, roles, shapes
from sparsegate.engines.lowering.activations import Curves
from sparsegate.engines.lowering.layout import MIXES_SAMPLES, arranged, positions
from sparsegate.engines.lowering.node import Node, Value, Values, View
from sparsegate.engines.lowering.recurrent import recurrent
from sparsegate.engines.signature import fed_inputs

OLDEST_OPSET = 13  # before it, Softmax and Squeeze meant something else

RULES: dict[str, Callable[[Node], list[Value]]] = {
    **dict.fromkeys(shapes.MOVES, shapes.move),
    **dict.fromkeys(("Shape", "Size"), shapes.shape),
    "Dropout": shapes.dropout,
    "Concat": shapes.concat,
    **dict.fromkeys(("ScatterND", "ScatterElements"), shapes.scatter),
    "Pad": shapes.pad,
    "Resize": shapes.resize,
    "OneHot": lookups.one_hot,
    "QuantizeLinear": shapes.quantize,
    "DequantizeLinear": shapes.dequantize,
    **dict.fromkeys(arithmetic.FORMULA_NODES, arithmetic.by_formula),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), arithmetic.arithmetic),
    **dict.fromkeys(("Cast", "CastLike"), arithmetic.cast),
    "Clip": arithmetic.clip,
    "IsInf": arithmetic.is_infinite,
    "Neg": arithmetic.negate,
    "Pow": arithmetic.power,
    "PRelu": arithmetic.prelu,
    "Trilu": arithmetic.triangle,
    **dict.fromkeys((*reductions.REDUCTIONS, "ReduceLogSumExp"), reductions.reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), reductions.arg_extreme),
    "TopK": reductions.top_k,
    "CumSum": reductions.running_sum,
    "BatchNormalization": reductions.batch_norm,
    "InstanceNormalization": reductions.instance_norm,
    "LayerNormalization": reductions.layer_norm,
    **dict.fromkeys(("Softmax", "LogSoftmax"), reductions.softmax),
    **dict.fromkeys(("Gemm", "MatMul"), products.matmul),
    "DFT": products.fourier,
    "Einsum": products.einsum,
    "Conv": layers.conv,
    "ConvTranspose": layers.conv_transpose,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), layers.pool),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), recurrent),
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
    curves, exact, final = Curves(opset), roles.exact_values(proto.graph), roles.final_values(proto.graph)
    used = {name for node in proto.graph.node for name in node.input if name} | {*final}
    for node in proto.graph.node:
        outputs = node.output
        bare = Node(node, [], opset, outputs[0] in exact, outputs[0] in final, tuple(out in used for out in outputs))
        error = bare.refuse("has a further output in use, which the native engines do not give")
        results: list[Value] = []
        try:
            results = _lower(bare, values, curves)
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


def _lower(bare: Node, values: Values, curves: Curves) -> list[Value]:
    proto = bare.proto
    inputs = [values[name] for name in proto.input]
    if proto.domain not in ("", "ai.onnx") or "Random" in proto.op_type or any(a.g.node for a in proto.attribute):
        raise bare.refuse("is not an operation that the native engines run")
    if bare.kind == "CastLike" and isinstance(like := inputs[1], View):
        inputs[1] = np.zeros((), like.dtype)
    varies = any(isinstance(value, View | Unsupported) for value in inputs)
    if varies and (match := curves.match(proto, values)):
        node = _with_inputs(bare, [values[match[0]]])
        return [arithmetic.activate(node, node.view(), match[1])]
    node = _with_inputs(bare, inputs)
    if not varies and node.kind != "DequantizeLinear":
        return [*node.evaluate()]
    if node.kind not in RULES:
        raise node.refuse("is not an operation that the native engines run")
    return RULES[node.kind](node)


def _with_inputs(bare: Node, inputs: list[Value | Unsupported]) -> Node:
    values = []
    for value in inputs:
        if isinstance(value, Unsupported):
            raise value
        values.append(value)
    return replace(bare, inputs=values)


def _output(name: str, values: Values, opset: int) -> Operation:
    node = _with_inputs(Node(onnx.helper.make_node("output", [], [name]), [], opset), [values[name]])
    view = node.view()
    if view.index.shape[:1] != (view.batch,):
        raise node.refuse(MIXES_SAMPLES)
    return arranged(name, view.of, positions(node, view.index.reshape(view.batch, 1, -1), view.of))
