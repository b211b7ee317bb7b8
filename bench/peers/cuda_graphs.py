"""The stock ways to run a model on a GPU: cuBLAS through torch, replayed as a CUDA graph."""

import copy
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.bench.entrants import Entrant
from sparsegate.bench.peers.runtimes import Prepare, Run
from sparsegate.bench.results import Role
from sparsegate.engines.cuda import card, with_torch
from sparsegate.engines.cuda.chain import padded, round_up
from sparsegate.engines.engine import Floats
from sparsegate.engines.gpu.torch_sparse.module import activation_of
from sparsegate.engines.graph import Linear
from sparsegate.engines.lowering import lower
from sparsegate.engines.signature import signature

TYPES = {"fp16": torch.float16, "fp32": torch.float32}
ALIGNMENT = 8  # cuBLAS uses its fastest fp16 kernels on multiples of this


class CublasChain(nn.Module):
    """The release's weights in floating point, at cuBLAS's best: padded, with bias and ReLU inside the product."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        self.activations = [layer.activation for layer in layers]
        self.inputs, self.outputs = round_up(layers[0].weight.shape[1], ALIGNMENT), len(layers[-1].weight)
        for layer in layers:
            shape = [round_up(size, ALIGNMENT) for size in layer.weight.shape]
            self.weights.append(torch.tensor(padded(layer.float_weight, *shape)))
            self.biases.append(torch.tensor(padded(layer.bias, shape[0])))
        self.requires_grad_(False)

    def aligned(self, features: Tensor) -> Tensor:
        x = features.flatten(1)
        return x if x.shape[1] == self.inputs else functional.pad(x, (0, self.inputs - x.shape[1]))

    def forward(self, features: Tensor) -> Tensor:
        x = self.aligned(features)
        *hidden, (head, head_bias, last) = zip(self.weights, self.biases, self.activations, strict=True)
        for weight, bias, activation in hidden:
            if activation.kind == "relu":
                x = torch._addmm_activation(bias, x, weight.t())
            else:
                x = activation_of(activation)(torch.addmm(bias, x, weight.t()))
        return activation_of(last)(torch.addmm(head_bias, x, head.t())[:, : self.outputs])


def cuda_graph(module: nn.Module, model: Path, precision: str) -> Prepare:
    """Host to host, as one graph that holds both copies, through pinned buffers."""
    shape, outputs = signature(model)
    dtype = TYPES[precision]
    with card.exclusive():
        module = copy.deepcopy(module).to(with_torch.DEVICE, dtype)
    # A chain's padding is left in the pinned buffer, and NumPy converts the type, which saves the graph two kernels.
    inputs = int(np.prod(shape))
    shape = (module.inputs,) if isinstance(module, CublasChain) else shape

    def prepare(batch: int) -> Run:
        with card.exclusive(), with_torch.on_stream():
            source = torch.zeros((batch, *shape), dtype=dtype).pin_memory()
            result = torch.zeros((batch, outputs), dtype=dtype).pin_memory()

            def work() -> None:
                result.copy_(module(source.to(with_torch.DEVICE, non_blocking=True)), non_blocking=True)

            graph, _ = with_torch.capture(work)
        stream = torch.cuda.current_stream(with_torch.DEVICE)
        buffer, out = source.numpy().reshape(batch, -1)[:, :inputs], result.numpy()

        def run(features: Floats) -> Floats:
            card.vacate()  # or the graph shares the card with a resident kernel
            buffer[...] = features.reshape(batch, inputs)
            graph.replay()
            stream.synchronize()
            return out

        return run

    return prepare


def entrants(model: Path, module: nn.Module | None = None, role: Role = "peer") -> Iterator[Entrant]:
    """Without a module, one is made of the release's layers."""
    made = functools.cache(lambda: CublasChain(lower(model).chain()) if module is None else module)

    def opened(precision: str) -> Prepare:
        return cuda_graph(made(), model, precision)

    def size(precision: str) -> int:
        return sum(weight.numel() for weight in made().parameters()) * TYPES[precision].itemsize

    for precision in TYPES:
        name = f"CUDA graph {'dense ' if role == 'dense' else ''}{precision}"
        yield Entrant(name, role, precision, functools.partial(opened, precision), functools.partial(size, precision))
