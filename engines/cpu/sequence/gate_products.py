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
from sparsegate.engines.cpu.sequence.fixed_point import LEAST_NORM, STATE_NORM, rounded
from sparsegate.engines.cpu.sequence.records import address, integers, total_of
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
    repeat,
    round_up,
    vector,
    when,
    whole_steps,
)
from sparsegate.engines.graph import Linear

BLOCK = 64  # outputs that share one arithmetic, the same on every instruction set
PANEL = 4  # vectors of outputs whose weights are stored together
GROUP = 16  # inputs in one turn of the fixed-point loop. A span is some whole groups
GROUP_BYTES = 3 * GROUP  # in scratch space: its codes, and room for a scale
FLOAT_ROWS, FIXED_ROWS = 3, 2  # whose sums for a panel fit in AVX2's sixteen registers

PRODUCTS = np.dtype(
    [
        *((name, ADDRESS) for name in ("routine", "bias", "floats", "codes", "scales")),
        *integers("inputs", "outputs", "span", "spans", "fixed"),  # the first `fixed` outputs are in fixed point
    ]
)


class GateProducts:
    """A layer that `multiply` can run at `address`. Of the first `fixed` outputs, whole blocks are in fixed point."""

    def __init__(self, layer: Linear, fixed: int, span: int, isa: Isa, arena: Arena) -> None:
        (outputs, inputs), fixed = layer.weight.shape, fixed - fixed % BLOCK
        codes, scales = rounded(layer.weight[:fixed], span)
        pairs = codes.reshape(fixed, scales.shape[1] * span).view(np.int32)[:, : (inputs + -inputs % GROUP) // 2]
        floats = padded(layer.weight[fixed:], BLOCK, 1)
        floats[abs(floats) < np.finfo(np.float32).tiny] = 0  # subnormals are slow
        panels = [
            words.reshape(-1, PANEL * isa.lanes, words.shape[1]).swapaxes(1, 2) for words in (floats, pairs, scales)
        ]
        places = [arena.place(array) for array in (padded(layer.bias, BLOCK), *panels)]
        code = routine(f"{isa.name} sequence gate products {fixed > 0}", partial(emit, isa, fixed > 0))
        self.address = arena.place(np.array([(code, *places, inputs, outputs, span, scales.shape[1], fixed)], PRODUCTS))
        self.weight_bytes = sum(array.nbytes for array in panels)
        self.int16_weights = fixed * inputs


def scratch_bytes(inputs: int, rows: int) -> int:
    return rows * GROUP_BYTES * -(-inputs // GROUP)


def multiply(record: Value, x: Value, out: Value, scratch: Value, count: Value, turn: Value) -> None:
    """For `count` adjacent states. Calls in a row count their `turn`."""
    read(record, PRODUCTS)["routine"].invoke(*map(address, (record, x, out, scratch)), count, turn, turn)


def emit(
    isa: Isa, any_fixed: bool, record: Value, x: Value, out: Value, scratch: Value, count: Value, turn: Value, _: Value
) -> None:
    layer = read(pointer(record), PRODUCTS)
    tiles = _Tiles(isa, layer, pointer(x), pointer(out), pointer(scratch), count)
    stop = round_up(layer["outputs"], BLOCK)
    if any_fixed:
        tiles.quantize()
    with loop(stop, BLOCK) as done:
        # The weights overflow the L1 cache. Going back and forth starts each turn with those that are still in it.
        block = (turn & 1).equals(0).choose(done, stop - BLOCK - done)
        if any_fixed:
            with when(block < layer["fixed"]):
                tiles.cover(block, FIXED_ROWS, tiles.fixed)
        with when(block >= layer["fixed"]):
            tiles.cover(block, FLOAT_ROWS, tiles.floats)


@dataclass(frozen=True)
class _Tiles:
    isa: Isa
    layer: dict[str, Value]
    x: Value
    out: Value
    scratch: Value
    count: Value

    def quantize(self) -> None:
        inputs, span = self.layer["inputs"], self.layer["span"]
        with loop(self.count) as row, loop(inputs, span) as first:
            x = self.x.at((row * inputs + first) * 4)
            self._quantize(x, (inputs - first).at_most(span), self._group(row, first))

    def _quantize(self, x: Value, size: Value, groups: Value) -> None:
        """One span, scaled by the first power of two that reaches its norm. A NaN spoils the scale, and so the sums."""
        squares = Variable(size.constant(vector(F32, GROUP), 0))

        def add(_: Value, values: Value) -> None:
            squares.value = values.times_plus(values, squares.value)

        def store(index: Value, values: Value) -> None:
            codes = values.times_plus(factor.value, ROUNDER).convert("bitcast", I32).convert("trunc", I16)
            groups.at(index * (GROUP_BYTES // GROUP)).store(codes)

        each_vector(x, size, GROUP, add)
        square = total_of(squares.value)
        norm, factor = Variable(square.like(LEAST_NORM)), Variable(square.like(STATE_NORM / LEAST_NORM))
        # A loop, because the CPU predicts its branch and goes on, where it would wait for a square root.
        with repeat(lambda: square > norm.value * norm.value, size.builder):
            norm.value, factor.value = norm.value * 2, factor.value * 0.5
        groups.at(2 * GROUP).store(square.times_plus(0, norm.value * (1 / STATE_NORM)))
        each_vector(x, size, GROUP, store)

    def _group(self, row: Value, first: Value) -> Value:
        """Its codes, and after them the scale of a span that begins with it."""
        return self.scratch.at((row * round_up(self.layer["inputs"], GROUP) + first) * (GROUP_BYTES // GROUP))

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
        inputs, span = round_up(self.layer["inputs"], GROUP), self.layer["span"]
        zeros = span.constant(vector(I32, self.isa.lanes), 0)
        weights = [self.layer["codes"].at(panel * inputs * 2) for panel in panels]
        scales = [self.layer["scales"].at(panel * self.layer["spans"] * 4) for panel in panels]
        so_far = [Variable(self.layer["bias"].at(panels[0] * 4)) for _ in rows]
        with loop(self.layer["spans"]) as number:
            first = number * span
            sums = [[Variable(zeros) for _ in range(PANEL * len(panels))] for _ in rows]
            with loop((first + span).at_most(inputs), GROUP, first) as group:
                own = [panel.at(group * (2 * PANEL * self.isa.lanes)) for panel in weights]
                for pair in range(GROUP // 2):
                    states = [self._group(row, group).at(4 * pair).load(I32) for row in rows]
                    for place, column in enumerate(self._words(own, span.like(pair), I32)):
                        for totals, x in zip(sums, states, strict=True):
                            total = totals[place].value + pair_sums(self.isa, column, column.like(x))
                            totals[place].value = total.pinned() if self.isa.pairs else total
            for row, totals, earlier in zip(rows, sums, so_far, strict=True):
                out, step = self._output(row, panels[0]), self._group(row, first).at(2 * GROUP).load(F32)
                for place, scale in enumerate(self._words(scales, number, F32)):
                    before = earlier.value.at(place * self.isa.bytes).load(scale.type)
                    total = totals[place].value.convert("sitofp", F32).times_plus(scale * step, before)
                    out.at(place * self.isa.bytes).store(total)
                earlier.value = out

    def _words(self, panels: list[Value], index: Value, element: Type) -> Iterator[Value]:
        """Load word number `index` of each vector of outputs."""
        for panel in panels:
            for place in range(PANEL):
                yield panel.at((index * PANEL + place) * self.isa.bytes).load(vector(element, self.isa.lanes))

    def _output(self, row: Value, first: Value) -> Value:
        return self.out.at((row * self.layer["outputs"] + first) * 4)


def pair_sums(isa: Isa, left: Value, right: Value) -> Value:
    """In each 32-bit lane, the sum of the products of its halves."""
    if not isa.features:
        products = left.split(I16).convert("sext", I32) * right.split(I16).convert("sext", I32)
        return products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2))
    name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[isa.lanes]
    return call(name, left.type, left.split(I16), right.split(I16))
