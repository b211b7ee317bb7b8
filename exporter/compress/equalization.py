"""Move an INT8 layer's input multiplier into the layer before it, where it costs nothing."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.int8 import Int8Layer
from sparsegate.exporter.models.observer import observe
from sparsegate.exporter.models.standard import Weighted

COMMUTING = {"relu", "leaky_relu"}  # f(m·x) = m·f(x) for m > 0
ACTIVATIONS = {
    *COMMUTING,
    "elu",
    "gelu",
    "hardswish",
    "hardtanh",
    "mish",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
}
VIEWS = {"flatten", "reshape", "view"}


@dataclass(frozen=True)
class Feeder:
    name: str
    takes_multiplier: bool  # whether scaling its units scales the next layer's inputs alike


def feeders(model: nn.Module, examples: Tensor) -> dict[str, Feeder]:
    """For each layer that alone reads another's units, through at most an activation and a view, that other layer."""
    seen, found = observe(model, examples[:2]), {}
    for start, first in enumerate(seen.calls):
        if (before := seen.rescalable(first)) is None:
            continue
        end = start + 1
        for allowed in (ACTIVATIONS, VIEWS):
            end += seen.calls[end].name in allowed and not isinstance(seen.calls[end].function, nn.Module)
        path, after = seen.calls[start : end + 1], seen.calls[end].function
        if not (isinstance(after, Weighted) and seen.runs_once(after)):
            continue
        chained = all(later.inputs[0] is earlier.result for earlier, later in pairwise(path))
        readers = {id(reader) for call in path[:-1] for reader in seen.readers(call.result)}
        if chained and len(readers) == len(path) - 1:
            commutes = all(call.name in COMMUTING for call in path[1:-1])
            found[path[-1].name] = Feeder(first.name, commutes and before.weight.dim() == after.weight.dim())
    return found


@torch.no_grad()
def fold_multipliers(model: nn.Module, feeding: dict[str, Feeder]) -> None:
    for name, feeder in feeding.items():
        layer, before = model.get_submodule(name), model.get_submodule(feeder.name)
        if feeder.takes_multiplier and isinstance(layer, Int8Layer) and layer.multiplier is not None:
            assert isinstance(before, Int8Layer | Weighted)
            for tensor in (before.weight_scale if isinstance(before, Int8Layer) else before.weight, before.bias):
                if tensor is not None:
                    tensor.mul_(layer.multiplier.view(-1, *[1] * (tensor.dim() - 1)))
            layer.multiplier = None
