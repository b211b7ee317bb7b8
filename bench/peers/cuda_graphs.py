"""The stock ways to run a model on a GPU: cuBLAS through torch, replayed as a CUDA graph."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.engines.baseline import Prepare
from sparsegate.engines.cuda import card, with_torch
from sparsegate.engines.cuda.chain import padded, round_up
from sparsegate.engines.engine import Floats
from sparsegate.engines.graph import Linear
from sparsegate.engines.onnx_calls import Run
from sparsegate.engines.signature import signature
from sparsegate.engines.torch_chain import torch_chain

TYPES = {"fp16": torch.float16, "fp32": torch.float32}
ALIGNMENT = 8  # cuBLAS uses its fastest fp16 kernels on multiples of this


class CublasProduct(nn.Module):
    """At cuBLAS's best: padded, with bias and ReLU inside the product. Only the head drops its padding."""

    def __init__(self, layer: Linear, is_head: bool) -> None:
        super().__init__()
        shape = [round_up(size, ALIGNMENT) for size in layer.weight.shape]
        self.weight = nn.Parameter(torch.tensor(padded(layer.float_weight, *shape)))
        self.bias = nn.Parameter(torch.tensor(padded(layer.bias, shape[0])))
        self.relu, self.outputs = layer.activation.kind == "relu", len(layer.weight) if is_head else shape[0]

    def forward(self, x: Tensor) -> Tensor:
        product = torch._addmm_activation if self.relu else torch.addmm
        return product(self.bias, x, self.weight.t())[:, : self.outputs]


class CublasChain(nn.Module):
    """The release's weights in floating point."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        super().__init__()
        self.inputs = round_up(layers[0].weight.shape[1], ALIGNMENT)
        self.chain = torch_chain(layers, lambda layer: CublasProduct(layer, layer is layers[-1]), fused=["relu"])

    def aligned(self, features: Tensor) -> Tensor:
        x = features.flatten(1)
        return x if x.shape[1] == self.inputs else functional.pad(x, (0, self.inputs - x.shape[1]))

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.chain(self.aligned(features))
        return outputs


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
