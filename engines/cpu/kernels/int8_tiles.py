"""INT8 layers in tiles, on dense weights or packed 2:4 weights. The inputs lie in the scratch space, quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import I32, Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels import int8_signs as signs
from sparsegate.engines.cpu.kernels.int8_dot import Tile
from sparsegate.engines.cpu.kernels.int8_runs import CHUNK, GROUP, Runs
from sparsegate.engines.cpu.kernels.quantizer import SEGMENT, Coding, quantize
from sparsegate.engines.cpu.kernels.rows import Rows
from sparsegate.engines.cpu.kernels.tiles import Sums, each_tile, vector_weights


def scratch_bytes(inputs: int, rows: int) -> int:
    """Each row has two planes of codes, and room for its share of the runs."""
    return rows * (3 * (inputs + SEGMENT) + 64)


def code_layout(inputs: int, coding: Coding) -> tuple[int, int]:
    """In the scratch space: the bytes from a row's codes to its masks, and to the next row's codes."""
    width = round_up(inputs, SEGMENT)
    planes = 2 if coding in (Coding.MAGNITUDE, Coding.SIGNED) else 1
    return width, width * planes + 64  # spreads the rows over the cache's sets, and holds what `Codes` notes


def quantize_rows(isa: Isa, coding: Coding, rows: Rows) -> Value:
    """Gives nonzero if a NaN was met."""
    inputs, met_nan, terms = rows.layer.inputs, Variable(0), (rows.term("multiplier"), rows.input_scale)
    masks, stride = code_layout(inputs, coding)
    with ir.loop(rows.count) as row:
        met_nan.value |= quantize(isa, coding, inputs, *terms, rows.input(row), rows.scratch.at(row * stride), masks)
    return met_nan.value


@dataclass(frozen=True)
class Codes:
    """Where a call's quantized inputs lie, and what is noted about each row and each group of rows."""

    rows: Rows
    width: int
    stride: int

    def row(self, number: Index) -> Value:
        return self.rows.scratch.at(number * self.stride)

    def group(self, top: Index) -> list[Value]:
        """A short group repeats its last row."""
        return [self.row(ir.minimum(top + below, self.rows.count - 1)) for below in range(GROUP)]

    def shortfall(self, number: Index) -> Value:
        return self.row(number).at(self.width * 2)

    def lift(self, number: Index) -> Value:
        return self.shortfall(number & -GROUP).at(4)

    def runs(self, number: Index) -> Runs:
        return Runs.among(self.row(self.rows.count), self.width, number // GROUP)


def int8_tiles(isa: Isa, coding: Coding, packed: bool, rows: Rows) -> None:
    codes, tiles = Codes(rows, *code_layout(rows.layer.inputs, coding)), _Tiles(isa, coding, packed)
    if coding is Coding.MAGNITUDE and rows.count != 1:
        with ir.loop(rows.count, GROUP) as top:
            codes.lift(top).store(signs.try_lifting(codes.group(top), codes.width))
        replace(tiles, coding=Coding.UNSIGNED, lifted=True).multiply(codes)
        tiles = replace(tiles, lifted=False)
    tiles.multiply(codes)


@dataclass(frozen=True)
class _Tiles:
    isa: Isa
    coding: Coding
    packed: bool
    lifted: bool | None = None  # take only the rows that were lifted, or only the others

    def multiply(self, codes: Codes) -> None:
        isa, rows, inputs = self.isa, codes.rows, codes.rows.layer.inputs
        chunks = round_up(inputs, CHUNK) // CHUNK
        # A row of magnitudes takes two loads a step, so fewer rows and more outputs make fewer instructions.
        tallest, widest = (2, 2) if self.coding is Coding.MAGNITUDE else (isa.tile_rows, 1)
        has_runs = isa.pairs and rows.count != 1 and chunks > 1

        def wanted(row: Index) -> Value:
            return ir.as_value(1) > 0 if self.lifted is None else (codes.lift(row).load(I32) >= 0).equals(self.lifted)

        if has_runs:
            with ir.loop(rows.count - (tallest - 1), GROUP) as top, ir.when(wanted(top)):
                codes.runs(top).find(codes.group(top), chunks, rows.term("limits"), self.coding, self.packed)
        with ir.loop(rows.count) as row, ir.when(wanted(row)):
            if self.coding is Coding.SIGNED:
                signs.add_complements(codes.row(row), codes.width)
            elif self.coding is Coding.MAGNITUDE:
                codes.shortfall(row).store(signs.shortfall(codes.row(row), codes.width))

        def multiply(top: Index, height: int, firsts: Sequence[Index]) -> Sums:
            sums = [[Variable(self._start(codes, top, below, first)) for first in firsts] for below in range(height)]
            own = [codes.row(top + below) for below in range(height)]
            starts = vector_weights(isa, rows.weights, firsts, chunks * (4 * Tile.vectors(self.packed)))
            tile = Tile(isa, self.coding, self.packed, sums, own, codes.width, starts)
            tile.add(inputs, codes.runs(top) if has_runs and height == tallest else None)
            return sums

        each_tile(isa, rows, multiply, (tallest, widest), wanted)

    def _start(self, codes: Codes, top: Index, below: int, first: Index) -> Value:
        """A sum starts from minus what the coding will add to it."""
        zero = ir.constant(ir.vector(I32, self.isa.lanes), 0)
        if self.coding is Coding.MAGNITUDE:
            return zero + codes.shortfall(top + below).load(I32)
        if self.coding is Coding.UNSIGNED and not self.lifted:
            return zero
        times = codes.lift(top).load(I32) if self.lifted else 128 if self.coding is Coding.SHIFTED else 1
        return zero - codes.rows.term("weight_totals").at(first * 4).load(zero.type) * times
