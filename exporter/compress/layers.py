"""A model's weights as compression sees them: which can be compressed, and why the others cannot."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.observer import ForwardPass, Product, observe

PROBE_ROWS = 2


@dataclass(frozen=True)
class Layer:
    weight: str  # the parameter's name
    kind: str  # "linear", "conv", "recurrent" or "other"
    shape: tuple[int, ...]  # (outputs, inputs, *kernel), however the parameter is stored
    transposed: bool = False
    bias: str | None = None  # a bias that goes with every use of the weight, and with nothing else
    uses: float = 0  # rows that the weight multiplies for one sample
    obstacle: str = ""  # why it can be neither 2:4 nor INT8

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inputs(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def flops(self) -> float:
        return 2 * self.uses * self.size

    def to_matrix(self, weight: Tensor) -> Tensor:
        """(outputs, inputs), with a convolution's channels adjacent, which is the order that 2:4 groups them in."""
        return (weight.T if self.transposed else weight).detach().movedim(1, -1).flatten(1)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        weight: Tensor = matrix.unflatten(1, (*self.shape[2:], -1)).movedim(-1, 1)
        return (weight.T if self.transposed else weight).contiguous()

    def input_rows(self, product: Product) -> Tensor:
        """What the matrix multiplies. A convolution's patches are what it makes of an identity matrix."""
        source = product.source.detach()
        if self.kind == "conv":
            source = product.multiply(source, self.from_matrix(torch.eye(self.inputs, device=source.device)), None)
        return product.rows(source)


@torch.no_grad()
def survey(model: nn.Module, examples: Tensor) -> list[Layer]:
    """Every parameter with two axes or more, in the model's order."""
    probe = examples[:1].expand(PROBE_ROWS, *examples.shape[1:])
    seen = observe(model, probe)
    layers = [_describe(name, weight, seen) for name, weight in model.named_parameters() if weight.dim() > 1]
    twin = copy.deepcopy(model)
    outputs = twin(probe.clone())

    def is_idle(layer: Layer) -> bool:
        """Such as a second head, which the export drops."""
        weight = twin.get_parameter(layer.weight).fill_(torch.nan)
        try:
            return torch.equal(twin(probe.clone()), outputs)
        except (ValueError, IndexError, RuntimeError, AssertionError):  # a distribution or a look-up met the NaN
            return False
        finally:
            weight.copy_(model.get_parameter(layer.weight))

    # Such as `ones @ self.gain.T`. A runtime works that out once, and ONNX Runtime cannot open it in INT8.
    larger = observe(model, torch.cat([probe, probe[:1]])).products
    pairs = zip(seen.products, larger, strict=False)
    constant = {first.weight for first, second in pairs if first.source.shape == second.source.shape}

    def obstacle(layer: Layer) -> str:
        if layer.weight in constant:
            return "it multiplies a constant, and not the features"
        return "the served output does not depend on it" if is_idle(layer) else ""

    return [replace(layer, obstacle=layer.obstacle or obstacle(layer)) for layer in layers]


def prunable(model: nn.Module, examples: Tensor) -> list[str]:
    """The parameters that single weights may be pruned from: never a bias, a norm or an embedding."""
    seen = observe(model, examples[:PROBE_ROWS])
    fused = ("multi_head_attention_forward", "einsum", "lstm", "gru", "conv1d", "conv2d")
    names = {product.weight for product in seen.products}
    names |= {name for name, function in seen.other_uses.items() if function in fused}
    return [name for name, weight in model.named_parameters() if name in names and weight.dim() > 1]


def flops(layers: list[Layer]) -> float:
    """The arithmetic of one sample, roughly."""
    return sum(layer.flops or 2 * layer.size for layer in layers)


def _describe(name: str, weight: Tensor, seen: ForwardPass) -> Layer:
    products = [product for product in seen.products if product.weight == name]
    other = seen.other_uses.get(name)
    if other in ("conv1d", "conv2d"):
        return Layer(name, "conv", tuple(weight.shape), obstacle="a grouped convolution has no sparse or INT8 kernel")
    if other or not products:
        obstacle = f"used by {other}, which is not a plain matrix product" if other else "forward does not use it"
        return Layer(name, "other", tuple(weight.shape), obstacle=obstacle)
    first = products[0]
    shape = tuple(weight.shape[::-1] if first.transposed else weight.shape)
    one_way = all(product.transposed == first.transposed for product in products)
    own_bias = first.bias not in seen.other_uses and all(
        (product.weight == name) == (product.bias == first.bias) for product in seen.products
    )
    uses = sum(product.result.numel() / product.result.shape[product.axis] for product in products) / PROBE_ROWS
    obstacle = "" if one_way else "used both as it is and transposed"
    return Layer(name, first.kind, shape, first.transposed, first.bias if own_bias else None, uses, obstacle)
