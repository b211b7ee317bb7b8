"""Intervals over seeds."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy import stats

CONFIDENCE = 0.95


class SeedInterval(BaseModel):
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "SeedInterval":
        """Student's t interval for the mean. A bootstrap of five values would be far too narrow."""
        mean = float(np.mean(values))
        half = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * stats.sem(values))
        return cls(mean=mean, low=mean - half, high=mean + half)

    @classmethod
    def paired(cls, first: Sequence[float], second: Sequence[float]) -> "SeedInterval":
        """For `first - second`, where the values at each index share a seed."""
        return cls.of([a - b for a, b in zip(first, second, strict=True)])

    @property
    def sign(self) -> int:
        """1 or -1 when the interval lies wholly on that side of zero, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"
