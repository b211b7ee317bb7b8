"""What selection and refit share: which rows and columns a regression on a reader's inputs sees, and its damping."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsegate.exporter.compress.covariance import Covariance
from sparsegate.exporter.compress.structured.units import UnitSlot

BATCH, BATCH_FLOATS = 128, 2**16  # a batch has so many samples, or up to four times as many small ones
DAMPING = 1e-2
MAX_COLUMNS = 2048  # past this, a flattened feature map is seen as its channels, one position at a time
MIN_SAMPLES, ROWS_PER_COLUMN = 256, 64


def is_enough(samples: int, covariance: Covariance, columns: int) -> bool:
    return samples >= MIN_SAMPLES and covariance.total >= ROWS_PER_COLUMN * columns


def batches(inputs: Tensor) -> Iterator[Tensor]:
    """Each is spread over all the samples, so that stopping early favours no time of day."""
    count = -(-len(inputs) // min(max(BATCH_FLOATS // inputs[0].numel(), BATCH), 4 * BATCH))
    return (inputs[start::count] for start in range(count))


def damping(covariance: Tensor) -> Tensor:
    """Real units are dead, constant or duplicated, which would make the covariance singular."""
    variances = covariance.diagonal().clamp(min=0)
    return torch.diag(DAMPING * (variances + variances.mean()) + 1e-12)


def columns_of(reader: UnitSlot) -> Tensor:
    """The reader's columns as (positions, features), where positions are treated as further samples."""
    counts = reader.ids.unique(return_counts=True)[1]
    if len(reader.ids) > MAX_COLUMNS and counts.min() == counts.max() > 1:
        return reader.ids.argsort(stable=True).view(len(counts), -1).T
    return torch.arange(len(reader.ids))[None]
