"""A graph as a torch module, with its 2:4 weights in `torch.sparse.to_sparse_semi_structured` tensors."""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.engines.cuda import batches, card, with_torch
from sparsegate.engines.cuda.chain import input_multiplier, padded, round_up, sum_scale
from sparsegate.engines.engine import Floats, LayerRun, Options
from sparsegate.engines.gpu.device_tiers import DeviceTiers
from sparsegate.engines.gpu.interpreter import Interpreter, batch_sizes, chains_of
from sparsegate.engines.graph import Graph, Linear
from sparsegate.engines.tiered import TieredEngine
from sparsegate.engines.torch_chain import torch_chain

MULTIPLE = 64  # of every axis, which suits both of torch's sparse back ends
# fp16 holds an INT8 value exactly, and so it does after a division by a power of two. This one, on both factors,
# keeps their sums from overflowing.
SHRINK = 128.0


class CompressedLinear(nn.Module):
    """float32 in and out. INT8 and 2:4 layers multiply in fp16, and the rest in float32."""

    weight: Tensor
    scale: Tensor
    bias: Tensor
    multiplier: Tensor

    def __init__(self, layer: Linear, device: str) -> None:
        super().__init__()
        self.is_int8, self.is_half = layer.is_int8, layer.is_int8 or layer.is_two_four
        weight, scale = layer.weight, sum_scale(layer)
        if layer.is_int8:
            weight, scale = weight / SHRINK, scale * SHRINK**2
        if self.is_half:
            weight = padded(weight.astype(np.float16), *(round_up(size, MULTIPLE) for size in weight.shape))
        arrays = {"weight": weight, "scale": scale, "bias": layer.bias, "multiplier": input_multiplier(layer)}
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, device=device).contiguous())
        if layer.is_two_four:
            self.weight = torch.sparse.to_sparse_semi_structured(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if self.is_int8:
            x = (x * self.multiplier).round().clamp(-128, 127) / SHRINK
        if self.is_half:
            x = functional.pad(x.half(), (0, self.weight.shape[1] - inputs, 0, -rows % MULTIPLE))
        sums = functional.linear(x, self.weight)[:rows, : len(self.bias)]
        return (sums.float() * self.scale + self.bias).contiguous()


class TorchSparseEngine(TieredEngine):
    target = "torch-sparse"

    def __init__(self, graph: Graph, options: Options) -> None:
        super().__init__(graph.input_shape, graph.outputs, options)
        chains, self._sizes = chains_of(graph), batch_sizes(graph, options)
        self._runs = [
            LayerRun(layer.name, "fp16", "yes", "torch semi-structured")
            if layer.is_two_four
            else LayerRun(layer.name, "fp16" if layer.is_int8 else "fp32", "no", "torch dense")
            for chain in chains
            for layer in chain.layers
        ]
        with card.exclusive(), with_torch.on_stream():
            product = partial(CompressedLinear, device=with_torch.DEVICE)
            products = nn.ModuleList(torch_chain(chain.layers, product) for chain in chains)
            self._first_tier: nn.Module | None = Interpreter(graph, products, with_torch.DEVICE)

    @cached_property
    def module(self) -> nn.Module:
        """What the gate ran, with its tiers: float32 (batch, *input_shape) on the GPU in, and (batch, outputs) out."""
        return DeviceTiers(self, self._open(), with_torch.DEVICE).eval()

    def _open(self) -> nn.Module:
        if self._first_tier is None:
            raise ValueError("the torch-sparse engine is closed")
        return self._first_tier

    def run(self, features: Floats, out: Floats) -> None:
        with card.exclusive(), with_torch.on_stream():
            for rows, _ in batches.pieces(len(features), self._sizes):
                out[rows] = self._open()(torch.tensor(features[rows], device=with_torch.DEVICE)).cpu().numpy()

    def layers(self) -> list[LayerRun]:
        return self._runs

    def free(self) -> None:
        self._first_tier = None
        vars(self).pop("module", None)
