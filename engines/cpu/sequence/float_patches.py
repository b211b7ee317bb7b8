"""A float convolution that reads its inputs where they lie, through a list of where each patch's runs begin."""

from collections.abc import Sequence

from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.records import LAYER, Rows, pointer, read
from sparsegate.engines.cpu.sequence.patches import convolve, each_chunk, each_tap
from sparsegate.engines.cpu.sequence.records import Call, address
from sparsegate.engines.cpu.tiles import Sums, each_tile, vector_weights
from sparsegate.engines.cpu.vector import F32, POINTER, Value, Variable, loop, vector, when, whole_steps

SHORTEST_RUN = 16  # floats. Shorter runs are quicker to copy than to follow


def convolve_floats(isa: Isa, c: Call) -> None:
    """For a layer of float tiles. `table` holds a run of zeros, which stands for padding."""
    step, layer = c.step, read(pointer(c.step["layer"]), LAYER)
    cells, taps = c.samples * step["places"], step["taps"] * step["across_taps"]
    fills_a_tile = (c.stop - c.first) * cells >= isa.tile_rows
    with when(fills_a_tile ^ 1):
        convolve(c)
    with when(fills_a_tile), each_chunk(c, lambda _: c.stop) as (row, rows):
        with each_tap(c, row, rows) as tap, loop(tap.positions) as position:
            inside = (position >= tap.first) & (position < tap.stop)
            run = inside.choose(tap.source.at(position * tap.spacing * 4), step["table"])
            c.scratch.at(((tap.patch + position) * taps + tap.number) * 8).store(run)
        out, stride, count = c.target.row(row), step["outputs"] * 4, rows * cells
        _multiply(isa, Rows(layer, c.scratch, taps * 8, out, stride, count, c.scratch), taps, step["run"])
        with when(address(layer["activate"]).differs(0)):
            layer["activate"].invoke(step["layer"], address(out), stride, address(out), stride, count, count)


def _multiply(isa: Isa, lists: Rows, taps: Value, run: Value) -> None:
    """In the order of `float_tiles`, so that both give the same bits."""
    floats = vector(F32, isa.lanes)

    def tile(top: Value, height: int, firsts: Sequence[Value]) -> Sums:
        sums = [[Variable(top.constant(floats, 0)) for _ in firsts] for _ in range(height)]
        starts = vector_weights(isa, lists.layer["many_weights"], firsts, lists.layer["inputs"] * 4)
        with loop(taps) as tap:
            runs = [lists.input(top + below).at(tap * 8).load(POINTER) for below in range(height)]
            position = Variable(run.like(0))
            for unrolled in (4, 1) if height == isa.tile_rows else (1,):
                with whole_steps(position, run, unrolled) as first:
                    for index in (first + step for step in range(unrolled)):
                        columns = [start.at((tap * run + index) * (2 * isa.bytes)).load(floats) for start in starts]
                        for x, totals in zip((own.at(index * 4).load(F32) for own in runs), sums, strict=True):
                            for column, total in zip(columns, totals, strict=True):
                                total.value = column.times_plus(x, total.value)
        return sums

    each_tile(isa, lists, False, tile)
