"""The range of each input channel of an INT8 layer. It is fixed, so it must cover every regime."""

import copy
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.layers import Layer
from sparsegate.exporter.compress.rounding import LIMIT
from sparsegate.exporter.models.observer import observe

OUTWARD_SAMPLES = 1024
OUTWARD_COVER = 0.85  # of their peak: the rest would cost every usual row more than it saves on these
FREE_NOISE = 0.5  # of the median channel's: a channel is widened until its rounding noise comes to this


def input_peaks(
    model: nn.Module, layers: list[Layer], augmenter: Augmenter, count: int, size: int, random: np.random.Generator
) -> dict[str, Tensor]:
    """By weight, each channel's largest magnitude on the furthest real samples and on samples scaled outwards."""
    real = _peaks(model, layers, augmenter.furthest(count, size, random))
    count = min(count, OUTWARD_SAMPLES)
    outward = _peaks(model, layers, (augmenter.outward(min(size, count - n), random) for n in range(0, count, size)))
    # A sample that is made up may lie near a pole of the model.
    return {
        name: peaks.maximum((OUTWARD_COVER * outward[name]).minimum(2 * peaks.max())) for name, peaks in real.items()
    }


def input_steps(matrix: Tensor, peaks: Tensor, inputs: Tensor) -> Tensor:
    """One step for each channel, which leaves its peak unclipped. `inputs` are example rows."""
    pull = matrix.reshape(-1, len(peaks)).norm(dim=0)
    reach, activity = peaks * pull, (inputs.reshape(-1, len(peaks)) != 0).float().mean(dim=0).sqrt()
    if not reach.any():
        return torch.full_like(peaks, 1 / LIMIT)
    # A channel that is mostly zero has shown little of its range, and adds little noise if it is given a wide one.
    free = (FREE_NOISE * (reach * activity)[reach > 0].median() / activity).nan_to_num(torch.inf)
    return peaks.maximum((free.minimum(reach.max()) / pull).minimum(peaks.max())) / LIMIT


@torch.no_grad()
def _peaks(model: nn.Module, layers: list[Layer], batches: Iterable[Tensor]) -> dict[str, Tensor]:
    device = best_device()
    model = copy.deepcopy(model).to(device)
    peaks = {layer.weight: torch.zeros(layer.shape[1], device=device) for layer in layers}
    for batch in batches:
        for product in observe(model, batch.to(device), peaks).products:
            found = product.rows(product.source).abs().nan_to_num_(0, 0).amax(dim=0)
            peaks[product.weight] = peaks[product.weight].maximum(found)
    return peaks
