"""Bounds from a block bootstrap, widened for clustered errors and for repeated looks at the same rows."""

from dataclasses import dataclass
from functools import cache
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, chunks
from sparsegate.parity.limits import BLOCKS

Values = NDArray[np.float64]

RESAMPLES = 4000
TAIL = 0.01
# Errors count as clustered when they come in bursts at least this long, and in fewer than this many of them.
BURST_ROWS = 4
FEW_BURSTS = 100


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float
    widened: bool = False

    def complement(self, of: float = 1.0) -> "Interval":
        """One less its share of `of`."""
        return Interval(1 - self.estimate / of, 1 - self.high / of, 1 - self.low / of, self.widened)


@cache
def _draws(blocks: int) -> Values:
    """How often each resample takes each block. Every statistic shares these, which pairs them."""
    picks = np.random.default_rng(0).integers(blocks, size=(RESAMPLES, blocks))
    return np.asarray((picks[:, :, None] == np.arange(blocks)).sum(1), np.float64)


def resample(block_sums: NDArray[Any]) -> Values:
    """The total in each resample, so that the cost does not grow with the rows."""
    return _draws(len(block_sums)) @ block_sums.astype(np.float64)


def standard_error(block_sums: Values) -> float:
    return float(resample(block_sums).std())


def percentiles(estimate: float, resampled: Values, below: float = 1.0, above: float = 1.0) -> Interval:
    """The 1st and 99th percentiles, moved `below` and `above` times as far from the estimate."""
    low, high = np.interp(np.array([TAIL, 1 - TAIL]) * (RESAMPLES - 1), np.arange(RESAMPLES), np.sort(resampled))
    low, high = estimate - below * max(estimate - low, 0), estimate + above * max(high - estimate, 0)
    return Interval(estimate, float(low), float(high), max(below, above) > 1)


@dataclass(frozen=True)
class Errors:
    """Rows of one kind of error, counted by block, as seen at the `look`-th look at these rows."""

    counts: Values
    rows: Values
    burst_rows: float
    look: int

    @classmethod
    def of(cls, wrong: Array, counts: Values, rows: Values, look: int) -> "Errors":
        """A burst is as long as the run that a typical error lies in, or as the spread between blocks implies."""
        # Among many files, one will by luck show no burst at all. Assuming longer ones at each look uses the rows up.
        shortest, total = sqrt(look), counts.sum()
        if not total:
            return cls(counts, rows, shortest, look)
        variance = ((counts - total * rows / rows.sum()) ** 2).sum() * BLOCKS / (BLOCKS - 1)
        return cls(counts, rows, float(max(_squared_runs(wrong) / total, variance / total, shortest)), look)

    @property
    def bursts(self) -> float:
        return float(self.counts.sum()) / self.burst_rows

    @property
    def clustered(self) -> bool:
        return self.burst_rows >= BURST_ROWS and self.bursts < FEW_BURSTS

    def widening(self, freedom: float = BLOCKS - 1) -> float:
        """How many times further than the percentiles the bounds lie."""
        from scipy import special  # not at the top, because a plain install reads verdicts without SciPy

        if self.look == 1 and not self.clustered:
            return 1.0
        return self._deviations(freedom) / -float(special.ndtri(TAIL)) * sqrt(BLOCKS / (BLOCKS - 1))

    def rate(self) -> Interval:
        """The share of rows that are wrong. Only the upper bound widens, so a plain failure stays one."""
        from scipy import special

        rows = float(self.rows.sum())
        resampled = resample(self.counts) / resample(self.rows)
        estimate, low, high, widened = percentiles(float(self.counts.sum()) / rows, resampled, above=self.widening())
        if widened:
            # A sample that happens to hold few bursts also shows little spread, so the bootstrap is surest just when
            # it is wrong. An exact Poisson bound on the number of bursts does not have that fault.
            tail, share = special.ndtr(-self._deviations(BLOCKS - 1)), self.burst_rows / rows
            high = max(high, share * float(special.gammainccinv(self.bursts + 1, tail)))
        return Interval(estimate, low, min(high, 1.0), widened)

    def total(self, block_sums: Values, row_spread: float) -> Interval:
        """A sum that these errors cause. `row_spread` is its standard error if the rows were independent."""
        if not self.clustered:
            return percentiles(float(block_sums.sum()), resample(block_sums), self.widening(), self.widening())
        # The spread is known only as well as there are bursts to show it, and a few may cancel out by luck.
        widening = self.widening(freedom=min(max(self.bursts - 1, 2), BLOCKS - 1))
        estimate, low, high, _ = percentiles(float(block_sums.sum()), resample(block_sums), widening, widening)
        with_one_more_burst = row_spread * sqrt(1 + 1 / max(self.bursts, 1))
        least = self._deviations(BLOCKS - 1) * with_one_more_burst
        return Interval(estimate, min(low, estimate - least), max(high, estimate + least), widened=True)

    def _deviations(self, freedom: float) -> float:
        from scipy import special

        # Look k may spend TAIL / k², and all looks together therefore less than 1.65 TAIL.
        return -float(special.stdtrit(freedom, TAIL / self.look**2))


def _squared_runs(wrong: Array) -> float:
    """The sum of the squared lengths of the runs of errors."""
    found, unfinished = 0.0, 0.0
    for chunk in chunks(len(wrong)):
        part = wrong[chunk]
        runs = np.diff(np.flatnonzero(np.diff(part, prepend=False, append=False)))[::2].astype(np.float64)
        if part[0]:
            runs[0] += unfinished
            found -= unfinished**2
        found += float((runs**2).sum())
        unfinished = float(runs[-1]) if part[-1] else 0.0
    return found
