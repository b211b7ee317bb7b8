"""The tests that a sample meets before a model sees it: a tier's proven range, or else that it is finite."""

import numpy as np

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, I1, I32, Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels.packing import Array, padded
from sparsegate.engines.tiers import ProvenRange

LANES = 16  # the same on every instruction set, so that all of them round a row's radius alike


def packed(proven: ProvenRange, most_squares: float | None = None) -> Array:
    """For `contains`: the center, the inverse scale, the bounds, and the largest sum of squares."""
    largest = np.finfo(np.float32).max  # with finite bounds, a row that is inside is finite
    bounds = np.clip([proven.low, proven.high], -largest, largest)
    table = padded(np.vstack([proven.center, proven.inverse_scale, bounds]), 1, LANES)
    with np.errstate(over="ignore"):
        return np.append(table, proven.radius**2 * len(proven.low) if most_squares is None else most_squares).astype(
            np.float32
        )


@ir.kernel
def contains(isa: Isa, features: int, rows: int, features_first: bool, table: Value, x: Value) -> Value:
    """1 if all the rows at `x` are inside. A row's sum has one order, whether it comes alone or in a window."""
    size, inside = round_up(features, LANES) * 4, Variable(1)
    limit = table.at(4 * size).load(F32)

    def start(lanes: int) -> tuple[Variable, Variable]:
        return Variable(ir.constant(ir.vector(F32, lanes), 0)), Variable(ir.constant(ir.vector(I1, lanes), 1))

    def add(values: Value, feature: Index, kind: object) -> None:
        center, inverse_scale, low, high = (table.at(feature * 4 + part * size).load(kind) for part in range(4))
        scaled = (values - center) * inverse_scale
        squares.value += scaled * scaled
        within.value &= (values >= low) & (values <= high)

    if features_first:  # a lane for each row
        for offset, kind in ir.cover(rows, isa.lanes):
            squares, within = start(kind.count)
            with ir.loop(features) as feature:
                add(x.at(feature * rows * 4 + offset).load(kind), feature, F32)
            inside.value &= (~(within.value & (squares.value <= limit))).bits().equals(0).bits()
    else:
        with ir.loop(rows) as row:
            squares, within = start(LANES)
            for index, values, _ in ir.vectors(x.at(row * features * 4), features, LANES):
                add(values, index, values.type)
            inside.value &= ((~within.value).bits().equals(0) & (squares.value.total() <= limit)).bits()
    return inside.value


def not_finite(x: Value, count: Index) -> Value:
    """NaN and the infinities are the floats whose exponent bits are all set."""
    exponent, largest = 0x7F800000, Variable(ir.constant(ir.vector(I32, LANES), 0))
    for _, values, _ in ir.vectors(x, count, LANES):
        largest.value = largest.value.max(values.convert("bitcast", I32) & exponent)
    return largest.value.equals(exponent).bits().differs(0)
