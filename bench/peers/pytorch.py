"""PyTorch as a peer: fp32 on one thread, eager and compiled."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsegate.bench.peers.runtimes import Prepare, Run
from sparsegate.engines.engine import Floats
from sparsegate.engines.gpu.torch_sparse.module import activation_of
from sparsegate.engines.graph import Activation, Linear

Forward = Callable[[Tensor], Tensor]


class ChainModule(torch.nn.Sequential):
    """A chain's weights in float, for a release whose checkpoint is not at hand."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        super().__init__(torch.nn.Flatten())
        for layer in layers:
            linear = torch.nn.Linear(layer.weight.shape[1], len(layer.weight), device="meta")
            state = {"weight": torch.tensor(layer.float_weight), "bias": torch.tensor(layer.bias)}
            linear.load_state_dict(state, assign=True)
            self.extend([linear, _Function(layer.activation)] if layer.activation.kind != "identity" else [linear])


class _Function(torch.nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.function = activation_of(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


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
