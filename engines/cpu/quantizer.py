"""Turn a row of floats into the bytes that an INT8 layer multiplies."""

from enum import Enum

from sparsegate.engines.cpu.isa import PORTABLE, Isa
from sparsegate.engines.cpu.vector import Value, Variable, each_vector

SPAN = 32  # inputs quantized at once. A row of bytes is padded to a multiple, with the code for zero


class Coding(Enum):
    """How quantized inputs are stored. The byte multipliers want one unsigned operand."""

    UNSIGNED = "unsigned"  # the inputs are known not to be negative
    SHIFTED = "shifted"  # plus 128, which each sum takes back by its weights' total
    MAGNITUDE = "magnitude"  # magnitudes, followed by masks that are -1 for the negative inputs
    SIGNED = "signed"  # as they are, for weights that are stored as magnitudes


def quantize(
    layer: dict[str, Value], coding: Coding, x: Value, codes: Value, signs: Value | None = None, isa: Isa = PORTABLE
) -> Value:
    """Follow ONNX's QuantizeLinear to the bit. Returns nonzero if a NaN was met, which no byte can stand for."""
    met_nan = Variable(layer["inputs"].like(0))

    def store(index: Value, values: Value) -> None:
        scaled = values * layer["multiplier"].at(index * 4).load(values.type) / layer["input_scale"]
        halves = scaled.pick(range(SPAN // 2)).is_nan() | scaled.pick(range(SPAN // 2, SPAN)).is_nan()
        met_nan.value |= halves.bits()
        quantized = isa.to_bytes(scaled, 0 if coding is Coding.UNSIGNED else -128)
        if coding is Coding.MAGNITUDE and signs:
            signs.at(index).store(quantized >> 7)
            quantized = abs(quantized)
        codes.at(index).store(quantized ^ -128 if coding is Coding.SHIFTED else quantized)

    each_vector(x, layer["inputs"], SPAN, store)
    return met_nan.value
