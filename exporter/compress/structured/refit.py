"""Merge the removed units into the kept ones, by a least-squares refit of each weight that read them."""

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.structured.moments import Covariance, batches, columns_of, damping
from sparsegate.exporter.compress.structured.rebuild import add_to_bias
from sparsegate.exporter.compress.structured.taps import input_reader
from sparsegate.exporter.compress.structured.units import Slot, Structure
from sparsegate.exporter.models.resize import replace_tensor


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
        mixing, offset = _regress(small, dense, reader, columns, stays, small_columns, inputs)
        weight = dense.get_parameter(reader.name)[kept_rows[reader.name]][:, columns]
        small.get_parameter(reader.name)[:, small_columns] = torch.einsum("opf...,kf->opk...", weight, mixing)
        if reader.bias is not None:
            bias = getattr(dense.get_submodule(reader.layer), reader.bias)
            own = weight.new_zeros(len(weight)) if bias is None else bias[kept_rows[reader.name]]
            replace_tensor(small, f"{reader.layer}.{reader.bias}", own)
            add_to_bias(small, reader, torch.einsum("opf...,f->o", weight, offset))


def _regress(
    small: nn.Module,
    dense: nn.Module,
    reader: Slot,
    columns: Tensor,
    stays: Tensor,
    small_columns: Tensor,
    inputs: Tensor,
) -> tuple[Tensor, Tensor]:
    """The dense reader's inputs as `small's inputs @ mixing + offset`, damped towards each kept unit being itself."""
    dense_rows, small_rows = (input_reader(model, reader, inputs[:2]) for model in (dense, small))
    own, cross, samples = Covariance(), Covariance(), 0
    for batch in batches(inputs):
        wanted = dense_rows(batch)[:, columns].flatten(0, 1)
        # A recurrent state depends on the very weight that is being fitted, so the dense model's stands in for it.
        given = wanted[:, stays] if "_hh_" in reader.tensor else small_rows(batch)[:, small_columns].flatten(0, 1)
        own.add(given, given)
        cross.add(given, wanted)
        samples += len(batch)
        if own.is_enough(samples):
            break
    ridge, target = damping(own.matrix), cross.matrix
    target[:, stays] += ridge
    mixing = torch.linalg.solve(own.matrix + ridge, target)
    given_mean, wanted_mean = cross.means
    return mixing.float(), (wanted_mean - given_mean @ mixing).float()
