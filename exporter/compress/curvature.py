"""How the model's outputs respond to a change of one layer's weights.

A change D costs about trace(G D H Dᵀ) in squared output error. H is the covariance of the layer's inputs, as in
SparseGPT. G is the second moment of the outputs' gradients with respect to the layer's units, as in K-FAC. With G, the
error of one unit can be cancelled by others, which more than halves what a fit to H alone leaves.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.augmentation import answerable
from sparsegate.exporter.compress.covariance import Covariance
from sparsegate.exporter.compress.device import best_device
from sparsegate.exporter.compress.layers import Layer
from sparsegate.exporter.compress.losses import Logits, contrasts
from sparsegate.exporter.models.observer import observe

WIDEST = 4608  # beyond this, only a matrix's diagonal is kept
BATCH_FLOATS = 2**24  # for the inputs and results of all layers together
COPYING = 500  # what moving each of those floats costs, counted in a matrix product's operations


@dataclass
class Curvature:
    inputs: Covariance = field(default_factory=lambda: Covariance(widest=WIDEST))
    gradients: Covariance = field(default_factory=lambda: Covariance(widest=WIDEST))
    examples: list[Tensor] = field(default_factory=list)  # some input rows


def batch_size(layers: list[Layer]) -> int:
    floats = sum(layer.uses * (layer.inputs + layer.shape[0]) for layer in layers)
    return int(min(max(BATCH_FLOATS / max(floats, 1), 8), 2048))


def cost(layers: list[Layer]) -> float:
    """The arithmetic that `measure` spends on one sample."""
    sides = [(layer, min(layer.inputs, WIDEST), min(layer.shape[0], WIDEST)) for layer in layers]
    copying = sum(COPYING * layer.uses * (layer.inputs + layer.shape[0]) for layer in layers)
    return copying + sum(2 * layer.flops + layer.uses * (2 * inputs**2 + units**2) for layer, inputs, units in sides)


def measure(
    model: nn.Module, layers: list[Layer], batches: Iterable[Tensor], logits: Logits, kept_rows: int = 0
) -> dict[str, Curvature]:
    """The curvature of each layer, by its weight's name, with `kept_rows` example rows from each batch."""
    device, generator = best_device(), torch.Generator().manual_seed(0)
    model = copy.deepcopy(model).to(device)
    curvatures = {layer.weight: Curvature() for layer in layers}
    for batch in batches:
        # cuDNN cannot differentiate a recurrent layer in eval mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            seen = observe(model, batch.to(device), curvatures)
            if not answerable(seen.outputs).all():
                seen = observe(model, batch.to(device)[answerable(seen.outputs)], curvatures)
            # One random mix of each sample's outputs gives the Gauss-Newton matrix in expectation.
            signs = (torch.randint(2, seen.outputs.shape, generator=generator) * 2.0 - 1).to(device)
            signs = nn.functional.normalize(contrasts(signs), dim=1)
            results = [product.result for product in seen.products]
            found = torch.autograd.grad(logits(seen.outputs), results, signs, materialize_grads=True)
        for layer in layers:
            own = [pair for pair in zip(seen.products, found, strict=True) if pair[0].weight == layer.weight]
            inputs = torch.cat([layer.input_rows(product) for product, _ in own])
            slopes, curvature = torch.cat([product.rows(slope) for product, slope in own]), curvatures[layer.weight]
            # A row counts by its effect on the outputs: in a window, the last steps matter most.
            effect = slopes.norm(dim=1)
            effect += 0.01 * effect.mean() + 1e-20
            curvature.inputs.add(inputs, effect)
            curvature.gradients.add(slopes)
            if kept_rows:
                kept = torch.arange(len(inputs))
                if len(kept) > kept_rows:
                    kept = torch.multinomial(effect.cpu(), kept_rows, replacement=True, generator=generator)
                curvature.examples.append(inputs[kept])
    return curvatures
