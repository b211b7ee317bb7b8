"""Make `forward(x, state) -> (y, state)` one step on tables: [row, state] in, and [outputs, next state] out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from sparsegate.exporter.models.adapter import as_table, call_forward, items_of, on_a_batch
from sparsegate.exporter.models.blame import explain
from sparsegate.exporter.models.settings import Item, ModelSettings
from sparsegate.exporter.models.state import state_parameters
from sparsegate.parity.errors import BadInput

MOST_STARTS = 256  # combinations of the model's own tensors that are tried as its first state


@dataclass(frozen=True)
class _Part:
    """One tensor of the state."""

    batch_axis: int
    shape: tuple[int, ...]  # without that axis


@dataclass(frozen=True)
class _Step:
    shape: tuple[int, ...]  # in which forward takes a row
    output: Item
    items: tuple[Item, ...]
    parts: dict[str, Any]  # by forward's parameter: the state's own nest, with a _Part for each tensor
    # A stream starts from zeros. Where the model does not, the state's last float says whether it has begun.
    flagged: bool = False
    start: tuple[float, ...] | None = None  # None: the first row takes forward's own way

    @property
    def sizes(self) -> list[int]:
        return [prod(part.shape) for part in tree_leaves(self.parts)]

    def __call__(self, model: nn.Module, samples: Tensor) -> Tensor:
        first = prod(self.shape)
        row, state = samples[:, :first], samples[:, first : first + sum(self.sizes)]
        if not self.flagged:
            return self.run(model, row, state)
        flag = samples[:, -1:]
        if self.start is None:
            answer = torch.where(flag > 0.5, self.run(model, row, state), self.run(model, row, None))
        else:
            answer = self.run(model, row, torch.where(flag > 0.5, state, state.new_tensor(self.start)))
        return torch.cat([answer, flag.clamp(1, 1)], 1)

    def run(self, model: nn.Module, row: Tensor, state: Tensor | None) -> Tensor:
        given = {} if state is None else self._unpacked(state)
        items = items_of(call_forward(model, _copy(row.reshape(-1, *self.shape)), **given))
        return torch.cat([as_table(items[self.output]), self.packed([items[item] for item in self.items])], 1)

    def packed(self, state: Any) -> Tensor:
        pairs = zip(tree_leaves(state), tree_leaves(self.parts), strict=True)
        return torch.cat([own.movedim(part.batch_axis, 0).reshape(-1, prod(part.shape)) for own, part in pairs], 1)

    def _unpacked(self, state: Tensor) -> Any:
        columns = iter(state.split(self.sizes, 1))
        return tree_map(lambda own: _copy(next(columns).reshape(-1, *own.shape).movedim(0, own.batch_axis)), self.parts)


def start_afresh(model: nn.Module, settings: ModelSettings) -> None:
    """From now on, a call with no state gives forward its first one."""
    names = state_parameters(model, settings.state_items)
    vars(model)["sparsegate_first_state"] = partial(_first_state, model, settings.initial_state, names)
    vars(model)["forward"] = partial(call_forward, model)


def _first_state(model: nn.Module, initial: Any, names: dict[str, bool], samples: Tensor) -> dict[str, Any]:
    def zeros(shape: tuple[Any, ...]) -> Any:
        if isinstance(shape[0], tuple):
            return tuple(map(zeros, shape))
        return samples.new_zeros([samples.shape[0] if size == "batch" else size for size in shape])

    if not initial:
        return {name: None for name, required in names.items() if required}
    state = getattr(model, initial)(samples.shape[0]) if isinstance(initial, str) else zeros(initial)
    return dict(zip(names, state if len(names) > 1 else [state], strict=True))


@torch.no_grad()
def carry_state(model: nn.Module, settings: ModelSettings, examples: Tensor) -> int:
    """After `start_afresh`. Returns the floats in the state."""
    name, rows = type(model).__name__, examples.flatten(1)
    assert settings.output is not None
    step = _Step(tuple(examples.shape[1:]), settings.output, settings.state_items, _parts(model, settings, examples))
    width, expected = sum(step.sizes), step.run(model, rows, None)
    try:
        second = step.run(model, rows, expected[:, -width:])
        if second.shape != expected.shape:
            raise ValueError("the state changes its size from row to row, and an engine's has one size")
        starts = _starts(model, step, examples)
        start = next((own for own in starts if _same(step.run(model, rows, own.expand(len(rows), -1)), expected)), None)
    except Exception as error:
        raise BadInput(
            f"{name}.forward cannot take [model] state back as '{', '.join(step.parts)}': {explain(error)}"
        ) from error
    if start is None or start.any():
        step = replace(step, flagged=True, start=None if start is None else tuple(start.tolist()))
    vars(model)["forward"] = partial(on_a_batch, partial(step, model))
    return width + step.flagged


def _parts(model: nn.Module, settings: ModelSettings, examples: Tensor) -> dict[str, Any]:
    name, states = type(model).__name__, []
    for batch in (examples[:2], examples[:3]):
        items = items_of(call_forward(model, batch.clone()))
        if not items.keys() >= {*settings.state_items}:
            choices = ", ".join(map(repr, items)) or "one tensor"
            raise BadInput(f"[model] state must name an item of what {name} returns: {choices}")
        names = state_parameters(model, settings.state_items)
        states.append({parameter: items[item] for parameter, item in zip(names, settings.state_items, strict=True)})

    def part(two: object, three: object) -> _Part:
        if not (isinstance(two, Tensor) and isinstance(three, Tensor) and two.is_floating_point()):
            found = two.dtype if isinstance(two, Tensor) else type(two).__name__
            raise BadInput(f"{name}'s state holds {found}, and may hold only float tensors")
        changed = [(axis, *sizes) for axis, sizes in enumerate(zip(two.shape, three.shape, strict=False))]
        match [found for found in changed if found[1] != found[2]]:
            case [(axis, 2, 3)]:
                return _Part(axis, (*two.shape[:axis], *two.shape[axis + 1 :]))
        raise BadInput(
            f"{name}'s state holds a tensor of shape {tuple(three.shape)} for 3 samples: no axis is the batch"
        )

    parts: dict[str, Any] = tree_map(part, *states)
    return parts


def _starts(model: nn.Module, step: _Step, examples: Tensor) -> Iterator[Tensor]:
    """What the first state may be: zeros, the one that the config gives, or learned tensors."""
    tensors = [tensor.flatten().float() for tensor in (*model.parameters(), *model.buffers())]
    choices = [[torch.zeros(size), *(own for own in tensors if len(own) == size)] for size in step.sizes]
    given = tree_leaves(vars(model)["sparsegate_first_state"](examples))
    if given and all(isinstance(leaf, Tensor) for leaf in given):
        yield step.packed(given)[0]
    yield from map(torch.cat, islice(product(*choices), MOST_STARTS))


def _same(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-6, atol=1e-7 * float(expected.abs().max()))


def _copy(tensor: Tensor) -> Tensor:
    """A forward may write to its arguments, or take views of them."""
    return tensor.clone(memory_format=torch.contiguous_format)
