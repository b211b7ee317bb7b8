"""The forms of one model's weights that the stock runtimes are given."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import numpy_helper

from sparsegate.engines.engine import Floats

CALIBRATION_SAMPLES = 256


def is_quantized(model: Path) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in onnx.load(model).graph.node)


def write_float(model: Path, path: Path) -> Path:
    """The same weights in float32, with no rounding of activations."""
    proto = onnx.load(model)
    graph = proto.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    outputs = {value.name for value in graph.output}
    same_as: dict[str, str] = {}
    kept = []
    for node in graph.node:
        node.input[:] = [same_as.get(name, name) for name in node.input]
        if node.op_type == "DequantizeLinear" and all(name in constants for name in node.input):
            weight, scale, *zero = (numpy_helper.to_array(constants[name]) for name in node.input)
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
            shape = [-1 if index == axis % max(weight.ndim, 1) else 1 for index in range(weight.ndim)]
            values = (weight.astype(np.float32) - (zero[0].reshape(shape) if zero else 0)) * scale.reshape(shape)
            constants[node.output[0]] = numpy_helper.from_array(values.astype(np.float32), node.output[0])
        elif node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            kept.append(node)
        elif node.output[0] in outputs:
            kept.append(onnx.helper.make_node("Identity", node.input[:1], node.output))
        else:
            same_as[node.output[0]] = node.input[0]
    read = {name for node in kept for name in node.input}
    weights = [tensor for name, tensor in constants.items() if name in read]
    rebuilt = onnx.helper.make_graph(kept, graph.name, graph.input, graph.output, weights)
    onnx.save(onnx.helper.make_model(rebuilt, opset_imports=proto.opset_import, ir_version=proto.ir_version), path)
    return path


def write_dynamic(float_model: Path, path: Path) -> Path:
    """ONNX Runtime's dynamic INT8, on every layer that it takes."""
    from onnxruntime.quantization import quantize_dynamic

    with _quiet():
        # Its dynamic convolutions are slower than float ones. Seven-bit weights are as fast, and cannot saturate.
        quantize_dynamic(float_model, path, ["MatMul", "LSTM"], per_channel=True, reduce_range=True)
    return path


def write_static(float_model: Path, inputs: Floats, path: Path) -> Path:
    """Stock static INT8: unsigned activations on every layer, so that integers pass from one layer to the next."""
    from onnxruntime.quantization import QuantType, quantize_static

    name = onnx.load(float_model).graph.input[0].name
    feeds = iter([{name: np.ascontiguousarray(inputs[:: max(1, len(inputs) // CALIBRATION_SAMPLES)])}])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with _quiet():
        quantize_static(
            float_model,
            path,
            reader,
            op_types_to_quantize=["Gemm", "MatMul", "Conv", "Relu"],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
        )
    return path


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantizer gives advice through the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
