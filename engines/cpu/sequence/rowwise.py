"""Routines that copy values, or compute each row from the same row of their sources."""

import operator
from collections.abc import Callable

import numpy as np

from sparsegate.engines.cpu.records import read
from sparsegate.engines.cpu.sequence.records import Call, copy, fill, integers, total_of
from sparsegate.engines.cpu.vector import F32, I32, I64, Value, Variable, call, each_vector, loop, vector, when

# `length` floats go from a row and column of the source to the column `to`. Row -1 stands for zeros.
RUN = np.dtype(integers("to", "row", "column", "length"))


def gather(c: Call) -> None:
    """`entries` holds the runs, and `table` where each row's runs begin."""
    with loop(c.stop, start=c.first) as row:
        begin, end = (c.step["table"].at((row + later) * 8).load(I64) for later in (0, 1))
        first_target = c.target.row(row)
        with loop(end, start=begin) as number:
            _copy_run(c, first_target, read(c.step["entries"].at(number * RUN.itemsize), RUN))


def _copy_run(c: Call, row: Value, run: dict[str, Value]) -> None:
    targets, sources = row.at(run["to"] * 4), c.source.row(run["row"].at_least(0)).at(run["column"] * 4)

    def target(sample: Value) -> Value:
        return targets.at(sample * c.target.width * 4)

    def source(sample: Value) -> Value:
        return sources.at(sample * c.source.width * 4)

    with when(run["row"] < 0), loop(c.samples) as sample:
        fill(target(sample), 0.0, run["length"], c.lanes)
    with when(run["row"] >= 0):
        with when(run["length"].equals(1)), loop(c.samples) as sample:  # all of a transpose's runs
            target(sample).store(source(sample).load(F32))
        with when(run["length"] > 1), loop(c.samples) as sample:
            copy(target(sample), source(sample), run["length"], c.lanes)


def affine(c: Call) -> None:
    """`table` holds the scales and `entries` the shifts."""
    width = c.target.width
    with loop(c.stop, start=c.first) as row, loop(c.samples) as sample:
        scales, shifts = (c.step[name].at(row * c.step["table_stride"]) for name in ("table", "entries"))

        def compute(offset: Value, x: Value) -> Value:
            return x.times_plus(scales.at(offset).load(x.type), shifts.at(offset).load(x.type))

        start = sample * width * 4
        _map(c.target.row(row).at(start), c.source.row(row).at(start), width, c.lanes, compute)


def combine(kind: str, c: Call) -> None:
    join = {"add": operator.add, "multiply": operator.mul}[kind]
    with loop(c.stop, start=c.first) as row:
        other, count = c.other.row(row), c.samples * c.target.width
        _map(c.target.row(row), c.source.row(row), count, c.lanes, lambda at, x: join(x, other.at(at).load(x.type)))


def layer_norm(c: Call) -> None:
    size, lanes = c.step["inputs"], 8  # fixed, so that every instruction set sums in the same order
    with loop(c.stop, start=c.first) as row, loop(c.samples * c.target.width * 4, size * 4) as start:
        source = c.source.row(row).at(start)

        def mean(term: Callable[[Value], Value]) -> Value:
            total = Variable(size.constant(vector(F32, lanes), 0))

            def add(index: Value, x: Value) -> None:
                inside = size.constant(vector(I32, lanes), list(range(lanes))) < (size - index).convert("trunc", I32)
                total.value += inside.choose(term(x), 0)

            each_vector(source, size, lanes, add)
            return total_of(total.value) / size.convert("sitofp", F32)

        centre = mean(lambda x: x)
        variance = mean(lambda x: (x - centre) * (x - centre))
        scale = centre.like(1) / call("llvm.sqrt.f32", F32, variance + c.step["epsilon"])
        _map(c.target.row(row).at(start), source, size, c.lanes, lambda _, x: (x - centre) * scale)


def _map(target: Value, source: Value, count: Value, lanes: int, compute: Callable[[Value, Value], Value]) -> None:
    """Store `compute(byte offset, values)`. The target may be the source."""
    each_vector(source, count, lanes, lambda i, x: target.at(i * 4).store_first(count - i, compute(i * 4, x)))
