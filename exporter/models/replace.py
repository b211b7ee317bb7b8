"""Put another tensor or layer in a model."""

from torch import Tensor, nn


def replace_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    """Set the parameter or buffer at the dotted `name`. A bias that the layer was built without counts as one."""
    path, _, leaf = name.rpartition(".")
    layer = model.get_submodule(path)
    if leaf not in layer._parameters and leaf not in layer._buffers:
        raise AttributeError(f"it has no tensor '{name}'")
    value = value.detach().contiguous()
    setattr(layer, leaf, nn.Parameter(value) if leaf in layer._parameters else value)


def replace_layer(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Under every name that it has."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer is old:
            model.set_submodule(name, new)


def linear_of(weight: nn.Parameter | Tensor, bias: nn.Parameter | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach())
    layer.register_parameter("bias", bias)
    return layer
