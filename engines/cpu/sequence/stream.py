"""Serve a `cpu` engine one row at a time, from Python or through C function pointers."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparsegate.engines.cpu.compiler import routine
from sparsegate.engines.cpu.driver import Status, not_finite
from sparsegate.engines.cpu.memory import reserve
from sparsegate.engines.cpu.native import Native, NativeEngine
from sparsegate.engines.cpu.python_call import python_call
from sparsegate.engines.cpu.records import ADDRESS, pointer, read
from sparsegate.engines.cpu.sequence import driver
from sparsegate.engines.cpu.sequence.program import Program
from sparsegate.engines.cpu.sequence.records import address, fill, integers
from sparsegate.engines.cpu.vector import F32, POINTER, Value, Variable, call, loop, when
from sparsegate.engines.engine import Floats, non_finite
from sparsegate.engines.errors import BadFeatures

FILLING = max(Status) + 1  # a stream's status until its window is full

STREAM = np.dtype(
    [
        # The second is the first tick whose outputs no longer depend on a NaN that a quantizer has made a number.
        *integers("tick", "spoiled_until"),
        *integers("window", "features", "features_first", "memory_bytes"),
        *((name, ADDRESS) for name in ("memory", "context", "kernel")),  # a caching stream's context is its program
    ]
)

Fields = dict[str, Value]
CReset = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class NativePush(Native):
    """The function takes `rows` rows of `inputs` floats, and gives the outputs of the window that ends with the last.

    `int64_t reset(void *context)` is at `reset_address`. Both serve one thread at a time.
    """

    reset_address: int
    stream: "NativeStream"  # owns the memory behind `context`

    @property
    def reset(self) -> Any:
        """As a ctypes function, which Numba code can call."""
        return CReset(self.reset_address)


class NativeStream:
    """Each stream has its own memory, and serves one thread at a time."""

    def __init__(self, engine: NativeEngine, reason: str | None, push: int, **fields: int) -> None:
        self.reason, self._engine, self._push, self._features = reason, engine, push, fields["features"]
        self._memory, self._state = reserve(fields["memory_bytes"]), np.zeros(1, STREAM)
        for name, value in (fields | {"memory": self._memory.ctypes.data}).items():
            self._state[name] = value
        self._call = python_call(push, self._state.ctypes.data, (self._features,), engine.outputs)

    def push(self, row: Floats) -> Floats | None:
        """The outputs for the window that ends with `row`, or None until the window is full."""
        row = self._engine.checked_row(row)
        answer: Any = self._call(row[None], None)
        if answer.__class__ is not int:
            return answer[0]  # type: ignore[no-any-return]
        if answer == Status.NOT_FINITE:
            raise non_finite(row)
        if answer == Status.OVERFLOW:
            raise BadFeatures("a recent row is so large that it overflows float32 inside the model")
        return None

    def reset(self) -> None:
        native = self.native()
        native.reset(native.context)

    def native(self) -> NativePush:
        sizes, reset = (self._features, self._engine.outputs), routine("stream reset", _emit_reset)
        return NativePush(self._push, self._state.ctypes.data, *sizes, self._engine, reset, self)


def caching(engine: NativeEngine, program: Program, features: int) -> NativeStream:
    """Computes only what the new row changes."""
    push, window = (
        routine("stream push", partial(_emit_push, _slide, _cached)),
        math.prod(engine.input_shape) // features,
    )
    fields = {"window": window, "features": features, "memory_bytes": program.memory_bytes}
    return NativeStream(engine, None, push, context=program.address, **fields)


def whole_windows(engine: NativeEngine, reason: str) -> NativeStream:
    """Keeps the latest window, and runs the engine on it."""
    push, native = routine("stream whole windows", partial(_emit_push, _shift, _whole)), engine.native()
    window, features_first = engine.options.window, engine.options.features_first
    fields = {"window": window, "features": native.inputs // window, "memory_bytes": 4 * native.inputs}
    return NativeStream(
        engine, reason, push, context=native.context, kernel=native.address, features_first=features_first, **fields
    )


def _emit_push(
    take: Callable[[Value, Value], None],
    answer: Callable[[Fields, Value], Value],
    context: Value,
    features: Value,
    out: Value,
    rows: Value,
) -> Value:
    """A row that is not finite changes nothing, and nor do those that came with it."""
    state = pointer(context)
    width = read(state, STREAM)["features"]
    status = Variable(not_finite(pointer(features), rows * width))
    with when(status.value.equals(Status.DONE.value)):
        with loop(rows) as row:
            take(state, pointer(features).at(row * width * 4))
            state.store(read(state, STREAM)["tick"] + 1)
        stream, status.value = read(state, STREAM), rows.like(FILLING)
        with when(stream["tick"] >= stream["window"]):
            status.value = answer(stream, pointer(out))
    return status.value


def _slide(state: Value, row: Value) -> None:
    stream = read(state, STREAM)
    with when(driver.slide(stream["context"], stream["memory"], row, stream["tick"])):
        state.at(8).store(stream["tick"] + stream["window"])


def _cached(stream: Fields, out: Value) -> Value:
    tick = stream["tick"] - 1
    return driver.latest_answer(stream["context"], stream["memory"], out, tick, tick < stream["spoiled_until"])


def _shift(state: Value, row: Value) -> None:
    """Move the sample on by one step in time. With features first, each feature's last place then takes the row."""
    stream = read(state, STREAM)
    sample, by_feature = stream["memory"], stream["features_first"].differs(0)
    one = stream["window"].like(1)
    in_time, across = by_feature.choose(one, stream["features"]) * 4, by_feature.choose(stream["window"], one) * 4
    call("memmove", POINTER, sample, sample.at(in_time), stream["memory_bytes"] - in_time)
    with loop(stream["features"]) as feature:
        sample.at((stream["window"] - 1) * in_time + feature * across).store(row.at(feature * 4).load(F32))


def _whole(stream: Fields, out: Value) -> Value:
    return stream["kernel"].invoke(*map(address, (stream["context"], stream["memory"], out)), stream["tick"].like(1))


def _emit_reset(context: Value, _a: Value, _b: Value, _c: Value) -> None:
    stream = read(pointer(context), STREAM)
    fill(stream["memory"], 0.0, stream["memory_bytes"] // 4, driver.LANES)
    pointer(context).store(context.like(0).spread(2))
