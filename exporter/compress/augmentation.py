"""The inputs on which a compressed model is fitted to the dense one.

Real rows alone are too few, and the market that the engine meets has moved on from them. So each is blended with
another, shifted and jittered, and a few are scaled outwards. The dense model labels whatever comes out.
No feature leaves its range in the data, where the model might take the logarithm of a negative size,
and a category stays as it is.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.regimes import RARE_SHARE, USUAL_RADIUS
from sparsegate.parity.data.market import Floats, Rows, Samples

BLEND = 0.5  # the largest share of the other row
SHIFT = 0.5  # the largest share of the difference between two more rows
JITTER = 1.0  # the largest noise, relative to each feature's usual change from one row to the next
OUTWARD_SHARE = 0.01  # of the augmented samples
LARGEST_FACTOR = 6.0
MOST_REAL = 4096  # rows behind one batch: fetching more would keep a GPU waiting

Draw = Callable[[int, np.random.Generator], Rows]


class Augmenter:
    def __init__(self, data: TrainingData) -> None:
        self.samples, self.regimes = samples, regimes = data.samples, data.regimes
        # Noise on the scale of a feature's whole range would bury a spread between two prices.
        pairs = np.linspace(0, max(len(regimes.kept) - 2, 0), min(len(regimes.kept), 1024)).astype(np.int64)
        now, then = (self._fetch(regimes.kept.take(places, mode="clip")) for places in (pairs, pairs + 1))
        self._change_and_range = torch.stack([(then - now).square().mean(dim=0).sqrt(), *now.aminmax(dim=0)])
        self._low, self._high = (_as_sample(row, samples) for row in (regimes.low, regimes.high))
        self._center, self._scale = (_as_sample(row, samples) for row in (regimes.center, regimes.scale))
        self._feature = _as_sample(np.arange(len(regimes.center), dtype=np.float32), samples).long()
        self._is_category = torch.isin(self._feature, torch.tensor(samples.market.categories, dtype=torch.long))

    def real(self, count: int, random: np.random.Generator) -> Tensor:
        return self._fetch(self.regimes.mixed(count, random))

    def varied(self, count: int, random: np.random.Generator) -> Tensor:
        """Usual samples are blended among themselves, and so are rare ones."""
        rare, outward, usual = random.multinomial(count, [RARE_SHARE, OUTWARD_SHARE, 1 - RARE_SHARE - OUTWARD_SHARE])
        parts = [self._blended(self.regimes.recent, usual, random)] if usual else []
        parts += [self._blended(self.regimes.rare, rare, random)] if rare else []
        return torch.cat(parts + ([self.outward(outward, random)] if outward else []))

    def batches(self, count: int, size: int, random: np.random.Generator) -> Iterator[Tensor]:
        for start in range(0, count, size):
            yield self.varied(min(size, count - start), random)

    def outward(self, count: int, random: np.random.Generator) -> Tensor:
        """Samples with some or all features scaled about their means, about as far out as the rare regimes lie."""
        real = self.real(count, random)
        each = (count, *[1] * (real.dim() - 1))
        chosen = torch.from_numpy(random.random((count, len(self.regimes.center))) < random.uniform(0, 1.5, (count, 1)))
        factor = torch.from_numpy(random.uniform(1, LARGEST_FACTOR, each)).float()
        scaled = (real - self._center) / self._scale * factor.where(chosen[:, self._feature], 1)
        radius = scaled.flatten(1).square().mean(dim=1).sqrt().view(each)
        moved = self._center + self._scale * scaled * (max(self.regimes.radius, USUAL_RADIUS) / radius).clamp(max=1)
        return real.where(self._is_category, moved.clamp_(self._low, self._high)).to(best_device())

    def furthest(self, count: int, size: int, random: np.random.Generator) -> Iterator[Tensor]:
        """Batches of real samples: the furthest of each stratum, and up to `count` more from all the regimes."""
        which = np.union1d(self.regimes.extremes, self.regimes.rare(count, random))
        return (self._fetch(which[start : start + size]) for start in range(0, len(which), size))

    def _blended(self, draw: Draw, count: int, random: np.random.Generator) -> Tensor:
        device = best_device()
        real = self._fetch(draw(min(count, MOST_REAL), random)).to(device, non_blocking=True)
        generator = torch.Generator(device).manual_seed(int(random.integers(2**63)))
        one = real[torch.arange(count, device=device) % len(real)]
        other, third = real[torch.randint(len(real), (2, count), generator=generator, device=device)]
        blend, shift, jitter = torch.rand(3, count, *[1] * (one.dim() - 1), generator=generator, device=device)
        noise = torch.randn(one.shape, generator=generator, device=device)
        change, low, high = self._change_and_range.to(device, non_blocking=True)
        blended = one.lerp(other, BLEND * blend)
        moved: Tensor = blended + SHIFT * shift * (other - third) + JITTER * jitter * change * noise
        return one.where(self._is_category.to(device), moved.clamp_(blended.minimum(low), blended.maximum(high)))

    def _fetch(self, which: Rows) -> Tensor:
        return torch.from_numpy(self.samples[which])


def answerable(outputs: Tensor) -> Tensor:
    """Which rows have finite outputs. An input that is made up may lie outside the model's domain."""
    return outputs.isfinite().all(dim=1)


def _as_sample(row: Floats, like: Samples) -> Tensor:
    """A window in which every row is `row`."""
    market = replace(like.market, features=np.tile(row, (like.window, 1)))
    return torch.from_numpy(replace(like, market=market, rows=np.array([like.window - 1]))[:][0])
