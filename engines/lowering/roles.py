"""What the rest of the file asks of each node."""

from collections.abc import Collection

import onnx

LAYERS = ("Gemm", "MatMul", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN")
STEPS = ("Floor", "Ceil", "Round", "Mod", "Sign", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")


def exact_values(graph: onnx.GraphProto) -> set[str]:
    """Those on the way from the features to a step, such as `(minute / 41).long()`, which one last bit can tip.

    After a linear layer the last bits differ from torch's anyway.
    """
    mixed: set[str] = set()
    for node in graph.node:
        if node.op_type in LAYERS or (node.op_type != "Shape" and mixed.intersection(node.input)):
            mixed.update(node.output)
    exact: set[str] = set()
    for node in reversed(graph.node):
        to_integer = node.op_type == "Cast" and onnx.helper.get_node_attr_value(node, "to") not in FLOATS
        if node.op_type != "Shape" and (node.op_type in STEPS or to_integer or exact.intersection(node.output)):
            exact.update(set(node.input) - mixed)
    return exact


def final_values(graph: onnx.GraphProto) -> Collection[str]:
    """The output, under all its shapes."""
    final = {graph.output[0].name}
    for node in reversed(graph.node):
        if node.op_type in RESHAPES and node.output[0] in final:
            final.add(node.input[0])
    return final
