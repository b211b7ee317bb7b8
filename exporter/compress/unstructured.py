"""Global unstructured magnitude pruning, and what the other unstructured methods share with it."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress import losses
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.layers import prunable, survey
from sparsegate.exporter.compress.masks import Masks, apply_masks
from sparsegate.exporter.compress.result import Pruned
from sparsegate.exporter.compress.sensitivity import matches
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.training import Plan, train
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput

EXAMPLES = 64
RETRAINING_SAMPLES = 200_000
FINE_TUNING_RATE = 3e-4
FROM_SCRATCH_RATE = 1e-3


def prune(
    dense: nn.Module, fraction: float, data: TrainingData, settings: CompressSettings, progress: Progress = silent
) -> Pruned:
    """Zero the smallest `fraction` of the weights, ranked across all layers at once."""
    model = copy.deepcopy(dense)
    masks = by_magnitude(model, full_masks(dense, data, settings), 1 - fraction)
    apply_masks(model, masks)
    if settings.distill:
        return Pruned(model, masks)
    loss, plan = objective(dense, data, settings), retraining(settings)
    return Pruned(model, masks, train(model, data, loss, plan, masks, None, progress, "Fine-tuning"), recovers=False)


def full_masks(model: nn.Module, data: TrainingData, settings: CompressSettings) -> Masks:
    """Masks that keep every weight that may be pruned. Biases and norms have none."""
    examples = data.spread(EXAMPLES)
    kept = {layer.weight for layer in survey(model, examples) if matches(layer, settings.keep_dense)}
    names = [name for name in prunable(model, examples) if name not in kept]
    if not names:
        raise BadInput("the model has no weight left to prune: check [compress] keep_dense, or use the recipe int8.")
    return {name: torch.ones_like(model.get_parameter(name), dtype=torch.bool) for name in names}


def keep_highest(scores: Mapping[str, Tensor], share: float) -> Masks:
    """Keep exactly `share` of all the entries, to the nearest one, however many scores are equal."""
    flat = torch.cat([score.detach().flatten() for score in scores.values()])
    kept = torch.zeros_like(flat, dtype=torch.bool)
    kept[flat.topk(max(round(share * len(flat)), 1), sorted=False).indices] = True
    parts = kept.split([score.numel() for score in scores.values()])
    return {name: part.view(score.shape).clone() for (name, score), part in zip(scores.items(), parts, strict=True)}


def by_magnitude(model: nn.Module, masks: Masks, share: float) -> Masks:
    """The largest weights, `share` of the whole, from among those that `masks` still keep."""
    return keep_highest({name: model.get_parameter(name).abs().where(mask, -1) for name, mask in masks.items()}, share)


def rows_to_fit(data: TrainingData, settings: CompressSettings) -> TrainingData:
    """Without the rows that judge recovery, where one follows."""
    return data.hold_back()[0] if settings.distill else data


def only_imitates(settings: CompressSettings) -> bool:
    """Whether the dense model's own loss is zero."""
    return settings.distill and settings.loss == "logits"


def objective(dense: nn.Module, data: TrainingData, settings: CompressSettings) -> losses.Loss:
    examples = data.spread(EXAMPLES)
    return losses.distillation(dense, examples, settings) if settings.distill else losses.supervised(dense, examples)


def retraining(settings: CompressSettings, from_scratch: bool = False) -> Plan:
    samples = (
        round(RETRAINING_SAMPLES * settings.effort) if settings.retrain_samples is None else settings.retrain_samples
    )
    rate = settings.retrain_rate or (FROM_SCRATCH_RATE if from_scratch else FINE_TUNING_RATE)
    return Plan(samples, settings.batch_size, rate, settings.seed, from_scratch, rate_key="retrain_rate")
