"""Calm and volatile regimes, from a hidden Markov model of the quotes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from sparsegate.parity.data.market import Market, Rows
from sparsegate.parity.data.splits import purged

NAMES = ("calm", "volatile")
BAR_ROWS = 100  # a single quote says next to nothing about volatility
HELD_OUT_SHARE = 0.25
_FEWEST_BARS = 20
_STARTS = 5  # expectation-maximization finds only a local optimum


@dataclass(frozen=True)
class Regime:
    training: Rows
    held_out: Rows

    @classmethod
    def cut(cls, market: Market, rows: Rows, purge: int) -> "Regime":
        """The regime's last quarter by time is held out, and `purge` rows of each symbol lie before it."""
        if not len(rows):
            return cls(rows, rows)
        times = market.times[rows]
        edge = np.quantile(times, 1 - HELD_OUT_SHARE, method="lower")
        return cls(rows[times <= edge], purged(market, rows[times > edge], int(edge), purge)[:])


def apart(market: Market, found: dict[str, Rows], purge: int) -> dict[str, Regime]:
    """Each regime, cut. A ticket is judged in the other regime too, so no training row lies near any held-out row."""
    cut = {name: Regime.cut(market, rows, purge) for name, rows in found.items()}
    held_out = np.zeros(len(market), bool)
    held_out[np.concatenate([regime.held_out for regime in cut.values()])] = True
    near = maximum_filter1d(held_out, 2 * purge + 1)
    return {name: Regime(regime.training[~near[regime.training]], regime.held_out) for name, regime in cut.items()}


def regimes(market: Market, rows: Rows) -> dict[str, Rows]:
    """The rows of each regime. Both are empty where the quotes are too few or too still to tell two apart."""
    stretches = np.split(rows, np.flatnonzero(np.diff(market.segment[rows])) + 1)
    chains = [_bars(stretch) for stretch in stretches if len(stretch) >= BAR_ROWS]
    if sum(map(len, chains)) < _FEWEST_BARS:
        return dict.fromkeys(NAMES, rows[:0])
    bars = np.concatenate(chains)
    observed = _observations(market, bars)
    if not observed[:, 0].any():
        return dict.fromkeys(NAMES, rows[:0])
    volatile = _volatile(observed, [len(chain) for chain in chains])
    return dict(zip(NAMES, (bars[~volatile].ravel(), bars[volatile].ravel()), strict=True))


def _bars(stretch: Rows) -> Rows:
    return stretch[: len(stretch) // BAR_ROWS * BAR_ROWS].reshape(-1, BAR_ROWS)


def _observations(market: Market, bars: Rows) -> NDArray[np.float64]:
    """Each bar's realized volatility and mean spread, scaled by symbol so that a regime is not just a symbol."""
    # Roots, where logarithms are usual, because a bar with no move at all is common.
    volatility = np.sqrt(np.sqrt(np.square(np.diff(market.mid[bars])).sum(axis=1)))
    spread = np.sqrt(np.abs(market.ask[bars] - market.bid[bars]).mean(axis=1))
    observed = np.stack([volatility, spread], axis=1)
    symbols = market.symbol[bars[:, 0]]
    for symbol in np.unique(symbols):
        own = observed[symbols == symbol]
        varies = own.std(axis=0) > 1e-6 * own.mean(axis=0)  # a fixed spread still has rounding noise
        observed[symbols == symbol] = (own - own.mean(axis=0)) / np.where(varies, own.std(axis=0), np.inf)
    return observed


def _volatile(observed: NDArray[np.float64], lengths: list[int]) -> NDArray[np.bool_]:
    from hmmlearn.hmm import GaussianHMM

    observed = observed[:, observed.any(axis=0)]
    fits = [GaussianHMM(2, n_iter=100, random_state=seed).fit(observed, lengths) for seed in range(_STARTS)]
    best = max(fits, key=lambda fit: fit.score(observed, lengths))
    return np.asarray(best.predict(observed, lengths) == best.means_[:, 0].argmax())
