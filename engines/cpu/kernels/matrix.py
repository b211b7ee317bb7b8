"""Where an operation's values lie, and what the code of one step is given.

Values are stored as (row, sample, width), so that one step of a recurrence is one matrix product for all the samples of
a tile. In a stream there is one sample, and the rows form a ring that turns by one place on each tick: what the slide
leaves unchanged is then already where the next window looks for it.
"""

from dataclasses import dataclass

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import Index, Value
from sparsegate.engines.cpu.isa import Isa


class Matrix:
    def __init__(self, base: Value, rows: int, width: int, stride: int, samples: Index, period: int, tick: Index):
        """`stride` is the floats from one sample to the next. A `period` of 0 is a matrix that does not turn."""
        self.rows, self.width, self.stride, self.period = rows, width, stride, period
        self._base, self._row_bytes, self._places = base, samples * stride * 4, rows * period
        self._turn = tick % self._places if period else 0

    def _place(self, row: Index) -> Index:
        if not self.period:
            return row
        place = ir.as_value(self._turn + row * self.period)
        return (place < self._places).select(place, place - self._places)

    def row(self, row: Index) -> Value:
        return self._base.at(self._place(row) * self._row_bytes)

    def adjacent(self, row: Index) -> Index:
        """In a matrix that turns, how many rows lie one after another in memory, from this one on."""
        return self._places - self._place(row) if self.period == 1 else 1


@dataclass(frozen=True)
class Step:
    """Compute the rows of `target` from `first` to `stop`."""

    isa: Isa
    target: Matrix
    sources: list[Matrix]
    scratch: Value
    samples: Index
    first: int
    stop: int

    @property
    def source(self) -> Matrix:
        return self.sources[0]

    @property
    def lanes(self) -> int:
        return self.isa.lanes
