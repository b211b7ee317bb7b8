"""Prune, recover, quantize. No stage changes its arguments, and all see calibration rows only."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name

import torch
from torch import nn

from sparsegate.exporter.compress import quantization, sparsify
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.describe import describe
from sparsegate.exporter.compress.device import device_for
from sparsegate.exporter.compress.layers import Layer, survey
from sparsegate.exporter.compress.masks import sparsity
from sparsegate.exporter.compress.recipe import METHODS, Recipe
from sparsegate.exporter.compress.recovery import distil
from sparsegate.exporter.compress.result import Compressed as Compressed
from sparsegate.exporter.compress.result import Finding, Pruned
from sparsegate.exporter.compress.sensitivity import no_effect
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.models.attention import explicit_attention
from sparsegate.exporter.models.observer import observe
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput

BEFORE_TWO_FOUR = 0.5  # of the recovery budget: a mask is chosen better on a narrow model that has recovered


def compress(
    dense: nn.Module, recipe: Recipe, data: TrainingData, settings: CompressSettings, progress: Progress = silent
) -> Compressed:
    compressed = prune(dense, recipe, data, settings, progress)
    compressed = recover(compressed, dense, data, settings, progress)
    return quantize(compressed, dense, data, settings, progress)


def prune(
    dense: nn.Module, recipe: Recipe, data: TrainingData, settings: CompressSettings, progress: Progress = silent
) -> Compressed:
    if not (recipe.prunes or settings.int8):
        raise NoEffect("the recipe int8 would change nothing with [compress] int8 = false.")
    layers = _checked_layers(explicit_attention(dense), data, settings)
    pruned = Pruned(dense, recovers=recipe.two_four)
    if recipe.method:
        if METHODS[recipe.method].trains and not _can_train(dense, data):
            raise NoEffect(
                f"{recipe} trains the model, and {type(dense).__name__} gives outputs with no gradient. Take no_grad "
                "and detach out of its forward."
            )
        method: Callable[..., Pruned] = resolve_name(METHODS[recipe.method].function)
        with device_for(dense, data.spread(2)):
            pruned = method(dense, recipe.amount, data, settings, progress)
    if pruned.masks and not sparsity(pruned.masks):
        raise NoEffect(f"{recipe} would remove no weight from {type(dense).__name__}.")
    model = explicit_attention(pruned.model)
    names = dict(model.named_parameters())
    masks = {name if name in names else name.removesuffix("_weight") + ".weight": m for name, m in pruned.masks.items()}
    compressed = Compressed(recipe, model, model, masks, [], pruned.history, pruned.recovers)
    notes = {
        layer.weight: Finding("pruning", note=note)
        for layer in layers
        for name, note in pruned.notes.items()
        if name in (layer.name, layer.weight.rpartition(".")[0])
    }
    compressed = _with_findings(compressed, notes, dense, data)
    if not recipe.two_four:
        return compressed
    if recipe.method:
        compressed = recover(compressed, dense, data, settings, progress, BEFORE_TWO_FOUR)
    augmenter = Augmenter(data.hold_back()[0])
    with device_for(dense, data.spread(2)):
        model, masks, findings = sparsify.sparsify(compressed.float_model, augmenter, settings, progress)
    return _with_findings(replace(compressed, model=model, float_model=model, masks=masks), findings, dense, data)


def recover(
    compressed: Compressed,
    dense: nn.Module,
    data: TrainingData,
    settings: CompressSettings,
    progress: Progress = silent,
    share: float = 1.0,
) -> Compressed:
    """Spend `share` of the budget on distillation. It may be called again to go on, and undoes `quantize`."""
    if not (compressed.recovers and _can_train(compressed.float_model, data)):
        return compressed
    seen = compressed.history[-1].samples if compressed.history else 0
    settings = settings.model_copy(update={"seed": settings.seed + seen})  # going on draws new inputs
    with device_for(dense, data.spread(2)):
        model, records = distil(compressed.float_model, compressed.masks, dense, data, settings, progress, share)
    history = compressed.history + [replace(record, samples=seen + record.samples) for record in records]
    recovered = replace(compressed, model=model, float_model=model, history=history)
    return _with_findings(_without_int8(recovered), {}, dense, data)


def quantize(
    compressed: Compressed,
    dense: nn.Module,
    data: TrainingData,
    settings: CompressSettings,
    progress: Progress = silent,
) -> Compressed:
    if not settings.int8:
        return compressed
    two_four = [layer.name for layer in compressed.layers if layer.pattern == "2:4"]
    with device_for(dense, data.spread(2)):
        model, findings = quantization.to_int8(
            compressed.float_model, dense, two_four, Augmenter(data), settings, progress
        )
    if not compressed.recipe.prunes and all(finding.note for finding in findings.values()):
        raise no_effect("int8", {name: finding.note for name, finding in findings.items()})
    return _with_findings(replace(_without_int8(compressed), model=model), findings, dense, data)


def _checked_layers(model: nn.Module, data: TrainingData, settings: CompressSettings) -> list[Layer]:
    """Report what would stop a later stage before any time is spent."""
    with torch.enable_grad():
        seen = observe(model, data.spread(2))
    if seen.products and not seen.outputs.requires_grad:
        raise BadInput(
            f"{type(model).__name__} gives outputs with no gradient, and compression needs one. Take "
            "inference_mode out of its forward, and leave the argmax to [decision]."
        )
    layers = survey(model, data.spread(1))
    sparsify.policy(settings).check(layers)
    quantization.policy(settings).check(layers)
    return layers


@torch.enable_grad()
def _can_train(model: nn.Module, data: TrainingData) -> bool:
    """A forward may be under no_grad from end to end."""
    outputs: torch.Tensor = copy.deepcopy(model).requires_grad_()(data.spread(2))
    return outputs.requires_grad


def _without_int8(compressed: Compressed) -> Compressed:
    kept = {name: [finding for finding in own if finding.step != "INT8"] for name, own in compressed.findings.items()}
    return replace(compressed, findings=kept)


def _with_findings(compressed: Compressed, new: dict[str, Finding], dense: nn.Module, data: TrainingData) -> Compressed:
    findings = compressed.findings | {name: [*compressed.findings.get(name, []), new[name]] for name in new}
    layers = describe(compressed.float_model, dense, data.spread(1), compressed.masks, findings)
    return replace(compressed, findings=findings, layers=layers)
