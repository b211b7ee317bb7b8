"""The few calls that we make to the CUDA driver, through ctypes, so that serving needs no CUDA package.

The tests compile every signature and constant here against NVIDIA's cuda.h.
"""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from sparsegate.engines.errors import HostLacks

Handle = c_void_p
DevicePointer = c_uint64

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(Handle), c_int),
    "cuCtxPushCurrent_v2": (Handle,),
    "cuCtxPopCurrent_v2": (POINTER(Handle),),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (POINTER(DevicePointer), c_size_t),
    "cuMemFree_v2": (DevicePointer,),
    "cuMemHostAlloc": (POINTER(Handle), c_size_t, c_uint),
    "cuMemHostGetDevicePointer_v2": (POINTER(DevicePointer), Handle, c_uint),
    "cuMemFreeHost": (Handle,),
    "cuMemcpyHtoDAsync_v2": (DevicePointer, Handle, c_size_t, Handle),
    "cuMemcpyDtoHAsync_v2": (Handle, DevicePointer, c_size_t, Handle),
    "cuMemsetD8Async": (DevicePointer, c_ubyte, c_size_t, Handle),
    "cuStreamCreate": (POINTER(Handle), c_uint),
    "cuStreamQuery": (Handle,),
    "cuStreamSynchronize": (Handle,),
    "cuStreamDestroy_v2": (Handle,),
    "cuStreamBeginCapture_v2": (Handle, c_int),
    "cuStreamEndCapture": (Handle, POINTER(Handle)),
    "cuGraphInstantiateWithFlags": (POINTER(Handle), Handle, c_uint64),
    "cuGraphLaunch": (Handle, Handle),
    "cuGraphDestroy": (Handle,),
    "cuGraphExecDestroy": (Handle,),
    "cuModuleLoadData": (POINTER(Handle), Handle),
    "cuModuleGetFunction": (POINTER(Handle), Handle, c_char_p),
    "cuModuleUnload": (Handle,),
    "cuFuncSetAttribute": (Handle, c_int, c_int),
    "cuLaunchCooperativeKernel": (Handle, *[c_uint] * 7, Handle, POINTER(Handle)),
}

CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CUDA_ERROR_STUB_LIBRARY": 34,
    "CUDA_ERROR_DEVICE_UNAVAILABLE": 46,
    "CUDA_ERROR_NO_DEVICE": 100,
    "CUDA_ERROR_NOT_READY": 600,
    "CUDA_ERROR_SYSTEM_NOT_READY": 802,
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": 803,
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": 804,
    "CU_COMPUTEMODE_EXCLUSIVE_PROCESS": 3,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_MODE": 20,
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 97,
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 8,
    "CU_MEMHOSTALLOC_DEVICEMAP": 2,
    "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL": 1,
    "CU_STREAM_NON_BLOCKING": 1,
}

MAKE_ROOM = "Stop what else runs on the card (see nvidia-smi), or choose another with CUDA_VISIBLE_DEVICES"
REMEDIES = {
    CONSTANTS[f"CUDA_ERROR_{name}"]: remedy
    for name, remedy in {
        "OUT_OF_MEMORY": f"The GPU is out of memory. {MAKE_ROOM}",
        "DEVICE_UNAVAILABLE": f"The card is in exclusive-process mode and taken, or in prohibited mode. {MAKE_ROOM}",
        "SYSTEM_NOT_READY": "Install and start nvidia-fabricmanager, at the driver's version",
        "SYSTEM_DRIVER_MISMATCH": "The driver's library and its kernel module differ. Reboot, or install it again",
        "COMPAT_NOT_SUPPORTED_ON_DEVICE": "Reboot if the driver was just updated, and otherwise remove cuda-compat",
    }.items()
}


class CudaError(HostLacks):
    """The driver refused a call."""

    def __init__(self, function: str, status: int) -> None:
        name = c_char_p()
        _function("cuGetErrorName")(status, byref(name))
        failure = f"{function} failed with {name.value.decode() if name.value else f'CUDA error {status}'}"
        super().__init__(f"{failure}. {REMEDIES.get(status, 'See nvidia-smi and the kernel log')}")
        self.status = status


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _function(name: str) -> Any:
    function = getattr(_library(), name)
    function.argtypes, function.restype = SIGNATURES[name], c_int
    return function


def call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        raise CudaError(name, status)


def get(name: str, *arguments: object) -> int:
    """Call a function that writes its result through its first parameter."""
    result = SIGNATURES[name][0]._type_()
    call(name, byref(result), *arguments)
    return int(result.value or 0)


def device() -> int:
    call("cuInit", 0)
    return get("cuDeviceGet", 0)


def has_card() -> bool:
    """False only with no driver or no visible card. A driver that fails in any other way is a fault to report."""
    try:
        device()
    except OSError:
        return False
    except CudaError as error:
        return error.status not in (CONSTANTS["CUDA_ERROR_NO_DEVICE"], CONSTANTS["CUDA_ERROR_STUB_LIBRARY"])
    return True


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    return divmod(get("cuDriverGetVersion") // 10, 100)


def device_name() -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device())
    return name.value.decode()


def attribute(name: str) -> int:
    return get("cuDeviceGetAttribute", CONSTANTS[f"CU_DEVICE_ATTRIBUTE_{name}"], device())
