"""Steps for linear layers, convolutions and pooling."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, Index, Value, Variable, round_up
from sparsegate.engines.cpu.kernels.int8_tiles import code_layout
from sparsegate.engines.cpu.kernels.linear import FLOAT_TILES, PackedLayer
from sparsegate.engines.cpu.kernels.matrix import Matrix, Step
from sparsegate.engines.cpu.kernels.quantizer import SEGMENT, Coding, quantize
from sparsegate.engines.cpu.kernels.rows import LINE

CHUNK = 48  # patches that a layer takes at once: few enough to stay in cache, and a whole number of tiles
SHORTEST_RUN = 16  # floats. Shorter runs are quicker to copy than to point at


@dataclass(frozen=True)
class Tap:
    """One tap of the kernel, at evenly spaced positions: those across a row or, where a row has one, its samples."""

    number: Value  # within a patch
    patch: Value  # the number of the first position's patch
    source: Value  # what the first position reads
    positions: Index
    spacing: int  # floats from what one position reads to what the next does
    first: Index  # positions from `first` to `stop` read values, and the others padding
    stop: Index


class PatchLayout:
    """How an operation's patches lie in its source."""

    def __init__(self, op: g.Patches, step: Step) -> None:
        self.op, self.step, self.places, self.padded = op, step, op.across.places, op.is_padded
        # Neighbouring taps across a row are read as one run of floats.
        self.unbroken = isinstance(op, g.Dense) and op.across.dilation == 1 and not self.padded
        self.runs, self.run = (1, op.across.taps * op.channels) if self.unbroken else (op.across.taps, op.channels)
        self.spacing = step.source.stride if self.places == 1 else op.across.stride * op.channels

    def chunks(self, *contiguous: Matrix) -> Iterator[tuple[Index, Index, Index]]:
        """Loop over (first row, rows, patches), for rows that are adjacent in each of those matrices."""
        step, cells = self.step, self.step.samples * self.places
        if step.stop - step.first == 1:
            yield step.first, 1, cells
            return
        row, most = Variable(step.first), (ir.as_value(CHUNK) // cells).max(1)
        with ir.repeat(lambda: row.value < step.stop):
            rows = ir.minimum(step.stop - row.value, most)
            for matrix in (matrix for matrix in contiguous if matrix.period):
                rows = ir.minimum(rows, matrix.adjacent(row.value))
            yield row.value, rows, rows * cells
            row.value += rows

    @contextmanager
    def taps(self, top: Index, rows: Index) -> Iterator[Tap]:
        """Loop over all that `rows` rows read, from `top` on."""
        time, across, step, width = self.op.time, self.op.across, self.step, self.step.source.width
        positions, groups = (step.samples, 1) if self.places == 1 else (self.places, step.samples)
        with ir.loop(self.runs) as along, ir.loop(rows) as below, ir.loop(time.taps) as down, ir.loop(groups) as sample:
            column = (along * across.dilation - across.padding) * self.op.channels
            row = (top + below) * time.stride + down * time.dilation - time.padding
            bounds: tuple[Index, Index] = 0, positions
            if self.padded:
                first, stop = ((edge - column + self.spacing - 1).max(0) // self.spacing for edge in (0, width))
                if self.places == 1:
                    stop = (first.equals(0) & (stop > 0)).select(positions, 0)
                bounds = first, ((row >= 0) & (row < step.source.rows)).select(stop.min(positions), 0)
            number, patch = down * self.runs + along, (below * step.samples + sample) * self.places
            source = step.source.row(row).at((sample * width + column) * 4)
            yield Tap(number, patch, source, positions, self.spacing, *bounds)

    def copy(self, tap: Tap, target: Value, stride: int, source: Value, item_bytes: int, padding: float) -> None:
        """Into patches that lie `stride` bytes apart. Runs are short, so the innermost loop is the one over patches."""
        words, lanes = self.run * item_bytes // 4, self.step.lanes
        if self.padded:
            with ir.when(tap.stop - tap.first < tap.positions), ir.loop(tap.positions) as place:  # noqa: SIM117
                with ir.when((place < tap.first) | (place >= tap.stop)):
                    ir.fill(target.at(place * stride), padding, words, lanes)
        for offset, kind in ir.cover(words, lanes):
            with ir.loop(tap.stop, start=tap.first) as place:
                values = source.at(place * tap.spacing * item_bytes + offset).load(kind)
                target.at(place * stride + offset).store(values)


def scratch_bytes(op: g.Dense, layer: PackedLayer, tile: int) -> int:
    """For the patches, the layer's own needs, and then a tile's source as codes."""
    most = max(CHUNK, tile * op.across.places)
    return most * layer.inputs * 4 + LINE + layer.scratch_bytes(most) + 2 * (tile * op.source.size + SEGMENT)


def dense(op: g.Dense, layer: PackedLayer, tile: int, step: Step) -> Index:
    """Gives nonzero if a quantizer met a NaN. `tile` is the most samples that the step may be given."""
    patches, met_nan, size = PatchLayout(op, step), Variable(0), layer.inputs
    places, rows_in_all = patches.places, step.stop - step.first
    stride = step.target.stride // places
    single = places == 1 and (rows_in_all == 1 or step.target.period > 1)
    evenly = places * patches.spacing == step.source.stride
    overlapping = rows_in_all * places * size > op.source.size
    if patches.unbroken and evenly and op.time.taps == op.time.stride == 1:  # the inputs are read where they lie
        for row, _, count in patches.chunks(step.target, step.source):
            x, out = step.source.row(row - op.time.padding), step.target.row(row)
            met_nan.value |= layer.apply(x, patches.spacing, out, stride, step.scratch, count, single)
    elif op.layer.is_int8 and overlapping and not (layer.by_columns or step.source.period or op.channels % 4):
        return _from_codes(op, layer, tile, patches)
    elif layer.kind == FLOAT_TILES and patches.run >= SHORTEST_RUN and rows_in_all * places >= step.isa.tile_rows:
        _from_pointers(layer, patches)
    else:  # copy a few rows' patches, and multiply them while they are in cache
        for row, rows, count in patches.chunks(step.target):
            with patches.taps(row, rows) as tap:
                target = step.scratch.at((tap.patch * size + tap.number * patches.run) * 4)
                patches.copy(tap, target, size * 4, tap.source, 4, 0.0)
            spare = step.scratch.at(round_up(ir.as_value(count) * size * 4, LINE))
            met_nan.value |= layer.apply(step.scratch, size, step.target.row(row), stride, spare, count, single)
    return met_nan.value


def _from_pointers(layer: PackedLayer, patches: PatchLayout) -> None:
    """A float convolution that reads its inputs where they lie, through a list of where each patch's runs begin."""
    step, taps, zeros = patches.step, layer.inputs // patches.run, layer.place(np.zeros(patches.run, np.float32))
    for row, rows, count in patches.chunks(step.target):
        with patches.taps(row, rows) as tap, ir.loop(tap.positions) as position:
            inside = (position >= tap.first) & (position < tap.stop)
            run = inside.select(tap.source.at(position * tap.spacing * 4), zeros)
            step.scratch.at(((tap.patch + position) * taps + tap.number) * 8).store(run)
        layer.apply_to_pointers(step.scratch, taps, step.target.row(row), count)


def _from_codes(op: g.Dense, layer: PackedLayer, tile: int, patches: PatchLayout) -> Value:
    """An INT8 convolution that quantizes each value once, not once for each tap, and builds its patches from bytes."""
    step, coding, met_nan, time = patches.step, layer.coding, Variable(0), op.time
    codes = step.scratch.at(layer.scratch_bytes(max(CHUNK, tile * patches.places)))
    source_masks = step.samples * op.source.size + SEGMENT

    def codes_of(floats: Value) -> Value:
        return codes.at(floats.address - step.source.row(0).address >> 2)

    multiplier = np.ones(1) if op.layer.input_multiplier is None else op.layer.input_multiplier
    multipliers = layer.place(np.resize(multiplier, tile * op.source.width + LINE).astype(np.float32))
    scale = layer.place(np.array([op.layer.input_scale], np.float32)).load(F32)
    read = time.reads()[step.first : step.stop]
    read = read[(read >= 0) & (read < op.source.rows)]
    with ir.loop(int(read.max(initial=-1)) + 1, start=int(read.min(initial=op.source.rows))) as top:
        x, count = step.source.row(top), step.samples * op.source.width
        met_nan.value |= quantize(step.isa, coding, count, multipliers, scale, x, codes_of(x), source_masks)

    masks, stride = code_layout(layer.inputs, coding)
    planes: list[tuple[int, Index]] = [(0, 0), (masks, source_masks)] if coding is Coding.MAGNITUDE else [(0, 0)]
    zeros = np.full(4, 128 if coding is Coding.SHIFTED else 0, np.uint8).view(np.float32).item()
    for row, rows, count in patches.chunks(step.target):
        for to, _ in planes if masks > layer.inputs else ():  # the layer reads whole segments
            with ir.loop(count) as patch:
                ir.fill(step.scratch.at(patch * stride + masks - SEGMENT + to), zeros, SEGMENT // 4, step.lanes)
        with patches.taps(row, rows) as tap:
            target = step.scratch.at(tap.patch * stride + tap.number * patches.run)
            for to, start in planes:
                patches.copy(tap, target.at(to), stride, codes_of(tap.source).at(start), 1, zeros)
        layer.apply(None, layer.inputs, step.target.row(row), layer.outputs, step.scratch, count, single=False)
    return met_nan.value


def pool(op: g.Pool, step: Step) -> None:
    with ir.loop(step.stop, start=step.first) as row:
        target = step.target.row(row)
        with ir.loop(step.samples) as sample:
            ir.fill(target.at(sample * op.width * 4), {"max": -math.inf, "sum": 0.0}[op.kind], op.width, step.lanes)
        with PatchLayout(op, step).taps(row, 1) as tap, ir.loop(tap.stop, start=tap.first) as position:
            for index, x, valid in ir.vectors(tap.source.at(position * tap.spacing * 4), op.channels, step.lanes):
                place = target.at(((tap.patch + position) * op.channels + index) * 4)
                total = place.load(x.type)
                place.store_first(valid, x.is_nan().select(x, total.max(x)) if op.kind == "max" else total + x)
