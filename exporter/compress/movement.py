"""Movement pruning (Sanh, Wolf and Rush, 2020): keep the weights that fine-tuning moves away from zero."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.masks import Masks, apply_masks
from sparsegate.exporter.compress.result import Pruned
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.training import train
from sparsegate.exporter.compress.unstructured import (
    full_masks,
    keep_highest,
    objective,
    only_imitates,
    retraining,
    rows_to_fit,
)
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput

WARM_UP, COOL_DOWN = 0.1, 0.3  # shares of the steps: the first prune nothing, and the last keep the final masks
RANKINGS = 100  # ranking millions of scores costs more than a step, so it is not done at each
FEWEST_STEPS = 10


class Scored(nn.Module):
    """Runs `model` on W ⊙ M, and gives the scores S the straight-through gradient ∂L/∂(W ⊙ M) ⊙ W.

    A masked weight keeps its value, so it returns if its score recovers.
    """

    def __init__(self, model: nn.Module, masks: Masks, from_magnitudes: bool = False) -> None:
        super().__init__()
        self.model, self.masks = model, masks
        self.scores = nn.ParameterList(model.get_parameter(name).detach().abs() * from_magnitudes for name in masks)

    def forward(self, inputs: Tensor) -> Tensor:
        masked = {
            self.model.get_parameter(name): self.model.get_parameter(name) * (mask.to(score) + (score - score.detach()))
            for (name, mask), score in zip(self.masks.items(), self.scores, strict=True)
        }
        # One name for each holder: torch's own tying swaps a layer under two names twice, and does not put it back.
        layers = self.model.named_modules()
        held = (pair for path, layer in layers for pair in layer.named_parameters(path, recurse=False))
        weights = {name: masked[weight] for name, weight in held if weight in masked}
        outputs: Tensor = torch.func.functional_call(self.model, weights, (inputs,), tie_weights=False)
        return outputs

    def rank(self, share: float) -> None:
        self.masks = keep_highest(dict(zip(self.masks, self.scores, strict=True)), share)


def prune(
    dense: nn.Module, fraction: float, data: TrainingData, settings: CompressSettings, progress: Progress = silent
) -> Pruned:
    plan = replace(retraining(settings), loss_may_rise=True)
    if plan.steps < FEWEST_STEPS:
        raise BadInput(
            f"movement pruning learns its masks while it trains, and {plan.samples:,} samples are too few. "
            f"Set [compress] retrain_samples to {FEWEST_STEPS * plan.batch_size:,} or more."
        )
    # With nothing to learn before pruning begins, no weight moves, and scores from zero would be ranked by chance.
    scored = Scored(copy.deepcopy(dense), full_masks(dense, data, settings), from_magnitudes=only_imitates(settings))
    first, last = round(WARM_UP * plan.steps), round((1 - COOL_DOWN) * plan.steps)
    ranked = range(last, first, -max((last - first) // RANKINGS, 1))

    def follow_cubic_schedule(step: int) -> None:
        if step in ranked:
            scored.rank(1 - fraction * (1 - ((last - step) / (last - first)) ** 3))

    loss, rows = objective(dense, data, settings), rows_to_fit(data, settings)
    history = train(scored, rows, loss, plan, None, follow_cubic_schedule, progress, "Movement pruning")
    masks = {name: mask.cpu() for name, mask in scored.masks.items()}
    apply_masks(scored.model, masks)
    return Pruned(scored.model, masks, history, recovers=settings.distill)
