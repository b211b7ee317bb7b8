"""Pick the fastest kernels for one linear layer, pack its weights for them, and call them."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.abi import LIVE_COLUMNS
from sparsegate.engines.cpu.ir import Index, Value, Variable
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels import int8_runs, int8_tiles, live_columns, packing
from sparsegate.engines.cpu.kernels.activations import activate
from sparsegate.engines.cpu.kernels.float_tiles import float_head, float_tiles
from sparsegate.engines.cpu.kernels.quantizer import Coding
from sparsegate.engines.cpu.kernels.rows import LayerShape, Rows
from sparsegate.engines.engine import LayerRun
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Linear

PACKED, INT8_TILES, FLOAT_TILES, FLOAT_HEAD = "packed 2:4 tiles", "int8 tiles", "float tiles", "float head"
MOST_INT8_INPUTS = 2**31 // (128 * 128) - 1  # more could overflow a 32-bit sum
HEAD_OUTPUTS, HEAD_INPUTS = 8, 16  # a float layer with no more outputs and no fewer inputs is a head
SHORTEST_COLUMN = 192  # bytes. Under this, finding the live inputs costs more than skipping the others saves

Place = Callable[[packing.Array], Value]  # adds an array to the library, and points at it


def is_head(linear: Linear) -> bool:
    outputs, inputs = linear.weight.shape
    return not linear.is_int8 and outputs <= HEAD_OUTPUTS and inputs >= HEAD_INPUTS


class PackedLayer:
    """`non_negative` promises that no input is negative, and `often_zero` that many of them are zero as well.

    `part` is what the LayerShape of a part of a layer has besides.
    """

    def __init__(
        self, linear: Linear, isa: Isa, place: Place, non_negative: bool, often_zero: bool, **part: bool
    ) -> None:
        self._part = part
        self.linear, self.isa, self.place = linear, isa if linear.is_int8 else isa.for_floats, place
        self.outputs, self.inputs = map(int, linear.weight.shape)
        _check(linear)
        if linear.is_int8:
            self.kind = PACKED if isa.shuffles and linear.is_two_four else INT8_TILES
        else:
            self.kind = FLOAT_HEAD if is_head(linear) else FLOAT_TILES
        signed = Coding.SHIFTED if not isa.pairs else Coding.SIGNED if self.kind == PACKED else Coding.MAGNITUDE
        self.coding = Coding.UNSIGNED if non_negative else signed
        self.by_columns = non_negative and often_zero and self.outputs * linear.weight.itemsize >= SHORTEST_COLUMN
        self.description = LayerRun(
            linear.name,
            "int8" if linear.is_int8 else "fp32",
            "yes" if self.kind == PACKED else "no",
            f"{isa.name}: {self.kind}" + (f", {LIVE_COLUMNS} at batch 1" if self.by_columns else ""),
        )
        slopes = {"identity": 1, "relu": 0, "leaky_relu": linear.activation.alpha}
        self._slope = slopes.get(linear.activation.kind, math.inf)

    @property
    def weight_bytes(self) -> tuple[int, int]:
        """For one row and for several."""
        return (self._columns if self.by_columns else self._tiles).nbytes, self._tiles.nbytes

    def scratch_bytes(self, rows: int) -> int:
        return max(int8_tiles.scratch_bytes(self.inputs, rows), live_columns.scratch_bytes(self.inputs))

    def apply(
        self, x: Value | None, x_stride: int, out: Value, out_stride: int, scratch: Value, count: Index, single: bool
    ) -> Value:
        """Gives nonzero if the quantizer met a NaN. With no `x`, the codes are in the scratch space already.

        Strides are in floats. `single` says that `count` is often 1, which then gets a kernel of its own.
        """
        layer, met_nan = self._layer(x_stride, out_stride), Variable(0)
        arguments = self.place(self._terms), x or scratch, out, scratch

        def run(rows: Index) -> None:
            if rows == 1 and self.by_columns:
                met_nan.value = _live_columns(
                    self.isa, self.linear.is_int8, layer, self.place(self._columns), *arguments
                )
                return
            common = layer, self.place(self._tiles), *arguments, rows
            if x and self.linear.is_int8:
                met_nan.value = _quantize(self.isa, self.coding, *common)
            if self.linear.is_int8:
                _int8_tiles(self.isa, self.coding, self.kind == PACKED, *common)
            else:
                _float_layer(self.isa, self.kind, 0, *common)

        if single and isinstance(count, Value) and self.kind != FLOAT_HEAD:
            with ir.either(count.equals(1)) as (one, many):
                with one:
                    run(1)
                with many:
                    run(count)
        else:
            run(1 if count == 1 else ir.as_value(count))
        self._activate(out, out_stride, count)
        return met_nan.value

    def apply_to_pointers(self, pointers: Value, taps: int, out: Value, count: Index) -> None:
        """For float tiles: each row is `taps` pointers, to equal shares of its inputs."""
        layer, arrays = self._layer(2 * taps, self.outputs), map(self.place, (self._tiles, self._terms))
        _float_layer(self.isa, self.kind, taps, layer, *arrays, pointers, out, pointers, ir.as_value(count))
        self._activate(out, self.outputs, count)

    def _layer(self, x_stride: int, out_stride: int) -> LayerShape:
        return LayerShape(self.inputs, self.outputs, x_stride, out_stride, min(self._slope, 1), **self._part)

    def _activate(self, out: Value, stride: int, count: Index) -> None:
        if self._slope > 1:
            activate(self.isa.for_floats, self.linear.activation, self.outputs, stride, out, out, ir.as_value(count))

    @cached_property
    def _weight(self) -> packing.Array:
        return self.linear.weight if self.linear.is_int8 else packing.without_subnormals(self.linear.weight)

    @cached_property
    def _columns(self) -> packing.Array:
        return packing.columns(self._weight, self.isa)

    @cached_property
    def _tiles(self) -> packing.Array:
        if self.kind == PACKED:
            return packing.two_four_panels(self._weight, self.isa, self.coding is Coding.SIGNED)
        if self.kind == FLOAT_HEAD:
            return packing.float_rows(self._weight)
        return (packing.dense_panels if self.kind == INT8_TILES else packing.float_panels)(self._weight, self.isa)

    @cached_property
    def _terms(self) -> packing.Array:
        linear, offsets = self.linear, self._layer(0, 0).term_offsets
        terms, size = {"bias": linear.bias.astype(np.float32).tobytes()}, offsets["scale"]
        if linear.input_scale is not None and linear.weight_scale is not None:
            counted = np.minimum(linear.weight, 0) if self.coding is Coding.SIGNED else linear.weight
            multiplier = np.ones(self.inputs) if linear.input_multiplier is None else linear.input_multiplier
            terms |= {
                "scale": (np.float32(linear.input_scale) * linear.weight_scale).astype(np.float32).tobytes(),
                "weight_totals": counted.sum(1, np.int32).tobytes(),
                "multiplier": multiplier.astype(np.float32).tobytes(),
                "input_scale": np.float32(linear.input_scale).tobytes(),
                "limits": int8_runs.limits(linear.weight, self.kind == PACKED).tobytes() if self.isa.pairs else b"",
            }
        block = b""
        for name, content in terms.items():
            block = block.ljust(offsets[name], b"\0") + content
        return np.frombuffer(block.ljust(size, b"\0"), np.uint8)


def _check(linear: Linear) -> None:
    if not linear.weight.size:
        raise Unsupported(f"layer {linear.name} has no weights")
    if linear.is_int8 and linear.weight.shape[1] > MOST_INT8_INPUTS:
        raise Unsupported(f"layer {linear.name} has {linear.weight.shape[1]} inputs, and INT8 takes {MOST_INT8_INPUTS}")
    if linear.is_int8 and linear.weight.min() == -128:
        raise Unsupported(f"layer {linear.name} has a weight of -128: quantize to the symmetric range [-127, 127]")


@ir.kernel
def _live_columns(isa: Isa, int8: bool, *arguments: Any) -> Index:
    return live_columns.live_columns(isa, int8, Rows(*arguments))


@ir.kernel
def _quantize(isa: Isa, coding: Coding, *arguments: Any) -> Value:
    return int8_tiles.quantize_rows(isa, coding, Rows(*arguments))


@ir.kernel
def _int8_tiles(isa: Isa, coding: Coding, packed: bool, *arguments: Any) -> None:
    int8_tiles.int8_tiles(isa, coding, packed, Rows(*arguments))


@ir.kernel
def _float_layer(isa: Isa, kind: str, taps: int, *arguments: Any) -> None:
    if kind == FLOAT_HEAD:
        float_head(Rows(*arguments))
    else:
        float_tiles(isa, taps, Rows(*arguments))
