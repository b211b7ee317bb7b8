"""Make a model's forward give one float32 table, without changing its class."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map


def items_of(returned: object) -> dict[Any, Any]:
    """What `[model] output` may choose from: nothing, if there is no choice."""
    if isinstance(returned, Distribution):
        return {
            name: getattr(returned, name) for name in (["logits", "probs"] if hasattr(returned, "probs") else ["mean"])
        }
    if not isinstance(returned, tuple | list | Mapping):
        return {}
    items: dict[Any, Any] = {}
    for key, item in returned.items() if isinstance(returned, Mapping) else enumerate(returned):
        inner = items_of(item) if isinstance(item, Distribution) else {}
        items |= {f"{key}.{name}": value for name, value in inner.items()} or {key: item}
    return items


def run_in_float32(model: nn.Module) -> None:
    vars(model).update(sparsegate_float32=True, forward=partial(_forward, model))


def give_a_table(model: nn.Module, output: int | str | None) -> None:
    vars(model).update(sparsegate_output=output, forward=partial(_forward_as_table, model))


def _forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _Float32() if "sparsegate_float32" in vars(model) else nullcontext():
        return type(model).forward(model, *args, **kwargs)


def _forward_as_table(model: nn.Module, features: Tensor) -> Tensor:
    if not torch.compiler.is_exporting() and features.shape[0] == 1:
        # squeeze() would take the batch axis of a lone sample for one of its own.
        return _forward_as_table(model, torch.cat([features, features]))[:1]
    outputs = _forward(model, features)
    outputs = outputs if isinstance(outputs, Tensor) else items_of(outputs)[vars(model)["sparsegate_output"]]
    table: Tensor = outputs.unsqueeze(1) if outputs.dim() == 1 else outputs.flatten(1)
    return table


class _Float32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_narrowed, (args, kwargs or {}))
        return (Tensor.float if func is Tensor.double else func)(*args, **kwargs)


def _narrowed(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype == torch.float64 else value
    return torch.float32 if value is torch.float64 or value is torch.DoubleTensor else value
