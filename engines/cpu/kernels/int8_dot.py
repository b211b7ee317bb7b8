"""The inner loops of an INT8 tile."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import I8, I16, I32, I64, Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import Avx2, Isa
from sparsegate.engines.cpu.kernels.int8_runs import CHUNK, SEGMENT_CHUNKS, Runs, run_lengths
from sparsegate.engines.cpu.kernels.quantizer import Coding
from sparsegate.engines.cpu.kernels.tiles import Sums

QUAD = 4  # inputs in a step on dense weights


@dataclass(frozen=True)
class Tile:
    isa: Isa
    coding: Coding
    packed: bool
    sums: Sums
    codes: list[Value]  # of each row
    width: int  # bytes from a row's codes to its masks
    weights: list[Value]  # of each vector of outputs

    @staticmethod
    def vectors(packed: bool) -> int:
        """Stored for a chunk: one for each step and, when packed, one that holds the kept weights' places."""
        return 3 if packed else 4

    @property
    def steps(self) -> int:
        """Multiplications in a chunk, for one row and one vector of outputs."""
        return self.vectors(self.packed) - self.packed

    def add(self, inputs: int, runs: Runs | None) -> None:
        """Add every product to the sums: by segments, then by chunks, and then by single steps."""
        chunks = round_up(inputs, CHUNK if self.packed else QUAD) // CHUNK
        done: Index = 0
        if runs:
            for chunk, _ in ir.blocks(runs.end(), [SEGMENT_CHUNKS]):
                self._add_segment(chunk, runs.length(chunk))
            done = runs.end() & -SEGMENT_CHUNKS
        for chunk, _ in ir.blocks(chunks, [1], done):
            self._add_widened(chunk * self.steps, self.steps)
        if not self.packed and (rest := round_up(inputs, QUAD) % CHUNK // QUAD):
            with ir.when(done <= chunks):
                self._add_widened(chunks * self.steps, rest)

    def _add_segment(self, chunk: Index, run: Value) -> None:
        """These branches depend on the data, but every panel repeats them, and the weights are read in order."""
        longest, *shorter = run_lengths(self.packed)
        with ir.either(run.equals(longest)) as (usually, otherwise):
            with usually:
                self._add_in_16_bits(chunk, longest)
            with otherwise:
                for length in shorter:
                    with ir.when(run.equals(length)):
                        self._add_in_16_bits(chunk, length)
                with ir.when(run.equals(0)):
                    self._add_widened(chunk * self.steps, SEGMENT_CHUNKS * self.steps)

    def _add_widened(self, first: Index, count: int) -> None:
        operands = self._operands(first, count)
        if self.isa.pairs and not self.packed and len(self.codes) > 1:
            # Four multiplications and then their additions share the ports best.
            while some := list(islice(operands, 4)):
                widened = [(total, self.isa.dot(total.value.like(0), x, y).pinned()) for total, x, y in some]
                for total, products in widened:
                    total.value = (total.value + products).pinned()
        else:
            for total, unsigned, signed in operands:
                total.value = self._pinned(self.isa.dot(total.value, unsigned, signed))

    def _add_in_16_bits(self, chunk: Index, run: int) -> None:
        """A segment, widened after each `run` inputs."""
        short: dict[Variable, Value] = {}
        products_in_run = run * self.steps // CHUNK * len(self.codes) * len(self.weights)
        operands = self._operands(chunk * self.steps, SEGMENT_CHUNKS * self.steps)
        for done, (total, unsigned, signed) in enumerate(operands, 1):
            products = Avx2.pair_sums(unsigned, signed)
            short[total] = (short[total] + products if total in short else products).pinned()
            if done % products_in_run == 0:
                for wide, sums in short.items():
                    wide.value = Avx2.widen(wide.value, sums).pinned()
                short.clear()

    def _pinned(self, value: Index) -> Value:
        return value.pinned() if self.isa.pairs and isinstance(value, Value) else ir.as_value(value)

    def _operands(self, first: Index, count: int) -> Iterator[tuple[Variable, Value, Value]]:
        """Every multiplication of `count` steps: the sum that it adds to, its unsigned bytes and its signed bytes."""
        isa, vectors, signed = self.isa, self.vectors(self.packed), self.coding is Coding.SIGNED
        size = CHUNK // self.steps * (2 if signed else 1)  # bytes of a row that one step reads
        # Pinned, so that every address below is one of these plus a constant.
        in_weights = self._pinned(first * (vectors * 2 * isa.bytes // self.steps))
        in_codes = self._pinned(first * size)
        in_masks = self._pinned(in_codes + self.width) if self.coding is Coding.MAGNITUDE else None

        def stored(chunk: int, index: int) -> list[Value]:
            offset = (chunk * vectors + index) * (2 * isa.bytes)
            return [start.at(in_weights).at(offset).load(ir.vector(I8, isa.bytes)) for start in self.weights]

        def splat(source: Value) -> Value:
            word = I64 if self.packed else I32
            words = source.load(ir.vector(word, size * 8 // word.width))
            return words.shuffle(lane % words.lanes for lane in range(isa.bytes * 8 // word.width)).split(I8)

        places: list[Value] = []
        for chunk, step in (divmod(number, self.steps) for number in range(count)):
            weights, offset = stored(chunk, step), (chunk * self.steps + step) * size
            if self.packed:
                places = [self._second_places(both) for both in places] if step else stored(chunk, self.steps)
            for codes, totals in zip(self.codes, self.sums, strict=True):
                x = splat(codes.at(in_codes).at(offset))
                inputs = (isa.shuffle_bytes(x, own) for own in places) if self.packed else [x] * len(weights)
                if in_masks:  # each row loads the weights again, so that the loads fold into the xors
                    masks = splat(codes.at(in_masks).at(offset))
                    yield from zip(totals, inputs, (weight ^ masks for weight in stored(chunk, step)), strict=True)
                elif signed:
                    yield from zip(totals, weights, inputs, strict=True)
                else:
                    yield from zip(totals, inputs, weights, strict=True)

    def _second_places(self, both: Value) -> Value:
        """Two places share a byte, whose top bit stays clear, or `shuffle_bytes` would give zero."""
        places = both.split(I16).unsigned_shift(4)
        if self.coding is Coding.SIGNED:  # add the 8 at which the second group starts, and drop the one shifted in
            places = places.split(I32) ^ 0x08880000
        return places.split(I8)
