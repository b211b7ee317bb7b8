"""2:4 sparsity for one matrix: at most two weights in every four consecutive inputs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sparsegate.exporter.compress.layers import Layer

INPUT_DAMPING, GRADIENT_DAMPING = 1e-3, 0.03  # of a unit diagonal: real features are constant or duplicated
# A dead channel seems free to change, until the change or a later market wakes it.
INPUT_FLOOR, UNIT_FLOOR = 0.03, 0.1
FIRST_PENALTY, LAST_PENALTY = 0.2, 3.5  # times the geometric mean of the curvature's eigenvalues
SEARCH_RELAXATION, REFIT_RELAXATION = 1.1, 1.6  # overshooting speeds up a refit, but unsettles the mask
SEARCH = 0.85  # the share of the iterations in which the mask may change; the rest refit the weights on it


def obstacle(layer: Layer) -> str:
    return layer.obstacle or ("2:4 needs at least 4 input channels" if layer.shape[1] < 4 else "")


def largest_two(matrix: Tensor, channels: int) -> Tensor:
    """The mask of the two largest weights in each group. A group never spans two taps of a kernel."""
    sizes = torch.nn.functional.pad(matrix.abs().reshape(-1, channels), (0, -channels % 4), value=-1)
    a, b, c, d = sizes.view(len(sizes), -1, 4).unbind(dim=2)
    # Six comparisons rank a group, many times faster than topk.
    ab, ac, ad, bc, bd, cd = ((x >= y).to(torch.int8) for x, y in ((a, b), (a, c), (a, d), (b, c), (b, d), (c, d)))
    wins = torch.stack([ab + ac + ad, 1 - ab + bc + bd, 2 - ac - bc + cd, 3 - ad - bd - cd], dim=2)
    return (wins >= 2).flatten(1)[:, :channels].reshape(matrix.shape)


def reconstruct(
    matrix: Tensor, channels: int, inputs: Tensor, gradients: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    """The 2:4 matrix W that about minimises trace(G D H Dᵀ), with D = W − `matrix`, and its mask.

    ADMM, as in ALPS (Meng et al., 2024), alternates between the unconstrained minimum, which is a division in the
    eigenbases of G and H, and the nearest 2:4 matrix. A rising penalty draws the two together.
    """
    variances = ((matrix @ inputs if inputs.dim() == 2 else matrix * inputs) * matrix).sum(dim=1)
    units = _Side.of(gradients, variances, GRADIENT_DAMPING, UNIT_FLOOR)
    columns = _Side.of(inputs, units.scale.square() @ matrix.square(), INPUT_DAMPING, INPUT_FLOOR)
    scale, curvature = units.scale.outer(columns.scale), units.values.outer(columns.values)
    penalty, growth = FIRST_PENALTY * curvature.log().mean().exp(), (LAST_PENALTY / FIRST_PENALTY) ** (1 / iterations)
    dense = matrix * scale
    mask = largest_two(dense, channels)
    sparse, dual = dense * mask, torch.zeros_like(dense)
    for iteration in range(iterations):
        pull = _rotate(sparse - dual - dense, units.basis, columns.basis) * (penalty / (curvature + penalty))
        free = dense + _rotate(pull, units.inverse, columns.inverse)
        searching = iteration < SEARCH * iterations
        dual += sparse.lerp(free, SEARCH_RELAXATION if searching else REFIT_RELAXATION)
        if searching:
            mask = largest_two(dual, channels)
        sparse = dual * mask
        dual, penalty = (dual - sparse) / growth, penalty * growth
    return sparse / scale, mask


@dataclass(frozen=True)
class _Side:
    """G or H, scaled to a unit diagonal, in its eigenbasis. A diagonal matrix needs no basis."""

    scale: Tensor
    values: Tensor
    basis: Tensor | None = None

    @classmethod
    def of(cls, moments: Tensor, sizes: Tensor, damping: float, floor: float) -> Self:
        """A channel's importance is its moment times its size. Each counts as at least `floor` of their mean."""
        diagonal = moments.diagonal() if moments.dim() == 2 else moments
        sizes = sizes.clamp(min=1e-12 * float(sizes.max()))
        least = floor * (diagonal * sizes).mean() / sizes
        scale = diagonal.maximum(least).sqrt() if bool((least > 0).all()) else torch.ones_like(diagonal)
        if moments.dim() == 1:
            return cls(scale, torch.ones_like(scale))
        unit = moments / scale / scale[:, None]
        unit.diagonal().fill_(1)
        values, basis = torch.linalg.eigh(unit)
        return cls(scale, values.clamp(min=0) + damping, basis)

    @property
    def inverse(self) -> Tensor | None:
        return None if self.basis is None else self.basis.T


def _rotate(matrix: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    matrix = matrix if left is None else left.T @ matrix
    return matrix if right is None else matrix @ right
