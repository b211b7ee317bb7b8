"""Turn weights that are recomputed on each call into plain parameters, which can be copied, masked and resized."""

import copy

from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_leaves, tree_map_only


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy. torch refuses one of a tensor with a history, such as the weight that a hook computed last."""
    computed = (leaf for layer in model.modules() for leaf in tree_leaves(vars(layer)) if _has_history(leaf))
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


def drop_history(model: nn.Module) -> None:
    """After training, so that a model whose forward keeps a tensor, such as its attention weights, can be copied."""
    for attributes in map(vars, model.modules()):
        for name, value in attributes.items():
            if any(map(_has_history, tree_leaves(value))):
                attributes[name] = tree_map_only(Tensor, Tensor.detach, value)


def _has_history(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_leaf


def bake_weights(model: nn.Module) -> None:
    """In place, for weight norm, spectral norm, torch's pruning and any parametrization. Outputs stay the same."""
    for layer in list(model.modules()):
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, WeightNorm):
                nn.utils.remove_weight_norm(layer, hook.name)
            elif isinstance(hook, SpectralNorm):
                nn.utils.remove_spectral_norm(layer, hook.name)
                layer._load_state_dict_pre_hooks.clear()  # torch leaves one behind, which asks for weight_orig
            elif isinstance(hook, prune.BasePruningMethod):
                prune.remove(layer, hook._tensor_name)
        if parametrize.is_parametrized(layer):
            # remove_parametrizations edits a class that a deep copy shares with its original.
            values = {name: getattr(layer, name).detach() for name in layer.get_submodule("parametrizations")._modules}
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
            layer._load_state_dict_pre_hooks.clear()
            for name, value in values.items():
                layer.register_parameter(name, nn.Parameter(value))
