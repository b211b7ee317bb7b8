"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight's gradient moments.

Market features and the units above them are strongly correlated, which makes plain Adam crawl.
"""

from typing import Any

import torch
from torch import Tensor, nn

WIDEST = 768  # a wider side costs more to rotate than it gains, and is left to plain Adam
MOMENTUM, SQUARES, MOMENTS = 0.95, 0.99, 0.97
REFRESH, AGEING = 32, 1 / 16  # between eigendecompositions lie so many steps, or that share of all so far
VECTOR_SIZE = 0.05  # stands for the size of a bias or a norm's gain


class Soap(torch.optim.Optimizer):
    """The learning rate is relative to the size of each weight, so one rate suits layers of any scale."""

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        super().__init__(model.parameters(), {"lr": learning_rate})
        self._tracks: dict[Tensor, _Track] = {}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is not None:
                if parameter not in self._tracks:
                    self._tracks[parameter] = _Track(parameter)
                track = self._tracks[parameter]
                direction = track.direction(parameter.grad.reshape(track.momentum.shape))
                parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"] * track.size)


def cost(rows: int, columns: int) -> float:
    """One step's arithmetic. The passes over its memory are worth about 400 operations a weight."""
    return rows * columns * (400 + sum(5 * side for side in (rows, columns) if side <= WIDEST))


class _Track:
    def __init__(self, parameter: Tensor) -> None:
        is_matrix = parameter.dim() > 1
        matrix = parameter.flatten(1) if is_matrix else parameter.reshape(-1, 1)
        self.size = (float(matrix.square().mean().sqrt()) if is_matrix else 0) or VECTOR_SIZE
        self.steps, self.due = 0, 1
        self.momentum, self.squares = torch.zeros_like(matrix), torch.zeros_like(matrix)
        sides = [side for side, size in enumerate(matrix.shape) if is_matrix and 1 < size <= WIDEST]
        self.moments = {side: matrix.new_zeros(matrix.shape[side], matrix.shape[side]) for side in sides}
        self.bases = {side: torch.eye(matrix.shape[side], device=matrix.device) for side in sides}

    def direction(self, gradient: Tensor) -> Tensor:
        self.steps += 1
        if self.steps < REFRESH or self.steps % 2:
            for side, moments in self.moments.items():
                oriented = gradient.T if side else gradient
                moments.addmm_(oriented, oriented.T, beta=MOMENTS)
        if self.steps == self.due:
            self.due += min(2 * self.steps + 1, max(REFRESH, int(AGEING * self.steps)))
            self._refresh()
        for side, basis in self.bases.items():
            gradient = _turn(gradient, side, basis)
        self.momentum.lerp_(gradient, 1 - MOMENTUM)
        self.squares.mul_(SQUARES).addcmul_(gradient, gradient, value=1 - SQUARES)
        unbiased = (1 - SQUARES**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        direction = self.squares.sqrt().add_(1e-12).div_(unbiased).reciprocal_().mul_(self.momentum)
        for side, basis in self.bases.items():
            direction = _turn(direction, side, basis.T)
        return direction

    def _refresh(self) -> None:
        for side, moments in self.moments.items():
            # The ridge keeps the solver from stalling on a matrix of low rank.
            scaled = moments / (moments.diagonal().max() + 1e-30)
            scaled.diagonal().add_(1e-6)
            basis = torch.linalg.eigh(scaled).eigenvectors
            change, self.bases[side] = self.bases[side].T @ basis, basis
            self.momentum, self.squares = _turn(self.momentum, side, change), _turn(self.squares, side, change.square())


def _turn(matrix: Tensor, side: int, basis: Tensor) -> Tensor:
    return matrix @ basis if side else basis.T @ matrix
