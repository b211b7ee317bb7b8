"""Routines for linear layers, convolutions and pooling."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from sparsegate.engines.cpu.int8_tiles import code_layout
from sparsegate.engines.cpu.quantizer import SPAN, Coding, quantize
from sparsegate.engines.cpu.records import LAYER, pointer, read
from sparsegate.engines.cpu.sequence.records import Call, address, copy, cover, fill
from sparsegate.engines.cpu.vector import (
    F32,
    Operand,
    Value,
    Variable,
    each_vector,
    loop,
    repeat,
    round_up,
    vector,
    when,
)

CHUNK = 48  # vectors that a layer takes at once: few enough to stay in cache, and a whole number of tiles


@dataclass(frozen=True)
class Tap:
    """One tap of the kernel, at evenly spaced positions: those across a row or, where a row has one, its samples."""

    number: Value  # within a patch
    patch: Value  # the number of the first position's patch
    source: Value  # what the first position reads
    positions: Value
    spacing: Value  # floats from what one position reads to what the next does
    first: Value  # positions from `first` to `stop` read values, and the others padding
    stop: Value


def in_place(c: Call) -> Value:
    """A layer whose inputs already lie evenly spaced in the source's rows."""
    met_nan, step = Variable(c.first.like(0)), c.step
    with each_chunk(c, c.source.adjacent) as (row, rows):
        x, count = c.source.row(row), rows * c.samples * step["places"]
        out = c.target.row(row)
        met_nan.value |= c.apply(step["layer"], x, step["across_stride"], out, step["outputs"], count, c.scratch)
    return met_nan.value


def convolve(c: Call) -> Value:
    """Copy a few rows' patches to scratch space, and run the layer on them while they are in cache."""
    met_nan, step = Variable(c.first.like(0)), c.step
    cells, size = c.samples * step["places"], step["inputs"]
    with each_chunk(c, lambda _: c.stop) as (row, rows):
        with each_tap(c, row, rows) as tap:
            target = c.scratch.at((tap.patch * size + tap.number * step["run"]) * 4)
            _copy_tap(c, tap, target, size * 4, tap.source, 4, 0.0)
        spare = c.scratch.at(round_up(rows * cells * size * 4, 64))
        met_nan.value |= c.apply(
            step["layer"], c.scratch, size, c.target.row(row), step["outputs"], rows * cells, spare
        )
    return met_nan.value


