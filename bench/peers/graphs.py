"""The forms of one model's weights that the stock runtimes are given."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from sparsegate.engines.engine import Floats

CALIBRATION_SAMPLES = 256


def is_quantized(model: Path) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in onnx.load(model).graph.node)


def write_float(model: Path, path: Path) -> Path:
    """The same weights in float32, with no rounding of activations."""
    loaded = ir.load(model)
    for node in loaded.graph:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        stored = [value.const_value.numpy() for value in node.inputs if value and value.const_value is not None]
        if node.op_type == "DequantizeLinear" and len(stored) == len(node.inputs):
            weight, scale, *zero = stored
            axis = node.attributes.get_int("axis", 1) % max(weight.ndim, 1)
            shape = [-1 if index == axis else 1 for index in range(weight.ndim)]
            values = (weight.astype(np.float32) - (zero[0].reshape(shape) if zero else 0)) * scale.reshape(shape)
            constant = ir.val(f"{node.outputs[0].name}.float", const_value=ir.tensor(values.astype(np.float32)))
            loaded.graph.register_initializer(constant)
            node.replace_input_with(0, constant)
        node.op_type = "Identity"
        node.resize_inputs(1)
        node.attributes.clear()
    common.IdentityEliminationPass()(loaded)
    common.RemoveUnusedNodesPass()(loaded)
    ir.save(loaded, path)
    return path


def write_half(float_model: Path, path: Path) -> Path:
    """In fp16 between float32 ends. A strongly typed TensorRT plan takes its types from the graph."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with _quiet():
        half = convert_float_to_float16(onnx.load(float_model), keep_io_types=True, max_finite_val=65504.0)
    OnnxModel.graph_topological_sort(half.graph)
    onnx.save(half, path)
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
