"""An engine around one compiled kernel: the call from Python, the C function pointer, and threads."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegate.engines.cpu.driver import FLAG_BYTES, Status
from sparsegate.engines.cpu.isa import Isa, chosen
from sparsegate.engines.cpu.layer import PackedLayer
from sparsegate.engines.cpu.memory import LINE, reserve
from sparsegate.engines.cpu.python_call import python_call
from sparsegate.engines.engine import Engine, Floats, Options, non_finite
from sparsegate.engines.errors import BadFeatures

THREAD_WORK = 1 << 23  # multiplications that repay waking a thread
THREAD_ROWS = 8
SPARE_SLOTS = 8  # beyond one for each CPU. With more callers than slots, the rest spin

CFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True)
class Native:
    """`int64_t run(void *context, const float *features, float *out, int64_t rows)`, valid while this object lives.

    It returns a `driver.Status`: `out` may be used only after 0. It needs no GIL and allocates nothing.
    """

    address: int
    context: int
    inputs: int  # floats in one sample
    outputs: int
    engine: Engine  # owns the memory behind `context`

    @property
    def function(self) -> Any:
        """As a ctypes function, which Numba code can call."""
        return CFunction(self.address)


class NativeEngine(Engine):
    """A subclass packs its layers, reserves its slots, and calls `_serve`."""

    target = "cpu"
    int16_multiplications = 0  # for one sample, of those that the model has in float
    _layers: Sequence[PackedLayer]

    def __init__(self, input_shape: tuple[int, ...], outputs: int, options: Options, isa: Isa | None) -> None:
        self.input_shape, self.outputs, self.options, self.isa = input_shape, outputs, options, isa or chosen()

    def _reserve_slots(self, size: int) -> tuple[int, int, int]:
        """Working memory for `driver.claim` to hand out: its address, the count of slots, and each one's bytes."""
        count, size = max(os.cpu_count() or 1, self.options.threads) + SPARE_SLOTS, FLAG_BYTES + size + -size % LINE
        self._slots = reserve(count * size)
        return self._slots.ctypes.data, count, size

    def _serve(self, kernel: int, context: int, multiplications: int) -> None:
        """`kernel` has the signature that `Native` gives, and `multiplications` is its work for one sample."""
        self._kernel, self._context = kernel, context
        self._thread_rows = max(THREAD_ROWS, THREAD_WORK // max(multiplications, 1))
        entry = functools.partial(python_call, kernel, context, self.input_shape, self.outputs)
        self._call = self._call_any_size = entry()
        if self.options.threads > 1:
            self._call = entry(most_rows=2 * self._thread_rows - 1)

    def __call__(self, features: Floats, out: Floats | None = None) -> Floats:
        # Every line here costs as much as thousands of multiplications, so the checks are in native code.
        answer = self._call(features, out)
        if answer.__class__ is not int:
            return answer  # type: ignore[no-any-return]
        if answer or out is None:
            if answer != Status.DECLINED:
                raise refusal(answer, features)
            features, out = self.checked(features, out)
            self.run(features, out)
        return out

    def run(self, features: Floats, out: Floats) -> None:
        if np.may_share_memory(features, out):
            features = features.copy()
        parts = min(self.options.threads, len(features) // self._thread_rows)
        status = self._share(features, np.asarray(out), parts) if parts > 1 else self._fill(features, np.asarray(out))
        if status:
            raise refusal(status, features)

    def _fill(self, features: Floats, out: Floats) -> int:
        """A method, so that a thread's task keeps the weights alive even if its caller is interrupted."""
        return int(self._call_any_size(features, out))

    def _share(self, features: Floats, out: Floats, parts: int) -> int:
        own, *others = zip(np.array_split(features, parts), np.array_split(out, parts), strict=True)
        pool = _pool(os.getpid(), self.options.threads - 1)
        pending = [pool.submit(self._fill, *part) for part in others]
        return max([self._fill(*own), *(part.result() for part in pending)])

    def native(self) -> Native:
        return Native(self._kernel, self._context, math.prod(self.input_shape), self.outputs, self)

    def weight_bytes(self, batch: int) -> int:
        """The packed weights that one call walks. At batch 1, those that meet a zero are then skipped."""
        return sum(layer.weight_bytes[batch > 1] for layer in self._layers)

    def _sizes_with(self, *own: int) -> tuple[int, ...]:
        """For `path_sizes`: the kernel's own sizes, one row, the options' sizes, and one that threads share."""
        shared = [2 * self._thread_rows + 1] if self.options.threads > 1 else []
        return tuple(sorted({1, *own, *shared, *self.options.batch_sizes}))

    def __reduce__(self) -> Any:
        raise TypeError("a cpu engine holds addresses in this process: call engines.load in each process instead")


def refusal(status: int, features: Floats) -> BadFeatures:
    if status == Status.NOT_FINITE or not np.isfinite(features).all():
        return non_finite(features)
    return BadFeatures(f"features as large as {abs(features).max():.3g} overflow float32 inside the model")


@functools.cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(workers, "sparsegate")
