"""Make a model's forward give one float32 table, without changing its class."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from sparsegate.exporter.models.inputs import Input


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
        items.update([(f"{key}.{name}", value) for name, value in inner.items()] if inner else [(key, item)])
    return items


def run_in_float32(model: nn.Module) -> None:
    vars(model).update(sparsegate_float32=True, forward=partial(call_forward, model))


def take_inputs(model: nn.Module, inputs: tuple[Input, ...]) -> None:
    vars(model).update(sparsegate_inputs=inputs, forward=partial(call_forward, model))


def give_a_table(model: nn.Module, output: int | str | None) -> None:
    vars(model)["forward"] = partial(on_a_batch, partial(_served_item, model, output))


def call_forward(model: nn.Module, samples: Tensor, **given: Any) -> Any:
    """The class's own forward, with the arguments that it takes in place of one tensor."""
    own = vars(model)
    inputs = {each.name: each.of(samples) for each in own.get("sparsegate_inputs", ())}
    with _Float32() if "sparsegate_float32" in own else nullcontext():
        if not given and "sparsegate_first_state" in own:
            given = own["sparsegate_first_state"](samples)
        return type(model).forward(model, *([] if inputs else [samples]), **inputs, **given)


def on_a_batch(forward: Callable[[Tensor], Tensor], samples: Tensor) -> Tensor:
    """squeeze() would take the batch axis of a lone sample for one of its own."""
    if not torch.compiler.is_exporting() and samples.shape[0] == 1:
        return forward(torch.cat([samples, samples]))[:1]
    return forward(samples)


def as_table(outputs: Tensor) -> Tensor:
    return outputs.unsqueeze(1) if outputs.dim() == 1 else outputs.flatten(1)


def _served_item(model: nn.Module, output: int | str | None, samples: Tensor) -> Tensor:
    returned = call_forward(model, samples)
    return as_table(returned if isinstance(returned, Tensor) else items_of(returned)[output])


class _Float32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_narrowed, (args, kwargs or {}))
        return (Tensor.float if func is Tensor.double else func)(*args, **kwargs)


def _narrowed(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype == torch.float64 else value
    return torch.float32 if value is torch.float64 or value is torch.DoubleTensor else value
