"""Pick the fastest routines for one layer, and pack its weights for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparsegate.engines.cpu import columns, int8_tiles, packing, spans
from sparsegate.engines.cpu.activations import activate
from sparsegate.engines.cpu.compiler import routine
from sparsegate.engines.cpu.float_layers import HEAD_GROUP, float_head, float_tiles
from sparsegate.engines.cpu.isa import Isa, chosen
from sparsegate.engines.cpu.memory import LINE, Arena
from sparsegate.engines.cpu.quantizer import Coding
from sparsegate.engines.cpu.records import LAYER, Rows, over_rows
from sparsegate.engines.cpu.vector import Value
from sparsegate.engines.engine import LayerRun
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Activation, Linear

PACKED, LIVE_COLUMNS = "packed 2:4 tiles", "live columns"
MOST_INT8_INPUTS = 2**31 // (128 * 128) - 1  # more could overflow a 32-bit sum
HEAD_OUTPUTS, HEAD_INPUTS = 8, 16  # a float layer with no more outputs and no fewer inputs is a head
SHORTEST_COLUMN = 192  # bytes. Under this, finding the live inputs costs more than skipping the others saves


@dataclass(frozen=True)
class Kernel:
    """A routine and the weights that it reads."""

    kind: str
    variant: str
    body: Callable[[Rows], Value | None]
    weights: packing.Array

    def address(self, isa: Isa) -> int:
        return routine(f"{isa.name} {self.kind} {self.variant}", over_rows(self.body))


def check(linear: Linear) -> None:
    if not linear.is_int8:
        return
    if linear.weight.shape[1] > MOST_INT8_INPUTS:
        raise Unsupported(f"layer {linear.name} has {linear.weight.shape[1]} inputs, and INT8 takes {MOST_INT8_INPUTS}")
    if linear.weight.min() == -128:
        raise Unsupported(f"layer {linear.name} has a weight of -128: quantize to the symmetric range [-127, 127]")


def _is_packed(linear: Linear, isa: Isa) -> bool:
    return linear.is_int8 and isa.shuffles and linear.is_two_four


def _coding(linear: Linear, isa: Isa, non_negative: bool) -> Coding:
    if non_negative:
        return Coding.UNSIGNED
    if not isa.pairs:
        return Coding.SHIFTED
    return Coding.SIGNED if _is_packed(linear, isa) else Coding.MAGNITUDE


def kernels(linear: Linear, isa: Isa, coding: Coding, often_zero: bool) -> tuple[Kernel, Kernel]:
    """The kernels for one row and for several."""
    weight, int8 = linear.weight, linear.is_int8
    outputs, inputs = weight.shape
    if int8:
        packed = _is_packed(linear, isa)
        kind = PACKED if packed else "int8 tiles"
        stored = (
            packing.two_four_panels(weight, isa, coding is Coding.SIGNED)
            if packed
            else packing.dense_panels(weight, isa)
        )
        one, many = (
            Kernel(kind, f"{coding.value} {single}", int8_tiles.Int8Tiles(isa, coding, packed, single).emit, stored)
            for single in (True, False)
        )
    else:
        weight = np.where(abs(weight) < np.finfo(np.float32).tiny, np.float32(0), weight)  # subnormals are slow
        if outputs <= HEAD_OUTPUTS and inputs >= HEAD_INPUTS:
            group = min(outputs, HEAD_GROUP)
            head = Kernel("float head", str(group), partial(float_head, group), packing.float_rows(weight))
            return head, head
        stored = packing.float_panels(weight, isa)
        one, many = (
            Kernel("float tiles", str(single), partial(float_tiles, isa, single), stored) for single in (True, False)
        )
    if often_zero and outputs * weight.itemsize >= SHORTEST_COLUMN:
        body = partial(columns.live_columns, isa, int8)
        one = Kernel(LIVE_COLUMNS, weight.dtype.name, body, packing.columns(weight, isa))
    return one, many


class PackedLayer:
    """A layer that `records.apply_layer` can run at `address`, for as long as this object lives.

    `non_negative` promises that no input is negative, and `often_zero` that many of them are zero as well.
    With `spill` the layer may write past its last output, up to a whole cache line, which spares a masked store.
    """

    def __init__(
        self,
        linear: Linear,
        non_negative: bool = False,
        *,
        often_zero: bool = False,
        spill: bool = False,
        isa: Isa | None = None,
        arena: Arena | None = None,
    ) -> None:
        check(linear)
        isa, self._arena = isa or chosen(), arena or Arena()
        self.outputs, self.inputs = linear.weight.shape
        self.coding = _coding(linear, isa, non_negative)
        one, many = kernels(linear, isa, self.coding, non_negative and often_zero)

        record = np.zeros(1, LAYER)
        record["one"], record["many"] = one.address(isa), many.address(isa)
        record["one_weights"] = self._arena.place(one.weights)
        shared = one.weights is many.weights
        record["many_weights"] = record["one_weights"] if shared else self._arena.place(many.weights)
        record["inputs"], record["outputs"] = self.inputs, self.outputs
        record["column_bytes"] = one.weights.strides[0]
        if spill and many.kind != "float head":
            record["outputs"] += -self.outputs % isa.lanes
        record["bias"] = self._place(linear.bias, np.float32)
        if linear.input_scale is not None and linear.weight_scale is not None:
            multiplier = np.ones(self.inputs) if linear.input_multiplier is None else linear.input_multiplier
            record["input_scale"], record["multiplier"] = linear.input_scale, self._place(multiplier, np.float32)
            record["scale"] = self._place(np.float32(linear.input_scale) * linear.weight_scale, np.float32)
            if not non_negative:
                counted = np.minimum(linear.weight, 0) if self.coding is Coding.SIGNED else linear.weight
                record["weight_totals"] = self._place(counted.sum(1, np.int32), np.int32)
            if isa.pairs:
                record["span_limits"] = self._arena.place(spans.limits(linear.weight, many.kind == PACKED))
        kind, alpha = linear.activation.kind, linear.activation.alpha
        slope = {"identity": 1, "relu": 0, "leaky_relu": alpha}.get(kind, math.inf)
        record["slope"], record["alpha"] = min(slope, 1), alpha
        record["activate"] = 0 if slope <= 1 else _activation(kind, isa)
        self.address = self._arena.place(record)

        self.weight_bytes = one.weights.nbytes, many.weights.nbytes  # for one row and for several
        self.description = LayerRun(
            linear.name,
            "int8" if linear.is_int8 else "fp32",
            "yes" if many.kind == PACKED else "no",
            f"{isa.name}: {many.kind}" + ("" if one.kind == many.kind else f", {one.kind} at batch 1"),
        )

    def scratch_bytes(self, rows: int) -> int:
        return max(int8_tiles.scratch_bytes(self.inputs, rows), columns.scratch_bytes(self.inputs))

    def _place(self, values: packing.Array, dtype: type[np.generic]) -> int:
        """With zeros after them, so that whole vectors can be read from any output on."""
        return self._arena.place(np.pad(values.astype(dtype), (0, LINE // 2)))


class PackedActivation:
    """An activation alone, which `records.apply_layer` can run at `address`, in place or not."""

    def __init__(self, activation: Activation, width: int, isa: Isa | None = None) -> None:
        self._record = np.zeros(1, LAYER)
        self._record["one"] = self._record["many"] = _activation(activation.kind, isa or chosen())
        self._record["outputs"], self._record["alpha"] = width, activation.alpha
        self.address = int(self._record.ctypes.data)


def _activation(kind: str, isa: Isa) -> int:
    return routine(f"{isa.name} {kind}", over_rows(partial(activate, kind, isa.lanes)))
