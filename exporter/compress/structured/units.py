"""What can be removed from a model, and which slices of which tensors go with it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

FIXED = 0  # the id of everything that is no layer's unit, such as an input feature


@dataclass(frozen=True)
class UnitSlot:
    """One axis of one of a layer's tensors, with the id of the unit at each index."""

    layer: str
    tensor: str
    axis: int
    ids: Tensor
    bias: str | None = None  # for a weight's input axis, the bias that is added to its product

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.tensor}"


@dataclass
class Group:
    """Units that are chosen among each other: one layer's, or those of several that are added together."""

    layers: list[str]
    ids: Tensor  # ascending
    heads: bool = False
    reason: str | None = None  # why it cannot be pruned


@dataclass
class Structure:
    count: int  # of ids
    groups: list[Group] = field(default_factory=list)
    writers: list[UnitSlot] = field(default_factory=list)  # the rows of the weights that compute units
    followers: list[UnitSlot] = field(default_factory=list)  # biases and norms, with an entry for each unit
    readers: list[UnitSlot] = field(
        default_factory=list
    )  # the columns of the weights that take units in, in call order

    def keeping(self, kept: list[tuple[Group, Tensor]]) -> Tensor:
        """Whether each id stays, given the indices that stay within some groups."""
        keep = torch.ones(self.count, dtype=torch.bool)
        for group, indices in kept:
            keep[group.ids] = False
            keep[group.ids[indices]] = True
        return keep
