"""What the 2:4 and INT8 stages share: how many samples to look at, and how to measure what a layer loses."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from sparsegate.exporter.compress import curvature
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.layers import Layer, flops
from sparsegate.exporter.compress.sensitivity import OutputError
from sparsegate.exporter.progress import Progress


def affordable(budget: float, cost: float, least: int, most: int) -> int:
    """How many times `budget` pays for `cost`, both in arithmetic operations."""
    return int(np.clip(budget / max(cost, 1), least, max(least, most)))


def samples_for(rows: float, layers: list[Layer]) -> int:
    """Enough samples to give the layers that matter so many rows. The rows of one window are far from independent."""
    layers = [layer for layer in layers if layer.uses]
    largest = max((layer.size for layer in layers), default=0)
    return int(rows / min((layer.uses for layer in layers if layer.size > largest / 16), default=1) ** 0.5)


def output_error(
    reference: nn.Module, layers: list[Layer], augmenter: Augmenter, random: np.random.Generator
) -> OutputError:
    """One that is cheap enough to run once for each layer."""
    count = affordable(2e11, flops(layers) * len(layers), 256, 2048)
    return OutputError(reference, augmenter.real(count, random), curvature.batch_size(layers))


def reported(batches: Iterator[Tensor], count: int, progress: Progress, stage: str) -> Iterator[Tensor]:
    done = 0
    for batch in batches:
        yield batch
        done += len(batch)
        progress(stage, done / count)
