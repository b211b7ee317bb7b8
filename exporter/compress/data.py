"""The calibration rows, as compression draws on them."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparsegate.parity.data.market import Samples


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor | None = None  # a class index or a score, NaN where unknown
    targets: Tensor | None = None  # the dense model's outputs, where they are cached

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.inputs.to(device), *(t if t is None else t.to(device) for t in (self.labels, self.targets)))


class Source(Protocol):
    def draw(self, count: int, random: np.random.Generator) -> Batch: ...


@dataclass(frozen=True)
class TrainingData:
    samples: Samples
    labels: NDArray[Any] | None = None  # one for each sample
    initial: nn.Module | None = None  # the dense model as its training began, for a lottery to rewind to

    def draw(self, count: int, random: np.random.Generator) -> Batch:
        return self.batch(random.integers(len(self.samples), size=count))

    def batch(self, which: NDArray[np.int64]) -> Batch:
        labels = None if self.labels is None else torch.as_tensor(self.labels[which], dtype=torch.float32)
        return Batch(torch.from_numpy(self.samples[which]), labels)

    def subset(self, which: NDArray[np.int64]) -> Self:
        samples = replace(self.samples, rows=self.samples.rows[which])
        return replace(self, samples=samples, labels=None if self.labels is None else self.labels[which])

    def hold_back(self) -> tuple[Self, Self]:
        """Rows to fit on, and ten stretches of 1% each to judge recovery by: neighbouring rows are near copies.

        Pruning leaves them out too, or the pruned model would seem better on them than any that recovery can make.
        """
        held = np.arange(len(self.samples)) * 100 // len(self.samples) % 10 == 8
        if not held.any():
            return self, self
        return self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))

    def spread(self, count: int) -> Tensor:
        return torch.from_numpy(self.samples.spread(count))
