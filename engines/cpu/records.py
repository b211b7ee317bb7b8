"""The records that tell compiled code about a model, and how a layer's routine is called.

No routine knows a width or a weight until it reads them here, so one compilation serves every model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from sparsegate.engines.cpu.compiler import Emit
from sparsegate.engines.cpu.vector import F32, I64, POINTER, Value, when

ADDRESS = np.uint64

LAYER = np.dtype(
    [
        ("one", ADDRESS),  # the routine for a single row
        ("many", ADDRESS),
        ("activate", ADDRESS),  # a routine to run over the outputs, or 0 where `slope` does the work
        ("one_weights", ADDRESS),
        ("many_weights", ADDRESS),
        ("multiplier", ADDRESS),  # float32 for each input
        ("span_limits", ADDRESS),  # as spans.limits gives them
        ("weight_totals", ADDRESS),  # int32 for each output. Of its negative weights alone, for Coding.SIGNED
        ("scale", ADDRESS),  # float32 for each output
        ("bias", ADDRESS),
        ("inputs", np.int64),
        ("outputs", np.int64),
        ("column_bytes", np.int64),  # between one input's weights and the next, where they are stored that way
        ("input_scale", np.float32),
        ("slope", np.float32),  # of the outputs below zero: 0 for ReLU, and at most 1
        ("alpha", np.float32),
    ],
    align=True,
)


def read(address: Value, layout: np.dtype[np.void]) -> dict[str, Value]:
    """Load every field of a record. LLVM drops the loads that nothing uses."""
    kinds = {"u": POINTER, "i": I64, "f": F32}
    fields: Any = layout.fields
    return {name: address.at(field[1]).load(kinds[field[0].kind]) for name, field in fields.items()}


def pointer(address: Value) -> Value:
    return address.convert("inttoptr", POINTER)


@dataclass(frozen=True)
class Rows:
    """The arguments of a layer's routine. Strides are in bytes."""

    layer: dict[str, Value]
    x: Value
    x_stride: Value
    out: Value
    out_stride: Value
    count: Value
    scratch: Value

    def input(self, row: Value) -> Value:
        return self.x.at(row * self.x_stride)

    def output(self, row: Value) -> Value:
        return self.out.at(row * self.out_stride)

    def finish(self, row: Value, first: Value, sums: Value) -> None:
        """Turn the sums of the outputs from `first` on into floats, and store them."""
        layer, place = self.layer, first * 4
        if sums.element != F32:
            sums = sums.convert("sitofp", F32)
            sums = sums * layer["scale"].at(place).load(sums.type)
        self.output(row).at(place).store_first(layer["outputs"] - first, self.rectified(first, sums))

    def rectified(self, first: Value, sums: Value) -> Value:
        """Add the bias, and apply the activations that cost next to nothing."""
        values = sums + self.layer["bias"].at(first * 4).load(sums.type)
        return values.at_least(values.times_plus(self.layer["slope"], 0))


def over_rows(body: Callable[[Rows], Value | None]) -> Emit:
    """Give `body` the signature that every layer routine has. It may return whether it met a NaN."""

    def emit(
        layer: Value, x: Value, x_stride: Value, out: Value, out_stride: Value, count: Value, scratch: Value
    ) -> Value | None:
        fields = read(pointer(layer), LAYER)
        return body(Rows(fields, pointer(x), x_stride, pointer(out), out_stride, count, pointer(scratch)))

    return emit


def emit_layer(
    layer: Value, x: Value, x_stride: Value, out: Value, out_stride: Value, count: Value, scratch: Value
) -> Value:
    fields = read(pointer(layer), LAYER)
    multiply = count.equals(1).choose(fields["one"], fields["many"])
    met_nan = multiply.invoke(layer, x, x_stride, out, out_stride, count, scratch)
    with when(fields["activate"].convert("ptrtoint", I64).differs(0)):
        fields["activate"].invoke(layer, out, out_stride, out, out_stride, count, scratch)
    return met_nan


def _apply_layer(
    context: Any, layer: Any, x: Any, x_stride: Any, out: Any, out_stride: Any, count: Any, scratch: Any
) -> Any:
    """From Numba code, apply a packed layer to `count` rows. Nonzero means that a NaN reached its quantizer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_layer(*(Value(builder, argument) for argument in arguments)).raw

    return numba.int64(*[numba.int64] * 7), generate


apply_layer = intrinsic(_apply_layer)
