"""The weighted mean and covariance of rows that arrive in batches."""

import torch
from torch import Tensor

BLOCK = 512


class Covariance:
    """Of every column with the `leading` ones, or with all. Of rows wider than `widest`, only the diagonal is kept."""

    def __init__(self, leading: int | None = None, widest: float = torch.inf) -> None:
        self.total, self._leading, self._widest = 0.0, leading, widest

    def add(self, rows: Tensor, weights: Tensor | None = None) -> None:
        width, weights = rows.shape[1], rows.new_ones(len(rows)) if weights is None else weights
        if not self.total:
            # Sums are taken about the first rows' mean, or a price's variance would drown in its square.
            self._origin, self._sum = rows.mean(dim=0), rows.new_zeros(width)
            self._squares = rows.new_zeros((width, self._leading or width) if width <= self._widest else (width,))
        rows = rows - self._origin
        self.total += float(weights.sum())
        self._sum += weights @ rows
        rows *= weights.sqrt()[:, None]
        if self._squares.dim() == 1:
            self._squares += rows.square().sum(dim=0)
        else:
            for start in range(0, self._squares.shape[1], BLOCK):  # the lower triangle is enough
                block = self._squares[start:, start : start + BLOCK]
                block.addmm_(rows[:, start:].T, rows[:, start : start + block.shape[1]])

    @property
    def mean(self) -> Tensor:
        return self._origin + self._sum / self.total

    def matrix(self, centred: bool = True) -> Tensor:
        """A vector stands for a diagonal matrix."""
        shift, mean = self._sum / self.total, self.mean * (not centred)
        if self._squares.dim() == 1:
            return (self._squares / self.total - shift.square()).clamp(min=0) + mean.square()
        squares, leading = self._squares.tril(), self._squares.shape[1]
        squares[:leading] += squares[:leading].tril(-1).T
        return squares / self.total - shift.outer(shift[:leading]) + mean.outer(mean[:leading])
