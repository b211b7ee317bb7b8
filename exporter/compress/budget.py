"""How many samples recovery may train on, and in what batches. It counts arithmetic, never seconds."""

import math
from dataclasses import dataclass
from typing import Self

from sparsegate.exporter.compress import soap
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.fitting import affordable
from sparsegate.exporter.compress.layers import Layer, flops
from sparsegate.exporter.compress.settings import CompressSettings

ELEMENT = 100  # what an activation or a norm costs for each value, counted in a matrix product's operations
BATCH_VALUES = 2**27  # that the layers may write for one batch, so that training fits a small card
TEACHER_SHARE = 0.35  # the most of the budget that labelling fresh inputs may take
INT8_COST = 1 / 8  # of an engine, against torch in float
FEWEST_STEPS = 1024  # a GPU gives up its large batches rather than take fewer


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
    def of(
        cls, student: list[Layer], dense: list[Layer], settings: CompressSettings, share: float, quick: bool = False
    ) -> Self:
        """`quick` says that an INT8 engine labels the samples."""
        teacher_cost, student_cost = forward_cost(dense) * (INT8_COST if quick else 1), 3 * forward_cost(student)
        allowance = ALLOWANCES[best_device().type]
        step = allowance.step + sum(soap.cost(layer.shape[0], layer.inputs) for layer in student)
        # A batch must outweigh a step's own cost. Beyond that, more steps are better than larger ones.
        largest = affordable(BATCH_VALUES, _values(dense), 32, allowance.largest_batch)
        batch_size = 32 * affordable(4 * step, 32 * student_cost, 1, largest // 32)
        student_cost += step / batch_size
        fresh = min(1, TEACHER_SHARE / (1 - TEACHER_SHARE) * student_cost / teacher_cost)
        operations = settings.effort * min(allowance.most, allowance.per_weight * sum(layer.size for layer in student))
        whole = operations / (student_cost + fresh * teacher_cost)
        samples = int(share * (whole if settings.samples is None else settings.samples))
        batch_size = min(batch_size, max(samples // FEWEST_STEPS, ALLOWANCES["cpu"].largest_batch))
        return cls(samples, math.ceil(samples * fresh), batch_size)


def forward_cost(layers: list[Layer]) -> float:
    return flops(layers) + ELEMENT * _values(layers)


def _values(layers: list[Layer]) -> float:
    return sum(layer.uses * layer.shape[0] for layer in layers)
