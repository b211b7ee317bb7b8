"""What the 2:4 and INT8 stages share: how many samples to look at."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from sparsegate.exporter.compress.layers import Layer
from sparsegate.exporter.progress import Progress


def affordable(budget: float, cost: float, least: int, most: int) -> int:
    """How many times `budget` pays for `cost`, both in arithmetic operations."""
    return int(np.clip(budget / max(cost, 1), least, max(least, most)))


def samples_for(rows: float, layers: list[Layer]) -> int:
    """Enough samples to give the layers that matter so many rows. The rows of one window are far from independent."""
    layers = [layer for layer in layers if layer.uses]
    largest = max((layer.size for layer in layers), default=0)
    return int(rows / min((layer.uses for layer in layers if layer.size > largest / 16), default=1) ** 0.5)


def reported(batches: Iterator[Tensor], count: int, progress: Progress, stage: str) -> Iterator[Tensor]:
    done = 0
    for batch in batches:
        yield batch
        done += len(batch)
        progress(stage, done / count)
