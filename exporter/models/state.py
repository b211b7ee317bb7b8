"""Refuse a model with a memory. An engine answers each sample alone, so it would serve another model."""

import inspect
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sparsegate.exporter.models.adapter import items_of
from sparsegate.parity.errors import BadInput

# Attention weights can have the shape of a mask, and an embedding that of a target.
NOT_A_STATE = re.compile(r"mask|bias|weight|label|target|length", re.IGNORECASE)
ROUNDING = 1e-5  # of the largest output
FORGOTTEN = 1e-3  # a state that moves the outputs by less has faded within the window


def refuse_required_state(model: nn.Module) -> None:
    if required := [p.name for p in _further_parameters(model) if p.default is p.empty]:
        raise BadInput(
            f"{type(model).__name__}.forward needs '{required[0]}' beside the features. An engine takes one tensor, "
            "and carries no state from one sample to the next. If it is the same for every sample, give it a default"
        )


def refuse_kept_state(model: nn.Module, call: Callable[[Tensor], object], probe: Tensor, others: Tensor) -> None:
    """Only the outputs can show it: an attribute that changes may be a cache."""

    def seeded(features: Tensor) -> object:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return items_of(returned := call(features)) or returned

    first, before = _copied(seeded(probe)), _attributes(model)
    seeded(others)
    after = _attributes(model)
    if _differ(first, seeded(probe), ROUNDING):
        changed = [f", in '{name}'" for name, value in after.items() if _differ(before.get(name), value, 0)]
        raise BadInput(
            f"{type(model).__name__} keeps a state between calls{''.join(changed[:1])}: it gives different outputs for "
            "the same input. An engine carries no state. Give the model its history as a window, with [data] window"
        )


def refuse_returned_state(model: nn.Module, probe: Tensor, returned: Any, output: int | str | None) -> None:
    """A state is an item that `forward` takes back, and that then changes the served output."""
    if not (items := items_of(returned)):
        return
    served = _copied(items.pop(output))
    for arguments in _ways_back(model, items):
        try:
            with torch.no_grad():
                again = items_of(model(probe.clone(), **arguments))[output]
        except Exception:
            continue  # that parameter does not take that item
        if _differ(served, again, FORGOTTEN):
            raise BadInput(
                f"{type(model).__name__}.forward returns a state and takes it back as '{next(iter(arguments))}'. An "
                "engine carries no state, so it would start each sample afresh and trade as another model. If the "
                "model is meant to start each sample afresh, name a subclass whose forward(self, x) returns "
                f"super().forward(x)[{output!r}]. Otherwise give it its history as a window, with [data] window"
            )


def _further_parameters(model: nn.Module) -> list[inspect.Parameter]:
    if isinstance(model.forward, torch.ScriptMethod):  # it shows Python no signature
        return []
    parameters = list(inspect.signature(model.forward).parameters.values())[1:]
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _ways_back(model: nn.Module, items: dict[Any, Any]) -> Iterator[dict[str, Any]]:
    """The keyword arguments by which a caller might hand `items` back."""
    # A parameter whose default is a flag or a number, such as a temperature, would take any tensor.
    unset = [p.name for p in _further_parameters(model) if p.default is None or isinstance(p.default, tuple | Tensor)]
    names, values = [name for name in unset if not NOT_A_STATE.search(name)], list(items.values())
    yield from ({name: value} for name in names for value in [*values, tuple(values)])
    if len(names) > 1:
        yield dict(zip(names, tree_leaves(values), strict=False))
    yield from ({key: value} for key, value in items.items() if isinstance(key, str) and not NOT_A_STATE.search(key))


def _attributes(model: nn.Module) -> dict[str, list[Tensor]]:
    """A copy of the numbers that each module holds, but for its parameters."""
    return {
        f"{path}.{name}".lstrip("."): _copied(list(value) if isinstance(value, deque) else value)
        for path, module in model.named_modules()
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items()
        if name not in ("_parameters", "_buffers", "_flat_weights")
    }


def _copied(nest: object) -> list[Tensor]:
    numbers = [leaf for leaf in tree_leaves(nest) if isinstance(leaf, int | float | Tensor)]
    tensors = [leaf if isinstance(leaf, Tensor) else torch.tensor(float(leaf)) for leaf in numbers]
    return [tensor.detach().clone() for tensor in tensors if not nn.parameter.is_lazy(tensor)]


def _differ(first: object, second: object, share: float) -> bool:
    ours, theirs = _copied(first), _copied(second)
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return True
    return any(
        not torch.allclose(a.double(), b.double(), 0, share * float(a.double().nan_to_num(0, 0, 0).abs().max()), True)
        for a, b in zip(ours, theirs, strict=True)
        if a.numel()
    )
