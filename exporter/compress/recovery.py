"""Recovery: distil the dense model into a pruned one, and keep the result only if it is better."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from sparsegate.exporter.compress import curvature, soap
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.budget import Budget, forward_cost
from sparsegate.exporter.compress.data import BatchSource, TrainingData
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.fitting import affordable
from sparsegate.exporter.compress.layers import Layer, survey
from sparsegate.exporter.compress.losses import Loss, distillation, outputs_of
from sparsegate.exporter.compress.masks import Masks
from sparsegate.exporter.compress.output_error import OutputError
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.teacher import TeacherCache
from sparsegate.exporter.compress.training import Diverged, Plan, train
from sparsegate.exporter.export.folding import fold_batch_norms
from sparsegate.exporter.progress import Progress
from sparsegate.parity.records import TrainingRecord

MOST_TRIALS, RATE_STEP = 4, 3.0
TRIAL_SHARE, TRIAL_STEPS = 1 / 32, 64  # a rate is tried on this share of the samples, or for so many steps if more
SLIGHT_RISE = 1.25  # times the loss at the start
LEAST_GAIN = 0.01  # the share of the loss that the best of those trials must remove


@dataclass(frozen=True)
class TrainingRun:
    loss: float  # on the held-back rows
    model: nn.Module
    history: list[TrainingRecord]


def distil(
    student: nn.Module,
    masks: Masks,
    dense: nn.Module,
    data: TrainingData,
    settings: CompressSettings,
    progress: Progress,
    share: float,
) -> tuple[nn.Module, list[TrainingRecord]]:
    """A trained copy of `student` with its history, or `student` itself if training does not beat it."""
    examples = data.spread(256)
    dense_layers = survey(dense, examples)
    quick = data.quick_teacher if best_device().type == "cpu" else None
    budget = Budget.of(survey(student, examples), dense_layers, settings, share, quick is not None)
    if not budget.samples:
        return student, []
    rest, held_back = data.hold_back()
    teacher, loss = fold_batch_norms(dense, examples).to(best_device()), distillation(dense, examples, settings)
    augmenter = Augmenter(rest)
    cache = TeacherCache(augmenter, quick or teacher, math.ceil(budget.distinct / budget.batch_size), settings.seed)
    source: BatchSource = cache if settings.loss == "logits" else rest
    validation = _Validation(held_back, teacher, dense_layers, loss)

    def run(rate: float, samples: int, stage: str) -> TrainingRun:
        model = copy.deepcopy(student)
        plan = Plan(samples, budget.batch_size, rate, settings.seed, optimizer=soap.Soap)
        cache.restart()
        try:
            history = train(model, source, loss, plan, masks, progress=progress, stage=stage)
        except Diverged as stop:
            if settings.distillation_rate:
                raise
            return TrainingRun(math.inf, student, stop.history)
        return TrainingRun(validation.loss(model), model, history)

    start = best = TrainingRun(validation.loss(student), student, [])
    rate = settings.distillation_rate
    if rate is None:
        error = OutputError(dense, dense_layers, augmenter, np.random.default_rng(0))(student)
        trial = max(int(TRIAL_SHARE * budget.samples), TRIAL_STEPS * budget.batch_size)
        trial = min(trial, max(budget.samples // 2, TRIAL_STEPS // 4 * budget.batch_size))
        # The nearer a model is to the dense one, the less noise it can bear.
        guess = min(error, 0.4) ** 2 / 4
        rate, best = _best_rate(lambda tried: run(tried, trial, "Trying rates"), guess, start.loss)
        if best.loss > (1 - LEAST_GAIN) * start.loss:
            return student, best.history
        if 4 * trial <= budget.samples and trial < 4 * TRIAL_STEPS * budget.batch_size:
            rate *= 2  # a short trial has no time to mend what its first steps break, so it favours low rates
    final = run(rate, budget.samples, "Distilling")
    return min(start, best, final, key=lambda result: result.loss).model, final.history


def _best_rate(trial: Callable[[float], TrainingRun], guess: float, start: float) -> tuple[float, TrainingRun]:
    """Walk from the guess in the direction that helps, until the best rate has a worse one on each side."""
    tried = {0: trial(guess)}
    best = 0
    while len(tried) < MOST_TRIALS and (untried := [step for step in (best - 1, best + 1) if step not in tried]):
        tried[untried[0]] = trial(guess * RATE_STEP ** untried[0])
        best = min(sorted(tried), key=lambda step: tried[step].loss)
        # Two rates that each do a little harm leave no room for a gain at a lower one.
        if all(start <= result.loss < SLIGHT_RISE * start for result in tried.values()):
            break
    return guess * RATE_STEP**best, tried[best]


class _Validation:
    """The loss on real rows that training does not see."""

    @torch.no_grad()
    def __init__(self, data: TrainingData, teacher: nn.Module, layers: list[Layer], loss: Loss) -> None:
        rows = data.regimes.mixed(affordable(1e11, forward_cost(layers), 256, 4096), np.random.default_rng(0))
        parts = np.array_split(rows, math.ceil(len(rows) / curvature.batch_size(layers)))
        batches = (data.batch(part).to(best_device()) for part in parts)
        self._batches = [replace(batch, targets=outputs_of(teacher, batch.inputs)) for batch in batches]
        self._loss = loss

    @torch.no_grad()
    def loss(self, model: nn.Module) -> float:
        model = copy.deepcopy(model).to(best_device())
        return float(torch.stack([self._loss(model, batch) for batch in self._batches]).mean().nan_to_num(math.inf))
