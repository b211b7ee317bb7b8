"""The `structured` method: remove whole units, and rebuild the model smaller."""

import numpy as np
import torch
from torch import nn

from sparsegate.exporter.compress.augmentation import Augmenter, answerable
from sparsegate.exporter.compress.curvature import batch_size
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.fitting import affordable, samples_for
from sparsegate.exporter.compress.layers import flops, survey
from sparsegate.exporter.compress.losses import outputs_of
from sparsegate.exporter.compress.result import Pruned
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.structured import prunable, prune_structured
from sparsegate.exporter.progress import Progress

BUDGET = 7e11  # arithmetic operations for one pass over the samples, at an effort of 1
MOST_FLOATS = 2**26  # in all the samples together
ROWS_PER_INPUT = 20  # with few more rows than unknowns, a refit learns their noise


def prune(
    dense: nn.Module, amount: float, data: TrainingData, settings: CompressSettings, progress: Progress
) -> Pruned:
    progress("Removing units", 0)
    augmenter, random = Augmenter(data.hold_back()[0]), np.random.default_rng(settings.seed)
    example = augmenter.real(1, random)
    layers = survey(dense, example)
    rows = settings.effort * max([8192, *(ROWS_PER_INPUT * layer.inputs for layer in layers)])
    enough = min(samples_for(rows, layers), MOST_FLOATS // example.numel())
    count = affordable(BUDGET * settings.effort, flops(layers), 256, enough)
    with torch.no_grad():
        parts = (part.cpu() for part in augmenter.batches(count, batch_size(layers), random))
        inputs = torch.cat([part[answerable(outputs_of(dense, part))] for part in parts])
    found = prunable(dense, inputs)
    model = prune_structured(dense, amount, inputs, widths=settings.widths)
    progress("Removing units", 1)
    return Pruned(model, notes={name: f"keeps its units: {reason}" for name, reason in found.reasons.items()})
