"""Whether a model trades the wrong way round, as when its classes are listed in reverse."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Indices
from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.errors import BadInput
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import stretches
from sparsegate.parity.trading.book import Book, at_whole_times, in_runs

Doubles = NDArray[np.float64]

FIRST_SAMPLES = 1024
BLOCKS = 32
HORIZONS_IN_A_BLOCK = 4  # so that neighbouring blocks share few moves
BEYOND_CHANCE = 5.0  # standard errors: one in 100,000 under Student's t with 31 degrees of freedom
PLAIN = 2.0
RUN_ROWS = 16  # consecutive rows for a function, which may have a memory
MOST_CLASSES = 16
MOST_FITTED_FEATURES = 256
# Random weights lose or gain a little on any predictive features. Training finds much of what a linear fit does.
TRAINED_SHARE = 0.5


def check_direction(
    market: Market, rows: Rows, dense: Callable[[Rows], Floats], rules: Rules, trained: bool, most_samples: int
) -> list[str]:
    """Refuse a model that loses before costs, far beyond chance, on rows that it was `trained` on. Returns notes."""
    horizon = min(max(rules.horizon, 1), int(np.bincount(market.symbol[rows]).max()) // (BLOCKS * HORIZONS_IN_A_BLOCK))
    rows = rows[rows + horizon < len(market)]
    rows = rows[market.segment[rows] == market.segment[rows + horizon]]
    if not horizon or len(rows) < BLOCKS * HORIZONS_IN_A_BLOCK:
        return []
    count, rule = FIRST_SAMPLES, rules.decision
    while True:
        some = (
            at_whole_times(market, rows, count, BLOCKS)
            if rule.across
            else in_runs(rows, count, RUN_ROWS if rule.function else 1)
        )
        sample = _Sample.of(market, some, dense, rules, rows if rule.ranks else None)
        # By ranks, or a violent open would be nearly all of the evidence and of its error.
        gain = _t_statistic(_ranks(sample.lean), _ranks(sample.moves(horizon)))
        if gain > PLAIN or count >= min(most_samples, len(rows)):
            break
        count = min(4 * count, most_samples)
    # Rare large gains may pay for many small losses, and the next row may pay for the later ones.
    by_size, at_once = (_t_statistic(sample.lean, sample.moves(ahead)) for ahead in (horizon, 1))
    if gain > -BEYOND_CHANCE or by_size > -PLAIN or at_once > PLAIN:
        return []
    loses = f"loses before costs over the next {horizon} rows, by {-gain:.0f} standard errors"
    if sample.follows_labels(horizon):
        return [f"The dense model {loses}, although it follows its labels."]
    key, cure = _suspect(rules)
    if not trained or not sample.is_strong(horizon):
        return [f"The dense model {loses}, on the calibration rows. Check [decision] {key}."]
    raise BadInput(
        f"{market.source}: with this [decision] {key} the dense model {loses}, on its own training rows. {cure}. "
        "If it is the right way round and still loses, show that: name the labels that it was trained on in "
        "[data] label"
    )


@dataclass(frozen=True)
class _Sample:
    """Rows in order of time, whatever their symbol, since symbols move together."""

    market: Market
    rows: Rows
    lean: Doubles
    peers: Rows | None  # a ranking bets on a symbol's move against that of these rows at the same time

    @classmethod
    def of(cls, market: Market, rows: Rows, dense: Callable[[Rows], Floats], rules: Rules, peers: Rows | None) -> Self:
        lean = rules.lean(
            np.nan_to_num(dense(rows), posinf=0, neginf=0), stretches(market, rows)[:], Book(market, rows)
        )
        order = np.argsort(market.times[rows], kind="stable")
        return cls(market, rows[order], _clipped(lean[order]), peers)

    def moves(self, horizon: int) -> Doubles:
        """The mid's, each in its symbol's usual size."""
        market, now = self.market, self.rows if self.peers is None else self.peers
        move = market.bid[now + horizon] + market.ask[now + horizon] - market.bid[now] - market.ask[now]
        move = _clipped(move / np.maximum(_group_means(abs(move), market.symbol[now]), 1e-300))
        if self.peers is None:
            return move
        return (move - _group_means(move, market.times[now]))[now.searchsorted(self.rows)]

    def follows_labels(self, horizon: int) -> bool:
        """Whether it leans to long on the labels that come before a rise, whatever numbers they are given."""
        if self.market.labels is None:
            return False
        known = np.isfinite(self.market.labels[self.rows])
        labels, moves = self.market.labels[self.rows][known], self.moves(horizon)[known]
        if len(labels) < BLOCKS * HORIZONS_IN_A_BLOCK:
            return False
        _, index, count = np.unique(labels, return_inverse=True, return_counts=True)
        if len(count) <= MOST_CLASSES:
            meant = (np.bincount(index, moves) / count)[index]
        else:
            meant = _clipped(labels) * np.sign(_t_statistic(_clipped(labels), moves))
        return min(_t_statistic(meant, moves), _t_statistic(meant, self.lean[known])) > BEYOND_CHANCE

    def is_strong(self, horizon: int) -> bool:
        """Whether its reverse would rival a linear fit of the moves, each half's made on the other half."""
        features, moves = self.market.features[self.rows, :MOST_FITTED_FEATURES].astype(np.float64), self.moves(horizon)
        features = (features - features.mean(0)) / np.maximum(features.std(0), 1e-300)
        halves = slice(len(moves) // 2), slice(len(moves) // 2, None)
        fits = [np.linalg.lstsq(features[half], moves[half] - moves.mean(), rcond=1e-3)[0] for half in halves]
        fitted = np.concatenate([features[half] @ fit for half, fit in zip(halves, fits[::-1], strict=True)])
        return -_correlation(self.lean, moves) > TRAINED_SHARE * _correlation(fitted, moves)


def _suspect(rules: Rules) -> tuple[str, str]:
    """The key that sets the direction, and how to turn it round."""
    if positions := rules.decision.positions:
        reverse = ", ".join(f"{position:g}" for position in reversed(positions))
        return "positions", f"Its classes seem to be in another order: in reverse, they are [{reverse}]"
    if rules.decision.function:
        return "function", "The function's positions seem to have the wrong sign"
    key = "top" if rules.decision.top else "entry"
    return key, "Its score seems to be high before a fall: negate it in forward, or check score_output"


def _group_means(values: Doubles, groups: Indices) -> Doubles:
    _, group, count = np.unique(groups, return_inverse=True, return_counts=True)
    return np.asarray((np.bincount(group, values) / count)[group])


def _ranks(values: Doubles) -> Doubles:
    """Equal values share their mean rank. Importing scipy.stats for this would cost each command half a second."""
    _, index, count = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(count) - count / 2)[index])


def _clipped(values: Doubles) -> Doubles:
    """So that no one jump decides, or hides the rest."""
    return values.clip(values.mean() - 4 * values.std(), values.mean() + 4 * values.std())


def _correlation(first: Doubles, second: Doubles) -> float:
    return float(np.mean((first - first.mean()) * (second - second.mean())) / max(first.std() * second.std(), 1e-300))


def _t_statistic(first: Doubles, second: Doubles) -> float:
    """Of their covariance, which a trend alone does not move. The standard error is between blocks of time."""
    if not np.ptp(first) or not np.ptp(second):
        return 0.0
    blocks = np.array(
        [part.mean() for part in np.array_split((first - first.mean()) * (second - second.mean()), BLOCKS)]
    )
    return float(blocks.mean() * np.sqrt(BLOCKS) / max(blocks.std(ddof=1), 1e-300))
