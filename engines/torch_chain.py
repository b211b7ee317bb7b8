"""The one rebuild of a chain of linear layers in torch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.engines.graph import Activation, Linear


def float_product(layer: Linear) -> nn.Module:
    product = nn.Linear(layer.weight.shape[1], len(layer.weight), device="meta")
    product.load_state_dict({"weight": torch.tensor(layer.float_weight), "bias": torch.tensor(layer.bias)}, assign=True)
    return product


def torch_chain(
    layers: Sequence[Linear], product: Callable[[Linear], nn.Module] = float_product, fused: Sequence[str] = ()
) -> nn.Sequential:
    """`product` makes the module that applies a layer's weights and bias, and its activation if that is `fused`."""
    chain = nn.Sequential(nn.Flatten())
    for layer in layers:
        chain.append(product(layer))
        if layer.activation.kind not in ("identity", *fused):
            chain.append(TorchActivation(layer.activation))
    return chain.eval().requires_grad_(False)


class TorchActivation(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        unlike_their_names: dict[str, Callable[[Tensor], Tensor]] = {
            "gelu_tanh": partial(functional.gelu, approximate="tanh"),
            "leaky_relu": partial(functional.leaky_relu, negative_slope=activation.alpha),
            "elu": partial(functional.elu, alpha=activation.alpha),
            "softmax": partial(functional.softmax, dim=1),
            "log_softmax": partial(functional.log_softmax, dim=1),
        }
        self.function = unlike_their_names.get(activation.kind) or getattr(functional, activation.kind)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
