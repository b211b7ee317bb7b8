"""The recurrence of an LSTM or a GRU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, I32, POINTER, Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels import gate_products, gates
from sparsegate.engines.cpu.kernels.gate_products import GateProducts
from sparsegate.engines.cpu.kernels.linear import Place
from sparsegate.engines.cpu.kernels.matrix import Step
from sparsegate.engines.cpu.kernels.rows import LINE
from sparsegate.engines.graph import Operation, Recurrent

CHUNK = 24  # states multiplied at once: their sums should stay in cache until they are used


@dataclass(frozen=True)
class Products:
    """The gate products of a layer. Its first `coarse_rows` take the `coarse` ones, and shorter gate functions."""

    fine: GateProducts
    coarse: GateProducts | None
    coarse_rows: int

    def chunks(self, first: Index, stop: Index, coarse: Index) -> Iterator[tuple[Value, Value, GateProducts, Value]]:
        """Loop over (first state, count, their products, the chunk's number). States before `coarse` are coarse."""
        state, number = Variable(first), Variable(0)
        for products, end in ((self.coarse, ir.minimum(coarse, stop)), (self.fine, stop)):
            if products:
                with ir.repeat(lambda: state.value < end):  # noqa: B023
                    count = (end - state.value).min(CHUNK)
                    yield state.value, count, products, number.value
                    state.value += count
                    number.value += 1


def state_floats(op: Operation, sequences: int) -> int:
    """Room for the hidden states, and for the cell states before and after a step."""
    return 3 * (sequences + 1) * (op.width + 32)  # each is padded to two of the widest vectors


def scratch_bytes(inputs: int, outputs: int) -> int:
    """For the sums of a chunk, and the codes of its states."""
    return 4 * CHUNK * outputs + 2 * LINE + gate_products.scratch_bytes(inputs, CHUNK)


def from_states(products: Products, step: Step) -> None:
    """The input products of a layer that reads another's states. Their rows do not turn, even in a stream."""
    bounds = (rows * step.samples for rows in (step.first, step.stop, products.coarse_rows))
    for first, count, own, turn in products.chunks(*bounds):
        x, out = (matrix.row(0).at(first * matrix.width * 4) for matrix in (step.source, step.target))
        own.multiply(x, out, step.scratch, count, turn)


def along_time(op: Recurrent, products: Products, state: Value | None, place: Place, step: Step) -> None:
    """Run each sample's window from the first state. A stream keeps its cell `state`, to go on when a row arrives."""
    room = step.samples * round_up(op.width, 2 * step.lanes) * 4
    hidden, cells = Variable(step.scratch), state or step.scratch.at(room)
    if step.first and not op.backwards:
        hidden.value = step.target.row(step.first - 1)
    else:
        for start in (step.scratch, cells):
            ir.call("memset", POINTER, start, ir.constant(I32, 0), room)
        _start(op, place, step.scratch, cells, step.samples, step.lanes)
    with ir.loop(step.stop - step.first) as count:
        row = step.stop - 1 - count if op.backwards else step.first + count
        states = hidden.value, cells, step.target.row(row), cells
        coarse = (row < products.coarse_rows).select(step.samples, 0)
        inputs = step.source.row(row), op.source.width
        _advance(step.isa, op, products, inputs, states, (step.samples, coarse), count, step.scratch.at(2 * room))
        hidden.value = step.target.row(row)


def in_flight(op: Recurrent, products: Products, state: Value, place: Place, step: Step) -> None:
    """Advance windows by one step. Row `i` is the state of the one that began `i` ticks ago.

    The last row is the answer's, and comes first. The rest follow as one matrix product, which reads the weights once.
    """
    last, units, spaced = op.rows - 1, op.width, round_up(op.width, 2 * step.lanes)
    hidden, cells, new_cells, last_sums = (state.at((op.rows + 1) * spaced * 4 * part) for part in range(4))
    # They all read the newest row of a ring, or else each its own row of another layer in flight.
    inputs = (step.source.row(last), 0) if step.source.period else (step.source.row(0), op.source.width)
    states = hidden, cells, step.target.row(0), new_cells
    if step.first == last:
        stride, top, count = map(ir.as_value, (inputs[1], last, 1))
        _gates(step.isa.for_floats, op.kind, gates.FINE, units, inputs[0], stride, last_sums, top, count, *states)
        return
    _start(op, place, hidden, cells, 1, step.lanes)
    _advance(step.isa, op, products, inputs, states, (last, products.coarse_rows), 0, step.scratch)
    # Every window grows a tick older. Row 0 stays, for the one that begins next.
    ir.copy(hidden.at(units * 4), step.target.row(0), last * units, step.lanes)
    if op.kind == "lstm":
        ir.copy(cells.at(spaced * 4), new_cells, last * spaced, step.lanes)
    products.fine.multiply(hidden.at(last * units * 4), last_sums, step.scratch, 1, 0)


def _start(op: Recurrent, place: Place, hidden: Value, cells: Value, sequences: Index, lanes: int) -> None:
    """Write a learned first state over the zeros."""
    if op.start is not None:
        with ir.loop(sequences) as sequence:
            for target, stride, start in zip(
                (hidden, cells), (op.width, round_up(op.width, 2 * lanes)), op.start, strict=True
            ):
                ir.copy(target.at(sequence * stride * 4), place(start), op.width, lanes)


def _advance(
    isa: Isa,
    op: Recurrent,
    products: Products,
    inputs: tuple[Value, int],
    states: tuple[Value, Value, Value, Value],
    sequences: tuple[Index, Index],
    turn: Index,
    sums: Value,
) -> None:
    """One step of several sequences.

    `inputs` are their input products, and the floats between those. `states` are the hidden and the cell states before
    the step, and after it. `sequences` are how many there are, and how many of the first are coarse.
    """
    codes = sums.at(round_up(ir.as_value(ir.minimum(sequences[0], CHUNK)) * op.source.width * 4, LINE) + LINE)
    for top, count, own, number in products.chunks(0, *sequences):
        own.multiply(states[0].at(top * op.width * 4), sums, codes, count, number + turn)
        functions = gates.FINE if own is products.fine else gates.COARSE
        _gates(
            isa.for_floats, op.kind, functions, op.width, inputs[0], ir.as_value(inputs[1]), sums, top, count, *states
        )


@ir.kernel
def _gates(
    isa: Isa, kind: str, functions: gates.Gates, units: int, inputs: Value, stride: Value, sums: Value, *rest: Value
) -> None:
    """Gates are long chains of arithmetic. In short passes, two vectors wide, the CPU overlaps more of them."""
    top, count, hidden, cells, new_hidden, new_cells = rest
    floats, spaced, gate_count = ir.vector(F32, 2 * isa.lanes), round_up(units, 2 * isa.lanes), gates.COUNTS[kind]
    # What each computes, from which states, and into which, with the floats between one sequence and the next.
    passes: dict[str, list[tuple[Callable[..., Value], Value, int, Value, int]]] = {
        "lstm": [
            (functions.lstm_cell, cells, spaced, new_cells, spaced),
            (functions.lstm_state, new_cells, spaced, new_hidden, units),
        ],
        "gru": [(functions.gru_state, hidden, units, new_hidden, units)],
    }
    for compute, source, source_stride, target, target_stride in passes[kind]:
        with ir.loop(top + count, start=top) as sequence, ir.loop(units, 2 * isa.lanes) as start:
            rows = inputs.at(sequence * stride * 4), sums.at((sequence - top) * gate_count * units * 4)
            of_input, of_state = (
                [row.at((units * gate + start) * 4).load(floats) for gate in range(gate_count)] for row in rows
            )
            values = compute(of_input, of_state, source.at((sequence * source_stride + start) * 4).load(floats))
            room = values.lanes if target_stride == spaced else target_stride - start
            target.at((sequence * target_stride + start) * 4).store_first(room, values)
