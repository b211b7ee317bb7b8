"""Serve any engine one row at a time, by running it on each whole window."""

import numpy as np

from sparsegate.engines.engine import Engine, Floats, non_finite


class WholeWindows:
    """A stream that caches nothing. `reason` says why."""

    def __init__(self, engine: Engine, reason: str) -> None:
        self.reason: str | None = reason
        self._engine = engine
        self._window = engine.options.window
        # Each row is written twice, a window apart, so that the latest window is always one slice.
        self._rows = np.zeros((2 * self._window, engine.row_features), np.float32)
        self._seen = 0

    def push(self, row: Floats) -> Floats | None:
        """The outputs for the window that ends with `row`, or None until the window is full."""
        row = self._engine.checked_row(row)
        if not np.isfinite(row).all():
            raise non_finite(row)
        slot = self._seen % self._window
        self._rows[slot :: self._window] = row
        self._seen += 1
        if self._seen < self._window:
            return None
        sample = self._rows[slot + 1 : slot + 1 + self._window]
        if self._engine.options.features_first:
            sample = sample.T
        outputs: Floats = self._engine(sample.reshape(1, *self._engine.input_shape))[0]
        return outputs

    def prepare(self) -> None:
        """A whole window needs its newest row."""

    def reset(self) -> None:
        self._seen = 0
