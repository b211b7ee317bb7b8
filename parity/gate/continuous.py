"""Positions that agree within `[decision] tolerance`, put in the terms of the checks on whole decisions."""

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, chunks, computed, largest, thinned, total
from sparsegate.parity.gate.results import PositionErrors
from sparsegate.parity.trading.decisions import Positions

SAMPLED_ROWS = 1 << 17
BANDS = 4  # on each side of flat
OUTLIERS = 0.01  # of the positions that are held, which join the outermost bands


class ContinuousPositions:
    """The dense model's positions in bands of size, each of which counts as one decision."""

    def __init__(self, dense: Array, tolerance: float) -> None:
        self.dense, self.tolerance, self._sample = dense, tolerance, thinned(dense, SAMPLED_ROWS)
        sizes = abs(self._sample)
        self._held = sizes[sizes > tolerance] if (sizes > tolerance).any() else sizes
        self.width = float(f"{max(np.quantile(self._held, 1 - OUTLIERS) / BANDS, 2 * tolerance):.2g}")
        self.decisions = computed(lambda part: self.width * self._band(part), dense)

    def decisions_of(self, candidate: Array) -> Array:
        """The dense model's band where the two agree. Elsewhere it is its own, or else the next one on its side."""

        def decide(dense: Positions, own: Positions) -> Positions:
            wanted, band = self._band(dense), self._band(own)
            band = np.where(band == wanted, wanted + np.sign(own - dense), band)
            return self.width * np.where(abs(own - dense) > self.tolerance, band, wanted)

        return computed(decide, self.dense, candidate)

    def chance_of_differing(self, candidate: Array) -> float:
        """For two rows drawn at random, one from each model. Kappa is measured against it."""
        own = np.sort(thinned(candidate, SAMPLED_ROWS))
        near = own.searchsorted(self._sample + self.tolerance, "right") - own.searchsorted(
            self._sample - self.tolerance
        )
        return 1 - float(near.mean()) / len(own)

    def changes(self, stretch: Array) -> int:
        """Moves across a whole step of the tolerance, however slowly. Jitter about one level is no change."""

        def crossings(parity: int) -> int:
            def on_steps(positions: Positions, number: Positions) -> Positions:
                step = np.round(positions / self.tolerance)
                return np.column_stack([step, number]).compress(step % 2 == parity, 0)

            kept = computed(on_steps, self.dense, stretch)
            moves = (np.diff(kept[chunk.start : chunk.stop + 1], axis=0) for chunk in chunks(len(kept)))
            return sum(int(np.count_nonzero((move[:, 0] != 0) & (move[:, 1] == 0))) for move in moves)

        return max(crossings(0), crossings(1))

    def errors(self, candidate: Array) -> PositionErrors:
        error = Derived(lambda dense, own: abs(own - dense), self.dense, candidate)
        mean, usual = float(total(error)) / len(error), float(self._held.mean())
        return PositionErrors(tolerance=self.tolerance, usual=usual, mean=mean, most=largest(error)[0], band=self.width)

    def _band(self, positions: Positions) -> Positions:
        return np.asarray(np.round(positions / self.width).clip(-BANDS, BANDS) + 0.0)
