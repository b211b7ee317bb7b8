"""Mask units, and build the smaller model that computes what the masked one does."""

import copy
import re
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.exporter.compress.structured.units import Group, Structure, UnitSlot
from sparsegate.exporter.models.observer import observe
from sparsegate.exporter.models.replace import replace_tensor
from sparsegate.exporter.models.standard import BATCH_NORMS, CONVOLUTIONS, RECURRENT, pads_with_zeros

# What users call the sizes that change. A wrong match shows when the rebuilt model is compared with the masked one.
HEAD_COUNT = re.compile(r"(n|num)?_?(attention_|attn_)?h(eads?)?")
HEADS_WIDTH = re.compile(r"\w*(dim|size|model|embd|width)")
STATE_WIDTH = re.compile(r"\w*(hid|units)\w*")


@torch.no_grad()
def masked(model: nn.Module, structure: Structure, keep: Tensor, examples: Tensor) -> nn.Module:
    """A full-size copy in which the removed units have no incoming weights, and no part in a LayerNorm's statistics.

    Such a unit still emits a constant, activation(BatchNorm(bias)). Where no bias can stand in for what it emits (the
    reader pads with zeros, or the unit is recurrent and drifts), its outgoing weights are zeroed too.
    """
    model = copy.deepcopy(model)
    for slot in structure.writers:
        model.get_parameter(slot.name)[~keep[slot.ids]] = 0
    for slot in structure.followers:
        layer = model.get_submodule(slot.layer)
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm) and not slot.tensor:
            layer.register_forward_hook(partial(_normalise_kept, keep[slot.ids]))
    for slot, rows in _inputs(model, structure, keep, examples):
        layer = model.get_submodule(slot.layer)
        varies = (rows - rows[0]).abs().amax(dim=0) > 1e-6 * rows[0].abs()
        unfoldable = varies | (slot.bias is None or pads_with_zeros(layer))
        model.get_parameter(slot.name)[:, ~keep[slot.ids] & unfoldable] = 0
    return model


@torch.no_grad()
def rebuilt(model: nn.Module, structure: Structure, keep: Tensor, examples: Tensor) -> nn.Module:
    """The `masked` model without its removed units, whose constants go into the biases of their readers."""
    model = copy.deepcopy(model)
    for slot, rows in _inputs(model, structure, keep, examples):
        gone = ~keep[slot.ids]
        add_to_bias(model, slot, torch.einsum("oi...,i->o", model.get_parameter(slot.name)[:, gone], rows[0, gone]))
    slots = [*structure.writers, *structure.readers, *structure.followers]
    for slot in slots:
        if (tensor := getattr(model.get_submodule(slot.layer), slot.tensor, None)) is not None:
            replace_tensor(model, slot.name, tensor.index_select(slot.axis, keep[slot.ids].nonzero()[:, 0]))
    for slot in slots:
        _restate_sizes(model.get_submodule(slot.layer), int(keep[slot.ids].sum()))
    for group in structure.groups:
        if not keep[group.ids].all():
            _restate_owners(model, structure, group, int(keep[group.ids].sum()))
    return model


def add_to_bias(model: nn.Module, reader: UnitSlot, shift: Tensor) -> None:
    if reader.bias is not None and shift.any():
        bias = getattr(model.get_submodule(reader.layer), reader.bias)
        replace_tensor(model, f"{reader.layer}.{reader.bias}", shift if bias is None else bias + shift)


def _inputs(model: nn.Module, structure: Structure, keep: Tensor, examples: Tensor) -> list[tuple[UnitSlot, Tensor]]:
    readers = [slot for slot in structure.readers if not keep[slot.ids].all()]
    seen = observe(model, examples, [slot.name for slot in readers])
    return [(slot, seen.inputs_of(slot.name)) for slot in readers]


def _normalise_kept(kept: Tensor, layer: nn.LayerNorm | nn.RMSNorm, args: tuple[Tensor], _: Tensor) -> Tensor:
    normalise = functional.layer_norm if isinstance(layer, nn.LayerNorm) else functional.rms_norm
    outputs = torch.zeros_like(args[0])
    outputs[..., kept] = normalise(args[0][..., kept], [int(kept.sum())], eps=layer.eps)  # type: ignore[arg-type]
    bias = getattr(layer, "bias", None)
    return outputs * (1 if layer.weight is None else layer.weight) + (0 if bias is None else bias)


def _restate_sizes(layer: nn.Module, width: int) -> None:
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, CONVOLUTIONS):
        layer.out_channels, layer.in_channels = layer.weight.shape[:2]
    elif isinstance(layer, RECURRENT):
        layer.input_size, layer.hidden_size = (layer.get_parameter(f"weight_{w}_l0").shape[1] for w in ("ih", "hh"))
    elif isinstance(layer, BATCH_NORMS):
        layer.num_features = width
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(layer.weight)
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        layer.normalized_shape = (width,)
        layer._forward_hooks.clear()


def _restate_owners(model: nn.Module, structure: Structure, group: Group, kept: int) -> None:
    """A forward reads some sizes from its own module: the count of heads, or the width of a zero initial state."""
    before = len(group.ids)
    sizes = []
    if group.heads:
        head_width = min(count for slot in structure.readers if (count := int((slot.ids == group.ids[0]).sum())))
        sizes = [(HEAD_COUNT, 1), (HEADS_WIDTH, head_width)]
    elif any(isinstance(model.get_submodule(name), RECURRENT) for name in group.layers):
        sizes = [(STATE_WIDTH, 1)]
    for path in dict.fromkeys(name.rpartition(".")[0] for name in group.layers):
        owner = model.get_submodule(path)
        for key, value in list(vars(owner).items()):
            for pattern, per_unit in sizes:
                if pattern.fullmatch(key) and type(value) is int and value == before * per_unit:
                    setattr(owner, key, kept * per_unit)
