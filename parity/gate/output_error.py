"""How far each served output lies from the dense model's, whether or not the decision rule reads it."""

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, computed, row_maxima, thinned, total
from sparsegate.parity.data.market import Floats
from sparsegate.parity.rules import Rules

FLOAT_TOLERANCE = 1e-4  # as an output error. Sums in another order stay below it, and half precision does not
SCALE_ROWS = 100_000
OUTLIERS = 0.005  # the share of rows at each end that cannot widen an output's scale
LEAST_SPREAD = 0.01  # of an output's size, so that one that hardly varies may still be rounded


class ServedOutputError:
    """An error is a share of the output's standard deviation, or of its distance from its mean where that is more."""

    def __init__(self, dense_outputs: Array, rules: Rules) -> None:
        self.dense = dense_outputs
        classes = dense_outputs.shape[1] > 1 and rules.probabilities(dense_outputs[:1]) is not None
        self._logits = classes and rules.decision.outputs == "logits"
        values = Derived(self._meaning, dense_outputs)
        sample = thinned(values, SCALE_ROWS).astype(np.float64)
        usual = sample.clip(*np.quantile(sample, [OUTLIERS, 1 - OUTLIERS], axis=0))
        spread = usual.std(0)
        if (constant := np.ptp(usual, axis=0) == 0).any():
            mean = total(values) / len(values)
            variance = total(Derived(lambda part: np.square(part - mean), values)) / len(values)
            spread[constant] = np.sqrt(variance[constant])
        # A few rows show little of an output's range, and so its size counts for more.
        spread = np.maximum(spread, max(LEAST_SPREAD, 1 / len(values)) * abs(usual).mean(0))
        if classes:  # they are read against each other, so a rare class's small spread is no measure of it
            spread = np.sqrt(np.square(spread).mean(keepdims=True))
        # An output that is always zero has no size of its own.
        spread[spread == 0] = LEAST_SPREAD * min(spread[spread > 0], default=1.0)

        def scale(part: Floats) -> Floats:
            distance = abs(part - usual.mean(0).astype(np.float32))
            distance = row_maxima(distance)[:, None] if classes else distance
            return np.asarray(np.maximum(distance, spread.astype(np.float32)))

        self._scale = computed(scale, values)

    def of(self, outputs: Array) -> Array:
        """For each row and output."""
        return computed(self._errors, outputs, self.dense, self._scale)

    def _errors(self, outputs: Floats, dense: Floats, scale: Floats) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            errors = self._meaning(outputs - dense)
            np.divide(np.abs(errors, out=errors), scale, out=errors)
        # A verdict must stay finite, whatever was served.
        return np.fmin(errors, 1e9, out=errors)

    def _meaning(self, outputs: Floats) -> Floats:
        """What all logits share changes no probability."""
        return outputs - outputs.mean(1, keepdims=True) if self._logits else outputs
