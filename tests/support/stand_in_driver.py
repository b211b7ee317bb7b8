"""A stand-in for libcuda, whose "device" is host memory and whose kernels are threads.

It lets the host's code run on a CPU, through real ctypes calls. It is not evidence that anything works on a GPU.
"""

import ctypes
import threading
import time
from types import SimpleNamespace

import numpy as np

from sparsegate.engines import cuda, reference
from sparsegate.engines.cuda import card, driver, session
from sparsegate.engines.engine import Options
from sparsegate.engines.gpu import resident

GPU = cuda.Gpu("stand-in", (8, 0), 4, 100_000)
INVALID_CONTEXT, NOT_READY, LAUNCH_FAILED = 201, 600, 719
STOP = -1


def words_at(address: int, count: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(address))


class Driver:
    """`kernels` maps a cubin's bytes to a function of (block, parameters)."""

    def __init__(self, patch, gpu=GPU):
        self.kernels, self.live, self.launches, self.faults = {}, {}, 0, []
        self.gpu, self.crashed, self._threads, self._local, self._freed = gpu, False, {}, threading.local(), []
        self.version, self.memory, self.compute_mode, self.failing = 13000, (20 << 30, 24 << 30), 0, {}
        library = SimpleNamespace(
            **{
                name: ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(self._entry(name))
                for name, kinds in driver.SIGNATURES.items()
            }
        )
        patch.setattr(driver, "_library", lambda: library)
        for module, name in ((driver, "_function"), (cuda, "_probe"), (session, "_primary_context")):
            patch.setattr(module, name, getattr(module, name).__wrapped__)  # uncached
        patch.setattr(card, "_leave", None)

    def running(self, stream=None) -> bool:
        return any(
            thread.is_alive() for key, threads in self._threads.items() for thread in threads if stream in (None, key)
        )

    def _entry(self, name):
        needs_context = not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuGetError", "cuCtxPush"))

        def entry(*arguments):
            if name in self.failing:
                return self.failing[name]
            if needs_context and not getattr(self._local, "depth", 0):
                return INVALID_CONTEXT
            if name in ("cuMemFree_v2", "cuMemFreeHost", "cuModuleUnload", "cuModuleLoadData") and self.running():
                self.faults.append(f"{name} would wait for a resident kernel")
            if "Free" in name or "Destroy" in name or "Unload" in name:
                return self._freed.append(self.live.pop(arguments[0])) or 0
            return getattr(self, name, lambda *_: 0)(*arguments) or 0

        return entry

    def _make(self, result, size=8):
        memory = np.full(size, 0x5A, np.uint8)
        self.live[memory.ctypes.data] = memory
        result[0] = memory.ctypes.data

    def cuDeviceGetAttribute(self, result, attribute, _):
        gpu = self.gpu
        values = {75: gpu.capability[0], 76: gpu.capability[1], 16: gpu.multiprocessors, 97: gpu.shared_memory}
        result[0] = (values | {20: self.compute_mode})[attribute]

    def cuDriverGetVersion(self, result):
        result[0] = self.version

    def cuMemGetInfo_v2(self, free, total):
        free[0], total[0] = self.memory

    def cuCtxPushCurrent_v2(self, _):
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, _):
        self._local.depth -= 1

    def cuStreamCreate(self, result, _):
        self._make(result)

    def cuMemAlloc_v2(self, result, size):
        self._make(result, size)

    def cuMemHostAlloc(self, result, size, _):
        self._make(result, size)

    def cuMemHostGetDevicePointer_v2(self, result, address, _):
        result[0] = address

    def cuMemcpyHtoDAsync_v2(self, target, source, size, _):
        ctypes.memmove(target, source, size)

    def cuMemsetD8Async(self, target, value, size, _):
        ctypes.memset(target, value, size)

    def cuModuleLoadData(self, result, image):
        self._make(result)
        self.kernels[result[0]] = self.kernels[ctypes.string_at(image)]

    def cuModuleGetFunction(self, result, module, _):
        result[0] = module

    def cuLaunchCooperativeKernel(self, function, blocks, *rest):
        stream, pointers = rest[-2:]
        if self.running():
            self.faults.append("two resident kernels were on the card at once")
        parameters = [ctypes.c_uint64.from_address(pointers[index]).value for index in range(5)]
        self._threads[stream] = [
            threading.Thread(target=self.kernels[function], args=(block, parameters), daemon=True)
            for block in range(blocks)
        ]
        self.launches, self.last_parameters = self.launches + 1, parameters
        for thread in self._threads[stream]:
            thread.start()

    def cuStreamQuery(self, stream):
        time.sleep(1e-4)
        return LAUNCH_FAILED if self.crashed else NOT_READY if self.running(stream) else 0

    def load(self, folder, layers, plan, kernel, input_shape=None):
        """A resident engine, written and loaded by the product's code, with `kernel` in place of its cubin."""
        folder.mkdir()
        cubin = str(folder).encode()
        self.kernels[cubin] = kernel
        compiled = SimpleNamespace(plan=plan, cubin=cubin, name="serve", parameters=7, registers=0, shared_memory=0)
        resident.write(folder, self.gpu, layers, input_shape or (plan.inbox.count,), compiled)
        return resident.load(folder / "unused.onnx", folder, Options())


class PlayedKernel:
    """The device's half of docs/mailbox.md, written apart from the kernel. It answers word by word, slowly."""

    def __init__(self, layers):
        self.layers, self.requests = layers, []
        self.awake = threading.Event()
        self.awake.set()

    def __call__(self, _, parameters):
        inbox = words_at(parameters[0], self.layers[0].weight.shape[1])
        outbox = words_at(parameters[1], len(self.layers[-1].weight))
        request, polls = 1, 0
        while polls < parameters[4] and STOP not in (tags := (got := inbox.copy()) >> 32):
            polls += 1
            if (tags != request).any():
                time.sleep(1e-4)
                continue
            self.requests.append(request)
            self.awake.wait()
            answer = reference.run_chain(self.layers, got.astype(np.uint32).view(np.float32)[None])[0]
            for place in reversed(range(len(outbox))):
                outbox[place] = request << 32 | int(answer.view(np.uint32)[place])
                time.sleep(0)
            request, polls = request + 1, 0
        outbox[:] = STOP << 32
