"""See what each weight of a model is multiplied by."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from sparsegate.exporter.compress.structured.units import Slot
from sparsegate.exporter.compress.unrolling import unroll
from sparsegate.exporter.models.trace import CONVOLUTIONS, RECURRENT

Tap = Callable[[str, Tensor], Tensor]


def tapped(model: nn.Module, readers: Sequence[Slot], features: Tensor) -> tuple[Tensor, dict[str, list[Tensor]]]:
    """The outputs, and each reader's input at each call, as a tensor of its own to take gradients against."""
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def tap(name: str, tensor: Tensor) -> Tensor:
        seen[name].append(tensor.clone())
        return seen[name][-1]

    return _run(model, readers, features, tap), seen


def input_reader(model: nn.Module, reader: Slot, examples: Tensor) -> Callable[[Tensor], Tensor]:
    """From features to the reader's input rows. The model runs no further than the reader's last call."""
    calls = len(tapped(model, [reader], examples)[1][reader.name])

    def read(features: Tensor) -> Tensor:
        seen: list[Tensor] = []

        def tap(name: str, tensor: Tensor) -> Tensor:
            if name == reader.name:
                seen.append(tensor.clone())
                if len(seen) == calls:
                    raise _FarEnough
            return tensor

        with suppress(_FarEnough):
            _run(model, [reader], features, tap)
        return as_rows(model, reader, seen)

    return read


class _FarEnough(BaseException):
    """Not an Exception, which a forward might catch."""


def _run(model: nn.Module, readers: Sequence[Slot], features: Tensor, tap: Tap) -> Tensor:
    def tap_in(layer: str, weight: str, tensor: Tensor) -> Tensor:
        return tap(f"{layer}.{weight}", tensor)

    with ExitStack() as hooks:
        for name in dict.fromkeys(slot.layer for slot in readers):
            layer, own = model.get_submodule(name), partial(tap_in, name)
            if isinstance(layer, RECURRENT):
                hooks.enter_context(layer.register_forward_hook(partial(_unrolled, own), with_kwargs=True))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(partial(_tap_input, own)))
        outputs: Tensor = model(features.clone())
    return outputs


def as_rows(model: nn.Module, reader: Slot, tensors: Sequence[Tensor]) -> Tensor:
    """A reader's inputs, or their gradients, with a row for each sample and position."""
    axis = 1 if isinstance(model.get_submodule(reader.layer), CONVOLUTIONS) else -1
    return torch.cat([tensor.detach().movedim(axis, -1).flatten(0, -2) for tensor in tensors])


def _tap_input(tap: Tap, layer: nn.Module, args: tuple[Tensor]) -> Tensor:
    return tap("weight", args[0])


def _unrolled(tap: Tap, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> tuple[Tensor, Any]:
    """The recurrent layer's result again, one step at a time, since the fused layer hides its inner states."""
    names = {id(weight): name for name, weight in layer.named_parameters()}
    start = args[1] if len(args) > 1 else kwargs.get("hx")
    start = tree_map(torch.zeros_like, result[1]) if start is None else start
    weights = [weight for cell in layer.all_weights for weight in cell]
    steps, *last = unroll(
        layer.mode.lower(),
        (args[0], start, weights, layer.bias, layer.num_layers, 0.0, False, layer.bidirectional, layer.batch_first),
        lambda x, weight, bias: nn.functional.linear(tap(names[id(weight)], x), weight, bias),
    )
    return steps, tuple(last) if isinstance(layer, nn.LSTM) else last[0]
