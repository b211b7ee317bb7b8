"""Where compression computes."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

_CPU_ONLY = ContextVar("cpu_only", default=False)


def accelerator() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def best_device() -> torch.device:
    return torch.device("cpu" if _CPU_ONLY.get() else accelerator())


@contextmanager
def device_for(model: nn.Module, examples: Tensor) -> Iterator[None]:
    """Inside, `best_device` is one that the model runs on. cuDNN's TF32 is off: it would blur what is measured."""
    token = _CPU_ONLY.set(not _can_accelerate(best_device(), model, examples))
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        _CPU_ONLY.reset(token)


@contextmanager
def tensor_cores() -> Iterator[None]:
    """TF32 products on a GPU, several times faster. Their error is far below the noise of a training step."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=True):
            yield
    finally:
        matmul.fp32_precision = before


@torch.no_grad()
def _can_accelerate(device: torch.device, model: nn.Module, examples: Tensor) -> bool:
    if device.type == "cpu":
        return False
    try:
        copy.deepcopy(model).to(device)(examples.to(device))
    except (RuntimeError, TypeError) as error:
        warnings.warn(
            f"{type(model).__name__} is compressed on the CPU, because it fails on the GPU: {error}. "
            "Keep its constants in buffers, and make new tensors on its input's device.",
            stacklevel=1,
        )
        return False
    return True
