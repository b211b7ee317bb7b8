"""Learn from one real forward pass what tracing cannot: which of its calls depend on the weights alone."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparsegate.exporter.export.assignments import is_masked
from sparsegate.exporter.models import operations
from sparsegate.exporter.models.blame import Site
from sparsegate.exporter.models.observer import Call, ForwardPass, observe

Substitute = Callable[..., Any]  # is called in a function's place


@dataclass
class Rehearsal:
    # For each call that a place in the user's code makes, in order: what stands in for it, or None to trace it.
    substitutes: dict[tuple[Site | None, str], deque[Substitute | None]] = field(default_factory=dict)
    escapes: list[Call] = field(default_factory=list)  # calls that hand Python a value that depends on the features

    def substitute(self, site: Site | None, name: str) -> Substitute | None:
        waiting = self.substitutes.get((site, name))
        return waiting.popleft() if waiting else None


@torch.no_grad()
def rehearse(model: nn.Module, example: Tensor) -> Rehearsal:
    """`model` is run, so that a forward that bounds its own weights has done so. The trace then skips those writes."""
    model(example.clone())
    seen, rehearsal = observe(model, example), Rehearsal()
    stored = {_memory(tensor) for tensor in (*seen.model.parameters(), *seen.model.buffers())}
    varying = {_memory(seen.features)}
    for call in seen.calls[:-1]:
        substitute: Substitute | None = None
        written = call.inputs[:1] if call.name in operations.WRITES else []
        masked = call.name in ("getitem", "setitem") and is_masked(call.args[1])
        if varying.intersection(map(_memory, call.inputs)):
            varying.update(map(_memory, call.outputs + written))
            if call.name in operations.READS:
                rehearsal.escapes.append(call)
            elif masked and _picks_columns(call.args[1]) and _memory(call.args[1][-1]) not in varying:
                substitute = _with_listed_columns(call)
            elif masked and not written and _is_put_back(seen, call.result):
                substitute = _whole
        elif call.name in operations.READS:
            substitute = _giving(call.result)
        elif call.inputs and _memory(call.inputs[0]) in stored and (written or call.result is call.inputs[0]):
            substitute = _unchanged
        rehearsal.substitutes.setdefault((call.site, call.name), deque()).append(substitute)
    return rehearsal


def _is_put_back(seen: ForwardPass, selected: Tensor) -> bool:
    """As in `x[mask] = x[mask].log()`. All of `x` can then take the selection's place, whose size would vary."""
    return all(
        is_masked(call.args[1]) and call.args[0] is not selected
        if call.name == "setitem"
        else call.name in operations.ELEMENTWISE and (call.result is selected or _is_put_back(seen, call.result))
        for call in seen.readers(selected)
    )


def _memory(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr() or id(tensor)


def _picks_columns(index: Any) -> bool:
    return isinstance(index, tuple) and len(index) > 1 and index[-1].dim() == 1


def _with_listed_columns(call: Call) -> Substitute:
    *before, mask = call.args[1]
    columns = mask.nonzero()[:, 0].tolist()
    return lambda tensor, _, *value: call.function(tensor, (*before, columns), *value)


def _giving(value: object) -> Substitute:
    return lambda *_, **__: value


def _whole(tensor: Tensor, _: Any) -> Tensor:
    return tensor.clone()


def _unchanged(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    return tensor
