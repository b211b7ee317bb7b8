"""`compressed.safetensors`: a compressed model's float weights, masks and shapes, for more training."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from sparsegate.exporter.models.attention import Attention, explicit_attention
from sparsegate.exporter.models.baking import bake_weights, copy_of
from sparsegate.exporter.models.cells import Cells
from sparsegate.exporter.models.ensemble import Ensemble
from sparsegate.exporter.models.replace import replace_layer, replace_tensor
from sparsegate.parity.errors import BadInput

FORMAT_VERSION = 1
WEIGHT, MASK = "weight/", "mask/"


def save_compressed(model: nn.Module, masks: Mapping[str, Tensor], path: Path) -> None:
    tensors = {WEIGHT + name: tensor for name, tensor in model.state_dict().items()}
    tensors |= {MASK + name: mask for name, mask in masks.items()}
    layers = model.named_modules(remove_duplicate=False)
    layout = {
        "version": FORMAT_VERSION,
        "sizes": {name: _sizes(layer) for name, layer in model.named_modules()},
        "identities": [name for name, layer in layers if isinstance(layer, nn.Identity)],
        "cells": [name for name, layer in model.named_modules() if isinstance(layer, Cells)],
        "explicit_attention": any(isinstance(layer, Attention) for layer in model.modules()),
        "ensemble": {"states": model.states, "softmax": model.softmax} if isinstance(model, Ensemble) else None,
    }
    copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    path.write_bytes(safetensors.torch.save(copies, {"sparsegate": json.dumps(layout)}))


def load_compressed(path: Path, dense: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
    """A copy of `dense` (any instance of the class) in the stored shapes and weights, and its masks (True is kept)."""
    layout, tensors = _read(path)
    weights = {name.removeprefix(WEIGHT): tensor for name, tensor in tensors.items() if name.startswith(WEIGHT)}
    masks = {name.removeprefix(MASK): tensor for name, tensor in tensors.items() if name.startswith(MASK)}
    if (ensemble := layout.get("ensemble")) and not isinstance(dense, Ensemble):
        dense = Ensemble([copy_of(dense) for _ in ensemble["states"]], **ensemble)
    model = explicit_attention(dense) if layout["explicit_attention"] else copy_of(dense)
    bake_weights(model.eval())
    try:
        for name in layout.get("cells", ()):
            if isinstance(layer := model.get_submodule(name), nn.RNNBase | nn.RNNCellBase):
                replace_layer(model, layer, Cells(layer))
        for name in layout["identities"]:
            model.set_submodule(name, nn.Identity(), strict=True)
        for name, sizes in layout["sizes"].items():
            layer = model.get_submodule(name)
            for key in sizes.keys() & _sizes(layer).keys():
                setattr(layer, key, tuple(sizes[key]) if isinstance(sizes[key], list) else sizes[key])
        own = model.state_dict()
        for name, tensor in weights.items():
            if name not in own or own[name].shape != tensor.shape:
                replace_tensor(model, name, tensor)
        model.load_state_dict(weights)
    except (AttributeError, RuntimeError) as error:
        raise BadInput(f"{path} was not made from a {type(dense).__name__} like this one: {error}") from error
    return model.eval(), masks


def _sizes(layer: nn.Module) -> dict[str, Any]:
    """The plain attributes that pruning may change, such as out_features or a count of heads."""
    return {key: value for key, value in vars(layer).items() if type(value) is int or key == "normalized_shape"}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            layout, tensors = json.loads(file.metadata()["sparsegate"]), safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError, TypeError, KeyError, ValueError) as error:
        raise BadInput(f"{path} is not a release's compressed.safetensors, or is damaged: {error}") from error
    if layout["version"] != FORMAT_VERSION:
        raise BadInput(f"{path} has format version {layout['version']}, and this sparsegate reads {FORMAT_VERSION}")
    return layout, tensors
