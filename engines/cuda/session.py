"""The GPU resources of one engine: a stream of its own, memory, graphs and kernels, all freed together."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsegate.engines.cuda import driver
from sparsegate.engines.cuda.driver import CONSTANTS, call, get


@cache
def _primary_context() -> int:
    """The context that torch and TensorRT use too. It is kept for the life of the process."""
    return get("cuDevicePrimaryCtxRetain", driver.device())


@contextmanager
def current() -> Iterator[None]:
    """The driver keeps a current context for each thread. This lends ours, and gives the caller's back."""
    call("cuCtxPushCurrent_v2", _primary_context())
    try:
        yield
    finally:
        get("cuCtxPopCurrent_v2")


def memory() -> tuple[int, int]:
    """The card's free and total bytes."""
    total = ctypes.c_size_t()
    with current():
        return get("cuMemGetInfo_v2", ctypes.byref(total)), total.value


class Session:
    """Every method needs `with current():` around it."""

    def __init__(self) -> None:
        self._owned = ExitStack()
        # Work on a non-blocking stream neither waits for the default stream nor holds it up.
        self.stream = self._own("cuStreamDestroy_v2", get("cuStreamCreate", CONSTANTS["CU_STREAM_NON_BLOCKING"]))

    def _own(self, destroy: str, handle: int) -> int:
        self._owned.callback(call, destroy, handle)
        return handle

    def allocate(self, size: int) -> int:
        return self._own("cuMemFree_v2", get("cuMemAlloc_v2", size))

    def upload(self, array: NDArray[Any]) -> int:
        array = np.ascontiguousarray(array)
        pointer = self.allocate(array.nbytes)
        self.copy_in(pointer, array)
        self.synchronize()
        return pointer

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """Zeroed host memory that the GPU can reach. The array must not be touched after `close`."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = self._own("cuMemFreeHost", get("cuMemHostAlloc", size, CONSTANTS["CU_MEMHOSTALLOC_DEVICEMAP"]))
        array = np.frombuffer(memoryview((ctypes.c_byte * size).from_address(address)), dtype).reshape(shape)
        array.fill(0)
        return array

    def device_pointer(self, pinned: NDArray[Any]) -> int:
        return get("cuMemHostGetDevicePointer_v2", pinned.ctypes.data, 0)

    def copy_in(self, pointer: int, array: NDArray[Any]) -> None:
        call("cuMemcpyHtoDAsync_v2", pointer, array.ctypes.data, array.nbytes, self.stream)

    def copy_out(self, array: NDArray[Any], pointer: int) -> None:
        call("cuMemcpyDtoHAsync_v2", array.ctypes.data, pointer, array.nbytes, self.stream)

    def zero(self, pointer: int, size: int) -> None:
        call("cuMemsetD8Async", pointer, 0, size, self.stream)

    def capture(self, enqueue: Callable[[], None]) -> int:
        """A CUDA graph of the work that `enqueue` puts on the stream."""
        call("cuStreamBeginCapture_v2", self.stream, CONSTANTS["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"])
        graph = driver.Handle()
        try:
            enqueue()
        finally:
            call("cuStreamEndCapture", self.stream, ctypes.byref(graph))
        self._own("cuGraphDestroy", graph.value or 0)
        return self._own("cuGraphExecDestroy", get("cuGraphInstantiateWithFlags", graph, 0))

    def replay(self, graph: int) -> None:
        call("cuGraphLaunch", graph, self.stream)

    def kernel(self, cubin: bytes, name: str, shared_memory: int) -> int:
        module = self._own("cuModuleUnload", get("cuModuleLoadData", cubin))
        function = get("cuModuleGetFunction", module, name.encode())
        call(
            "cuFuncSetAttribute", function, CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"], shared_memory
        )
        return function

    def launch_together(self, kernel: int, blocks: int, threads: int, shared_memory: int, words: Sequence[int]) -> None:
        """Start all the blocks at once, or fail. Each of the kernel's parameters is one of the 64-bit `words`."""
        values = [ctypes.c_uint64(word) for word in words]
        parameters = (driver.Handle * len(values))(*map(ctypes.addressof, values))
        call("cuLaunchCooperativeKernel", kernel, blocks, 1, 1, threads, 1, 1, shared_memory, self.stream, parameters)

    def busy(self) -> bool:
        try:
            call("cuStreamQuery", self.stream)
        except driver.CudaError as error:
            if error.status != CONSTANTS["CUDA_ERROR_NOT_READY"]:
                raise
            return True
        return False

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)

    def close(self) -> None:
        self._owned.close()