def convolve_codes(coding: Coding, c: Call) -> Value:
    """An INT8 convolution that quantizes each value once, not once for each tap, and builds its patches from bytes.

    It is for whole windows. `table` holds the multipliers for a row of a tile, and `codes` is a place in scratch space.
    """
    met_nan, step, width = Variable(c.first.like(0)), c.step, c.source.width
    signs_after = c.source.rows * c.samples * width + SPAN

    def codes_of(floats: Value) -> Value:
        return c.scratch.at(step["codes"] + (address(floats) - address(c.source.row(width.like(0))) >> 2))

    top = (c.first * step["stride"] - step["padding"]).at_least(0)
    bottom = (c.stop - 1) * step["stride"] + (step["taps"] - 1) * step["dilation"] - step["padding"]
    whole_row = read(pointer(step["layer"]), LAYER) | {"inputs": c.samples * width, "multiplier": step["table"]}
    with loop((bottom + 1).at_most(c.source.rows), start=top) as row:
        x = c.source.row(row)
        met_nan.value |= quantize(whole_row, coding, x, codes_of(x), codes_of(x).at(signs_after))

    signs, stride = code_layout(step["inputs"], coding)
    planes: list[tuple[Operand, Operand]] = [(0, 0), (signs, signs_after)] if coding is Coding.MAGNITUDE else [(0, 0)]
    zeros = np.full(4, 128 if coding is Coding.SHIFTED else 0, np.uint8).view(np.float32).item()
    cells, nowhere = c.samples * step["places"], pointer(width.like(0))
    with each_chunk(c, lambda _: c.stop) as (row, rows):
        with when(signs > step["inputs"]), loop(rows * cells) as patch:  # the layer reads whole spans
            for to, _ in planes:
                fill(c.scratch.at(patch * stride + signs - SPAN + to), zeros, width.like(SPAN // 4), c.lanes)
        with each_tap(c, row, rows) as tap:
            target = c.scratch.at(tap.patch * stride + tap.number * step["run"])
            for to, start in planes:
                _copy_tap(c, tap, target.at(to), stride, codes_of(tap.source).at(start), 1, zeros)
        c.apply(step["layer"], nowhere, width, c.target.row(row), step["outputs"], rows * cells, c.scratch)
    return met_nan.value


def pool(kind: str, c: Call) -> None:
    channels = c.step["run"]
    with loop(c.stop, start=c.first) as row:
        target = c.target.row(row)
        fill(target, -math.inf if kind == "max" else 0.0, c.samples * c.target.width, c.lanes)
        with each_tap(c, row, row.like(1)) as tap, loop(tap.stop, start=tap.first) as position:

            def accumulate(index: Value, x: Value) -> None:
                place = target.at(((tap.patch + position) * channels + index) * 4)
                total = place.load(x.type)
                total = x.is_nan().choose(x, total.at_least(x)) if kind == "max" else total + x
                place.store_first(channels - index, total)

            each_vector(tap.source.at(position * tap.spacing * 4), channels, c.lanes, accumulate)


def _copy_tap(c: Call, tap: Tap, target: Value, spacing: Value, source: Value, item_bytes: int, padding: float) -> None:
    """Into patches that lie `spacing` bytes apart. Runs are short, so the innermost loop is the one over patches."""
    words, places = c.step["run"] * item_bytes // 4, tap.positions

    def move(offset: Value, lanes: int) -> None:
        with loop(tap.stop, start=tap.first) as position:
            values = source.at(position * tap.spacing * item_bytes + offset).load(vector(F32, lanes))
            target.at(position * spacing + offset).store(values)

    with when(tap.stop - tap.first < places), loop(places) as place, when((place < tap.first) | (place >= tap.stop)):
        fill(target.at(place * spacing), padding, words, c.lanes)
    with when(places.equals(1) & (tap.first < tap.stop)):
        copy(target, source, words, c.lanes)
    with when(places > 1):
        cover(words, c.lanes, move)


@contextmanager
def each_chunk(c: Call, most: Callable[[Value], Value]) -> Iterator[tuple[Value, Value]]:
    """Loop over (first row, count) of stretches that are adjacent in the target."""
    row, rows = Variable(c.first), (c.first.like(CHUNK) // (c.samples * c.step["places"])).at_least(1)
    with repeat(lambda: row.value < c.stop, c.stop.builder):
        count = (c.stop - row.value).at_most(rows).at_most(c.target.adjacent(row.value))
        count = count.at_most(most(row.value))
        yield row.value, count
        row.value += count


@contextmanager
def each_tap(c: Call, top: Value, rows: Value) -> Iterator[Tap]:
    """Loop over all that `rows` rows read, from `top` on."""
    step, width, stride = c.step, c.source.width, c.step["across_stride"]
    by_sample = step["places"].equals(1)
    positions, groups = by_sample.choose(c.samples, step["places"]), by_sample.choose(width.like(1), c.samples)
    with loop(step["across_taps"]) as along:
        column = along * step["across_dilation"] - step["across_padding"]
        first, stop = ((edge - column + stride - 1).at_least(0) // stride for edge in (width.like(0), width))
        stop = by_sample.choose((first.equals(0) & (stop > 0)).choose(positions, 0), stop.at_most(positions))
        with loop(rows) as below, loop(step["taps"]) as down, loop(groups) as sample:
            row = (top + below) * step["stride"] + down * step["dilation"] - step["padding"]
            yield Tap(
                down * step["across_taps"] + along,
                (below * c.samples + sample) * step["places"],
                c.source.row(row).at((sample * width + column) * 4),
                positions,
                by_sample.choose(width, stride),
                first,
                ((row >= 0) & (row < c.source.rows)).choose(stop, 0),
            )
