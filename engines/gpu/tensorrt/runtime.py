"""Serve a plan: pinned buffers, and for each profile a call that copies in, runs and copies out."""

import json
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt

from sparsegate.engines.cuda import batches, card
from sparsegate.engines.cuda.session import Session, current
from sparsegate.engines.engine import Floats, LayerRun, Options
from sparsegate.engines.errors import HostLacks
from sparsegate.engines.gpu.tensorrt import evidence
from sparsegate.engines.signature import signature
from sparsegate.engines.tiered import TieredEngine

LOGGER = trt.Logger(trt.Logger.ERROR)  # TensorRT keeps the first logger that it sees, so it must outlive every engine


class TensorRTEngine(TieredEngine):
    target = "tensorrt"

    def __init__(self, model: Path, plan: bytes, sparsity_log: list[str], tf32: bool, options: Options) -> None:
        super().__init__(*signature(model), options)
        self._model, self._sparsity_log, self._tf32 = model, sparsity_log, tf32
        self._sizes = batches.graph_sizes(options)
        with card.exclusive(), current():
            self._session = Session()
            self._objects: list[Any] = [trt.Runtime(LOGGER)]  # the runtime, the engine, then a context for each size
            self._free = weakref.finalize(self, _free, self._session, self._objects)
            self._objects.append(_made(self._objects[0].deserialize_cuda_engine(plan), "read the plan"))
            engine = self._objects[1]
            names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            self._names = sorted(names, key=lambda name: engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT)
            self._host = [
                self._session.pinned((self._sizes[-1], *shape), np.float32)
                for shape in (self.input_shape, (self.outputs,))
            ]
            self._device = [self._session.allocate(buffer.nbytes) for buffer in self._host]
            self._calls = {size: self._prepare(profile, size) for profile, size in enumerate(self._sizes)}

    def _prepare(self, profile: int, size: int) -> Callable[[], None]:
        """What queues one batch: a CUDA graph, where the plan can be captured."""
        session, objects, host, device = self._session, self._objects, self._host, self._device
        # By default every context would take the memory of the largest profile.
        own_size = trt.ExecutionContextAllocationStrategy.ON_PROFILE_CHANGE
        context = _made(objects[1].create_execution_context(own_size), "create a context")
        objects.append(context)
        _made(context.set_optimization_profile_async(profile, session.stream), f"select profile {profile}")
        _made(context.set_input_shape(self._names[0], (size, *self.input_shape)), f"take a batch of {size}")
        for name, pointer in zip(self._names, self._device, strict=True):
            _made(context.set_tensor_address(name, pointer), f"bind '{name}'")

        def enqueue() -> None:  # it holds neither the engine nor the context, so that `_free` decides when they go
            session.copy_in(device[0], host[0][:size])
            _made(objects[2 + profile].execute_async_v3(session.stream), f"run a batch of {size}")
            session.copy_out(host[1][:size], device[1])

        enqueue()  # the first run after a change of shape does set-up work, which a graph cannot hold
        session.synchronize()
        with suppress(HostLacks):  # a plan with a loop, such as an LSTM's, may wait for the GPU halfway
            return partial(session.replay, session.capture(enqueue))
        enqueue()  # a fault of the host fails here again
        session.synchronize()
        return enqueue

    def run(self, features: Floats, out: Floats) -> None:
        with card.exclusive(), current():
            self._check_open()
            for rows, size in batches.pieces(len(features), self._sizes):
                count = rows.stop - rows.start
                self._host[0][:count] = features[rows]
                self._calls[size]()
                self._session.synchronize()
                out[rows] = self._host[1][:count]

    def layers(self) -> list[LayerRun]:
        nodes = evidence.weighted_nodes(self._model)
        with card.lock, current():
            self._check_open()
            try:
                listings = dict(zip(self._sizes, map(self._inspect, self._objects[2:]), strict=True))
                return evidence.layer_runs(nodes, listings, self._sparsity_log, self._tf32)
            except Exception:  # the inspector and its format say nothing of whether the engine is right
                return evidence.layer_runs(nodes, dict.fromkeys(self._sizes, ()), [])

    def _inspect(self, context: Any) -> Any:
        inspector = self._objects[1].create_engine_inspector()
        inspector.execution_context = context
        return json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON), strict=False)["Layers"]

    def path_sizes(self) -> tuple[int, ...]:
        return batches.path_sizes(self._sizes)

    def free(self) -> None:
        self._free()

    def _check_open(self) -> None:
        if not self._free.alive:
            raise ValueError("the tensorrt engine is closed")


def _made(result: Any, action: str) -> Any:
    """TensorRT reports a failure by returning None or False."""
    if result is None or result is False:
        raise HostLacks(f"TensorRT could not {action}: its log is on standard error")
    return result


def _free(session: Session, objects: list[Any]) -> None:
    with card.exclusive(), current():
        session.synchronize()
        while objects:
            objects.pop()  # contexts go before their engine, and the engine before its runtime
        session.close()
