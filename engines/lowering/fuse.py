"""Fold scales, shifts and activations into the linear layers beside them."""

from collections import Counter
from dataclasses import replace

import numpy as np

from sparsegate.engines.engine import Floats
from sparsegate.engines.graph import Dense, Operation
from sparsegate.engines.lowering.arithmetic import Activate, Affine
from sparsegate.engines.lowering.convert import in_order

# Folding (x - mean) / deviation cancels in float32 what the model subtracted exactly. With a mean of this many
# deviations the error is 1e-4 of one. Raw prices can lie further out, and then the subtraction stays apart.
LARGEST_FOLDED_SHIFT = 1000.0


def fuse(operations: list[Operation]) -> list[Operation]:
    for rule in (_into_layer_before, _into_affine_before, _into_layer_after):
        uses = Counter(source for operation in operations for source in operation.sources)
        fused: dict[Operation, Operation] = {}
        for operation in operations:
            alone = len(operation.sources) == 1 and uses[operation.source] == 1
            operation.sources = tuple(fused[source] for source in operation.sources)
            fused[operation] = (rule(operation) if alone else None) or operation
        operations = in_order(fused[operations[-1]])
    return operations


def _into_layer_before(operation: Operation) -> Operation | None:
    before = operation.source
    if not isinstance(before, Dense) or before.layer.activation.kind != "identity":
        return None
    layer = before.layer
    if isinstance(operation, Activate):
        return replace(before, layer=replace(layer, activation=operation.activation))
    if not (terms := _per_channel(operation, len(layer.weight))):
        return None
    scale, shift = terms
    layer = replace(layer, bias=layer.bias * scale + shift)
    if (scale == 1).all():
        return replace(before, layer=layer)
    if layer.weight_scale is None:
        return replace(before, layer=replace(layer, weight=layer.weight * scale[:, None]))
    weight = layer.weight * np.sign(scale).astype(np.int8)[:, None]  # the scales stay positive
    weight_scale = layer.weight_scale * np.where(scale == 0, np.float32(1), np.abs(scale))
    return replace(before, layer=replace(layer, weight=weight, weight_scale=weight_scale))


def _into_affine_before(operation: Operation) -> Operation | None:
    before = operation.source
    if not isinstance(operation, Affine) or not isinstance(before, Affine):
        return None
    if np.abs(before.shift * operation.scale).max() > LARGEST_FOLDED_SHIFT:
        return None
    return replace(before, scale=before.scale * operation.scale, shift=before.shift * operation.scale + operation.shift)


def _into_layer_after(operation: Operation) -> Operation | None:
    if not isinstance(operation, Dense) or not (terms := _per_channel(operation.source, operation.channels)):
        return None
    layer = operation.layer
    scale, shift = (np.tile(term, operation.time.taps * operation.across.taps) for term in terms)
    # Padding is zero after the shift, and INT8 rounds after it: neither commutes with it.
    if (shift.any() and (operation.is_padded or layer.is_int8)) or np.abs(shift).max() > LARGEST_FOLDED_SHIFT:
        return None
    if layer.is_int8:
        if (scale <= 0).any():  # kernels count on what follows a ReLU not being negative
            return None
        layer = replace(layer, input_multiplier=scale)
    else:
        bias = layer.bias + layer.weight.astype(np.float64) @ shift
        layer = replace(layer, weight=layer.weight * scale, bias=bias.astype(np.float32))
    return replace(operation, sources=operation.source.sources, layer=layer)


def _per_channel(operation: Operation, channels: int) -> tuple[Floats, Floats] | None:
    """The scale and shift of an affine operation, if they depend on the channel alone."""
    if not isinstance(operation, Affine):
        return None
    scale, shift = operation.scale.reshape(-1, channels), operation.shift.reshape(-1, channels)
    return (scale[0], shift[0]) if (scale == scale[0]).all() and (shift == shift[0]).all() else None
