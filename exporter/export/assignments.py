"""Write assignments into a tensor as Where, Concat and Gather, which every target takes and a scatter is not."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

aten = torch.ops.aten
EVERYTHING = slice(None)


def is_masked(index: Any) -> bool:
    """Whether the index is `[mask]`, `[:, mask]` or `[..., mask]`."""
    *before, mask = index if isinstance(index, tuple) and index else [index]
    whole = all(part is Ellipsis or (isinstance(part, slice) and part == EVERYTHING) for part in before)
    return whole and isinstance(mask, Tensor) and mask.dtype == torch.bool


def assign_masked(target: Tensor, index: Any, value: Any) -> None:
    *before, mask = index if isinstance(index, tuple) else [index]
    after = 0 if Ellipsis in before else target.dim() - len(before) - mask.dim()
    target.copy_(torch.where(mask[(..., *[None] * after)], value, target))


def without_scatters(program: ExportedProgram) -> ExportedProgram:
    """Any write to a part of a tensor, through whatever view, is one of these three once the graph is functional."""
    schemas = (getattr(node.target, "_schema", None) for node in program.graph.nodes)
    if not any(schema is not None and schema.is_mutable for schema in schemas):
        return program
    rules = {aten.slice_scatter.default: _slice, aten.select_scatter.default: _select, aten.index_put.default: _listed}
    functional: ExportedProgram = program.run_decompositions(rules)
    return functional


def _slice(x: Tensor, values: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if not isinstance(size := x.shape[axis], int):  # the batch
        return values if not start and end in (None, torch.iinfo(torch.int64).max) and step == 1 else NotImplemented
    start, end, _ = slice(start, end).indices(size)
    if step > 1:
        return _gathered(x, values, axis, torch.arange(start, end, step))
    parts = x.narrow(axis, 0, start), values, x.narrow(axis, max(start, end), size - max(start, end))
    return torch.cat([part for part in parts if part.shape[axis]], axis)


def _select(x: Tensor, values: Tensor, axis: int, index: int) -> Any:
    return _slice(x, values.unsqueeze(axis), axis, index, index + 1 or None)


def _listed(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    listed = {axis: places for axis, places in enumerate(indices) if places is not None}
    first, last = min(listed), max(listed)
    plain = all(own.dtype == torch.int64 and isinstance(x.shape[axis], int) for axis, own in listed.items())
    if accumulate or not plain or len(listed) <= last - first:
        return NotImplemented
    places = listed[first] % x.shape[first]
    for axis in range(first + 1, last + 1):  # neighbouring axes are listed as one
        places = places * x.shape[axis] + listed[axis] % x.shape[axis]
    if not all(isinstance(size, int) for size in places.shape):
        return NotImplemented
    before, after = x.shape[:first], x.shape[last + 1 :]
    values = values.expand(*before, *places.shape, *after).reshape(*before, places.numel(), *after)
    return _gathered(x.flatten(first, last), values, first, places.flatten()).reshape(x.shape)


def _gathered(x: Tensor, values: Tensor, axis: int, places: Tensor) -> Tensor:
    order = torch.arange(x.shape[axis]).scatter(0, places, torch.arange(places.shape[0]) + x.shape[axis])
    return torch.cat([x, values], axis).index_select(axis, order)
