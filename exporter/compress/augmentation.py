"""The inputs on which a compressed model is fitted to the dense one.

Real rows alone are too few and too old: the market that the engine meets has moved on from them. So later rows are
drawn more often, and each is blended with another, shifted and jittered. The dense model labels whatever comes out.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparsegate.exporter.compress.data import Batch, TrainingData
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.losses import outputs_of

RECENCY = 3  # the last third of the rows gets 70% of the draws
BLEND = 0.5  # the largest share of the other row
SHIFT = 0.5  # the largest share of the difference between two more rows
JITTER = 1.0  # the largest noise, relative to each feature's usual change from one row to the next
KEPT_FLOATS = 2**26  # of the dense model's outputs; later batches are labelled each time
MOST_REAL = 4096  # rows behind one batch: fetching more would keep a GPU waiting


class Augmenter:
    def __init__(self, data: TrainingData) -> None:
        self.samples = samples = data.samples
        self._by_time = np.argsort(samples.market.times[samples.rows], kind="stable")
        # Noise on the scale of a feature's whole range would bury a spread between two prices.
        pairs = np.linspace(0, max(len(samples) - 2, 0), min(len(samples), 1024)).astype(np.int64)
        now, then = (torch.from_numpy(samples[rows.clip(max=len(samples) - 1)]) for rows in (pairs, pairs + 1))
        self._scales = torch.stack([(then - now).square().mean(dim=0).sqrt(), *now.aminmax(dim=0)])

    def recent(self, count: int, random: np.random.Generator) -> NDArray[np.int64]:
        places = random.power(RECENCY, count) * len(self._by_time)
        return self._by_time.take(places.astype(np.int64), mode="clip")

    def real(self, count: int, random: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.samples[self.recent(count, random)])

    def varied(self, count: int, random: np.random.Generator) -> Tensor:
        device = best_device()
        real = self.real(min(count, MOST_REAL), random).to(device, non_blocking=True)
        generator = torch.Generator(device).manual_seed(int(random.integers(2**63)))
        one = real[torch.arange(count, device=device) % len(real)]
        other, third = real[torch.randint(len(real), (2, count), generator=generator, device=device)]
        blend, shift, jitter = torch.rand(3, count, *[1] * (one.dim() - 1), generator=generator, device=device)
        noise = torch.randn(one.shape, generator=generator, device=device)
        change, lowest, highest = self._scales.to(device, non_blocking=True)
        blended = one.lerp(other, BLEND * blend)
        moved: Tensor = blended + SHIFT * shift * (other - third) + JITTER * jitter * change * noise
        # A feature never leaves its range, where the model might take the logarithm of a negative size.
        return moved.clamp_(blended.minimum(lowest), blended.maximum(highest))

    def batches(self, count: int, size: int, random: np.random.Generator) -> Iterator[Tensor]:
        for start in range(0, count, size):
            yield self.varied(min(size, count - start), random)


def answerable(outputs: Tensor) -> Tensor:
    """Which rows have finite outputs. An input that is made up may lie outside the model's domain."""
    return outputs.isfinite().all(dim=1)


class TeacherCache:
    """A fixed number of batches, repeated. Only the teacher's outputs are kept: a seed makes the inputs again."""

    def __init__(self, augmenter: Augmenter, teacher: nn.Module, batches: int, seed: int) -> None:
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
