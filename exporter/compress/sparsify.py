"""The 2:4 stage: fit every eligible layer, and keep the fits that the outputs can bear."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from sparsegate.exporter.compress import curvature, two_four
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.fitting import affordable, reported, samples_for
from sparsegate.exporter.compress.layers import Layer, survey
from sparsegate.exporter.compress.masks import Masks
from sparsegate.exporter.compress.output_error import OutputError
from sparsegate.exporter.compress.result import Finding
from sparsegate.exporter.compress.sensitivity import Policy, no_effect
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.progress import Progress

CURVATURE_BUDGET, FIT_BUDGET = 6e12, 3.3e12  # arithmetic operations, at an effort of 1
Values = dict[str, Tensor]


def policy(settings: CompressSettings) -> Policy:
    keys = "prune_tolerance", "keep_dense", "force_sparse"
    return Policy(settings.prune_tolerance, settings.min_share, settings.keep_dense, settings.force_sparse, keys)


@torch.no_grad()
def sparsify(
    model: nn.Module, augmenter: Augmenter, settings: CompressSettings, progress: Progress
) -> tuple[nn.Module, Masks, dict[str, Finding]]:
    """A 2:4 copy of `model`, its masks, and what became of each weight."""
    model, random, rules = copy.deepcopy(model), np.random.default_rng(settings.seed), policy(settings)
    layers = survey(model, augmenter.real(1, random))
    reasons = rules.exclusions(layers, {layer.weight: two_four.obstacle(layer) for layer in layers})
    eligible = [layer for layer in layers if not reasons[layer.weight]]
    if not eligible:
        raise no_effect("2:4", reasons)
    output_error = OutputError(model, layers, augmenter, random)
    curvatures = {}
    if settings.two_four == "second-order":
        enough = samples_for(settings.effort * max(16384, *(48 * layer.inputs for layer in eligible)), eligible)
        count = affordable(CURVATURE_BUDGET * settings.effort, curvature.cost(layers), 512, enough)
        batches = augmenter.batches(count, curvature.batch_size(layers), random)
        curvatures = curvature.measure(
            model, eligible, reported(batches, count, progress, "Measuring curvature"), output_error.logits
        )
    sweep = sum(4 * layer.size * (layer.inputs + layer.shape[0]) for layer in eligible)
    iterations = affordable(FIT_BUDGET * settings.effort, sweep, 12, 200)

    fits, masks, errors = {}, {}, {}
    for number, layer in enumerate(eligible):
        progress("Fitting 2:4 weights", number / len(eligible))
        fits[layer.weight], masks[layer.weight] = _fit(model, layer, curvatures.pop(layer.weight, None), iterations)
        originals = _swap(model, fits[layer.weight])
        errors[layer.weight] = output_error(model)
        _swap(model, originals)
    reasons |= rules.refusals(layers, errors)
    masks = {name: mask for name, mask in masks.items() if not reasons[name]}
    for name in masks:
        _swap(model, fits[name])
    progress("Fitting 2:4 weights", 1)
    return model, masks, Finding.of("2:4", reasons, errors)


def _fit(
    model: nn.Module, layer: Layer, measured: curvature.Curvature | None, iterations: int
) -> tuple[Values, Tensor]:
    matrix, channels, values = layer.to_matrix(model.get_parameter(layer.weight)), layer.shape[1], {}
    if measured is None:
        mask = two_four.largest_two(matrix, channels)
        sparse = matrix * mask
    else:
        # A bias makes up for any constant error, so the weights need only follow how the inputs vary.
        inputs, gradients = measured.inputs.matrix(centred=bool(layer.bias)), measured.gradients.matrix(centred=False)
        fitted = two_four.reconstruct(matrix.to(inputs.device), channels, inputs, gradients, iterations)
        sparse, mask = (tensor.cpu() for tensor in fitted)
        if layer.bias:
            values[layer.bias] = model.get_parameter(layer.bias) + (matrix - sparse) @ measured.inputs.mean.cpu()
    return values | {layer.weight: layer.from_matrix(sparse)}, layer.from_matrix(mask)


def _swap(model: nn.Module, values: Values) -> Values:
    before = {name: model.get_parameter(name).clone() for name in values}
    for name, value in values.items():
        model.get_parameter(name).copy_(value)
    return before
