"""Turn a row of floats into the bytes that an INT8 layer multiplies."""

from enum import Enum

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import Index, Value, Variable
from sparsegate.engines.cpu.isa import Isa

SEGMENT = 32  # inputs quantized at once. A row of bytes is padded to a multiple, with the code for zero


class Coding(Enum):
    """How quantized inputs are stored. The byte multipliers want one unsigned operand."""

    UNSIGNED = "unsigned"  # the inputs are known not to be negative
    SHIFTED = "shifted"  # plus 128, which each sum takes back by its weights' total
    MAGNITUDE = "magnitude"  # magnitudes, followed by masks that are -1 for the negative inputs
    SIGNED = "signed"  # as they are, for weights that are stored as magnitudes


def quantize(
    isa: Isa, coding: Coding, count: Index, multiplier: Value, scale: Value, x: Value, codes: Value, masks: Index = 0
) -> Value:
    """Follow ONNX's QuantizeLinear to the bit. Gives nonzero if a NaN was met, which no byte can stand for.

    The masks of Coding.MAGNITUDE go `masks` bytes after the codes.
    """
    met_nan = Variable(0)
    for index, values, _ in ir.vectors(x, count, SEGMENT):
        scaled = values * multiplier.at(index * 4).load(values.type) / scale
        halves = scaled.shuffle(range(SEGMENT // 2)).is_nan() | scaled.shuffle(range(SEGMENT // 2, SEGMENT)).is_nan()
        met_nan.value |= halves.bits()
        quantized = isa.to_bytes(scaled, 0 if coding is Coding.UNSIGNED else -128)
        if coding is Coding.MAGNITUDE:
            codes.at(index + masks).store(quantized >> 7)
            quantized = abs(quantized)
        codes.at(index).store(quantized ^ -128 if coding is Coding.SHIFTED else quantized)
    return met_nan.value
