"""A market and a model that are cheap enough to draw afresh for each of thousands of runs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

from sparsegate.parity.data.market import Floats, Market
from sparsegate.parity.data.timeline import DAY
from sparsegate.parity.rules import DecisionSettings, Rules

SIGNAL = np.array([0.7, -0.5, 0.5], np.float32)  # how the features foretell the next move
PERSISTENCE = 0.9
TICK = 0.01
OPEN, SESSION = 1_700_040_600, 23_400  # 09:30 UTC, and six and a half hours, in seconds
# The fourth class, a double long position, is a rare decision.
RULES = Rules(DecisionSettings(positions=(-1, 0, 1, 2)))
SCORE_RULES = Rules(DecisionSettings(entry=1.0, exit=0.2, score_output=2))
SLOPES, LEVELS = (-1, 0, 1, 2), (0, 0.4, 0, -2.4)  # of each class's logit in the score


def draw_market(
    rows: int, rng: np.random.Generator, *, symbols: int = 1, days: int = 1, persistence: float = PERSISTENCE
) -> Market:
    """Autocorrelated features, and moves that follow them under heavy-tailed noise.

    The rows are shared equally among the symbols and days. Symbols have a quarter of their variance in common.
    """
    features = _autocorrelated(rows, len(SIGNAL), rng, persistence)
    if symbols > 1:
        common = np.tile(_autocorrelated(rows // symbols, len(SIGNAL), rng, persistence), (symbols, 1))
        features = np.float32(0.75**0.5) * features + np.float32(0.5) * common
    moves = TICK * (0.3 * (features @ SIGNAL) + rng.standard_t(4, rows))
    bid, each_day = 1000 + moves.cumsum() - moves, rows // symbols // days
    day = OPEN * 10**9 + np.arange(each_day) * (SESSION * 10**9 // each_day)
    times = np.tile((day + DAY * 10**9 * np.arange(days)[:, None]).ravel(), symbols)
    segment = np.arange(symbols * days, dtype=np.int32).repeat(each_day)
    names = tuple(f"S{number}" for number in range(symbols))
    quotes = times, bid, bid + TICK
    return Market("a simulation", *quotes, features, ("a", "b", "c"), segment, segment // days, names, simulated=True)


def draw_bars(symbols: int, days: int, rng: np.random.Generator) -> Market:
    """One row a day for each symbol, of which one in fifty is missing."""
    market = draw_market(symbols * days, rng, symbols=symbols)
    market = replace(market, times=np.tile(OPEN + DAY * np.arange(days), symbols) * 10**9)
    market = market.load(np.flatnonzero(rng.random(len(market)) > 0.02))
    return replace(market, segment=market.symbol)


def _autocorrelated(rows: int, columns: int, rng: np.random.Generator, persistence: float) -> Floats:
    values = rng.standard_normal((rows, columns), np.float32)
    for column in values.T:
        column[:] = lfilter([(1 - persistence**2) ** 0.5], [1, -persistence], column)
    return values


def at_the_open(market: Market) -> NDArray[np.bool_]:
    """The rows of each day's first five minutes."""
    first: NDArray[np.bool_] = (market.times // 10**9 - OPEN) % DAY < 300
    return first


def train(rng: np.random.Generator) -> Floats:
    """The weights of a linear score of about unit variance, fitted to a short market of its own."""
    market = draw_market(1000, rng)
    weights = np.linalg.lstsq(market.features[:-1], np.diff(market.bid), rcond=None)[0]
    return np.asarray(weights / np.linalg.norm(weights), np.float32)


def logits(features: Floats, weights: Floats, precision: type[np.floating] = np.float32) -> Floats:
    score = (features.astype(precision, copy=False) * weights.astype(precision)).sum(1, keepdims=True)
    return np.asarray(score * np.array(SLOPES, precision) + np.array(LEVELS, precision), np.float32)


def compressed(dense: Floats, rng: np.random.Generator, noise: float = 0.035) -> Floats:
    """As compression leaves it: a small lasting bias, and an error in the score that persists as the features do.

    It flips near ties in bursts. With the default noise, 98% of the decisions match.
    """
    outputs: Floats = noise * _autocorrelated(len(dense), 1, rng, PERSISTENCE) * np.array(SLOPES, np.float32)
    outputs += dense
    outputs[:, 1] += 0.01
    return outputs


def overruled(outputs: Floats, rows: NDArray[np.bool_], classes: NDArray[np.integer]) -> Floats:
    """On those rows, the outputs change as little as makes those classes win."""
    changed = outputs.copy()
    changed[rows, classes[rows]] = outputs[rows].max(1) + 0.01
    return changed


def one_hot(classes: NDArray[np.integer]) -> Floats:
    return np.eye(4, dtype=np.float32).take(classes, 0)


def runs_of_errors(rows: int, share: float, length: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Runs of `length` rows that start at random, may overlap, and cover each row with probability `share`."""
    places = rows + length - 1
    starts = rng.choice(places, rng.binomial(places, 1 - (1 - share) ** (1 / length)), replace=False)
    wrong = np.zeros(places + length, bool)
    wrong[starts[:, None] + np.arange(length)] = True
    return wrong[length - 1 : places]
