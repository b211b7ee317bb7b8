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
LIBRARY_PRODUCT = re.compile(r"gemm|gemv|mma|conv|correlation|fprop|cudnn", re.IGNORECASE)
# A generated kernel is named for its operations: Fc and MulSum are matrix products, and Corr is a convolution.
GENERATED_PRODUCT = re.compile(r"__myl_[A-Za-z]*(MulSum|Fc|Corr)")
PRECISIONS = {"int8": "int8", "fp16": "fp16", "half": "fp16", "fp32": "fp32", "float": "fp32"}

Inspected = Mapping[str, Any]  # one entry of the inspector's "Layers"


def sparsity_lines(log: str) -> list[str]:
    return re.findall(r"\(Sparsity\) (.*)", log)


def weighted_nodes(model: Path) -> list[str]:
    import onnx

    return [node.name or node.output[0] for node in onnx.load(model).graph.node if node.op_type in WEIGHTED]


def layer_runs(
    nodes: Sequence[str], listings: Mapping[int, Sequence[Any]], log: Sequence[str], tf32: bool = False
) -> list[LayerRun]:
    """One record for each node and batch size, since TensorRT chooses anew in each profile.

    `listings` has what the inspector gave for each batch size, in the order of the profiles.
    """
    # The log does not say which profile a choice belongs to. It decides only when nothing was chosen in any.
    chosen = [int(count) for line in log for count in re.findall(r"^Chose (\d+) layer", line)]
    none_chosen = bool(chosen) and not any(chosen)
    profiles = {size: _of_profile(listing, number) for number, (size, listing) in enumerate(listings.items())}
    return [
        _layer_run(f"{node} (batch {size})", _products(node, layers), none_chosen, tf32)
        for node in nodes
        for size, layers in profiles.items()
    ]


def _of_profile(listing: Sequence[Any], number: int) -> list[Inspected]:
    """A listing may hold every profile's layers. Those after the first have "[profile N]" in a name of their own or of
    a tensor, or else were generated together with a layer that has."""

    def group(layer: Inspected) -> str:
        return str(re.sub(r".*(_myl\d+)_\d+$", r"\1", layer.get("Name", "")))

    layers = [layer for layer in listing if isinstance(layer, Mapping)]
    tags = {group(layer): int(tag) for layer in layers for tag in re.findall(r"\[profile (\d+)\]", str(layer))}
    return [layer for layer in layers if not tags or tags.get(group(layer), 0) == number]


def _products(node: str, layers: Sequence[Inspected]) -> list[Inspected]:
    """The layers that do the node's multiplication, and not the copies and casts that also carry its name."""
    own = [
        layer
        for layer in layers
        if f"[ONNX Layer: {node}]" in layer.get("Metadata", "")
        or node in re.sub(r" \[profile \d+\]", "", layer.get("Name", "")).split(" + ")
    ]
    # A later kernel may finish this node's result and go on to the next node's product, so only the first counts.
    generated = [layer for layer in own if GENERATED_PRODUCT.match(layer.get("Name", ""))][:1]
    return [
        layer for layer in own if LIBRARY_PRODUCT.search(f"{layer.get('LayerType', '')} {layer.get('TacticName', '')}")
    ] or generated


def _layer_run(name: str, layers: Sequence[Inspected], none_chosen: bool, tf32: bool) -> LayerRun:
    tactics = ", ".join(sorted({layer["TacticName"] for layer in layers if layer.get("TacticName")}))
    named = bool(LIBRARY_PRODUCT.search(tactics)) or "MulSum" in tactics  # otherwise it is chosen at load
    sparse = "yes" if SPARSE_TACTIC.search(tactics) else "no" if named or (layers and none_chosen) else "unknown"
    precisions = {_precision(layer) for layer in layers}
    precision = precisions.pop() if len(precisions) == 1 else "unknown"
    if precision == "fp32" and tf32:
        precision = "tf32" if "tf32" in tactics.lower() else "fp32" if named else "fp32 or tf32"
    return LayerRun(name, precision, sparse, tactics or ", ".join(layer.get("Name", "") for layer in layers))


def _precision(layer: Inspected) -> str:
    """The type of the layer's first input. TensorRT 11 split the key "Format/Datatype" in two."""
    first = (layer.get("Inputs") or [{}])[0]
    words = re.findall(r"\w+", " ".join(str(value) for key, value in first.items() if "datatype" in key.lower()))
    return next((PRECISIONS[word.lower()] for word in words if word.lower() in PRECISIONS), "unknown")
