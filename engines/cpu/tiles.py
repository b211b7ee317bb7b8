"""Walk a layer in tiles of rows × outputs whose sums stay in registers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.records import Rows
from sparsegate.engines.cpu.vector import Value, Variable, round_up, when, whole_steps

Sums = list[list[Variable]]  # by row, then by vector of outputs

# (the tile's first row, its height, the first output of each of its vectors) -> its sums
Multiply = Callable[[Value, int, Sequence[Value]], Sums]


def each_tile(
    isa: Isa,
    rows: Rows,
    single: bool,
    multiply: Multiply,
    largest: tuple[int, int] | None = None,
    wanted: Callable[[Value], Value] | None = None,
) -> None:
    """A panel of weights serves every row while it is in cache. A single row takes several panels at once.

    `largest` is a tile's most rows and panels in a batch, and `wanted` picks tiles by their first row.
    """
    tallest, widest = (1, 4) if single else largest or (isa.tile_rows, 1)
    count = rows.count.like(1) if single else rows.count
    output = Variable(count.like(0))
    for panels in _halvings(widest):
        with whole_steps(output, round_up(rows.layer["outputs"], isa.panel), panels * isa.panel) as first:
            firsts = [first + index * isa.lanes for index in range(2 * panels)]
            row = Variable(count.like(0))
            for height in _halvings(tallest):
                with whole_steps(row, count, height) as top, when(wanted(top)) if wanted else nullcontext():
                    for below, sums in enumerate(multiply(top, height, firsts)):
                        for start, total in zip(firsts, sums, strict=True):
                            rows.finish(top + below, start, total.value)


def _halvings(largest: int) -> list[int]:
    return [largest >> times for times in range(largest.bit_length())]


def vector_weights(isa: Isa, weights: Value, firsts: Sequence[Value], bytes_per_output: Value) -> list[Value]:
    """Where the weights of each vector of outputs begin. The two vectors of a panel alternate in memory."""
    panels = [weights.at(first * bytes_per_output) for first in firsts[::2]]
    return [panel.at(half * isa.bytes) for panel in panels for half in range(2)]
