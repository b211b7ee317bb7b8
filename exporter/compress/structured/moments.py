"""Second moments of what the readers take in, over calibration samples."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsegate.exporter.compress.structured.units import Slot

BATCH, BATCH_FLOATS = 128, 2**16  # a batch has so many samples, or up to four times as many small ones
DAMPING = 1e-2
MAX_COLUMNS = 2048  # past this, a flattened feature map is seen as its channels, one position at a time
MIN_SAMPLES, ROWS_PER_COLUMN = 256, 64


class Covariance:
    """Of two sets of columns, accumulated about the first batch's means so that float32 products lose nothing."""

    def __init__(self) -> None:
        self.rows = 0

    def add(self, left: Tensor, right: Tensor) -> None:
        if not self.rows:
            self._origins = left.mean(dim=0), right.mean(dim=0)
            self._sums = [torch.zeros_like(origin, dtype=torch.float64) for origin in self._origins]
            self._products = left.new_zeros(left.shape[1], right.shape[1])
        left, right = left - self._origins[0], right - self._origins[1]
        self._products.addmm_(left.T, right)
        self._sums[0] += left.sum(dim=0)
        self._sums[1] += right.sum(dim=0)
        self.rows += len(left)

    @property
    def means(self) -> tuple[Tensor, Tensor]:
        return self._origins[0] + self._sums[0] / self.rows, self._origins[1] + self._sums[1] / self.rows

    @property
    def matrix(self) -> Tensor:
        return self._products.double() / self.rows - torch.outer(*self._sums) / self.rows**2

    def is_enough(self, samples: int) -> bool:
        return samples >= MIN_SAMPLES and self.rows >= ROWS_PER_COLUMN * len(self._products)


def batches(inputs: Tensor) -> Iterator[Tensor]:
    """Each is spread over all the samples, so that stopping early favours no time of day."""
    count = -(-len(inputs) // min(max(BATCH_FLOATS // inputs[0].numel(), BATCH), 4 * BATCH))
    return (inputs[start::count] for start in range(count))


def damping(covariance: Tensor) -> Tensor:
    """Real units are dead, constant or duplicated, which would make the covariance singular."""
    variances = covariance.diagonal().clamp(min=0)
    return torch.diag(DAMPING * (variances + variances.mean()) + 1e-12)


def columns_of(reader: Slot) -> Tensor:
    """The reader's columns as (positions, features), where positions are treated as further samples."""
    counts = reader.ids.unique(return_counts=True)[1]
    if len(reader.ids) > MAX_COLUMNS and counts.min() == counts.max() > 1:
        return reader.ids.argsort(stable=True).view(len(counts), -1).T
    return torch.arange(len(reader.ids))[None]
