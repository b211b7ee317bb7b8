"""The INT8 stage: quantize every eligible layer, and keep those that the outputs can bear."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from sparsegate.exporter.compress import curvature
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.bare import Int8Matrix
from sparsegate.exporter.compress.equalization import feeders, fold_multipliers
from sparsegate.exporter.compress.fitting import affordable, reported, samples_for
from sparsegate.exporter.compress.int8 import Int8Layer
from sparsegate.exporter.compress.layers import Layer, survey
from sparsegate.exporter.compress.output_error import OutputError
from sparsegate.exporter.compress.ranges import input_peaks, input_steps
from sparsegate.exporter.compress.result import Finding
from sparsegate.exporter.compress.rounding import mean_rounding_error, round_weights
from sparsegate.exporter.compress.sensitivity import Policy
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.export.folding import fold_batch_norms
from sparsegate.exporter.models.standard import Weighted, is_standard
from sparsegate.exporter.progress import Progress

BUDGET = 3.5e11  # arithmetic operations, at an effort of 1
EXAMPLE_ROWS, EXAMPLE_FLOATS = 16384, 2**25  # the most that are kept for each layer, and for all together
ERROR_GROWTH = 1.03  # of the distance from the dense model: what sparse kernels may cost once the tolerance is spent

Holders = dict[str, nn.Module | nn.Parameter]  # by path


def policy(settings: CompressSettings) -> Policy:
    keys = "int8_tolerance", "keep_float", "force_int8"
    return Policy(settings.int8_tolerance, settings.min_share, settings.keep_float, settings.force_int8, keys)


@torch.no_grad()
def to_int8(
    model: nn.Module,
    dense: nn.Module,
    two_four: Collection[str],
    augmenter: Augmenter,
    settings: CompressSettings,
    progress: Progress,
) -> tuple[nn.Module, dict[str, Finding]]:
    """A copy of `model` with BatchNorm folded and INT8 layers in place, and what became of each weight.

    Ampere's sparse INT8 kernels write only INT8. So where it costs little, the layer after each of those named in
    `two_four` is quantized too, with no multiplier in between.
    """
    random, rules = np.random.default_rng(settings.seed), policy(settings)
    examples = augmenter.real(2, random)
    model = fold_batch_norms(model, examples)
    layers, feeding = survey(model, examples), feeders(model, examples)
    holders = {layer.weight: _holders(model, layer) for layer in layers}
    reasons = rules.exclusions(layers, {layer.weight: _obstacle(layer, holders[layer.weight]) for layer in layers})
    eligible = [layer for layer in layers if not reasons[layer.weight]]
    if not eligible:
        return model, Finding.of("INT8", reasons, {})
    output_error, size = OutputError(model, layers, augmenter, random), curvature.batch_size(layers)
    count = affordable(BUDGET * settings.effort, curvature.cost(layers), 512, samples_for(EXAMPLE_ROWS, eligible))
    rows = min(EXAMPLE_ROWS, EXAMPLE_FLOATS / sum(layer.inputs for layer in eligible))
    batches = reported((augmenter.real(size, random) for _ in range(0, count, size)), count, progress, "Calibrating")
    curvatures = curvature.measure(model, eligible, batches, output_error.logits, math.ceil(rows * size / count))
    peaks = input_peaks(model, eligible, augmenter, count // 2, size, random)

    def attempt(layer: Layer, one_step: bool = False) -> tuple[Holders, float]:
        name = layer.weight
        replacement = _quantized(model, layer, holders[name], curvatures[name], peaks[name], one_step)
        error = output_error(_with(model, replacement))
        _with(model, holders[name])
        return replacement, error

    quantized, errors, direct = {}, {}, {}
    for number, layer in enumerate(eligible):
        progress("Rounding to INT8", number / len(eligible))
        name = layer.weight
        quantized[name], errors[name] = attempt(layer)
        if (feeder := feeding.get(layer.name)) and feeder.name in two_four:
            before = f"{feeder.name}.weight"
            found = (quantized[name], errors[name]) if feeder.takes_multiplier else attempt(layer, one_step=True)
            direct[name] = before, *found
        del curvatures[name]
    reasons |= rules.refusals(layers, errors)

    spent = sum(error**2 for name, error in errors.items() if not reasons[name])
    spare = max(rules.tolerance**2 - spent, (ERROR_GROWTH**2 - 1) * (spent + output_error(dense) ** 2))
    for name, (before, replacement, error) in direct.items():
        cost = error**2 - (0 if reasons[name] else errors[name] ** 2)
        if not reasons[before] and cost <= spare:
            quantized[name], errors[name], reasons[name], spare = replacement, error, "", spare - cost

    for name, replacement in quantized.items():
        model = model if reasons[name] else _with(model, replacement)
    fold_multipliers(model, feeding)
    progress("Rounding to INT8", 1)
    return model.eval(), Finding.of("INT8", reasons, errors)


def _holders(model: nn.Module, layer: Layer) -> Holders:
    """What INT8 replaces, by each path that leads to it: the plain layers that have the weight, or else the weight."""
    weight, modules = model.get_parameter(layer.weight), model.named_modules(remove_duplicate=False)
    owners = {path: module for path, module in modules if any(own is weight for own in module.parameters(False))}
    if all(isinstance(module, Weighted) and is_standard(module) for module in owners.values()):
        return {**owners}
    return {path: own for path, own in model.named_parameters(remove_duplicate=False) if own is weight}


def _obstacle(layer: Layer, holders: Holders) -> str:
    if layer.obstacle:
        return layer.obstacle
    if layer.kind == "recurrent":
        return "ONNX has no INT8 form of a recurrent layer"
    if layer.kind == "conv" and layer.weight in holders:
        return "a convolution becomes INT8 only in a plain Conv1d or Conv2d"
    return ""


def _quantized(
    model: nn.Module, layer: Layer, holders: Holders, measured: curvature.Curvature, peaks: Tensor, one_step: bool
) -> Holders:
    weight = model.get_parameter(layer.weight)
    moments = measured.inputs.matrix(centred=False)
    matrix = layer.to_matrix(weight).to(moments.device)
    inputs = torch.cat(measured.examples)
    steps = input_steps(matrix, peaks, inputs)
    steps = steps.max().expand_as(steps) if one_step else steps
    columns = steps.repeat(layer.inputs // len(steps))
    moments = moments / (columns.outer(columns) if moments.dim() == 2 else columns.square())
    integers, scale = round_weights(matrix * columns, moments)
    offset = -(matrix * columns) @ mean_rounding_error(inputs, columns)
    bare = layer.weight in holders
    parts = [tensor.cpu() for tensor in (integers if bare else layer.from_matrix(integers), scale, steps, offset)]
    replacements = {
        held: Int8Layer(held, *parts) if isinstance(held, Weighted) else Int8Matrix(weight, *parts)
        for held in holders.values()
    }
    return {path: replacements[held] for path, held in holders.items()}  # a layer under two names stays one layer


def _with(model: nn.Module, holders: Holders) -> nn.Module:
    if isinstance(whole := holders.get(""), nn.Module):  # the model is a single layer
        return whole
    for path, held in holders.items():
        owner, _, name = path.rpartition(".")
        model.get_submodule(owner)._parameters.pop(name, None)  # a module cannot be assigned over a parameter
        setattr(model.get_submodule(owner), name, held)
    return model
