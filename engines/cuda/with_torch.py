"""What the back ends that run on torch share. torch is imported only once a GPU has been found."""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from sparsegate.engines import cuda
from sparsegate.engines.cuda.driver import CONSTANTS, REMEDIES
from sparsegate.engines.errors import HostLacks

if TYPE_CHECKING:
    import torch

DEVICE = "cuda:0"
Result = TypeVar("Result")


def lacks(*modules: str) -> str | None:
    if reason := cuda.lacks("torch", *modules):
        return reason
    import torch

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use this GPU: install a CUDA build that suits the driver"
    if not torch.backends.cusparselt.is_available():
        return f"torch {torch.__version__} was built without cuSPARSELt"
    return None


def require(*modules: str) -> cuda.Gpu:
    if reason := lacks(*modules):
        raise HostLacks(reason)
    return cuda.require()


def remedy(error: Exception) -> str | None:
    """What to do, if this is torch's report of a fault of the host."""
    loaded = sys.modules.get("torch")
    if loaded and isinstance(error, loaded.OutOfMemoryError):
        return REMEDIES[CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"]]
    if loaded and isinstance(error, loaded.AcceleratorError):
        return REMEDIES.get(getattr(error, "error_code", 0))  # the runtime numbers these as the driver does
    return None


def return_cached_memory() -> None:
    """torch keeps the GPU memory that it has finished with, where no other library or process can use it."""
    if loaded := sys.modules.get("torch"):
        loaded.cuda.empty_cache()


def libraries() -> dict[str, str]:
    """An algorithm's number means something only to the cuSPARSELt that chose it."""
    import torch

    return {"cuSPARSELt": str(torch.backends.cusparselt.version())}


@functools.cache
def _stream() -> torch.cuda.Stream:
    import torch

    return torch.cuda.Stream(DEVICE)


@contextmanager
def on_stream() -> Iterator[None]:
    """Work on a stream that can be captured, which the default one cannot, and wait for the work at the end."""
    import torch

    with torch.cuda.device(DEVICE), torch.cuda.stream(_stream()), torch.no_grad():
        yield
        _stream().synchronize()


def capture(work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of `work`, and the tensors that each replay fills. Needs `on_stream`."""
    import torch

    work()  # compiles kernels and makes the libraries' handles, which a graph cannot hold
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_stream(), capture_error_mode="thread_local"):
        result = work()
    vars(graph)["work"] = work  # a graph holds only the addresses of the tensors that `work` keeps alive
    return graph, result


def microseconds(work: Callable[[], object], calls: int = 20, rounds: int = 5) -> float:
    """The median device time of one call of `work`, which is queued many times over and not waited for."""
    import torch

    times = []
    for _ in range(rounds + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / calls)
    return float(statistics.median(times[1:]))
