"""Which 2:4 layers of an exported file TensorRT can run sparse on Ampere, whose sparse INT8 kernels write only INT8.

Such a kernel can add a bias and apply an activation. Whatever else lies before the next quantizer needs floats.
"""

from pathlib import Path

import onnx_ir as ir

from sparsegate.exporter.export.pattern import is_two_four, weights_of

ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "Clip", "Tanh", "Sigmoid", "Gelu", "Elu", "Selu", "Softplus", "HardSwish", "Mish"}
)
VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
NAMES = {"Gemm": "a float layer", "MatMul": "a float product", "Conv": "a float layer", "Mul": "a multiplier"}


def obstacles(path: Path) -> dict[str, str]:
    """For each node with 2:4 weights, why it will run dense, or "" where it can run sparse."""
    return {
        str(node.name): _obstacle(node)
        for node in ir.load(path).graph
        if any(weight.shape[1] >= 4 and is_two_four(weight) for weight in weights_of(node))
    }


def dense_on_ampere(path: Path) -> list[str]:
    """The verdict's note, if any 2:4 layer will run dense."""
    found = obstacles(path)
    dense = [f"{name} {why}" for name, why in found.items() if why]
    summary = f"On Ampere, TensorRT will run {len(dense)} of the {len(found)} 2:4 layers dense"
    return [f"{summary}, since its sparse kernels there read and write INT8: {'; '.join(dense)}."] if dense else []


def _obstacle(node: ir.Node) -> str:
    if any(_kind_of(operand) != "DequantizeLinear" for operand in node.inputs[:2]):
        return "is not INT8"
    value = _viewed(node.outputs[0])
    if _kinds_reading(value) == ["Add"] and any(map(_is_constant, (add := _readers(value)[0]).inputs)):
        value = _viewed(add.outputs[0])
    value = _viewed(_activated(value))
    if value.is_graph_output():
        return "gives the outputs"
    reader, *others = _readers(value)
    if others:
        return "feeds several operations"
    if reader.op_type == "Add":
        return "feeds an addition"
    return "" if reader.op_type == "QuantizeLinear" else f"feeds {NAMES.get(reader.op_type, reader.op_type)}"


def _activated(value: ir.Value) -> ir.Value:
    kinds, readers = _kinds_reading(value), _readers(value)
    if len(kinds) == 1 and kinds[0] in ACTIVATIONS:
        return readers[0].outputs[0]
    if kinds == ["Mul", "Sigmoid"] and _readers(readers[1].outputs[0]) == readers[:1]:  # SiLU
        return readers[0].outputs[0]
    return value


def _viewed(value: ir.Value) -> ir.Value:
    kinds = _kinds_reading(value)
    return _viewed(_readers(value)[0].outputs[0]) if len(kinds) == 1 and kinds[0] in VIEWS else value


def _readers(value: ir.Value) -> list[ir.Node]:
    return sorted((node for node in value.consumers() if node.op_type != "Shape"), key=lambda node: node.op_type)


def _kinds_reading(value: ir.Value) -> list[str]:
    return [node.op_type for node in _readers(value)]


def _kind_of(value: ir.Value | None) -> str:
    return node.op_type if value and (node := value.producer()) else ""


def _is_constant(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None
