"""The cheapest public way to call an ONNX Runtime session, for each batch size."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsegate.engines.engine import Floats
from sparsegate.engines.errors import BadFeatures

Run = Callable[[Floats], Floats]

BOUND_BYTES = 1 << 14  # inputs up to this size are cheaper to copy into a bound buffer than to bind


def run_session(session: Any, source: str, features: Floats) -> Floats:
    try:
        result: Floats = session.run(None, {source: features})[0]
    except Exception as error:
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

        if isinstance(error, InvalidArgument):
            raise BadFeatures(f"the features lie outside the model's domain: {error}") from error
        raise
    return result


class BoundSession(threading.local):
    """Each thread has its own buffers. A result may be overwritten by that thread's next call."""

    def __init__(self, session: Any, input_shape: tuple[int, ...], outputs: int) -> None:
        self._session, self._shape, self._outputs = session, input_shape, outputs
        self._source, self._result = session.get_inputs()[0].name, session.get_outputs()[0]
        # On CUDA a binding copies its input when it is made, and not on each run.
        on_cpu = session.get_providers() == ["CPUExecutionProvider"]
        self._most_bound = BOUND_BYTES // (4 * math.prod(input_shape)) if on_cpu and len(self._result.shape) == 2 else 0
        self.bound: dict[tuple[int, ...], Run] = {}  # by the shape of the features

    def of(self, batch: int) -> Run:
        if batch > self._most_bound:
            return self._unbound
        if (shape := (batch, *self._shape)) not in self.bound:
            self.bound[shape] = self._bind(batch)
        return self.bound[shape]

    def _unbound(self, features: Floats) -> Floats:
        return run_session(self._session, self._source, features).reshape(len(features), self._outputs)

    def _bind(self, batch: int) -> Run:
        buffer, out = np.zeros((batch, *self._shape), np.float32), np.zeros((batch, self._outputs), np.float32)
        session, binding = self._session, self._session.io_binding()
        binding.bind_input(self._source, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        binding.bind_output(self._result.name, "cpu", 0, np.float32, out.shape, out.ctypes.data)

        def run(features: Floats) -> Floats:
            buffer[...] = features
            try:
                session.run_with_iobinding(binding)
            except RuntimeError:  # every failure of a binding is one, and a plain run tells them apart
                return self._unbound(features)
            return out

        return run
