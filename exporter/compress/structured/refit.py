"""Merge the removed units into the kept ones, by a least-squares refit of each weight that read them."""

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.covariance import Covariance
from sparsegate.exporter.compress.structured.rebuild import add_to_bias
from sparsegate.exporter.compress.structured.regression import batches, columns_of, damping, is_enough
from sparsegate.exporter.compress.structured.units import Structure, UnitSlot
from sparsegate.exporter.models.observer import observe
from sparsegate.exporter.models.replace import replace_tensor


@torch.no_grad()
def refit(small: nn.Module, dense: nn.Module, structure: Structure, keep: Tensor, inputs: Tensor) -> None:
    """In call order, and from what `small` really computes, so that each layer also undoes the errors before it."""
    kept_rows = {slot.name: keep[slot.ids] for slot in structure.writers}
    for reader in structure.readers:
        kept = keep[reader.ids]
        if kept.all():
            continue
        columns = columns_of(reader)
        stays = kept[columns[0]]
        small_columns = (kept.cumsum(0) - 1)[columns[:, stays]]
        mixing, offset = _regress(small, dense, reader, stays, small_columns, inputs)
        weight = dense.get_parameter(reader.name)[kept_rows[reader.name]][:, columns]
        small.get_parameter(reader.name)[:, small_columns] = torch.einsum("opf...,kf->opk...", weight, mixing)
        if reader.bias is not None:
            bias = getattr(dense.get_submodule(reader.layer), reader.bias)
            own = weight.new_zeros(len(weight)) if bias is None else bias[kept_rows[reader.name]]
            replace_tensor(small, f"{reader.layer}.{reader.bias}", own)
            add_to_bias(small, reader, torch.einsum("opf...,f->o", weight, offset))


def _regress(
    small: nn.Module, dense: nn.Module, reader: UnitSlot, stays: Tensor, small_columns: Tensor, inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """The dense reader's inputs as `small's inputs @ mixing + offset`, damped towards each kept unit being itself."""
    uses = len(observe(dense, inputs[:2], [reader.name]).products)

    def rows(model: nn.Module, batch: Tensor, columns: Tensor) -> Tensor:
        return observe(model, batch, [reader.name], stop_after=uses).inputs_of(reader.name)[:, columns].flatten(0, 1)

    width, samples = small_columns.shape[1], 0
    covariance = Covariance(leading=width)
    for batch in batches(inputs):
        wanted = rows(dense, batch, columns_of(reader))
        # A recurrent state depends on the very weight that is being fitted, so the dense model's stands in for it.
        given = wanted[:, stays] if "_hh_" in reader.tensor else rows(small, batch, small_columns)
        covariance.add(torch.cat([given, wanted], dim=1))
        samples += len(batch)
        if is_enough(samples, covariance, width):
            break
    own, cross = covariance.matrix().double().tensor_split([width])
    cross[stays] += (ridge := damping(own))
    mixing, mean = torch.linalg.solve(own + ridge, cross.T), covariance.mean.double()
    return mixing.float(), (mean[width:] - mean[:width] @ mixing).float()
