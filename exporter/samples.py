"""Market rows as the dense model takes them: with its categories known, and with its state beside each row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparsegate.exporter.config import Config
from sparsegate.exporter.models.inputs import inputs_of
from sparsegate.parity.data.arrays import chunk_rows, chunks
from sparsegate.parity.data.market import Floats, Market, Rows, Samples, StoredMarket
from sparsegate.parity.data.read import samples_of
from sparsegate.parity.data.timeline import clock
from sparsegate.parity.errors import BadInput

PROBED_SAMPLES = 128
LARGEST_INTEGER = 2**24  # beyond it, float32 skips whole numbers
LARGEST_CATEGORY = 2**16


def model_samples(config: Config, market: Market, rows: Rows) -> Samples:
    if not (config.model.inputs or market.state):
        return samples_of(market, rows, config.data, config.model.input_shape)
    window, width = config.data.window, len(market.feature_names)
    return Samples(market, rows, window, (window, width) if window > 1 else (width,))


def integer_columns(config: Config, market: StoredMarket) -> list[int]:
    """Those that `[model] inputs` gives the model as integers, which they must be."""
    inputs, width = inputs_of(config.model, market.feature_names, config.data.window), len(market.feature_names)
    columns = sorted({column for own in inputs if own.integer for column in own.columns if column < width})
    for chunk in chunks(len(market), chunk_rows(width)) if columns else ():
        values = market.features[chunk][:, columns]
        for row, place in np.argwhere((values != values.round()) | (abs(values) >= LARGEST_INTEGER))[:1]:
            name, when = market.feature_names[columns[place]], clock(int(market.times[chunk][row]))
            raise BadInput(
                f"{market.source}: [model] inputs takes '{name}' as an integer, and it is "
                f"{values[row, place]} at {when} UTC. It must be whole and below 2^24"
            )
    return columns


def with_categories(config: Config, samples: Samples, dense: Callable[[Floats], Floats], named: list[int]) -> Market:
    """A category is `named`, the previous position, or a whole number whose fraction the model drops."""
    market, window = samples.market, samples.window
    features, found = len(market.feature_names) - market.state, set(named)
    rows = np.unique(samples.rows[np.linspace(0, len(samples) - 1, PROBED_SAMPLES).astype(np.int64)])
    few, rows = market.load_windows(rows, window)
    values = few.features[:, :features]
    whole = ((values == values.round()) & (abs(values) < LARGEST_CATEGORY)).all(0)
    if whole.any():
        expected = dense(replace(samples, market=few, rows=rows)[:])
        for column in set(np.flatnonzero(whole).tolist()) - found:
            # `x.long()` drops a fraction away from zero, and `(x + 2).long()` one above the number.
            for fraction in (np.copysign(0.25, values[:, column]), 0.25):
                moved = few.features.copy()
                moved[:, column] += fraction
                if np.array_equal(dense(replace(samples, market=replace(few, features=moved), rows=rows)[:]), expected):
                    found.add(column)
                    break
    for column in sorted(found):
        _try_extremes(samples, dense, column)
    return replace(market, categories=(*sorted(found), *[features] * config.model.takes_position))


def _try_extremes(samples: Samples, dense: Callable[[Floats], Floats], column: int) -> None:
    """A rare category that an embedding lacks would otherwise show only after minutes of work."""
    market = samples.market
    values = market.features[samples.rows, column]
    for place in (values.argmin(), values.argmax()):
        try:
            dense(samples[np.array([place])])
        except BadInput as error:
            name, when = market.feature_names[column], clock(int(market.times[samples.rows[place]]))
            raise BadInput(f"{market.source}: '{name}' is {values[place]:g} at {when} UTC. {error}") from error
