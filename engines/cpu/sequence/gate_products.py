"""Multiply hidden states by the weights of a recurrent layer's gates: some in fixed point, and the rest in float."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparsegate.engines.cpu.activations import ROUNDER
from sparsegate.engines.cpu.compiler import routine
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.memory import Arena
from sparsegate.engines.cpu.packing import padded
from sparsegate.engines.cpu.records import ADDRESS, pointer, read
from sparsegate.engines.cpu.sequence.fixed_point import COARSE_SPAN, ONE, rounded
from sparsegate.engines.cpu.sequence.records import address, integers
from sparsegate.engines.cpu.vector import (
    F32,
    I16,
    I32,
    Type,
    Value,
    Variable,
    call,
    each_vector,
    loop,
    round_up,
    vector,
    when,
    whole_steps,
)
from sparsegate.engines.graph import Linear

BLOCK = 64  # outputs that share one arithmetic, the same on every instruction set
PANEL = 4  # vectors of outputs whose weights are stored together
FLOAT_ROWS, FIXED_ROWS = 3, 2  # whose sums for a panel fit in AVX2's sixteen registers

PRODUCTS = np.dtype(
    [
        *((name, ADDRESS) for name in ("routine", "bias", "floats", "codes", "scales")),
        *integers("inputs", "outputs", "fixed"),  # the first `fixed` outputs are in fixed point
    ]
)


class GateProducts:
    """A layer that `multiply` can run at `address`. Of the first `fixed` outputs, whole blocks are in fixed point."""

    def __init__(self, layer: Linear, fixed: int, span: int, isa: Isa, arena: Arena) -> None:
        (outputs, inputs), fixed = layer.weight.shape, fixed - fixed % BLOCK
        codes, scales = rounded(layer.weight[:fixed], span)
        pairs = codes.reshape(fixed, scales.shape[1] * span).view(np.int32)
        floats = padded(layer.weight[fixed:], BLOCK, 1)
        floats[abs(floats) < np.finfo(np.float32).tiny] = 0  # subnormals are slow
        panels = [
            words.reshape(-1, PANEL * isa.lanes, words.shape[1]).swapaxes(1, 2)
            for words in (floats, pairs, (scales / ONE).astype(np.float32))
        ]
        places = [arena.place(array) for array in (padded(layer.bias, BLOCK), *panels)]
        span = span if fixed else 0
        code = routine(f"{isa.name} sequence gate products {span}", partial(emit, isa, span))
        self.address = arena.place(np.array([(code, *places, inputs, outputs, fixed)], PRODUCTS))
        self.weight_bytes = sum(array.nbytes for array in panels)


def scratch_bytes(inputs: int, rows: int) -> int:
    return 2 * (rows * inputs + COARSE_SPAN)  # codes are written and read in whole vectors and spans


def multiply(record: Value, x: Value, out: Value, scratch: Value, count: Value, turn: Value) -> Value:
    """For `count` adjacent states. Calls in a row count their `turn`. Nonzero if a NaN was turned into a code."""
    return read(record, PRODUCTS)["routine"].invoke(*map(address, (record, x, out, scratch)), count, turn, turn)


def emit(
    isa: Isa, span: int, record: Value, x: Value, out: Value, scratch: Value, count: Value, turn: Value, _: Value
) -> Value:
    """A `span` of 0 is for a layer that is all float."""
    layer = read(pointer(record), PRODUCTS)
    tiles = _Tiles(isa, span, layer, pointer(x), pointer(out), pointer(scratch), count)
    met_nan, stop = tiles.quantize() if span else count.like(0), round_up(layer["outputs"], BLOCK)
    with loop(stop, BLOCK) as done:
        # The weights overflow the L1 cache. Going back and forth starts each turn with those that are still in it.
        block = (turn & 1).equals(0).choose(done, stop - BLOCK - done)
        if span:
            with when(block < layer["fixed"]):
                tiles.cover(block, FIXED_ROWS, tiles.fixed)
        with when(block >= layer["fixed"]):
            tiles.cover(block, FLOAT_ROWS, tiles.floats)
    return met_nan


@dataclass(frozen=True)
class _Tiles:
    isa: Isa
    span: int
    layer: dict[str, Value]
    x: Value
    out: Value
    codes: Value
    count: Value

    def quantize(self) -> Value:
        lanes = 2 * self.isa.lanes
        met_nan = Variable(self.count.like(0))

        def store(index: Value, x: Value) -> None:
            met_nan.value |= (x.pick(range(lanes // 2)).is_nan() | x.pick(range(lanes // 2, lanes)).is_nan()).bits()
            codes = x.at_least(-1).at_most(1).times_plus(ONE, ROUNDER)  # rounding takes a state a hair past 1
            self.codes.at(index * 2).store(codes.convert("bitcast", I32).convert("trunc", I16))

        each_vector(self.x, self.count * self.layer["inputs"], lanes, store)
        return met_nan.value

    def cover(self, block: Value, tallest: int, tile: Callable[[list[Value], list[Value]], None]) -> None:
        """Call `tile(rows, the first output of each panel)` over a block. A single row takes two panels at once."""
        done, panel = Variable(block.like(0)), PANEL * self.isa.lanes
        for height in range(tallest, 0, -1):
            panels = min(2, BLOCK // panel) if height == 1 else 1
            with whole_steps(done, self.count, height) as top, loop(block + BLOCK, panels * panel, block) as first:
                tile([top + below for below in range(height)], [first + panel * more for more in range(panels)])

    def floats(self, rows: list[Value], panels: list[Value]) -> None:
        inputs, floats = self.layer["inputs"], vector(F32, self.isa.lanes)
        firsts = [panel + place * self.isa.lanes for panel in panels for place in range(PANEL)]
        sums = [[Variable(self.layer["bias"].at(first * 4).load(floats)) for first in firsts] for _ in rows]
        weights = [self.layer["floats"].at((panel - self.layer["fixed"]) * inputs * 4) for panel in panels]
        position = Variable(inputs.like(0))
        for unrolled in (4, 1):
            with whole_steps(position, inputs, unrolled) as start:
                for index in (start + step for step in range(unrolled)):
                    states = [self.x.at((row * inputs + index) * 4).load(F32) for row in rows]
                    for place, column in enumerate(self._words(weights, index, F32)):
                        for totals, x in zip(sums, states, strict=True):
                            totals[place].value = column.times_plus(x, totals[place].value)
        for row, totals in zip(rows, sums, strict=True):
            for first, total in zip(firsts, totals, strict=True):
                self._output(row, first).store_first(self.layer["outputs"] - first, total.value)

    def fixed(self, rows: list[Value], panels: list[Value]) -> None:
        """A row's last span may read past its codes, where the weights are zero."""
        inputs, spans = self.layer["inputs"], round_up(self.layer["inputs"], self.span) // self.span
        weights = [self.layer["codes"].at(panel * spans * (2 * self.span)) for panel in panels]
        scales = [self.layer["scales"].at(panel * spans * 4) for panel in panels]
        so_far = [Variable(self.layer["bias"].at(panels[0] * 4)) for _ in rows]
        with loop(spans) as span:
            sums: dict[tuple[int, int], Value] = {}
            for pair in range(self.span // 2):
                index = span * (self.span // 2) + pair
                states = [self.codes.at(row * inputs * 2).at(index * 4).load(I32) for row in rows]
                for place, column in enumerate(self._words(weights, index, I32)):
                    for below, x in enumerate(states):
                        total = _pair_sums(self.isa, column, column.like(x))
                        total = sums[below, place] + total if pair else total
                        sums[below, place] = total.pinned() if self.isa.pairs else total
            for place, scale in enumerate(self._words(scales, span, F32)):
                for below, row in enumerate(rows):
                    earlier = so_far[below].value.at(place * self.isa.bytes).load(scale.type)
                    total = sums[below, place].convert("sitofp", F32).times_plus(scale, earlier)
                    self._output(row, panels[0]).at(place * self.isa.bytes).store(total)
            for row, start in zip(rows, so_far, strict=True):
                start.value = self._output(row, panels[0])

    def _words(self, panels: list[Value], index: Value, element: Type) -> Iterator[Value]:
        """Load word number `index` of each vector of outputs."""
        for panel in panels:
            for place in range(PANEL):
                yield panel.at((index * PANEL + place) * self.isa.bytes).load(vector(element, self.isa.lanes))

    def _output(self, row: Value, first: Value) -> Value:
        return self.out.at((row * self.layer["outputs"] + first) * 4)


def _pair_sums(isa: Isa, left: Value, right: Value) -> Value:
    """In each 32-bit lane, the sum of the products of its halves. With VNNI, LLVM fuses in the addition after it."""
    if not isa.features:
        products = left.split(I16).convert("sext", I32) * right.split(I16).convert("sext", I32)
        return products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2))
    name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[isa.lanes]
    return call(name, left.type, left.split(I16), right.split(I16))
