"""Turn what was seen of the units into groups that can be pruned, and reasons for those that cannot."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from sparsegate.exporter.compress.structured.units import FIXED, Group, Structure, UnitSlot


class Ties:
    """Units that must stay or go together, as a union-find over their ids."""

    def __init__(self) -> None:
        self.parents = [FIXED]
        self.layers: dict[tuple[str, int], Tensor] = {}  # by name, and by level in a recurrent stack
        self.reasons: dict[int, str] = {}
        self.heads: set[int] = set()
        self.writers: dict[str, UnitSlot] = {}
        self.followers: dict[str, UnitSlot] = {}
        self.readers: dict[str, UnitSlot] = {}

    def units(self, layer: str, count: int, level: int = 0) -> Tensor:
        if (layer, level) not in self.layers:
            self.layers[layer, level] = torch.arange(count) + len(self.parents)
            self.parents += self.layers[layer, level].tolist()
        return self.layers[layer, level]

    def write(self, layer: str, weights: list[str], biases: list[str], ids: Tensor) -> None:
        for slots, tensors in ((self.writers, weights), (self.followers, biases)):
            for tensor in tensors:
                self._add(slots, UnitSlot(layer, tensor, 0, ids))

    def normalise(self, layer: str, tensors: list[str], ids: Tensor) -> None:
        for tensor in ["", *tensors]:  # a norm with no tensors still has a width
            self._add(self.followers, UnitSlot(layer, tensor, 0, ids))

    def read(self, slot: UnitSlot) -> None:
        self._add(self.readers, slot)

    def join(self, first: Tensor, second: Tensor) -> None:
        count = len(self.parents)
        for pair in (first.long() * count + second.long()).unique().tolist():
            low, high = sorted(map(self._root, divmod(pair, count)))
            if low == FIXED:
                self.reasons.setdefault(high, "its units are combined with inputs of the model")
            else:
                self.parents[high] = low

    def block(self, ids: Tensor, reason: str) -> None:
        for unit in ids.long().unique().tolist():
            self.reasons.setdefault(unit, reason)

    def structure(self, shared: set[str]) -> Structure:
        for slot in (*self.writers.values(), *self.followers.values(), *self.readers.values()):
            if slot.name in shared:
                self.block(slot.ids, f"{slot.name} is also used elsewhere")
        roots = torch.tensor([self._root(unit) for unit in range(len(self.parents))])
        writers, followers, readers = (
            [replace(slot, ids=roots[slot.ids]) for slot in slots.values()]
            for slots in (self.writers, self.followers, self.readers)
        )
        groups: dict[tuple[int, ...], Group] = {}
        for (layer, _), ids in self.layers.items():
            own = roots[ids].unique()
            group = groups.setdefault(tuple(own.tolist()), Group([], own))
            group.layers.append(layer)
            group.heads |= bool(self.heads.intersection(ids.tolist()))
        reasons: dict[int, str] = {}
        for unit, reason in self.reasons.items():
            reasons.setdefault(int(roots[unit]), reason)
        memberships = Counter(unit for units in groups for unit in units)
        for units, group in groups.items():
            group.reason = next((reasons[unit] for unit in units if unit in reasons), None)
            if group.reason is None and any(memberships[unit] > 1 for unit in units):
                group.reason = "its units are added to only a part of another layer's"
            group.reason = group.reason or _irregular(group, readers)
        blocked = {layer: group.reason for group in groups.values() if group.reason for layer in group.layers}
        for group in groups.values():  # the levels of a recurrent stack have one width between them
            group.reason = group.reason or next((blocked[layer] for layer in group.layers if layer in blocked), None)
        return Structure(len(roots), list(groups.values()), writers, followers, readers)

    def _add(self, slots: dict[str, UnitSlot], slot: UnitSlot) -> None:
        if slot.name in slots:  # a layer that is called twice reads the same columns both times
            self.join(slots[slot.name].ids, slot.ids)
        slots.setdefault(slot.name, slot)

    def _root(self, unit: int) -> int:
        while self.parents[unit] != unit:
            unit = self.parents[unit]
        return unit


def _irregular(group: Group, readers: list[UnitSlot]) -> str | None:
    counts = {slot.layer: torch.bincount(slot.ids, minlength=int(group.ids[-1]) + 1)[group.ids] for slot in readers}
    if uneven := [layer for layer, count in counts.items() if count.min() != count.max()]:
        return f"{uneven[0]} reads only some of its units"
    if len(group.ids) == 1:
        return f"it has a single {'head' if group.heads else 'unit'}"
    if not any(torch.isin(slot.ids, group.ids).any() for slot in readers):
        return "no layer reads its units"
    return None
