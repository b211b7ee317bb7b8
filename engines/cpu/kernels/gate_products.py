"""Multiply hidden states by the weights of a recurrent layer's gates: some in fixed point, and the rest in float."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, I16, I32, Index, Type, Value, Variable, round_up
from sparsegate.engines.cpu.isa import ROUNDER, Isa
from sparsegate.engines.cpu.kernels.linear import Place
from sparsegate.engines.cpu.kernels.packing import Array, padded, without_subnormals
from sparsegate.engines.graph import Linear

BLOCK = 64  # outputs that share one arithmetic, the same on every instruction set
PANEL = 4  # vectors of outputs whose weights are stored together
CHUNK = 16  # inputs in one turn of the fixed-point loop. A group is some whole chunks
CHUNK_BYTES = 3 * CHUNK  # in scratch space: its codes, and room for a scale
FLOAT_ROWS, FIXED_ROWS = 3, 2  # whose sums for a panel fit in AVX2's sixteen registers
# The norms of a group's codes, before rounding adds at most 4 to each. By Cauchy and Schwarz its sum is under 2^31.
STATE_NORM, WEIGHT_NORM = 2**15 - 8, 2**16 - 8
LEAST_NORM = 0.25  # smaller states are scaled as if they had it


class GateProducts:
    """Of the first `fixed` outputs, whole blocks are in fixed point."""

    def __init__(self, layer: Linear, fixed: int, group: int, isa: Isa, place: Place) -> None:
        (outputs, inputs), fixed = layer.weight.shape, fixed - fixed % BLOCK
        codes, scales = rounded(layer.weight[:fixed], group)
        pairs = codes.reshape(fixed, scales.shape[1] * group).view(np.int32)[:, : round_up(inputs, CHUNK) // 2]
        floats = without_subnormals(padded(layer.weight[fixed:], BLOCK, 1))
        panels = [
            words.reshape(-1, PANEL * isa.lanes, words.shape[1]).swapaxes(1, 2) for words in (floats, pairs, scales)
        ]
        self._isa, self._sizes = isa if fixed else isa.for_floats, (inputs, outputs, fixed, group)
        self._place, self._arrays = place, (padded(layer.bias, BLOCK), *panels)
        self.weight_bytes, self.int16_weights = sum(array.nbytes for array in panels), fixed * inputs

    def multiply(self, x: Value, out: Value, scratch: Value, count: Index, turn: Index) -> None:
        """For `count` adjacent states. Calls in a row count their `turn`."""
        arrays = map(self._place, self._arrays)
        _gate_products(self._isa, ir.as_value(turn), *self._sizes, *arrays, x, out, scratch, ir.as_value(count))


def rounded(weight: Array, group: int) -> tuple[Array, Array]:
    """Codes by (output, group, input), and for each group the finest scale at which its sum cannot overflow."""
    groups = padded(weight.astype(np.float64), 1, group).reshape(len(weight), -(-weight.shape[1] // group), group)
    scales = np.maximum(abs(groups).max(2) / (2**15 - 1), np.linalg.norm(groups, axis=2) / WEIGHT_NORM)
    scales = np.maximum(scales, 1e-25).astype(np.float32)  # so that none is zero, or makes a subnormal
    return np.rint(groups / scales[..., None]).astype(np.int16), scales


def scratch_bytes(inputs: int, rows: int) -> int:
    return rows * CHUNK_BYTES * -(-inputs // CHUNK)


@ir.kernel
def _gate_products(isa: Isa, turn: Value, *arguments: Any) -> None:
    tiles = _GateTiles(isa, *arguments)
    stop = round_up(tiles.outputs, BLOCK)
    if tiles.fixed:
        tiles.quantize()
    with ir.loop(stop, BLOCK) as done:
        # The weights overflow the L1 cache. Going back and forth starts each turn with those that are still in it.
        block = (turn & 1).equals(0).select(done, stop - BLOCK - done)
        if tiles.fixed:
            with ir.when(block < tiles.fixed):
                tiles.cover(block, FIXED_ROWS, tiles.in_fixed_point)
        if tiles.fixed < stop:
            with ir.when(block >= tiles.fixed):
                tiles.cover(block, FLOAT_ROWS, tiles.in_float)


@dataclass(frozen=True)
class _GateTiles:
    isa: Isa
    inputs: int
    outputs: int
    fixed: int
    group: int
    bias: Value
    floats: Value
    codes: Value
    scales: Value
    x: Value
    out: Value
    scratch: Value
    count: Value

    def quantize(self) -> None:
        with ir.loop(self.count) as row:
            for first, size in ir.blocks(self.inputs, filter(None, (self.group, self.inputs % self.group))):
                self._quantize(self.x.at((row * self.inputs + first) * 4), size, self._chunk(row, first))

    def _quantize(self, x: Value, size: int, chunks: Value) -> None:
        """One group, scaled by the first power of two that reaches its norm. A NaN spoils the scale and the sums."""
        squares = Variable(ir.constant(ir.vector(F32, CHUNK), 0))
        for _, values, _ in ir.vectors(x, size, CHUNK):
            squares.value = values.fma(values, squares.value)
        square = squares.value.total()
        norm, factor = Variable(square.like(LEAST_NORM)), Variable(square.like(STATE_NORM / LEAST_NORM))
        # A loop, because the CPU predicts its branch and goes on, where it would wait for a square root.
        with ir.repeat(lambda: square > norm.value * norm.value):
            norm.value, factor.value = norm.value * 2, factor.value * 0.5
        chunks.at(2 * CHUNK).store(square.fma(0, norm.value * (1 / STATE_NORM)))
        for index, values, _ in ir.vectors(x, size, CHUNK):
            codes = values.fma(factor.value, ROUNDER).convert("bitcast", I32).convert("trunc", I16)
            chunks.at(index * (CHUNK_BYTES // CHUNK)).store(codes)

    def _chunk(self, row: Index, first: Index) -> Value:
        """Its codes, and after them the scale of a group that begins with it."""
        return self.scratch.at((row * round_up(self.inputs, CHUNK) + first) * (CHUNK_BYTES // CHUNK))

    def cover(self, block: Value, tallest: int, tile: Callable[[list[Index], list[Value]], None]) -> None:
        """Call `tile(rows, the first output of each panel)` over a block. A single row takes two panels at once."""
        panel = PANEL * self.isa.lanes
        for top, height in ir.blocks(self.count, range(tallest, 0, -1)):
            panels = min(2, BLOCK // panel) if height == 1 else 1
            with ir.loop(BLOCK, panels * panel) as first:
                tile([top + below for below in range(height)], [block + first + panel * more for more in range(panels)])

    def in_float(self, rows: list[Index], panels: list[Value]) -> None:
        lanes = self.isa.lanes
        firsts = [panel + place * lanes for panel in panels for place in range(PANEL)]
        sums = [[Variable(self.bias.at(first * 4).load(ir.vector(F32, lanes))) for first in firsts] for _ in rows]
        weights = [self.floats.at((panel - self.fixed) * self.inputs * 4) for panel in panels]
        for start, unrolled in ir.blocks(self.inputs, (4, 1)):
            for index in (start + step for step in range(unrolled)):
                states = [self.x.at((row * self.inputs + index) * 4).load(F32).splat(lanes) for row in rows]
                for place, column in enumerate(self._words(weights, index, F32)):
                    for totals, x in zip(sums, states, strict=True):
                        totals[place].value = column.fma(x, totals[place].value)
        for row, totals in zip(rows, sums, strict=True):
            for first, total in zip(firsts, totals, strict=True):
                self._output(row, first).store_first(
                    self.outputs - first if self.outputs % BLOCK else lanes, total.value
                )

    def in_fixed_point(self, rows: list[Index], panels: list[Value]) -> None:
        inputs, groups, isa = round_up(self.inputs, CHUNK), -(-self.inputs // self.group), self.isa
        weights = [self.codes.at(panel * inputs * 2) for panel in panels]
        scales = [self.scales.at(panel * groups * 4) for panel in panels]
        so_far = [Variable(self.bias.at(panels[0] * 4)) for _ in rows]
        with ir.loop(groups) as number:
            first = number * self.group
            sums = [
                [Variable(ir.constant(ir.vector(I32, isa.lanes), 0)) for _ in range(PANEL * len(panels))] for _ in rows
            ]
            with ir.loop((inputs - first).min(self.group) if inputs % self.group else self.group, CHUNK) as chunk:
                own = [panel.at((first + chunk) * (2 * PANEL * isa.lanes)) for panel in weights]
                codes = [self._chunk(row, first + chunk) for row in rows]
                for pair in range(CHUNK // 2):
                    states = [start.at(4 * pair).load(I32).splat(isa.lanes) for start in codes]
                    for place, column in enumerate(self._words(own, pair, I32)):
                        for totals, x in zip(sums, states, strict=True):
                            total = totals[place].value + isa.dot_16(column, x)
                            totals[place].value = total.pinned() if isa.pairs else total
            for row, totals, earlier in zip(rows, sums, so_far, strict=True):
                out, step = self._output(row, panels[0]), self._chunk(row, first).at(2 * CHUNK).load(F32)
                for place, scale in enumerate(self._words(scales, number, F32)):
                    before = earlier.value.at(place * isa.bytes).load(scale.type)
                    out.at(place * isa.bytes).store(
                        totals[place].value.convert("sitofp", F32).fma(scale * step, before)
                    )
                earlier.value = out

    def _words(self, panels: list[Value], index: Index, element: Type) -> Iterator[Value]:
        """Load word number `index` of each vector of outputs."""
        for panel in panels:
            words = panel.at(index * (PANEL * self.isa.bytes))
            for place in range(PANEL):
                yield words.at(place * self.isa.bytes).load(ir.vector(element, self.isa.lanes))

    def _output(self, row: Index, first: Value) -> Value:
        return self.out.at((row * self.outputs + first) * 4)
