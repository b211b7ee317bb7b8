"""Check the 2:4 pattern where it counts: on the exported weights, along the axis that each operator sums over."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from sparsegate.exporter.errors import BrokenPattern
from sparsegate.parity.records import LayerRecord


def check_two_four(path: Path, layers: Sequence[LayerRecord]) -> None:
    """Raise unless the file has 2:4 weights for every layer that is recorded as 2:4.

    The export renames, splits and stacks weights, so layers are matched by the shape of a row and their count of rows.
    """
    rows: Counter[tuple[int, int]] = Counter()
    for node in ir.load(path).graph:
        for weight in filter(is_two_four, weights_of(node)):
            rows[weight.shape[1], math.prod(weight.shape[2:])] += len(weight)
    claimed = [layer for layer in layers if layer.pattern == "2:4"]
    for layer in claimed:
        key = layer.shape[1], math.prod(layer.shape[2:])
        rows[key] -= layer.shape[0]
        if rows[key] < 0:
            alike = " or ".join(other.name for other in claimed if tuple(other.shape[1:]) == tuple(layer.shape[1:]))
            raise BrokenPattern(f"{path}: {alike} is recorded as 2:4, but not exported so along its {key[0]} inputs")


def is_two_four(weight: NDArray[Any]) -> bool:
    groups = np.add.reduceat(weight != 0, np.arange(0, weight.shape[1], 4), axis=1, dtype=np.uint8)
    return bool(groups.max() <= 2)


def weights_of(node: ir.Node) -> Iterator[NDArray[Any]]:
    """Each constant weight as (outputs, inputs, *kernel)."""
    first, second, third = map(_constant, [*node.inputs, None, None, None][:3])
    match node.op_type:
        case "Conv" if second is not None:
            yield second
        case "Gemm" if second is not None:
            yield second if node.attributes.get_int("transB") else second.T
        case "MatMul" if second is not None and second.ndim == 2:
            yield second.T
        case "MatMul" if first is not None and first.ndim == 2:
            yield first
        case "LSTM" | "GRU":
            yield from (direction for stack in (second, third) if stack is not None for direction in stack)


def _constant(value: ir.Value | None) -> NDArray[Any] | None:
    """INT8 weights are symmetric, so their integers have the float weights' zeros."""
    if value is None or (node := value.producer()) is None:
        return None if value is None or value.const_value is None else value.const_value.numpy()
    weight = _constant(node.inputs[0]) if node.op_type in ("DequantizeLinear", "Transpose") else None
    if weight is not None and node.op_type == "Transpose":
        return weight.transpose(node.attributes.get_ints("perm"))
    return weight
