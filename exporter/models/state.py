"""Find how a model takes its state, and refuse one with a memory that the config does not name."""

import inspect
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sparsegate.exporter.models.adapter import items_of
from sparsegate.parity.errors import BadInput

# Attention weights can have the shape of a mask, and an embedding that of a target.
NOT_A_STATE = re.compile(r"mask|bias|weight|label|target|length", re.IGNORECASE)
A_STATE = re.compile(r"state|hidden|memory|carry|cache|^[hc][x0]?$", re.IGNORECASE)
ROUNDING = 1e-5  # of the largest output
FORGOTTEN = 1e-3  # a state that moves the outputs by less has faded within the window


def refuse_required_state(model: nn.Module) -> None:
    required = [p.name for p in _unnamed_parameters(model) if p.default is p.empty]
    if required and "sparsegate_first_state" not in vars(model):
        raise BadInput(
            f"{type(model).__name__}.forward needs '{required[0]}' beside the features. If it is market data, name "
            "each input's columns in [model] inputs. If forward returns it for the next row, set [model] state"
        )


def check_parameters(model: nn.Module, names: list[str]) -> None:
    parameters = _parameters(model)
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if (unknown := [name for name in names if name not in named]) and all(p.kind != p.VAR_KEYWORD for p in parameters):
        raise BadInput(
            f"[model] inputs names '{unknown[0]}', and {type(model).__name__}.forward takes: {', '.join(named)}"
        )


def state_parameters(model: nn.Module, items: tuple[int | str, ...]) -> dict[str, bool]:
    """The parameter that takes each item back, and whether it has no default."""
    further = _unnamed_parameters(model)
    by_name = {p.name: p.default is p.empty for p in further}
    if all(isinstance(item, str) and item in by_name for item in items):
        return {str(item): by_name[str(item)] for item in items}
    names = [p.name for p in further if p.default is p.empty or _may_take_a_state(p)]
    if len(names) < len(items):
        raise BadInput(
            f"[model] state names {len(items)} of the items that {type(model).__name__}.forward returns, and it has "
            f"{len(names)} parameters to take them back"
        )
    if len(names) > len(items):  # such as forward(x, dones, state)
        names = [name for name in names if A_STATE.search(name)]
    if len(names) != len(items):
        raise BadInput(
            f"It is unclear which of {type(model).__name__}.forward's parameters take [model] state: "
            f"{', '.join(by_name)}. Name a subclass whose forward takes only the features and the state"
        )
    return {name: by_name[name] for name in names}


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
            "the same input. Let forward take the state and return it, and set [model] state"
        )


def refuse_returned_state(model: nn.Module, probe: Tensor, returned: Any, output: int | str | None) -> None:
    """A state is an item that `forward` takes back, and that then changes the served output."""
    if not (items := items_of(returned)) or "sparsegate_first_state" in vars(model):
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
                f"{type(model).__name__}.forward returns a state and takes it back as '{next(iter(arguments))}'. To "
                "carry it from row to row, set [model] state to its place in what forward returns, as in state = 1. "
                "If the model is meant to start each sample afresh, name a subclass whose forward(self, x) returns "
                f"super().forward(x)[{output!r}]"
            )


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    if isinstance(model.forward, torch.ScriptMethod):  # it shows Python no signature
        return []
    adapted = {"sparsegate_inputs", "sparsegate_first_state"} & vars(model).keys()
    forward = partial(type(model).forward, model) if adapted else model.forward
    return list(inspect.signature(forward).parameters.values())


def _unnamed_parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Those that take no features."""
    inputs = [own.name for own in vars(model).get("sparsegate_inputs", ())]
    others = [p for p in _parameters(model)[not inputs :] if p.name not in inputs]
    return [p for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _may_take_a_state(parameter: inspect.Parameter) -> bool:
    """A parameter whose default is a flag or a number, such as a temperature, would take any tensor."""
    unset = parameter.default is None or isinstance(parameter.default, tuple | Tensor)
    return unset and not NOT_A_STATE.search(parameter.name)


def _ways_back(model: nn.Module, items: dict[Any, Any]) -> Iterator[dict[str, Any]]:
    """The keyword arguments by which a caller might hand `items` back."""
    names, values = [p.name for p in _unnamed_parameters(model) if _may_take_a_state(p)], list(items.values())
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
