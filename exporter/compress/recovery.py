"""Recovery: distil the dense model into a pruned one, and keep the result only if it is better."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import nn

from sparsegate.exporter.compress import curvature, soap
from sparsegate.exporter.compress.augmentation import Augmenter, TeacherCache
from sparsegate.exporter.compress.data import Source, TrainingData
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.fitting import affordable, output_error
from sparsegate.exporter.compress.layers import Layer, flops, survey
from sparsegate.exporter.compress.losses import Loss, distillation, outputs_of
from sparsegate.exporter.compress.masks import Masks
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.training import Diverged, Plan, train
from sparsegate.exporter.export.folding import fold_batch_norms
from sparsegate.exporter.progress import Progress
from sparsegate.parity.records import TrainingRecord

ELEMENT = 100  # what an activation or a norm costs for each value, counted in a matrix product's operations
BATCH_VALUES = 2**27  # that the layers may write for one batch, so that training fits a small card
TEACHING = 0.35  # the most of the budget that labelling fresh inputs may take
FEWEST_STEPS = 1024  # a GPU gives up its large batches rather than take fewer
PILOTS, RATE_STEP = 4, 3.0
PILOT, PILOT_STEPS = 1 / 32, 64  # one rate is tried on this share of the samples, or for so many steps if that is more
LITTLE_HARM = 1.25  # times the loss at the start
WORTHWHILE = 0.01  # the share of the loss that the best of those trials must remove


@dataclass(frozen=True)
class Allowance:
    """In arithmetic operations, at an effort of 1."""

    most: float
    per_weight: float  # where that comes to less
    step: float  # what Python costs for each step
    largest_batch: int


ALLOWANCES = {"cpu": Allowance(2.4e13, 4e7, 2e8, 512), "cuda": Allowance(4e15, 1e10, 4e11, 16384)}


@dataclass(frozen=True)
class Budget:
    samples: int
    distinct: int  # how many of them the dense model labels; the others are repeats
    batch_size: int

    @classmethod
    def of(cls, student: list[Layer], dense: list[Layer], settings: CompressSettings, share: float) -> Self:
        teaching, learning = _work(dense), 3 * _work(student)
        allowance = ALLOWANCES[best_device().type]
        step = allowance.step + sum(soap.cost(layer.shape[0], layer.inputs) for layer in student)
        # A batch must outweigh a step's own cost. Beyond that, more steps are better than larger ones.
        largest = affordable(BATCH_VALUES, _values(dense), 32, allowance.largest_batch)
        batch_size = 32 * affordable(4 * step, 32 * learning, 1, largest // 32)
        learning += step / batch_size
        fresh = min(1, TEACHING / (1 - TEACHING) * learning / teaching)
        operations = settings.effort * min(allowance.most, allowance.per_weight * sum(layer.size for layer in student))
        whole = operations / (learning + fresh * teaching)
        samples = int(share * (whole if settings.samples is None else settings.samples))
        batch_size = min(batch_size, max(samples // FEWEST_STEPS, ALLOWANCES["cpu"].largest_batch))
        return cls(samples, math.ceil(samples * fresh), batch_size)


@dataclass(frozen=True)
class Attempt:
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
    examples = data.spread(64)
    dense_layers = survey(dense, examples)
    budget = Budget.of(survey(student, examples), dense_layers, settings, share)
    if not budget.samples:
        return student, []
    rest, held_back = data.hold_back()
    teacher, loss = fold_batch_norms(dense, examples).to(best_device()), distillation(dense, examples, settings)
    augmenter = Augmenter(rest)
    cache = TeacherCache(augmenter, teacher, math.ceil(budget.distinct / budget.batch_size), settings.seed)
    source: Source = cache if settings.loss == "logits" else rest
    validation = _Validation(held_back, teacher, dense_layers, loss)

    def attempt(rate: float, samples: int, stage: str) -> Attempt:
        model = copy.deepcopy(student)
        plan = Plan(samples, budget.batch_size, rate, settings.seed, optimizer=soap.Soap)
        cache.restart()
        try:
            history = train(model, source, loss, plan, masks, progress=progress, stage=stage)
        except Diverged as stop:
            if settings.distillation_rate:
                raise
            return Attempt(math.inf, student, stop.history)
        return Attempt(validation.loss(model), model, history)

    start = best = Attempt(validation.loss(student), student, [])
    rate = settings.distillation_rate
    if rate is None:
        error = output_error(dense, dense_layers, augmenter, np.random.default_rng(0)).error(student)
        trial = max(int(PILOT * budget.samples), PILOT_STEPS * budget.batch_size)
        trial = min(trial, max(budget.samples // 2, PILOT_STEPS // 4 * budget.batch_size))
        # The nearer a model is to the dense one, the less noise it can bear.
        guess = min(error, 0.4) ** 2 / 4
        rate, best = _best_rate(lambda tried: attempt(tried, trial, "Trying rates"), guess, start.loss)
        if best.loss > (1 - WORTHWHILE) * start.loss:
            return student, best.history
        if 4 * trial <= budget.samples and trial < 4 * PILOT_STEPS * budget.batch_size:
            rate *= 2  # a short trial has no time to mend what its first steps break, so it favours low rates
    final = attempt(rate, budget.samples, "Distilling")
    return min(start, best, final, key=lambda result: result.loss).model, final.history


def _best_rate(pilot: Callable[[float], Attempt], guess: float, start: float) -> tuple[float, Attempt]:
    """Walk from the guess in the direction that helps, until the best rate has a worse one on each side."""
    tried = {0: pilot(guess)}
    best = 0
    while len(tried) < PILOTS and (untried := [step for step in (best - 1, best + 1) if step not in tried]):
        tried[untried[0]] = pilot(guess * RATE_STEP ** untried[0])
        best = min(sorted(tried), key=lambda step: tried[step].loss)
        # Two rates that each do a little harm leave no room for a gain at a lower one.
        if all(start <= result.loss < LITTLE_HARM * start for result in tried.values()):
            break
    return guess * RATE_STEP**best, tried[best]


class _Validation:
    """The loss on real rows that training does not see."""

    @torch.no_grad()
    def __init__(self, data: TrainingData, teacher: nn.Module, layers: list[Layer], loss: Loss) -> None:
        rows = Augmenter(data).recent(affordable(1e11, _work(layers), 256, 4096), np.random.default_rng(0))
        parts = np.array_split(rows, math.ceil(len(rows) / curvature.batch_size(layers)))
        batches = (data.batch(part).to(best_device()) for part in parts)
        self._batches = [replace(batch, targets=outputs_of(teacher, batch.inputs)) for batch in batches]
        self._loss = loss

    @torch.no_grad()
    def loss(self, model: nn.Module) -> float:
        model = copy.deepcopy(model).to(best_device())
        return float(torch.stack([self._loss(model, batch) for batch in self._batches]).mean().nan_to_num(math.inf))


def _work(layers: list[Layer]) -> float:
    return flops(layers) + ELEMENT * _values(layers)


def _values(layers: list[Layer]) -> float:
    return sum(layer.uses * layer.shape[0] for layer in layers)
