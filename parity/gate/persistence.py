"""For how many rows the market stays the same, which says how much evidence a number of rows is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Market, Rows
from sparsegate.parity.gate.timeline import Timeline
from sparsegate.parity.trading.decisions import Positions

PAIRS = 4096  # of rows, for each autocorrelation
LAG_GROWTH = 1.1
# Price levels persist all day in any data. A sample is new once this share of its features is.
RENEWED_SHARE = 0.25


def persistence(market: Market, rows: Rows, timeline: Timeline, positions: Positions) -> float:
    """The rows in one independent stretch: twice the half-life of the features or of the decisions, if longer.

    For values that hold for n rows and then change, that is n.
    """
    every = np.arange(len(rows))
    # Symbols that move together persist across each other's rows too.
    orders = [every, timeline.ordered(every)] if timeline.interleaved else [every]
    half_lives = [
        _half_life(values, chosen)
        for order in orders
        for values, chosen in ((market.features, rows[order]), (positions[:, None], order))
    ]
    return max(2.0 * max(half_lives) - 1, 1.0)


def _half_life(values: NDArray[Any], rows: Rows) -> int:
    """The first lag at which the autocorrelation of `RENEWED_SHARE` of the varying columns is below a half."""
    random = np.random.default_rng(0)
    variance = values[rows[random.integers(len(rows), size=PAIRS)]].var(0, dtype=np.float64)
    if not (varying := variance > 0).any():
        return 0
    places, lag = random.random(PAIRS), 1
    while lag < len(rows) // 2:
        first = (places * (len(rows) - lag)).astype(np.int64)
        change = np.square(values[rows[first + lag]] - values[rows[first]], dtype=np.float64).mean(0)
        if np.mean(change[varying] > variance[varying]) >= RENEWED_SHARE:
            break
        lag = max(lag + 1, int(lag * LAG_GROWTH))
    return lag
