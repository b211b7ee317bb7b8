"""What passes between the stages."""

from dataclasses import dataclass, field

from torch import nn

from sparsegate.exporter.compress.masks import Masks
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.parity.records import LayerRecord, TrainingRecord


@dataclass(frozen=True)
class Pruned:
    """What a pruning method returns: a pruned copy of the dense model."""

    model: nn.Module
    masks: Masks = field(default_factory=dict)
    history: list[TrainingRecord] = field(default_factory=list)
    recovers: bool = True  # false where the method has done all the training that it wants
    notes: dict[str, str] = field(default_factory=dict)  # by a layer's name, for the report


@dataclass(frozen=True)
class Finding:
    """What one step did to one weight: it changed it, unless `note` says why not."""

    step: str
    error: float = 0.0
    note: str = ""

    @classmethod
    def of(cls, step: str, reasons: dict[str, str], errors: dict[str, float]) -> dict[str, "Finding"]:
        return {name: cls(step, errors.get(name, 0), why and f"not {step}: {why}") for name, why in reasons.items()}


@dataclass(frozen=True)
class Compressed:
    recipe: Recipe
    model: nn.Module  # the one to export
    float_model: nn.Module  # of the user's class
    masks: Masks
    layers: list[LayerRecord]
    history: list[TrainingRecord]
    recovers: bool = True
    findings: dict[str, list[Finding]] = field(default_factory=dict)  # by a weight's name; `layers` sums them up
