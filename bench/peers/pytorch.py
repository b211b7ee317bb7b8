"""PyTorch as a peer: fp32 on one thread, eager and compiled."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from sparsegate.engines.baseline import Prepare
from sparsegate.engines.engine import Floats
from sparsegate.engines.onnx_calls import Run

Forward = Callable[[Tensor], Tensor]


def eager(module: torch.nn.Module) -> Prepare:
    run = _runner(module.eval().requires_grad_(False))
    return lambda batch: run


def compiled(module: torch.nn.Module) -> Prepare:
    """Frozen weights, and a static graph for each batch size."""
    torch.compiler.reset()  # earlier models would count against its limit on recompiling, and leave this one eager
    with warnings.catch_warnings(action="ignore"):
        forward = torch.compile(module.eval(), dynamic=False, options={"freezing": True, "compile_threads": 1})
    run = _runner(forward)
    return lambda batch: run


def _runner(forward: Forward) -> Run:
    torch.set_num_threads(1)

    def run(features: Floats) -> Floats:
        with torch.inference_mode():
            return forward(torch.from_numpy(features)).numpy()

    return run
