"""Serve a model with a state one row at a time, on any engine."""

import numpy as np

from sparsegate.engines.engine import Engine, Floats


class CarriedState:
    """A stream that feeds the end of each answer back as the end of the next sample."""

    reason: str | None = None

    def __init__(self, engine: Engine) -> None:
        self._engine, self._sample = engine, np.zeros((1, *engine.input_shape), np.float32)

    def push(self, row: Floats) -> Floats:
        """A row that is refused leaves the state as it was."""
        features, outputs = self._engine.stream_features, self._engine.stream_outputs
        self._sample[0, :features] = self._engine.checked_row(row)
        answer: Floats = self._engine(self._sample)[0]
        self._sample[0, features:] = answer[outputs:]
        return answer[:outputs]

    def prepare(self) -> None:
        """Nothing is computed before its row."""

    def reset(self) -> None:
        self._sample[:] = 0
