"""INT8 layers in tiles, on dense weights or packed 2:4 weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsegate.engines.cpu import signs
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.products import Tile
from sparsegate.engines.cpu.quantizer import SPAN, Coding, quantize
from sparsegate.engines.cpu.records import Rows
from sparsegate.engines.cpu.spans import CHUNK, GROUP, Runs
from sparsegate.engines.cpu.tiles import Sums, each_tile, vector_weights
from sparsegate.engines.cpu.vector import I32, I64, Value, Variable, loop, round_up, vector, when


def scratch_bytes(inputs: int, rows: int) -> int:
    """Each row has two planes of codes, and room for its share of the runs."""
    return rows * (3 * (inputs + SPAN) + 64)


def code_layout(inputs: Value, coding: Coding) -> tuple[Value, Value]:
    """In the scratch space: the bytes from a row's codes to its masks, and to the next row's codes."""
    width = round_up(inputs, SPAN)
    planes = 2 if coding in (Coding.MAGNITUDE, Coding.SIGNED) else 1
    return width, width * planes + 64  # spreads the rows over the cache's sets, and holds what `Codes` notes


@dataclass(frozen=True)
class Codes:
    """Where a call's quantized inputs lie, and what is noted about each row and each group of rows."""

    rows: Rows
    width: Value
    stride: Value

    def row(self, number: Value) -> Value:
        return self.rows.scratch.at(number * self.stride)

    def group(self, top: Value) -> list[Value]:
        """A short group repeats its last row."""
        return [self.row((top + below).at_most(self.rows.count - 1)) for below in range(GROUP)]

    def shortfall(self, number: Value) -> Value:
        return self.row(number).at(self.width * 2)

    def lift(self, number: Value) -> Value:
        return self.shortfall(number & -GROUP).at(4)

    def runs(self, number: Value) -> Runs:
        return Runs.among(self.row(self.rows.count), self.width, number // GROUP)


@dataclass(frozen=True)
class Int8Tiles:
    isa: Isa
    coding: Coding
    packed: bool
    single: bool
    lifted: bool | None = None  # take only the rows that were lifted, or only the others

    def emit(self, rows: Rows) -> Value:
        """An `x` of 0 means that the caller has put the codes in the scratch space, as `code_layout` says."""
        codes = Codes(rows, *code_layout(rows.layer["inputs"], self.coding))
        met_nan = Variable(rows.count.like(0))
        with when(rows.x.convert("ptrtoint", I64).differs(0)), loop(rows.count) as row:
            place = codes.row(row)
            met_nan.value |= quantize(rows.layer, self.coding, rows.input(row), place, place.at(codes.width), self.isa)
        if self.coding is Coding.MAGNITUDE and not self.single:
            with loop(rows.count, GROUP) as top:
                codes.lift(top).store(signs.try_lifting(codes.group(top), codes.width))
            replace(self, coding=Coding.UNSIGNED, lifted=True)._multiply(codes)
            replace(self, lifted=False)._multiply(codes)
        else:
            self._multiply(codes)
        return met_nan.value

    def _multiply(self, codes: Codes) -> None:
        isa, rows, layer = self.isa, codes.rows, codes.rows.layer
        chunks = round_up(layer["inputs"], CHUNK) // CHUNK
        weights = layer["one_weights" if self.single else "many_weights"]
        # A row of magnitudes takes two loads a step, so fewer rows and more outputs make fewer instructions.
        tallest, widest = (2, 2) if self.coding is Coding.MAGNITUDE else (isa.tile_rows, 1)
        has_runs = isa.pairs and not self.single

        def wanted(row: Value) -> Value:
            return row.equals(row) if self.lifted is None else (codes.lift(row).load(I32) >= 0).equals(self.lifted)

        if has_runs:
            with loop(rows.count - (tallest - 1), GROUP) as top, when(wanted(top)):
                codes.runs(top).find(codes.group(top), chunks, layer["span_limits"], self.coding, self.packed)
        with loop(rows.count) as row, when(wanted(row)):
            if self.coding is Coding.SIGNED:
                signs.add_complements(codes.row(row), codes.width)
            elif self.coding is Coding.MAGNITUDE:
                codes.shortfall(row).store(signs.shortfall(codes.row(row), codes.width))

        def multiply(top: Value, height: int, firsts: Sequence[Value]) -> Sums:
            sums = [[Variable(self._start(codes, top, below, first)) for first in firsts] for below in range(height)]
            own = [codes.row(top + below) for below in range(height)]
            starts = vector_weights(isa, weights, firsts, chunks * (4 * Tile.vectors(self.packed)))
            tile = Tile(isa, self.coding, self.packed, sums, own, codes.width, starts)
            tile.add(layer["inputs"], codes.runs(top) if has_runs and height == tallest else None)
            return sums

        each_tile(isa, rows, self.single, multiply, (tallest, widest), wanted)

    def _start(self, codes: Codes, top: Value, below: int, first: Value) -> Value:
        """A sum starts from minus what the coding will add to it."""
        zero = top.constant(vector(I32, self.isa.lanes), 0)
        if self.coding is Coding.MAGNITUDE:
            return zero + codes.shortfall(top + below).load(I32)
        if self.coding is Coding.UNSIGNED and not self.lifted:
            return zero
        times = codes.lift(top).load(I32) if self.lifted else 128 if self.coding is Coding.SHIFTED else 1
        return zero - codes.rows.layer["weight_totals"].at(first * 4).load(zero.type) * times
