"""For how many rows the market stays the same, which says how much evidence a number of rows is."""

import numpy as np

from sparsegate.parity.data.arrays import Array, taken
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.data.timeline import Timeline

PAIRS = 4096  # of rows, for each autocorrelation
LAG_GROWTH = 1.1
# Price levels persist all day in any data. A sample is new once this share of its features is.
RENEWED_SHARE = 0.25


def persistence(market: StoredMarket, rows: Array, timeline: Timeline, positions: Array) -> float:
    """The rows in one independent stretch: twice the half-life of the features or of the decisions, if longer.

    For values that hold for n rows and then change, that is n.
    """
    persisting = [taken(market.features, rows), positions]
    if timeline.interleaved:  # symbols that move together persist across each other's rows too
        persisting += [taken(market.features, timeline.ordered(rows)), timeline.ordered(positions)]
    half_lives = map(_half_life, persisting)
    return max(2.0 * max(half_lives) - 1, 1.0)


def _half_life(values: Array) -> int:
    """The first lag at which the autocorrelation of `RENEWED_SHARE` of the varying columns is below a half."""
    random, count = np.random.default_rng(0), len(values)
    variance = values[random.integers(count, size=PAIRS)].reshape(PAIRS, -1).var(0, dtype=np.float64)
    if not (varying := variance > 0).any():
        return 0
    places, lag = random.random(PAIRS), 1
    while lag < count // 2:
        first = (places * (count - lag)).astype(np.int64)
        before, after = values[np.array([first, first + lag])].reshape(2, PAIRS, -1)
        change = np.square(after - before, dtype=np.float64).mean(0)
        if np.mean(change[varying] > variance[varying]) >= RENEWED_SHARE:
            break
        lag = max(lag + 1, int(lag * LAG_GROWTH))
    return lag
