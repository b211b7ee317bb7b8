"""Seeded MLPs in a release's form, written straight to ONNX: float ends, and calibrated INT8 between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from sparsegate.engines.engine import Floats
from sparsegate.engines.graph import Activation
from sparsegate.engines.reference import activate

ACTIVATIONS = {"relu": "Relu", "gelu": "Gelu", "tanh": "Tanh"}
CALIBRATION_SAMPLES = 128
CLIPPED_SHARE = 1e-4  # of a layer's inputs


def write_mlp(path: Path, widths: Sequence[int], activation: str, two_four: bool, inputs: Floats) -> Path:
    """Each unit is standardized on `inputs`, as a folded BatchNorm would, so a ReLU zeroes half of its outputs."""
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    constants: list[onnx.TensorProto] = []

    def node(kind: str, *sources: str | NDArray[Any], **attributes: Any) -> str:
        names = []
        for source in sources:
            if not isinstance(source, str):
                constants.append(numpy_helper.from_array(source, f"constant_{len(constants)}"))
            names.append(source if isinstance(source, str) else constants[-1].name)
        name = f"{kind.lower()}_{len(nodes)}"
        nodes.append(helper.make_node(kind, names, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    value, x = "features", inputs[:: max(1, len(inputs) // CALIBRATION_SAMPLES)]
    for number, width in enumerate(widths[1:], 1):
        last, hidden = number == len(widths) - 1, 1 < number < len(widths) - 1
        weight = rng.standard_normal((width, x.shape[1]), np.float32)
        if hidden and two_four:
            groups = weight.reshape(-1, 4)
            np.put_along_axis(groups, np.abs(groups).argsort(1)[:, :2], 0, 1)
        sums = x @ weight.T
        mean, deviation = sums.mean(0), sums.std(0) + np.float32(1e-6)
        weight, bias = weight / deviation[:, None], -mean / deviation
        if hidden:
            step, zero = np.array(np.quantile(abs(x), 1 - CLIPPED_SHARE) / 127, np.float32), np.array(0, np.int8)
            scale = abs(weight).max(1) / np.float32(127)
            integers = np.rint(weight / scale[:, None]).astype(np.int8)
            value = node("DequantizeLinear", node("QuantizeLinear", value, step, zero), step, zero)
            stored = node("DequantizeLinear", integers, scale, np.zeros(width, np.int8), axis=0)
            value = node("Add", node("Gemm", value, stored, transB=1), bias)
        else:
            value = node("Gemm", value, weight, bias, transB=1)
        if not last:
            value, x = node(ACTIVATIONS[activation], value), activate(Activation(activation), (sums - mean) / deviation)

    nodes[-1].output[0] = "outputs"
    source, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
        for name, width in (("features", widths[0]), ("outputs", widths[-1]))
    )
    graph = helper.make_graph(nodes, "mlp", [source], [result], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)
    return path
