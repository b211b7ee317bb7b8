"""A compiled library as a Python engine: calls, streams, threads and the C function pointers."""

import ctypes
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegate.engines.cpu.abi import Status
from sparsegate.engines.cpu.library import Library, describe, open_model
from sparsegate.engines.cpu.python_call import python_call
from sparsegate.engines.engine import Engine, Floats, LayerRun, Options, non_finite
from sparsegate.engines.errors import BadFeatures

THREAD_WORK = 1 << 23  # multiplications that repay waking a thread
THREAD_ROWS = 8

CFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
CReset = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class Native:
    """`model_run` of model.h, with its first argument. Both are valid while this object or its `function` lives."""

    address: int
    context: int
    inputs: int  # floats in one sample
    outputs: int
    engine: "CpuEngine"  # owns the memory behind `context`

    @property
    def function(self) -> Any:
        """As a ctypes function, which Numba code can call."""
        return self._owning(CFunction(self.address))

    def _owning(self, function: Any) -> Any:
        function.owner = self
        return function


@dataclass(frozen=True)
class NativePush(Native):
    """`model_push`, `model_reset` and `model_prepare` of model.h. `inputs` is the floats in one row."""

    reset_address: int
    stream: "CpuStream"  # owns the memory behind `context`

    @property
    def reset(self) -> Any:
        """As a ctypes function, which Numba code can call."""
        return self._owning(CReset(self.reset_address))

    @property
    def prepare_address(self) -> int:
        return self.engine.library.address("model_prepare")

    @property
    def prepare(self) -> Any:
        """Likewise."""
        return self._owning(CReset(self.prepare_address))


class CpuEngine(Engine):
    target = "cpu"

    def __init__(self, library: Library, options: Options, path: str | None = None) -> None:
        self.description, self.options, self.library = describe(library), options, library
        self.input_shape, self.outputs = tuple(self.description.input_shape), self.description.outputs
        self.model = model = open_model(library, path)
        self.instruction_set = library.text("model_instruction_set", model.address)
        self._thread_rows = max(THREAD_ROWS, THREAD_WORK // max(self.description.multiplications, 1))
        entry = functools.partial(python_call, library, "model_run", model.address, self.input_shape, self.outputs)
        self._call = self._call_any_size = entry(owner=model)
        if options.threads > 1:
            self._call = entry(2 * self._thread_rows - 1, model)

    def __call__(self, features: Floats, out: Floats | None = None) -> Floats:
        # Every line here costs as much as thousands of multiplications, so the checks are in native code.
        answer = self._call(features, out)
        if answer.__class__ is not int:
            return answer  # type: ignore[no-any-return]
        if answer or out is None:
            if answer == Status.DECLINED:
                features, out = self.checked(features, out)
                answer = self._share(features, np.asarray(out))
            if answer or out is None:
                raise non_finite(features)
        return out

    def _share(self, features: Floats, out: Floats) -> int:
        parts = min(self.options.threads, len(features) // self._thread_rows)
        if parts <= 1:
            return int(self._call_any_size(features, out))
        own, *others = zip(np.array_split(features, parts), np.array_split(out, parts), strict=True)
        pending = [_pool(os.getpid(), self.options.threads - 1).submit(self._call_any_size, *part) for part in others]
        return int(max([self._call_any_size(*own), *(part.result() for part in pending)]))

    def native(self) -> Native:
        sizes = math.prod(self.input_shape), self.outputs
        return Native(self.library.address("model_run"), self.model.address, *sizes, self)

    def stream(self) -> "CpuStream":
        return CpuStream(self)

    def layers(self) -> list[LayerRun]:
        return [LayerRun(**layer) for layer in self.description.layers[self.instruction_set]]

    def tier_counts(self) -> dict[str, int]:
        count = functools.partial(self.library.call, "model_tier_count", self.model.address)
        return {tier: count(number) for number, tier in enumerate(self.description.tiers)}

    def reset_tier_counts(self) -> None:
        """A replay ends with this, and has read the dense tier's weights: they leave resident memory again."""
        self.library.call("sparsegate_reset_counts", self.model.address)

    def weight_bytes(self, batch: int) -> int:
        """The packed weights that one call walks. At batch 1, those that meet a zero are then skipped."""
        return self.description.weight_bytes[self.instruction_set][batch > 1]

    def path_sizes(self) -> tuple[int, ...]:
        shared = [2 * self._thread_rows + 1] if self.options.threads > 1 else []
        remainders = 2 * self.description.tile - 1  # a whole tile, and one with every kind of remainder
        return tuple(sorted({1, remainders, *shared, *self.options.batch_sizes}))

    def __reduce__(self) -> Any:
        raise TypeError("a cpu engine holds addresses in this process: call engines.load in each process instead")


class CpuStream:
    """Each stream has its own memory, and serves one thread at a time."""

    def __init__(self, engine: CpuEngine) -> None:
        self.reason, self._engine, self._handle = engine.description.stream_reason, engine, engine.model.stream()
        sizes = (engine.stream_features,), engine.stream_outputs
        self._call = python_call(engine.library, "model_push", self._handle.address, *sizes, owner=self._handle)
        # It keeps the GIL, as `push` does.
        self._prepare = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(engine.library.address("model_prepare"))

    def push(self, row: Floats) -> Floats | None:
        """The outputs for the window that ends with `row`, or None until the window is full."""
        answer: Any = self._call(row[None], None) if row.__class__ is np.ndarray else Status.DECLINED.value
        if answer.__class__ is int and answer == Status.DECLINED:
            row = self._engine.checked_row(row)
            answer = self._call(row[None], None)
        if answer.__class__ is not int:
            return answer[0]  # type: ignore[no-any-return]
        if answer == Status.NOT_FINITE:
            raise non_finite(row)
        if answer == Status.OVERFLOW:
            raise BadFeatures("a recent row overflows float32 inside the model, or lies outside its domain")
        return None

    def prepare(self) -> None:
        self._prepare(self._handle.address)

    def reset(self) -> None:
        self._engine.library.call("model_reset", self._handle.address)

    def native(self) -> NativePush:
        engine, (push, reset) = self._engine, map(self._engine.library.address, ("model_push", "model_reset"))
        sizes = engine.stream_features, engine.stream_outputs
        return NativePush(push, self._handle.address, *sizes, engine, reset, self)


@functools.cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(workers, "sparsegate")
