"""The records that describe a graph to compiled code, and how that code finds a row.

An operation's values are stored as (row, sample, width), so that one step of a recurrence is one matrix product for all
the samples of a tile. In a stream there is one sample, and the rows form a ring that turns by one place on each tick:
what the slide leaves unchanged is then already where the next window looks for it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sparsegate.engines.cpu.compiler import Emit
from sparsegate.engines.cpu.records import ADDRESS, emit_layer, pointer, read
from sparsegate.engines.cpu.vector import F32, I64, Value, loop, vector, when


def integers(*names: str) -> list[tuple[str, type[np.int64]]]:
    return [(name, np.int64) for name in names]


# `offset` is in bytes from the start of the working memory. A `period` of 0 is a matrix that does not turn.
MATRIX = np.dtype(integers("offset", "rows", "width", "period"))

STEP = np.dtype(
    [
        *((name, ADDRESS) for name in ("routine", "target", "source", "other")),
        *integers("first", "stop", "kept_first", "kept_stop"),  # the rows to compute, and those that a stream keeps
        *((name, ADDRESS) for name in ("table", "entries")),
        *integers("table_stride", "layer", "codes", "backwards", "newest", "coarse"),
        *integers("inputs", "outputs", "places"),  # the floats in and out at each place of a row
        *integers("taps", "stride", "dilation", "padding"),  # along time, in rows
        *integers("across_taps", "across_stride", "across_dilation", "across_padding", "run"),  # in floats
        ("epsilon", np.float32),
    ],
    align=True,
)


def address(place: Value) -> Value:
    return place.convert("ptrtoint", I64)


class Matrix:
    def __init__(self, record: Value, memory: Value, samples: Value, tick: Value) -> None:
        fields = read(record, MATRIX)
        self.rows, self.width = fields["rows"], fields["width"]
        self._base, self._row_bytes = memory.at(fields["offset"]), samples * self.width * 4
        self._pitch = fields["period"].at_least(1)
        self._places = self.rows * self._pitch
        self._turn = fields["period"].equals(0).choose(tick.like(0), tick) % self._places

    def _place(self, row: Value) -> Value:
        place = self._turn + row * self._pitch
        return (place < self._places).choose(place, place - self._places)

    def row(self, row: Value) -> Value:
        return self._base.at(self._place(row) * self._row_bytes)

    def adjacent(self, row: Value) -> Value:
        """How many rows lie one after another in memory, from this one on."""
        return self._pitch.equals(1).choose(self._places - self._place(row), 1)


@dataclass(frozen=True)
class Call:
    """The arguments of a step's routine, which computes the rows from `first` to `stop`."""

    step: dict[str, Value]
    target: Matrix
    source: Matrix
    other: Matrix
    scratch: Value
    samples: Value
    first: Value
    stop: Value
    lanes: int

    def apply(
        self, layer: Value, x: Value, x_step: Value, out: Value, out_step: Value, count: Value, spare: Value
    ) -> Value:
        """Run a packed layer on `count` vectors, which lie the given numbers of floats apart."""
        return emit_layer(layer, address(x), x_step * 4, address(out), out_step * 4, count, address(spare))


def as_routine(body: Callable[[Call], Value | None], lanes: int) -> Emit:
    """Give `body` the signature that every step's routine has. It may return whether a quantizer met a NaN."""

    def emit(
        step: Value, memory: Value, scratch: Value, samples: Value, tick: Value, first: Value, stop: Value
    ) -> Value | None:
        fields = read(pointer(step), STEP)
        target, source, other = (
            Matrix(fields[name], pointer(memory), samples, tick) for name in ("target", "source", "other")
        )
        return body(Call(fields, target, source, other, pointer(scratch), samples, first, stop, lanes))

    return emit


def cover(count: Value, lanes: int, visit: Callable[[Value, int], None]) -> None:
    """Call `visit(byte offset, lanes)` to cover `count` floats. Visiting some twice beats a masked store."""
    widths = [width for width in (16, 8, 4, 1) if width <= lanes]
    for width, wider in zip(widths, [2**62, *widths], strict=False):
        with when((count >= width) & (count < wider)):
            last = (count - width) * 4
            with loop(last, width * 4) as offset:
                visit(offset, width)
            visit(last, width)


def copy(target: Value, source: Value, count: Value, lanes: int) -> None:
    cover(count, lanes, lambda offset, width: target.at(offset).store(source.at(offset).load(vector(F32, width))))


def fill(target: Value, value: float, count: Value, lanes: int) -> None:
    cover(count, lanes, lambda offset, width: target.at(offset).store(count.constant(vector(F32, width), value)))


def total_of(values: Value) -> Value:
    """Of a vector's floats, in one order on every instruction set."""
    while (half := values.lanes // 2) > 0:
        values = values.pick(range(half)) + values.pick(range(half, 2 * half))
    return values.view(F32)
