"""How far a changed model's outputs lie from a reference's."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from sparsegate.exporter.compress import curvature
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.fitting import affordable
from sparsegate.exporter.compress.layers import Layer, flops
from sparsegate.exporter.compress.losses import Logits, contrasts, outputs_of
from sparsegate.parity.errors import BadInput

BUDGET = 2e11  # arithmetic operations, for one measurement of each layer


class OutputError:
    """The error as a share of how much the outputs vary: on recent samples or on rare ones, whichever is worse."""

    def __init__(
        self, reference: nn.Module, layers: list[Layer], augmenter: Augmenter, random: np.random.Generator
    ) -> None:
        half, regimes = affordable(BUDGET, flops(layers) * len(layers), 256, 2048) // 2, augmenter.regimes
        inputs = augmenter.samples[np.concatenate([regimes.recent(half, random), regimes.rare(half, random)])]
        self._batches = torch.from_numpy(inputs).to(best_device()).split(curvature.batch_size(layers))
        outputs = self._run(reference)
        if not outputs.isfinite().all():
            raise BadInput(
                "the model gives NaN or infinity on the calibration rows. Check the features' order and scale."
            )
        self.logits = Logits.balanced(outputs, augmenter.samples.market.state)
        self._expected = self.logits(outputs)
        spreads = _mean_distances(self._expected - self._expected[:half].mean(dim=0))
        self._spreads = spreads.where(spreads > 0, 1)

    def __call__(self, model: nn.Module) -> float:
        errors = _mean_distances(self.logits(self._run(model)) - self._expected).nan_to_num(1e9, 1e9)
        return float((errors / self._spreads).max())

    @torch.no_grad()
    def _run(self, model: nn.Module) -> Tensor:
        model = model if self._batches[0].is_cpu else copy.deepcopy(model).to(best_device())
        return torch.cat([outputs_of(model, batch) for batch in self._batches])


def _mean_distances(differences: Tensor) -> Tensor:
    """Of each half. Not of their squares: a decision flips as often as its error is large."""
    distances: Tensor = contrasts(differences).norm(dim=1)
    return distances.view(2, -1).mean(dim=1)
