"""Steps that copy values, or compute each row from the same row of their sources."""

from collections.abc import Callable

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, I64, Index, Value, Variable
from sparsegate.engines.cpu.kernels import activations
from sparsegate.engines.cpu.kernels.linear import Place
from sparsegate.engines.cpu.kernels.matrix import Matrix, Step


def gather(index: g.Indices, place: Place, step: Step) -> None:
    """Copy runs of neighbouring values, from a table. Those whose lengths share a power of two share a loop."""
    index = index[step.first : step.stop]
    rows, columns = np.divmod(index, step.source.width)
    begins = np.ones(index.shape, bool)
    begins[:, 1:] = (np.diff(rows) != 0) | ((np.diff(columns) != 1) & (rows[:, 1:] >= 0))
    to_row, to_column = np.nonzero(begins)
    lengths = np.diff(np.flatnonzero(begins), append=index.size)
    runs = np.stack([to_row + step.first, to_column, rows[begins], columns[begins], lengths], 1)
    widths = np.minimum(2 ** np.log2(lengths).astype(int), step.lanes) * np.where(rows[begins] < 0, -1, 1)
    for width in map(int, np.unique(widths)):  # negative for runs of zeros
        table, kind = runs[widths == width], ir.vector(F32, abs(width))
        longest, start = int(table[:, -1].max()), place(table)
        with ir.loop(table.nbytes, 40) as offset:
            to, at, row, column, length = (start.at(offset + 8 * field).load(I64) for field in range(5))
            targets, sources = step.target.row(to).at(at * 4), step.source.row(row).at(column * 4)
            with ir.loop(step.samples) as sample, ir.loop(length if longest > abs(width) else 1, abs(width)) as done:
                first = done.min(length - abs(width)) if longest > abs(width) else 0
                source = sources.at((sample * step.source.width + first) * 4)
                values = source.load(kind) if width > 0 else ir.constant(kind, 0)
                targets.at((sample * step.target.width + first) * 4).store(values)


def concat(step: Step) -> None:
    with ir.loop(step.stop, start=step.first) as row, ir.loop(step.samples) as sample:
        target = step.target.row(row).at(sample * step.target.width * 4)
        for source in step.sources:
            ir.copy(target, source.row(row).at(sample * source.width * 4), source.width, step.lanes)
            target = target.at(source.width * 4)


def lookup(op: g.Lookup, place: Place, step: Step) -> Value:
    """Gives nonzero if a value is not the number of a row. It then reads the first row."""
    (count, size), table = op.table.shape, place(op.table)
    missed = Variable(0)
    with ir.loop(step.stop, start=step.first) as row, ir.loop(step.samples * step.source.width * 4, 4) as offset:
        number = step.source.row(row).at(offset).load(F32)
        inside = (number >= 0) & (number < count)
        missed.value |= (~inside).bits()
        found = table.at(inside.select(number, 0).convert("fptosi", I64) * (size * 4))
        ir.copy(step.target.row(row).at(offset * size), found, size, step.lanes)
    return ir.as_value(missed.value)


def activate(activation: g.Activation, size: int, step: Step) -> None:
    """On every `size` values."""
    count = ir.as_value(step.samples * (step.target.width // size))
    with ir.loop(step.stop, start=step.first) as row:
        activations.activate(
            step.isa.for_floats, activation, size, size, step.source.row(row), step.target.row(row), count
        )


def layer_norm(op: g.Normalize, step: Step) -> None:
    size, lanes = op.group, 8  # fixed, so that every instruction set sums in the same order
    with ir.loop(step.stop, start=step.first) as row, ir.loop(step.samples * op.width * 4, size * 4) as start:
        source, target = (matrix.row(row).at(start) for matrix in (step.source, step.target))

        def mean(term: Callable[[Value], Value]) -> Value:
            total = Variable(ir.constant(ir.vector(F32, lanes), 0))
            for _, x, valid in ir.vectors(source, size, lanes):
                total.value += ir.first_lanes(valid, lanes).select(term(x), 0)
            return total.value.total() / size

        center = mean(lambda x: x)
        variance = mean(lambda x: (x - center) * (x - center))
        scale = center.like(1) / ir.call("llvm.sqrt.f32", F32, variance + op.epsilon)
        for index, x, valid in ir.vectors(source, size, step.lanes):
            target.at(index * 4).store_first(valid, (x - center) * scale)


def load_samples(matrix: Matrix, x: Value, samples: Index, transposed: bool, lanes: int) -> None:
    """Copy the caller's samples into the input's matrix."""
    rows, width = matrix.rows, matrix.width
    side = 4 if min(rows, width) >= 4 else 1
    with ir.loop(samples) as sample, ir.loop(rows, side if transposed else 1) as top:
        source, start = x.at(sample * (rows * width * 4)), sample * width
        if not transposed:
            ir.copy(matrix.row(top).at(start * 4), source.at(top * width * 4), width, lanes)
            return
        with ir.loop(width, side) as left:
            row, column = top.min(rows - side), left.min(width - side)  # the last squares overlap others
            lines = [source.at(((column + line) * rows + row) * 4).load(ir.vector(F32, side)) for line in range(side)]
            for _ in range(side // 2):
                halves = zip(lines[:2], lines[2:], strict=True)
                lines = [one.shuffle(order, other) for one, other in halves for order in ((0, 4, 1, 5), (2, 6, 3, 7))]
            for below, line in enumerate(lines):
                matrix.row(row + below).at((start + column) * 4).store(line)
