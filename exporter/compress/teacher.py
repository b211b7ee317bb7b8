"""The dense model's outputs on augmented batches, computed once and used many times."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sparsegate.exporter.compress.augmentation import Augmenter, answerable
from sparsegate.exporter.compress.data import Batch
from sparsegate.exporter.compress.losses import outputs_of

KEPT_FLOATS = 2**26  # of the dense model's outputs; later batches are labelled each time


class TeacherCache:
    """A fixed number of batches, repeated. Only the teacher's outputs are kept: a seed makes the inputs again."""

    def __init__(self, augmenter: Augmenter, teacher: Callable[[Tensor], Tensor], batches: int, seed: int) -> None:
        self._augmenter, self._teacher, self._batches, self._seed = augmenter, teacher, batches, seed
        # One block: thousands of small tensors would pin the freed activations around them in the heap.
        self._targets = torch.empty(0)
        self._labelled: set[int] = set()
        self._order: list[int] = []

    def restart(self) -> None:
        self._order = list(range(self._batches))[::-1]

    @torch.no_grad()
    def draw(self, count: int, random: np.random.Generator) -> Batch:
        self._order = self._order or random.permutation(self._batches).tolist()
        number = self._order.pop()
        inputs = self._augmenter.varied(count, np.random.default_rng([self._seed, number]))
        targets = self._label(number, inputs)
        # A good row stands in for each bad one. Dropping them would wait for the GPU to say how many are left.
        good = answerable(targets)
        rows = torch.where(good, torch.arange(count, device=good.device), good.byte().argmax())
        return Batch(inputs[rows], targets=targets[rows])

    def _label(self, number: int, inputs: Tensor) -> Tensor:
        if number in self._labelled:
            return self._targets[number]
        outputs = outputs_of(self._teacher, inputs)
        if not len(self._targets):
            self._targets = outputs.new_empty(min(self._batches, KEPT_FLOATS // outputs.numel()), *outputs.shape)
        if number < len(self._targets):
            self._targets[number] = outputs
            self._labelled.add(number)
        return outputs
