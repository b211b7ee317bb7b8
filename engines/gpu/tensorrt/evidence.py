"""What TensorRT really runs for each layer, from its inspector and its log. Without evidence the answer is "unknown".

`HasSparseWeights` is not evidence: it describes the weights, whichever kernel was chosen.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sparsegate.engines.engine import LayerRun

WEIGHTED = ("Gemm", "MatMul", "Conv", "LSTM", "GRU")
SPARSE_TACTIC = re.compile(r"sparse|spmma|sptensor|spgemm", re.IGNORECASE)
PRODUCT_TACTIC = re.compile(r"gemm|gemv|mma|conv|fprop|cudnn", re.IGNORECASE)
PRECISIONS = {"int8": "int8", "fp16": "fp16", "half": "fp16", "fp32": "fp32", "float": "fp32"}

Inspected = Mapping[str, Any]  # one entry of the inspector's "Layers"


def sparsity_lines(log: str) -> list[str]:
    return re.findall(r"\(Sparsity\) (.*)", log)


def weighted_nodes(model: Path) -> list[str]:
    import onnx

    return [node.name or node.output[0] for node in onnx.load(model).graph.node if node.op_type in WEIGHTED]


def layer_runs(nodes: Sequence[str], profiles: Mapping[int, Sequence[Any]], log: Sequence[str]) -> list[LayerRun]:
    """One record for each node and each profile's batch size, since TensorRT chooses anew in each profile."""
    # The log does not say which profile a choice belongs to. It decides only when nothing was chosen in any.
    chosen = [int(count) for line in log for count in re.findall(r"^Chose (\d+) layer", line)]
    none_chosen = bool(chosen) and not any(chosen)
    return [
        _layer_run(f"{node} (batch {size})", _products(node, layers), none_chosen)
        for node in nodes
        for size, layers in profiles.items()
    ]


def _products(node: str, layers: Sequence[Any]) -> list[Inspected]:
    """The layers that do the node's multiplication, and not the copies and casts that also carry its name."""
    return [
        layer
        for layer in layers
        if isinstance(layer, Mapping)
        and (
            f"[ONNX Layer: {node}]" in layer.get("Metadata", "")
            or node in re.sub(r" \[profile \d+\]$", "", layer.get("Name", "")).split(" + ")
        )
        and PRODUCT_TACTIC.search(f"{layer.get('LayerType', '')} {layer.get('TacticName', '')}")
    ]


def _layer_run(name: str, layers: Sequence[Inspected], none_chosen: bool) -> LayerRun:
    tactics = sorted({layer["TacticName"] for layer in layers if layer.get("TacticName")})
    if any(SPARSE_TACTIC.search(tactic) for tactic in tactics):
        sparse = "yes"
    elif any(PRODUCT_TACTIC.search(tactic) for tactic in tactics) or (layers and none_chosen):
        sparse = "no"
    else:
        sparse = "unknown"
    precisions = {_precision(layer) for layer in layers}
    return LayerRun(name, precisions.pop() if len(precisions) == 1 else "unknown", sparse, ", ".join(tactics))


def _precision(layer: Inspected) -> str:
    """The type of the layer's first input. TensorRT 11 split the key "Format/Datatype" in two."""
    first = (layer.get("Inputs") or [{}])[0]
    words = re.findall(r"\w+", " ".join(str(value) for key, value in first.items() if "datatype" in key.lower()))
    return next((PRECISIONS[word.lower()] for word in words if word.lower() in PRECISIONS), "unknown")
