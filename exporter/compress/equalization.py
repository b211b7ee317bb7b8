"""Move an INT8 layer's input multiplier into the layer before it, where it costs nothing."""

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.int8 import Int8Layer
from sparsegate.exporter.models.observer import observe
from sparsegate.exporter.models.standard import Weighted

COMMUTING = ("relu", "leaky_relu")  # f(m·x) = m·f(x) for m > 0


def feeders(model: nn.Module, examples: Tensor) -> dict[str, str]:
    """For each layer that alone reads another's units, through a ReLU, that other layer."""
    seen, found = observe(model, examples[:2]), {}
    for first, middle, last in zip(seen.calls, seen.calls[1:], seen.calls[2:], strict=False):
        before, after = seen.rescalable(first), last.function
        if before is None or middle.name not in COMMUTING or not isinstance(after, Weighted):
            continue
        chained = middle.inputs[0] is first.result and last.inputs[0] is middle.result
        readers = {id(call) for between in (first.result, middle.result) for call in seen.readers(between)}
        if chained and len(readers) == 2 and seen.runs_once(after) and before.weight.dim() == after.weight.dim():
            found[last.name] = first.name
    return found


@torch.no_grad()
def fold_multipliers(model: nn.Module, feeding: dict[str, str]) -> None:
    for name, feeder in feeding.items():
        layer, before = model.get_submodule(name), model.get_submodule(feeder)
        if isinstance(layer, Int8Layer) and layer.multiplier is not None:
            assert isinstance(before, Int8Layer | Weighted)
            for tensor in (before.weight_scale if isinstance(before, Int8Layer) else before.weight, before.bias):
                if tensor is not None:
                    tensor.mul_(layer.multiplier.view(-1, *[1] * (tensor.dim() - 1)))
            layer.multiplier = None
