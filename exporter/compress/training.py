"""The one training loop."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from sparsegate.exporter.compress.data import BatchSource
from sparsegate.exporter.compress.data import TrainingData as TrainingData
from sparsegate.exporter.compress.device import best_device, tensor_cores
from sparsegate.exporter.compress.losses import Loss
from sparsegate.exporter.compress.masks import Masks, apply_masks
from sparsegate.exporter.errors import ExporterError
from sparsegate.exporter.models.baking import drop_history
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput
from sparsegate.parity.records import TrainingRecord

RECORDS = 100  # points in a run's history
STEADY = 256  # samples in each, at least: the loss of a few rows says little
WARM_UP = 0.05  # of the steps
DIVERGENCE = 100  # times the loss at the start

Optimizer = Callable[[nn.Module, float], torch.optim.Optimizer]


class Diverged(ExporterError, BadInput):
    """Training stopped early. The model's weights are no longer of use."""

    def __init__(self, history: list[TrainingRecord], samples: int, symptom: str, key: str) -> None:
        super().__init__(f"training diverged after {samples:,} samples: {symptom}. Lower [compress] {key}.")
        self.history = history


def adam(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), learning_rate, fused=True)


@dataclass(frozen=True)
class Plan:
    samples: int
    batch_size: int = 256
    learning_rate: float = 1e-3  # the peak: a short warm-up, then a linear fall to zero
    seed: int = 0
    from_scratch: bool = False  # dropout acts and BatchNorm learns its statistics; otherwise both stay as when serving
    optimizer: Optimizer = adam
    rate_key: str = "distillation_rate"  # the setting to lower if it diverges
    loss_may_rise: bool = False  # pruning goes on during the run, so a rise is no sign of divergence

    @property
    def steps(self) -> int:
        return math.ceil(self.samples / self.batch_size)


def train(
    model: nn.Module,
    data: BatchSource,
    loss: Loss,
    plan: Plan,
    masks: Masks | None = None,
    on_step: Callable[[int], None] | None = None,
    progress: Progress = silent,
    stage: str = "Training",
) -> list[TrainingRecord]:
    """Train `model` in place, and leave it on the CPU in eval mode. Masked weights are zero after every step.

    `on_step` gets the number of steps done. It runs with the model on the training device and the step's gradients
    in place, and may replace entries of `masks`.
    """
    masks = {} if masks is None else masks
    random, device = np.random.default_rng(plan.seed), best_device()
    history: list[TrainingRecord] = []
    recent: list[tuple[float, float]] = []
    with _training(model, masks, device, plan):
        apply_masks(model, masks)
        optimizer = plan.optimizer(model, plan.learning_rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, plan.steps))
        for step in range(1, plan.steps + 1):
            model.zero_grad()
            value = loss(model, data.draw(plan.batch_size, random).to(device))
            value.backward()
            recent.append((value.item(), _masked_gradient_norm(model, masks)))
            seen = step * plan.batch_size
            if not np.isfinite(recent[-1]).all():
                raise Diverged(history, seen, "the loss or its gradient is not finite", plan.rate_key)
            optimizer.step()
            schedule.step()
            apply_masks(model, masks)
            if on_step:
                on_step(step)
                apply_masks(model, masks)
            if step % math.ceil(max(plan.steps / RECORDS, STEADY / plan.batch_size)) == 0 or step == plan.steps:
                mean_loss, norm = np.mean(recent, axis=0).tolist()
                history.append(TrainingRecord(samples=seen, loss=mean_loss, gradient_norm=norm))
                recent.clear()
                if mean_loss > DIVERGENCE * history[0].loss > 0 and not plan.loss_may_rise:
                    symptom = f"the loss rose from {history[0].loss:.3g} to {mean_loss:.3g}"
                    raise Diverged(history, seen, symptom, plan.rate_key)
                progress(stage, step / plan.steps)
    return history


def _rate(step: int, steps: int) -> float:
    return min((step + 1) / (WARM_UP * steps + 1), 1 - step / max(steps, 1))


def _masked_gradient_norm(model: nn.Module, masks: Masks) -> float:
    gradients = []
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            gradients.append(parameter.grad.mul_(masks[name].to(parameter.device)) if name in masks else parameter.grad)
    return float(nn.utils.get_total_norm(gradients))


@contextmanager
def _training(model: nn.Module, masks: Masks, device: torch.device, plan: Plan) -> Iterator[None]:
    model.to(device).train(plan.from_scratch).requires_grad_(True)
    masks.update({name: mask.to(device) for name, mask in masks.items()})
    # cuDNN cannot differentiate a recurrent layer in eval mode, and without dropout the modes are alike.
    dropouts = {rnn: rnn.dropout for rnn in model.modules() if isinstance(rnn, nn.RNNBase) and not rnn.training}
    for rnn in dropouts:
        rnn.train().dropout = 0.0
    try:
        with torch.random.fork_rng(), torch.enable_grad(), tensor_cores():
            torch.manual_seed(plan.seed)
            yield
    finally:
        model.zero_grad()
        drop_history(model)
        model.cpu().eval()
        for rnn, dropout in dropouts.items():
            rnn.dropout = dropout
        masks.update({name: mask.cpu() for name, mask in masks.items()})
