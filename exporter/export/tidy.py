"""Finish an exported graph: fewer nodes, and nothing that depends on the machine or the user's folders."""

import onnx_ir as ir
from onnx_ir.passes import common

SHAPE_ONLY = ("Slice", "Expand", "Reshape", "Unsqueeze", "Squeeze", "Cast", "Identity", "Tile", "Gather")


def tidy(model: ir.Model) -> None:
    for node in model.graph:
        if node.op_type in ("LSTM", "GRU") and all(map(_is_zero, node.inputs[5:])):
            node.resize_inputs(4)  # zero is the default state, and needs no batch size
        elif node.op_type == "Sub":
            _as_log_softmax(model.graph, node)
    _unshare_weights(model.graph)
    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    features = model.graph.inputs[0]
    assert features.shape is not None
    symbol = str(features.shape[0])
    for value in [features, *model.graph.initializers.values(), *(out for node in model.graph for out in node.outputs)]:
        value.metadata_props.clear()
        if value.shape is not None:
            names = [size if isinstance(size, int) else {symbol: "batch"}.get(str(size)) for size in value.shape]
            value.shape = ir.Shape(names)


def _as_log_softmax(graph: ir.Graph, node: ir.Node) -> None:
    """torch's distributions normalise their logits as x - logsumexp(x)."""
    logits, total = node.inputs
    reduction = total.producer() if total else None
    if reduction is None or reduction.op_type != "ReduceLogSumExp" or reduction.inputs[0] is not logits:
        return
    axes = [ir.convenience.get_const_tensor(value) for value in reduction.inputs[1:] if value]
    if reduction.attributes.get_int("keepdims", 1) and axes and axes[0] is not None and axes[0].size == 1:
        softmax = ir.node("LogSoftmax", [logits], {"axis": axes[0].numpy().item()}, name=node.name)
        ir.convenience.replace_nodes_and_values(graph, node, [node], [softmax], node.outputs, softmax.outputs)


def _unshare_weights(graph: ir.Graph) -> None:
    """Give each use of an INT8 weight its own DequantizeLinear, integers and zero point.

    The exporter merges equal constants. On a CPU without VNNI, ONNX Runtime rewrites these for each node that reads
    them, and fails on the second reader.
    """
    for node in list(graph):
        if node.op_type != "DequantizeLinear" or not all(value.is_initializer() for value in node.inputs if value):
            continue
        weight = node.outputs[0]
        for index, use in enumerate(weight.uses()):
            name = f"{weight.name}_{index}"
            copies = [
                ir.val(f"{name}_{part}", value.dtype, value.shape, const_value=ir.tensor(value.const_value.numpy()))
                for part, value in zip(("integers", "scale", "zero_point"), node.inputs, strict=False)
                if value is not None and value.const_value is not None
            ]
            for copy in copies:
                graph.register_initializer(copy)
            output = ir.val(name, weight.dtype, weight.shape)
            graph.insert_before(node, ir.node(node.op_type, copies, node.attributes, outputs=[output], name=name))
            use.node.replace_input_with(use.idx, output)


def _is_zero(value: ir.Value | None) -> bool:
    if value is None:
        return True
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return not constant.numpy().any()
    node = value.producer()
    if node is not None and node.op_type == "ConstantOfShape":
        return "value" not in node.attributes or not node.attributes["value"].as_tensor().numpy().any()
    return node is not None and node.op_type in SHAPE_ONLY and _is_zero(node.inputs[0])
