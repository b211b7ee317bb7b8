"""Float layers. Each output is summed in one fixed order, whatever the batch size and the instruction set."""

from collections.abc import Sequence

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, POINTER, Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels.rows import Rows
from sparsegate.engines.cpu.kernels.tiles import Sums, each_tile, vector_weights

HEAD_LANES = 16  # partial sums along the inputs of a narrow layer
HEAD_GROUP = 4  # its outputs that are summed together


def float_tiles(isa: Isa, taps: int, rows: Rows) -> None:
    """With `taps`, a row of `x` holds that many pointers, each to its share of the inputs. With 0, it holds them."""
    inputs, floats = rows.layer.inputs, ir.vector(F32, isa.lanes)
    run = inputs // (taps or 1)

    def so_far(row: Index, first: Index) -> Value:
        return rows.output(row).at(first * 4).load(floats) if rows.layer.resumes else ir.constant(floats, 0)

    def multiply(top: Index, height: int, firsts: Sequence[Index]) -> Sums:
        sums = [[Variable(so_far(top + below, first)) for first in firsts] for below in range(height)]
        starts = vector_weights(isa, rows.weights, firsts, inputs * 4)
        with ir.loop(taps or 1) as tap:
            sources = [rows.input(top + below) for below in range(height)]
            if taps:
                sources = [source.at(tap * 8).load(POINTER) for source in sources]
            for first, unrolled in ir.blocks(run, (4, 1) if height == isa.tile_rows else (1,)):
                for index in (first + step for step in range(unrolled)):
                    place = (tap * run + index) * (2 * isa.bytes)
                    columns = [start.at(place).load(floats) for start in starts]
                    for source, totals in zip(sources, sums, strict=True):
                        x = source.at(index * 4).load(F32).splat(isa.lanes)
                        for column, total in zip(columns, totals, strict=True):
                            total.value = column.fma(x, total.value)
        return sums

    each_tile(isa, rows, multiply)


def float_head(rows: Rows) -> None:
    """Too few outputs to fill a vector: run the vectors along the inputs instead, for a group of outputs at a time."""
    layer, group = rows.layer, min(rows.layer.outputs, HEAD_GROUP)
    row_bytes = round_up(layer.inputs, HEAD_LANES) * 4
    with ir.loop(rows.count) as row, ir.loop(layer.outputs, group) as start:
        first = start.min(layer.outputs - group)  # the last group overlaps the one before
        sums = [Variable(ir.constant(ir.vector(F32, HEAD_LANES), 0)) for _ in range(group)]
        for index, x, _ in ir.vectors(rows.input(row), layer.inputs, HEAD_LANES):
            for output, total in enumerate(sums):
                weights = rows.weights.at((first + output) * row_bytes + index * 4).load(x.type)
                total.value = weights.fma(x, total.value)
        totals = _totals([sums[output % group].value for output in range(HEAD_GROUP)])
        rows.output(row).at(first * 4).store_first(group, rows.rectified(first, totals))


def _totals(partial: list[Value]) -> Value:
    """A vector of the totals of four vectors."""
    while (lanes := partial[0].lanes) > HEAD_GROUP:
        partial = [sums.shuffle(range(lanes // 2)) + sums.shuffle(range(lanes // 2, lanes)) for sums in partial]
    while len(partial) > 1:
        pairs = zip(partial[::2], partial[1::2], strict=True)
        partial = [left.shuffle((0, 2, 4, 6), right) + left.shuffle((1, 3, 5, 7), right) for left, right in pairs]
    return partial[0]
