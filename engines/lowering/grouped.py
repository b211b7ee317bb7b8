"""Depthwise and other grouped convolutions, as sums over their own channels alone.

They are linear layers until their neighbours have been folded into them. The sums here are those of such a layer, in
its order and without its zeros.
"""

from dataclasses import replace

import numpy as np

from sparsegate.engines.expression import Constant, Expression, Read, apply
from sparsegate.engines.graph import Dense, Gather, Map, Operation, Reduce, Slide

LANES, LEAST_GAIN = 16, 2
MOST_EXACT_TERMS = 2**24 // (128 * 127)  # products of bytes that a float32 sums without rounding


def without_zeros(op: Dense) -> Operation:
    layer, (outputs, size) = op.layer, op.layer.weight.shape
    ins, outs, terms = op.channels // op.groups, outputs // op.groups, size // op.groups
    useful_lanes = LANES if ins == outs == 1 else min(outs, LANES)
    gain = op.groups * useful_lanes / LANES / (4 if layer.is_int8 and useful_lanes < LANES else 1)
    if gain < LEAST_GAIN or outputs <= LANES // 2 or (layer.is_int8 and terms > MOST_EXACT_TERMS):
        return op

    def by_output(values: np.ndarray) -> Constant:
        return Constant.of(np.tile(values.reshape(1, outputs, -1), (1, op.across.places, 1)).astype(np.float32))

    source, time, across = _padded(op, op.source if layer.input_scale is None else _quantized(op, layer.input_scale))
    firsts = np.arange(outputs) // outs * ins
    index = time.reads()[:, :1, None] * source.width + across.reads()[:, :1] * op.channels + firsts
    offsets = time.reads()[0, :, None, None] * source.width + across.reads()[0, :, None] * op.channels + np.arange(ins)
    weight = layer.weight.reshape(op.groups, outs, -1, op.groups, ins)[range(op.groups), :, :, range(op.groups)]
    products = Read(0, index.reshape(op.rows, -1), offsets.ravel()) * by_output(weight)
    sums = Reduce(op.name, (source,), op.rows, op.width, products, "dot", terms, layer=layer)
    total: Expression = Read.whole(0, op.rows, op.width)
    if layer.input_scale is not None and layer.weight_scale is not None:
        total *= by_output(np.float32(layer.input_scale) * layer.weight_scale)
    total += by_output(layer.bias)
    if layer.activation.kind != "identity":
        total = apply(layer.activation.kind, total, alpha=layer.activation.alpha)
    return Map(op.name, (sums,), op.rows, op.width, total)


def _quantized(op: Dense, step: float) -> Map:
    source, layer = op.source, op.layer
    x: Expression = Read.whole(0, source.rows, source.width)
    if layer.input_multiplier is not None:
        x *= Constant.of(np.resize(layer.input_multiplier[: op.channels], (1, source.width, 1)))
    return Map(op.name, (source,), source.rows, source.width, apply("rint", x / step).max(-128).min(127))


def _padded(op: Dense, source: Operation) -> tuple[Operation, Slide, Slide]:
    """The source with its padding written out, and the slides over that."""
    if not op.is_padded:
        return source, op.time, op.across
    rows, places = (np.arange(slide.reads().min(), slide.reads().max() + 1) for slide in (op.time, op.across))
    columns = (places[:, None] * op.channels + np.arange(op.channels)).ravel()
    inside = ((rows >= 0) & (rows < source.rows))[:, None] & (columns >= 0) & (columns < source.width)
    index = np.where(inside, rows[:, None] * source.width + columns, -1)
    return (
        Gather(op.name, (source,), len(rows), len(columns), index),
        replace(op.time, padding=0),
        replace(op.across, padding=0),
    )
