"""Walk a layer in tiles of rows × outputs whose sums stay in registers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels.rows import Rows

Sums = list[list[Variable]]  # by row, then by vector of outputs

# (the tile's first row, its height, the first output of each of its vectors) -> its sums
Multiply = Callable[[Index, int, Sequence[Index]], Sums]


def each_tile(
    isa: Isa,
    rows: Rows,
    multiply: Multiply,
    largest: tuple[int, int] | None = None,
    wanted: Callable[[Index], Value] | None = None,
) -> None:
    """A panel of weights serves every row while it is in cache. A single row takes several panels at once.

    `largest` is a tile's most rows and panels in a batch, and `wanted` picks tiles by their first row.
    """
    tallest, widest = (1, 4) if rows.count == 1 else largest or (isa.tile_rows, 1)
    outputs, stride = rows.layer.outputs, rows.layer.out_stride
    padded = round_up(outputs, isa.panel)
    for first, width in ir.blocks(padded, [panels * isa.panel for panels in _halvings(widest)]):
        # Where one tile ends the layer, it leaves out a vector that holds only padding.
        places = range(0, min(width, outputs - first) if isinstance(first, int) else width, isa.lanes)
        for top, height in ir.blocks(rows.count, _halvings(tallest)):
            with ir.when(wanted(top)) if wanted else nullcontext():
                for below, sums in enumerate(multiply(top, height, [first + place for place in places])):
                    for place, total in zip(places, sums, strict=True):
                        whole = padded - width + place + isa.lanes <= stride
                        rows.finish(top + below, first + place, total.value, whole)


def _halvings(largest: int) -> list[int]:
    return [largest >> times for times in range(largest.bit_length())]


def vector_weights(isa: Isa, weights: Value, firsts: Sequence[Index], bytes_per_output: int) -> list[Value]:
    """Where the weights of each vector of outputs begin. The two vectors of a panel alternate in memory."""
    panels = [weights.at(first * bytes_per_output) for first in firsts[::2]]
    return [panel.at(half * isa.bytes) for panel in panels for half in range(2)][: len(firsts)]
