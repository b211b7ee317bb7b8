"""Iterative magnitude pruning with rewinding.

Weights are rewound to their start (Frankle and Carbin, 2019) or to an early step (Frankle et al., 2020), or only the
learning rate is (Renda et al., 2020).
"""

import copy
from dataclasses import dataclass, replace

import torch
from torch import nn

from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.losses import Loss
from sparsegate.exporter.compress.masks import Masks
from sparsegate.exporter.compress.result import Pruned
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.training import Plan, train
from sparsegate.exporter.compress.unstructured import (
    by_magnitude,
    full_masks,
    objective,
    only_imitates,
    retraining,
    rows_to_fit,
)
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput

NO_INITIAL_WEIGHTS = (
    "a lottery recipe rewinds to the weights that training started from, and the checkpoint holds only the trained "
    'ones. In [compress], either name them with initial_weights = "FILE", or set rewind = "scratch" to train again '
    'from new random weights, or set rewind = "learning-rate" to keep the trained weights and restart the schedule.'
)


def prune(
    dense: nn.Module, rounds: float, data: TrainingData, settings: CompressSettings, progress: Progress = silent
) -> Pruned:
    rewinds_weights = settings.rewind != "learning-rate"
    plan = retraining(settings, from_scratch=rewinds_weights)
    # A trained model that has lost only idle weights starts at a loss of zero, and any step raises that a hundredfold.
    plan = replace(plan, loss_may_rise=only_imitates(settings) and not rewinds_weights)
    lottery = Lottery(rows_to_fit(data, settings), objective(dense, data, settings), plan, settings, progress)
    if not rewinds_weights:
        trained, start = dense, None
    elif settings.rewind == "scratch":
        trained, start = lottery.train_dense(reinitialised(dense, settings.seed))
    elif data.initial is None:
        raise BadInput(NO_INITIAL_WEIGHTS)
    elif all(map(torch.equal, data.initial.parameters(), dense.parameters())):
        raise BadInput("[compress] initial_weights holds the trained weights. Name those that training started from.")
    elif settings.rewind_step:
        # The user's own run left no early step, and a ticket must descend from the weights that it rewinds to.
        trained, start = lottery.train_dense(data.initial)
    else:
        trained, start = dense, data.initial
    return replace(lottery.ticket(trained, start, int(rounds)), recovers=settings.distill)


@dataclass(frozen=True)
class Lottery:
    """Every run here has the same data, loss, schedule and order of samples. No argument is changed."""

    data: TrainingData
    loss: Loss
    plan: Plan
    settings: CompressSettings
    progress: Progress = silent

    def train_dense(self, initial: nn.Module) -> tuple[nn.Module, nn.Module]:
        """The trained network, and the one to rewind to: as it was after `rewind_step` steps."""
        if self.settings.rewind_step >= max(self.plan.steps, 1):
            raise BadInput(
                f"[compress] rewind_step = {self.settings.rewind_step} is not early in a run of {self.plan.steps} "
                "steps. Lower it, or raise retrain_samples."
            )
        model, start = copy.deepcopy(initial), copy.deepcopy(initial)

        def remember(step: int) -> None:
            if step == self.settings.rewind_step:
                start.load_state_dict(model.state_dict())

        train(model, self.data, self.loss, self.plan, None, remember, self.progress, "Training the dense network")
        return model, start

    def retrain(self, start: nn.Module, masks: Masks, stage: str = "Retraining") -> Pruned:
        model = copy.deepcopy(start)
        return Pruned(model, masks, train(model, self.data, self.loss, self.plan, masks, None, self.progress, stage))

    def ticket(self, trained: nn.Module, start: nn.Module | None, rounds: int) -> Pruned:
        """Prune, rewind to `start` and retrain, `rounds` times. With no `start`, the weights carry on."""
        ticket = Pruned(trained, full_masks(trained, self.data, self.settings))
        for done in range(1, rounds + 1):
            masks = by_magnitude(ticket.model, ticket.masks, (1 - self.settings.round_fraction) ** done)
            ticket = self.retrain(ticket.model if start is None else start, masks, f"Round {done} of {rounds}")
        return ticket


@torch.no_grad()
def reinitialised(trained: nn.Module, seed: int) -> nn.Module:
    """A copy with new random weights. Buffers that training does not set, such as a feature scaler's, are kept."""
    model = copy.deepcopy(trained)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        # Children first, as in construction, so that a parent's own scheme wins.
        for module in reversed(list(model.modules())):
            if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
                reset()
        for fresh, learned in zip(model.parameters(), trained.parameters(), strict=True):
            if torch.equal(fresh, learned):  # a bare parameter, which no layer knows how to draw
                fresh.normal_(float(learned.mean()), float(learned.std(correction=0)))
    return model


def shuffled(masks: Masks, seed: int) -> Masks:
    """Random masks that keep as many weights in each layer."""
    random = torch.Generator().manual_seed(seed)
    return {
        name: mask.flatten()[torch.randperm(mask.numel(), generator=random)].view(mask.shape)
        for name, mask in masks.items()
    }
