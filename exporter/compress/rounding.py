"""Round the weights of an INT8 layer."""

import torch
from torch import Tensor

LIMIT = 127
DAMPING = 0.003
BLOCK = 64


def mean_rounding_error(inputs: Tensor, steps: Tensor) -> Tensor:
    """For each column, in steps. It is far from zero where a channel mostly sits near one value."""
    counted = inputs / steps
    return counted.round().sub_(counted).mean(dim=0)


def round_weights(matrix: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """Integers and a scale for each row. Zeros stay zero.

    As in GPTQ (Frantar et al., 2022), the columns that are not yet rounded make up for the error of each one that is,
    as far as the inputs' second `moments` say that they can.
    """
    scale = matrix.abs().amax(dim=1) / LIMIT
    scale = scale.where(scale > 1e-30, scale.max().clamp(min=1e-12))
    if moments.dim() == 1:
        return (matrix / scale[:, None]).round(), scale
    order = moments.diagonal().argsort(descending=True, stable=True)
    columns = (matrix / scale[:, None]).T[order].contiguous()
    kept, feedback = columns != 0, _feedback(moments[order][:, order])
    for start in range(0, len(columns), BLOCK):
        end = min(start + BLOCK, len(columns))
        errors = torch.empty_like(columns[start:end])
        for column in range(start, end):
            rounded = columns[column].round().clamp_(-LIMIT, LIMIT) * kept[column]
            errors[column - start] = columns[column] - rounded
            columns[column] = rounded
            columns[column + 1 : end].addr_(feedback[column, column + 1 : end], errors[column - start], alpha=-1)
        columns[end:].addmm_(feedback[start:end, end:].T, errors, alpha=-1)
    return columns[order.argsort()].T, scale


def _feedback(moments: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, with a unit diagonal."""
    damped = moments.double().flip(0, 1)
    damped.diagonal().add_(DAMPING * damped.diagonal().mean() + 1e-12)
    lower = torch.linalg.cholesky(damped)
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    upper: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
    return (upper / upper.diagonal()[:, None]).float()
