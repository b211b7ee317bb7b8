"""A market and a model that are cheap enough to draw afresh for each of thousands of runs."""

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

from sparsegate.parity.data.market import Floats, Market
from sparsegate.parity.rules import DecisionSettings, Rules

SIGNAL = np.array([0.7, -0.5, 0.5], np.float32)  # how the features foretell the next move
PERSISTENCE = 0.9
TICK = 0.01
# The fourth class, a double long position, is a rare decision.
RULES = Rules(DecisionSettings(positions=(-1, 0, 1, 2)))


def draw_market(rows: int, rng: np.random.Generator) -> Market:
    """Autocorrelated features, and moves that follow them under heavy-tailed noise."""
    features = rng.standard_normal((rows, len(SIGNAL)), np.float32)
    for column in features.T:
        column[:] = lfilter([(1 - PERSISTENCE**2) ** 0.5], [1, -PERSISTENCE], column)
    moves = TICK * (0.3 * (features @ SIGNAL) + rng.standard_t(4, rows))
    bid = 1000 + moves.cumsum() - moves
    times = 1_700_000_000 * 10**9 + np.arange(rows) * 10**8
    zeros = np.zeros(rows, np.int32)
    return Market("a simulated market", times, bid, bid + TICK, features, ("a", "b", "c"), zeros, zeros, simulated=True)


def train(rng: np.random.Generator) -> Floats:
    """The weights of a linear score of about unit variance, fitted to a short market of its own."""
    market = draw_market(1000, rng)
    weights = np.linalg.lstsq(market.features[:-1], np.diff(market.bid), rcond=None)[0]
    return np.asarray(weights / np.linalg.norm(weights), np.float32)


def logits(features: Floats, weights: Floats, precision: type[np.floating] = np.float32) -> Floats:
    score = (features.astype(precision, copy=False) * weights.astype(precision)).sum(1, keepdims=True)
    return np.asarray(score * np.array([-1, 0, 1, 2], precision) + np.array([0, 0.4, 0, -2.4], precision), np.float32)


def one_hot(classes: NDArray[np.integer]) -> Floats:
    return np.eye(4, dtype=np.float32).take(classes, 0)


def runs_of_errors(rows: int, share: float, length: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Runs of `length` rows that start at random, may overlap, and cover each row with probability `share`."""
    places = rows + length - 1
    starts = rng.choice(places, rng.binomial(places, 1 - (1 - share) ** (1 / length)), replace=False)
    wrong = np.zeros(places + length, bool)
    wrong[starts[:, None] + np.arange(length)] = True
    return wrong[length - 1 : places]
