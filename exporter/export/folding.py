"""Fold BatchNorm into a neighbouring layer wherever the result is exactly the same function."""

import copy

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.observer import Call, observe
from sparsegate.exporter.models.replace import replace_layer
from sparsegate.exporter.models.standard import BATCH_NORMS, Weighted, pads_with_zeros


def fold_batch_norms(model: nn.Module, examples: Tensor) -> nn.Module:
    """A copy in eval mode, in which each folded norm is an nn.Identity. Weights are only scaled, so zeros stay."""
    model = copy.deepcopy(model).eval()
    seen = observe(model, examples[:2])

    def foldable(call: Call) -> Weighted | None:
        """The call's layer, if its units lie on axis 1 and nothing else uses its weights."""
        layer = seen.rescalable(call)
        return layer if layer is not None and call.result.dim() == layer.weight.dim() else None

    for index, call in enumerate(seen.calls):
        norm = call.function
        if not isinstance(norm, BATCH_NORMS) or norm.running_mean is None or not seen.runs_once(norm):
            continue
        source = call.inputs[0]
        writers = [place for place, other in enumerate(seen.calls) if any(own is source for own in other.outputs)]
        before = foldable(seen.calls[writers[0]]) if writers and len(seen.readers(source)) == 1 else None
        after = [foldable(reader) for reader in seen.readers(call.result)]
        overwritten = any(place > index for place in writers)
        if before is not None:
            _scale_outputs(before, *_affine(norm))
        elif not overwritten and all(map(_sees_only_inputs, after)):
            for layer in filter(None, after):
                _scale_inputs(layer, *_affine(norm))
        else:
            continue
        replace_layer(model, norm, nn.Identity())
    return model


def _sees_only_inputs(layer: Weighted | None) -> bool:
    return layer is not None and getattr(layer, "groups", 1) == 1 and not pads_with_zeros(layer)


@torch.no_grad()
def _affine(norm: nn.BatchNorm1d | nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = (norm.running_var.double() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    return scale, (norm.bias if norm.affine else 0) - norm.running_mean * scale


def _scale_outputs(layer: Weighted, scale: Tensor, shift: Tensor) -> None:
    weight = layer.weight.detach()
    _assign(layer, weight * scale.view(-1, *[1] * (weight.dim() - 1)), _bias(layer) * scale + shift)


def _scale_inputs(layer: Weighted, scale: Tensor, shift: Tensor) -> None:
    weight = layer.weight.detach()
    columns = (1, -1, *[1] * (weight.dim() - 2))
    _assign(layer, weight * scale.view(columns), _bias(layer) + (weight * shift.view(columns)).flatten(1).sum(dim=1))


def _bias(layer: Weighted) -> Tensor | int:
    return 0 if layer.bias is None else layer.bias.detach()


def _assign(layer: Weighted, weight: Tensor, bias: Tensor) -> None:
    layer.weight, layer.bias = nn.Parameter(weight.float()), nn.Parameter(bias.float())
