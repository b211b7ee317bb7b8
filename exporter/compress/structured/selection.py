"""Choose the units to keep: Optimal Brain Surgeon, a whole unit at a time.

If a reader is refitted after a unit goes, all that is lost is the part of the unit that the others cannot predict. With
P the inverse covariance of the reader's inputs, and A the second moment of the outputs' gradients with respect to them,
that costs trace(inverse(P_uu) A_uu) in squared output error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.covariance import Covariance
from sparsegate.exporter.compress.structured.regression import batches, columns_of, damping, is_enough
from sparsegate.exporter.compress.structured.units import Group, UnitSlot
from sparsegate.exporter.models.observer import observe

ROUND = 16  # one unit in this many goes between updates of the whole matrices


@dataclass(frozen=True)
class InputMoments:
    ids: Tensor
    covariance: Tensor
    sensitivity: Tensor


def gather(model: nn.Module, readers: list[UnitSlot], inputs: Tensor) -> list[InputMoments]:
    generator, samples = torch.Generator().manual_seed(0), 0
    columns = {slot.name: columns_of(slot) for slot in readers}
    covariances = {name: Covariance() for name in columns}
    sensitivities = {name: torch.zeros(layout.shape[1], layout.shape[1]) for name, layout in columns.items()}
    for batch in batches(inputs):
        with torch.enable_grad():
            seen = observe(model, batch, columns)
            # One random mix of each sample's outputs gives the Gauss-Newton matrix in expectation.
            signs = torch.randint(2, seen.outputs.shape, generator=generator) * 2.0 - 1
            sources = [product.source for product in seen.products]
            gradients = torch.autograd.grad(seen.outputs, sources, signs, materialize_grads=True)
        for name, layout in columns.items():
            own = [use.rows(found) for use, found in zip(seen.products, gradients, strict=True) if use.weight == name]
            rows, slopes = (part[:, layout].flatten(0, 1) for part in (seen.inputs_of(name), torch.cat(own)))
            covariances[name].add(rows)
            sensitivities[name].addmm_(slopes.T, slopes)
        samples += len(batch)
        if all(is_enough(samples, covariances[name], layout.shape[1]) for name, layout in columns.items()):
            break
    return [
        InputMoments(slot.ids[layout[0]], covariances[name].matrix().double(), sensitivities[name].double() / samples)
        for slot, (name, layout) in zip(readers, columns.items(), strict=True)
    ]


def select(group: Group, count: int, moments: list[InputMoments]) -> Tensor:
    """The indices, ascending, of the `count` units of the group to keep."""
    hessians = [_Hessians.of(group, item) for item in moments if torch.isin(item.ids, group.ids).any()]
    alive = torch.arange(len(group.ids))
    while len(alive) > count:
        # Greedy removal is exact within a shortlist, so of two twins only one goes.
        batch = min(len(alive) - count, max(1, len(alive) // ROUND))
        shortlist = _costs(hessians).argsort(stable=True)[: 2 * batch]
        local = [reader.only(shortlist) for reader in hessians]
        stays = torch.ones(len(alive), dtype=torch.bool)
        for _ in range(batch):
            others = torch.arange(len(shortlist)) != _costs(local).argmin()
            stays[shortlist[~others]] = False
            local, shortlist = [reader.keeping(others) for reader in local], shortlist[others]
        hessians, alive = [reader.keeping(stays) for reader in hessians], alive[stays]
    return alive


@dataclass(frozen=True)
class _Hessians:
    """One reader's P and A over the units that are left, each unit being `size` consecutive columns."""

    precision: Tensor
    sensitivity: Tensor
    size: int

    @classmethod
    def of(cls, group: Group, moments: InputMoments) -> "_Hessians":
        order = moments.ids.argsort(stable=True)
        own = order[torch.isin(moments.ids[order], group.ids)]
        covariance = moments.covariance[own][:, own]
        precision = torch.linalg.inv(covariance + damping(covariance)).contiguous()
        return cls(precision, moments.sensitivity[own][:, own], len(own) // len(group.ids))

    def costs(self) -> Tensor:
        p, a = (
            matrix.view(len(matrix) // self.size, self.size, -1, self.size).diagonal(dim1=0, dim2=2).movedim(2, 0)
            for matrix in (self.precision, self.sensitivity)
        )
        costs: Tensor = torch.linalg.solve(p, a).diagonal(dim1=1, dim2=2).sum(dim=1)
        return costs

    def only(self, units: Tensor) -> "_Hessians":
        columns = (units[:, None] * self.size + torch.arange(self.size)).flatten()
        return _Hessians(self.precision[columns][:, columns], self.sensitivity[columns][:, columns], self.size)

    def keeping(self, stays: Tensor) -> "_Hessians":
        """After the other units are replaced by their least-squares prediction from these."""
        mask = stays.repeat_interleave(self.size)
        kept, gone = mask.nonzero()[:, 0], (~mask).nonzero()[:, 0]
        p, a = self.precision[gone], self.sensitivity[gone]
        merge = torch.linalg.solve(p[:, gone], p[:, kept])
        cross = merge.T @ (a[:, kept] - a[:, gone] @ merge / 2)
        precision = self.precision[kept].index_select(1, kept) - p[:, kept].T @ merge
        return _Hessians(precision, self.sensitivity[kept].index_select(1, kept) - cross - cross.T, self.size)


def _costs(hessians: list[_Hessians]) -> Tensor:
    return torch.stack([reader.costs() for reader in hessians]).sum(dim=0)
