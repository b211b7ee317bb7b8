"""The calibration rows, as compression draws on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparsegate.exporter.compress.regimes import RECENCY, Regimes
from sparsegate.parity.data.market import Floats, Samples


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor | None = None  # a class index or a score, NaN where unknown
    targets: Tensor | None = None  # the dense model's outputs, where they are cached

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.inputs.to(device), *(t if t is None else t.to(device) for t in (self.labels, self.targets)))


class BatchSource(Protocol):
    def draw(self, count: int, random: np.random.Generator) -> Batch: ...


@dataclass(frozen=True)
class QuickTeacher:
    """An INT8 engine that labels samples in the dense model's place, for a student whose errors dwarf its own."""

    run: Callable[[Floats], Floats]
    sha256: str

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self.run(inputs.numpy()))


@dataclass(frozen=True)
class TrainingData:
    samples: Samples
    labels: NDArray[Any] | None = None  # one for each sample
    initial: nn.Module | None = None  # the dense model as its training began, for a lottery to rewind to
    quick_teacher: QuickTeacher | None = None
    recency: float = RECENCY  # 1 draws evenly, and more favours late rows

    @cached_property
    def regimes(self) -> Regimes:
        return Regimes(self.samples, self.recency)

    def draw(self, count: int, random: np.random.Generator) -> Batch:
        return self.batch(self.regimes.mixed(count, random, recent=False))

    def batch(self, which: NDArray[np.int64]) -> Batch:
        labels = None if self.labels is None else torch.as_tensor(self.labels[which], dtype=torch.float32)
        return Batch(torch.from_numpy(self.samples[which]), labels)

    def subset(self, which: NDArray[np.int64]) -> Self:
        samples = replace(self.samples, rows=self.samples.rows[which])
        return replace(self, samples=samples, labels=None if self.labels is None else self.labels[which])

    def hold_back(self) -> tuple["TrainingData", "TrainingData"]:
        """Samples to fit on, and a tenth of each regime to judge recovery by.

        That tenth is ten stretches, because neighbouring rows are near copies. Pruning leaves it out too, or the pruned
        model would seem better there than any that recovery can make.
        """
        return self._parts

    @cached_property
    def _parts(self) -> tuple["TrainingData", "TrainingData"]:
        kept = self.regimes.kept
        groups = self.regimes.groups[kept]
        order = np.argsort(groups, kind="stable")
        _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        held = np.empty(len(kept), bool)
        held[order] = (np.arange(len(kept)) - starts.repeat(sizes)) * 100 // sizes.repeat(sizes) % 10 == 8
        return (self.subset(kept[~held]), self.subset(kept[held])) if held.any() else (self, self)

    def spread(self, count: int) -> Tensor:
        """Up to `count` samples, evenly spaced, to show a model's shapes and the scale of its outputs."""
        kept = self.regimes.kept
        return self.batch(kept[np.linspace(0, len(kept) - 1, min(count, len(kept))).astype(np.int64)]).inputs
