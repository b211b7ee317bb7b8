"""Walk a program: for batches of whole windows, or for a stream's next row."""

import numpy as np

from sparsegate.engines.cpu.driver import FLAG_BYTES, Status, claim, not_finite
from sparsegate.engines.cpu.records import ADDRESS, pointer, read
from sparsegate.engines.cpu.sequence.program import PROGRAM
from sparsegate.engines.cpu.sequence.records import STEP, Matrix, address, copy, integers
from sparsegate.engines.cpu.vector import F32, I64, Value, Variable, loop, repeat, vector, when

LANES = 8

BATCHES = np.dtype([("program", ADDRESS), ("slots", ADDRESS), *integers("slot_count", "slot_bytes", "tile")])


def emit_batches(context: Value, features: Value, out: Value, rows: Value) -> Value:
    plan = read(pointer(context), BATCHES)
    program, slot = read(plan["program"], PROGRAM), claim(plan)
    memory, zero = slot.at(FLAG_BYTES), rows.like(0)
    status, first = Variable(rows.like(Status.DONE.value)), Variable(zero)
    with repeat(lambda: (first.value < rows) & status.value.equals(Status.DONE.value), rows.builder):
        samples = (rows - first.value).at_most(plan["tile"])
        matrix, result = (Matrix(program[name], memory, samples, zero) for name in ("input", "output"))
        size = matrix.rows * matrix.width
        x = pointer(features).at(first.value * size * 4)
        status.value = not_finite(x, samples * size)
        with when(status.value.equals(Status.DONE.value)):
            with loop(samples) as sample:
                _load(matrix, sample, x.at(sample * size * 4), program["features_first"].differs(0))
            met_nan = _run(program, memory, samples, zero)
            status.value = _answer(pointer(out).at(first.value * result.width * 4), result, samples, met_nan)
        first.value += samples
    rows.builder.store_atomic(I64(0), slot.view(I64.as_pointer()).raw, "release", 8)
    return status.value


def slide(context: Value, memory: Value, row: Value, tick: Value) -> Value:
    """Take a stream's next row, and tell whether a quantizer met a NaN.

    The program runs while the window fills too. What it makes of the missing rows has slid out by the first answer.
    """
    program = read(context, PROGRAM)
    matrix = Matrix(program["input"], memory, tick.like(1), tick)
    copy(matrix.row(matrix.rows - 1), row, matrix.width, LANES)
    return _run(program, memory, tick.like(1), tick)


def latest_answer(context: Value, memory: Value, out: Value, tick: Value, spoiled: Value) -> Value:
    return _answer(out, Matrix(read(context, PROGRAM)["output"], memory, tick.like(1), tick), tick.like(1), spoiled)


def _answer(out: Value, result: Matrix, samples: Value, spoiled: Value) -> Value:
    """Copy the outputs out, and give their status."""
    count = samples * result.width
    copy(out, result.row(count.like(0)), count, LANES)
    return (spoiled | not_finite(out, count).differs(0)).choose(count.like(Status.OVERFLOW.value), Status.DONE.value)


def _load(matrix: Matrix, sample: Value, x: Value, transposed: Value) -> None:
    rows, width = matrix.rows, matrix.width

    def target(row: Value, column: Value) -> Value:
        return matrix.row(row).at((sample * width + column) * 4)

    with when(transposed ^ 1), loop(rows) as row:
        copy(target(row, row.like(0)), x.at(row * width * 4), width, LANES)
    for side, applies in ((4, (rows >= 4) & (width >= 4)), (1, (rows < 4) | (width < 4))):
        with when(transposed & applies), loop(rows, side) as top, loop(width, side) as left:
            row, column = top.at_most(rows - side), left.at_most(width - side)  # the last squares overlap others
            lines = [x.at(((column + line) * rows + row) * 4).load(vector(F32, side)) for line in range(side)]
            for below, line in enumerate(_transposed(lines)):
                target(row + below, column).store(line)


def _transposed(lines: list[Value]) -> list[Value]:
    """Of a square of one or four lines."""
    for _ in range(len(lines) // 2):
        halves = zip(lines[:2], lines[2:], strict=True)
        lines = [one.pick(lanes, other) for one, other in halves for lanes in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return lines


def _run(program: dict[str, Value], memory: Value, samples: Value, tick: Value) -> Value:
    """Whether a quantizer met a NaN."""
    met_nan, scratch = Variable(tick.like(0)), memory.at(program["scratch"])
    with loop(program["count"]) as number:
        record = program["steps"].at(number * STEP.itemsize)
        step = read(record, STEP)
        for first, stop in ((step["first"], step["kept_first"]), (step["kept_stop"], step["stop"])):
            with when(first < stop):
                places = (address(place) for place in (record, memory, scratch))
                met_nan.value |= step["routine"].invoke(*places, samples, tick, first, stop)
    return met_nan.value.differs(0)
