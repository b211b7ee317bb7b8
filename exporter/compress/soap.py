"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight's gradient moments.

Market features and the units above them are strongly correlated, which makes plain Adam crawl.
"""

from typing import Any

import torch
from torch import Tensor, nn

WIDEST = 768  # a wider side costs more to rotate than it gains, so only its leading directions are set apart
LEADING = 32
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
                direction = track.direction(parameter.grad.reshape(track.shape))
                parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"] * track.size)


def cost(rows: int, columns: int) -> float:
    """One step's arithmetic. The passes over its memory are worth about 400 operations a weight."""
    return rows * columns * (400 + sum(5 * side if side <= WIDEST else 10 * LEADING for side in (rows, columns)))


class _Whole:
    """The eigenbasis of one side of a matrix."""

    def __init__(self, axis: int, width: int, device: torch.device) -> None:
        self.axis, self.width = axis, width
        self.moments, self.basis = torch.zeros(width, width, device=device), torch.eye(width, device=device)

    def observe(self, gradient: Tensor) -> None:
        oriented = gradient.T if self.axis else gradient
        self.moments.addmm_(oriented, oriented.T, beta=MOMENTS)

    def refresh(self, momentum: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        # The ridge keeps the solver from stalling on a matrix of low rank.
        scaled = self.moments / (self.moments.diagonal().max() + 1e-30)
        scaled.diagonal().add_(1e-6)
        basis = torch.linalg.eigh(scaled).eigenvectors
        change, self.basis = self.basis.T @ basis, basis
        return _turn(momentum, self.axis, change), _turn(squares, self.axis, change.square())

    def into(self, matrix: Tensor) -> Tensor:
        return _turn(matrix, self.axis, self.basis)

    def back(self, matrix: Tensor) -> Tensor:
        return _turn(matrix, self.axis, self.basis.T)


class _Leading:
    """A side's leading eigenvectors, found by subspace iteration, and then the rest of it unrotated.

    Left in, they would set the sign of nearly every gradient, and Adam would move all weights along them at once.
    """

    def __init__(self, axis: int, width: int, device: torch.device) -> None:
        self.axis, self.width = axis, LEADING + width
        self.sketch, self.basis = torch.zeros(width, LEADING, device=device), torch.eye(width, LEADING, device=device)

    def observe(self, gradient: Tensor) -> None:
        oriented = gradient.T if self.axis else gradient
        self.sketch.addmm_(oriented, oriented.T @ self.basis, beta=MOMENTS)

    def refresh(self, momentum: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        basis, triangle = torch.linalg.qr(self.sketch / (self.sketch.abs().max() + 1e-30) + 1e-6 * self.basis)
        momentum, self.basis = self.back(momentum), basis.where(triangle.diagonal() >= 0, -basis)
        return self.into(momentum), squares

    def into(self, matrix: Tensor) -> Tensor:
        along = _turn(matrix, self.axis, self.basis)
        return torch.cat([along, matrix.addmm(*self._factors(along), alpha=-1)], self.axis)

    def back(self, matrix: Tensor) -> Tensor:
        along, rest = matrix.tensor_split([LEADING], self.axis)
        return rest.addmm(*self._factors(along - _turn(rest, self.axis, self.basis)))

    def _factors(self, along: Tensor) -> tuple[Tensor, Tensor]:
        return (along, self.basis.T) if self.axis else (self.basis, along)


class _Track:
    def __init__(self, parameter: Tensor) -> None:
        is_matrix = parameter.dim() > 1
        self.shape = parameter.flatten(1).shape if is_matrix else (parameter.numel(), 1)
        self.size = (float(parameter.square().mean().sqrt()) if is_matrix else 0) or VECTOR_SIZE
        self.steps, self.due = 0, 1
        self.sides = [
            (_Whole if width <= WIDEST else _Leading)(axis, width, parameter.device)
            for axis, width in enumerate(self.shape)
            if is_matrix and width > 1
        ]
        turned = list((dict(enumerate(self.shape)) | {side.axis: side.width for side in self.sides}).values())
        self.momentum, self.squares = parameter.new_zeros(turned), parameter.new_zeros(turned)

    def direction(self, gradient: Tensor) -> Tensor:
        self.steps += 1
        if self.steps < REFRESH or self.steps % 2:
            for side in self.sides:
                side.observe(gradient)
        if self.steps == self.due:
            self.due += min(2 * self.steps + 1, max(REFRESH, int(AGEING * self.steps)))
            for side in self.sides:
                self.momentum, self.squares = side.refresh(self.momentum, self.squares)
        for side in self.sides:
            gradient = side.into(gradient)
        self.momentum.lerp_(gradient, 1 - MOMENTUM)
        self.squares.mul_(SQUARES).addcmul_(gradient, gradient, value=1 - SQUARES)
        unbiased = (1 - SQUARES**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        direction = self.squares.sqrt().add_(1e-12).div_(unbiased).reciprocal_().mul_(self.momentum)
        for side in self.sides:
            direction = side.back(direction)
        return direction


def _turn(matrix: Tensor, axis: int, basis: Tensor) -> Tensor:
    return matrix @ basis if axis else basis.T @ matrix
