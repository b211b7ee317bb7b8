"""The recurrence of an LSTM or a GRU.

A step's `table` holds its gate products. Rows before `coarse` take those in `entries` and shorter gate functions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sparsegate.engines.cpu.memory import LINE
from sparsegate.engines.cpu.sequence import gate_products, gates
from sparsegate.engines.cpu.sequence.records import Call, copy, fill
from sparsegate.engines.cpu.vector import F32, Value, Variable, loop, repeat, round_up, vector, when
from sparsegate.engines.graph import Recurrent

CHUNK = 24  # states multiplied at once: their sums should stay in cache until they are used


def state_floats(op: Recurrent, sequences: int, lanes: int) -> int:
    """Room for the hidden states, and for the cell states before and after a step."""
    return 3 * (sequences + 1) * (op.width + 2 * lanes)


def scratch_bytes(inputs: int, outputs: int) -> int:
    """For the sums of a chunk, and the codes of its states."""
    return 4 * CHUNK * outputs + 2 * LINE + gate_products.scratch_bytes(inputs, CHUNK)


def from_states(c: Call) -> None:
    """The input products of a layer that reads another's states. Their rows do not turn, even in a stream."""
    zero = c.first.like(0)
    bounds = (rows * c.samples for rows in (c.first, c.stop, c.step["coarse"]))
    with _chunks(c, *bounds) as (first, count, weights, turn):
        x, out = (matrix.row(zero).at(first * matrix.width * 4) for matrix in (c.source, c.target))
        gate_products.multiply(weights, x, out, c.scratch, count, turn)


def along_time(kind: str, c: Call) -> None:
    """Run each sample's window from a zero state."""
    room = c.samples * round_up(c.target.width, 2 * c.lanes)
    fill(c.scratch, 0.0, room * 2, c.lanes)
    hidden, cells = Variable(c.scratch), c.scratch.at(room * 4)
    with loop(c.stop - c.first) as count:
        row = c.step["backwards"].differs(0).choose(c.stop - 1 - count, c.first + count)
        step = _Step(kind, c, c.source.row(row), c.source.width, hidden.value, cells, c.target.row(row), cells)
        coarse = (row < c.step["coarse"]).choose(c.samples, 0)
        step.run(c.samples, coarse, count, cells.at(room * 4))
        hidden.value = c.target.row(row)


def in_flight(kind: str, c: Call) -> None:
    """Advance every window that has begun by one step. Row `i` is the state of the one that began `i` ticks ago.

    That is the arithmetic of one whole window, but as a matrix product: the weights are read once, not once a row.
    """
    count, units = c.target.rows, c.target.width
    spaced, zero = round_up(units, 2 * c.lanes), count.like(0)
    hidden, cells, new_cells = (c.other.row(zero).at((count + 1) * spaced * (4 * part)) for part in range(3))
    products = c.source.row(c.step["newest"].differs(0).choose(count - 1, 0))
    stride = c.step["newest"].equals(0).choose(c.source.width, 0)
    step = _Step(kind, c, products, stride, hidden, cells, c.target.row(zero), new_cells)
    step.run(count, c.step["coarse"], zero, c.scratch)
    # Every window grows a tick older. Row 0 stays zero, for the one that begins next.
    copy(hidden.at(units * 4), c.target.row(zero), count * units, c.lanes)
    if kind == "lstm":
        copy(cells.at(spaced * 4), new_cells, count * spaced, c.lanes)


@contextmanager
def _chunks(c: Call, first: Value, stop: Value, coarse: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over (first state, count, their gate products, the chunk's number). States before `coarse` are coarse."""
    state, number = Variable(first), Variable(first.like(0))
    with repeat(lambda: state.value < stop, stop.builder):
        early = state.value < coarse
        count = (early.choose(coarse.at_most(stop), stop) - state.value).at_most(CHUNK)
        yield state.value, count, early.choose(c.step["entries"], c.step["table"]), number.value
        state.value += count
        number.value += 1


@dataclass(frozen=True)
class _Step:
    """One step of several sequences. Their cell states are spaced by whole pairs of vectors."""

    kind: str
    call: Call
    products: Value
    product_stride: Value
    hidden: Value
    cells: Value
    new_hidden: Value
    new_cells: Value

    def run(self, sequences: Value, coarse: Value, turn: Value, sums: Value) -> None:
        c = self.call
        codes = sums.at(round_up(sequences.at_most(CHUNK) * c.source.width * 4, LINE) + LINE)
        with _chunks(c, turn.like(0), sequences, coarse) as (top, count, weights, number):
            x = self.hidden.at(top * c.target.width * 4)
            gate_products.multiply(weights, x, sums, codes, count, turn + number)
            for functions, applies in ((gates.COARSE, top < coarse), (gates.FINE, top >= coarse)):
                with when(applies):
                    self._finish(functions, top, count, sums)

    def _finish(self, functions: gates.Gates, top: Value, count: Value, sums: Value) -> None:
        """Gates are long chains of arithmetic. In short passes, two vectors wide, the CPU overlaps more of them."""
        c, units = self.call, self.call.target.width
        floats, spaced = vector(F32, 2 * c.lanes), round_up(units, 2 * c.lanes)
        # What each computes, from which states, and into which, with the floats between one sequence and the next.
        passes: dict[str, list[tuple[Callable[..., Value], Value, Value, Value, Value]]] = {
            "lstm": [
                (functions.lstm_cell, self.cells, spaced, self.new_cells, spaced),
                (functions.lstm_state, self.new_cells, spaced, self.new_hidden, units),
            ],
            "gru": [(functions.gru_state, self.hidden, units, self.new_hidden, units)],
        }
        for compute, source, source_stride, target, target_stride in passes[self.kind]:
            with loop(top + count, start=top) as sequence, loop(units, 2 * c.lanes) as start:
                rows = (
                    self.products.at(sequence * self.product_stride * 4),
                    sums.at((sequence - top) * c.source.width * 4),
                )
                inward, around = (
                    [row.at((units * gate + start) * 4).load(floats) for gate in range(gates.COUNTS[self.kind])]
                    for row in rows
                )
                values = compute(inward, around, source.at((sequence * source_stride + start) * 4).load(floats))
                target.at((sequence * target_stride + start) * 4).store_first(target_stride - start, values)
