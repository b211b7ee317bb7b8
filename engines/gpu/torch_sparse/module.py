"""A chain of layers as a torch module, with its 2:4 weights in `torch.sparse.to_sparse_semi_structured` tensors."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.engines.cuda import batches, card, with_torch
from sparsegate.engines.cuda.chain import input_multiplier, padded, round_up, sum_scale
from sparsegate.engines.engine import Engine, Floats, LayerRun, Options
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.graph import Activation, Graph, Linear

MULTIPLE = 64  # of every axis, which suits both of torch's sparse back ends
# fp16 holds an INT8 value exactly, and so it does after a division by a power of two. This one, on both factors,
# keeps their sums from overflowing.
SHRINK = 128.0


def activation_of(activation: Activation) -> Callable[[Tensor], Tensor]:
    unlike_their_names: dict[str, Callable[[Tensor], Tensor]] = {
        "identity": nn.Identity(),
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "leaky_relu": partial(functional.leaky_relu, negative_slope=activation.alpha),
        "elu": partial(functional.elu, alpha=activation.alpha),
        "softmax": partial(functional.softmax, dim=1),
        "log_softmax": partial(functional.log_softmax, dim=1),
    }
    return unlike_their_names.get(activation.kind) or getattr(functional, activation.kind)


class CompressedLinear(nn.Module):
    """float32 in and out. INT8 and 2:4 layers multiply in fp16, and the rest in float32."""

    weight: Tensor
    scale: Tensor
    bias: Tensor
    multiplier: Tensor

    def __init__(self, layer: Linear, device: str) -> None:
        super().__init__()
        self.is_int8, self.is_half = layer.is_int8, layer.is_int8 or layer.is_two_four
        self.activation = activation_of(layer.activation)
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
        return self.activation(sums.float() * self.scale + self.bias).contiguous()


class Features(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        if not features.isfinite().all():
            raise BadFeatures("the features hold a NaN or an infinity: the module takes only finite values")
        return features.flatten(1)


class TorchSparseEngine(Engine):
    target = "torch-sparse"

    def __init__(self, graph: Graph, options: Options) -> None:
        self.input_shape, self.outputs, self.options = graph.input_shape, graph.outputs, options
        layers = graph.chain()
        self._runs = [
            LayerRun(layer.name, "fp16", "yes", "torch semi-structured")
            if layer.is_two_four
            else LayerRun(layer.name, "fp16" if layer.is_int8 else "fp32", "no", "torch dense")
            for layer in layers
        ]
        with card.exclusive(), with_torch.on_stream():
            modules = [CompressedLinear(layer, with_torch.DEVICE) for layer in layers]
        self._module: nn.Module | None = nn.Sequential(Features(), *modules).eval()

    @property
    def module(self) -> nn.Module:
        """What the gate ran: float32 (batch, *input_shape) on the GPU in, and (batch, outputs) out."""
        if self._module is None:
            raise ValueError("the torch-sparse engine is closed")
        return self._module

    def run(self, features: Floats, out: Floats) -> None:
        with card.exclusive(), with_torch.on_stream():
            for rows, _ in batches.pieces(len(features), batches.graph_sizes(self.options)):
                out[rows] = self.module(torch.tensor(features[rows], device=with_torch.DEVICE)).cpu().numpy()

    def layers(self) -> list[LayerRun]:
        return self._runs

    def close(self) -> None:
        self._module = None
