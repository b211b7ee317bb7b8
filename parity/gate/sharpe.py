"""The deflated Sharpe ratio of Bailey and López de Prado (2014), on time bars."""

from collections import defaultdict
from collections.abc import Sequence
from math import e, sqrt

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sparsegate.parity.data.arrays import Array, Derived, run_edges
from sparsegate.parity.data.timeline import Timeline
from sparsegate.parity.gate.results import Deflation
from sparsegate.parity.limits import GateSettings
from sparsegate.parity.records import Trial

BAR_SECONDS = (86400, 3600, 900, 300, 60, 10, 1, 0.1, 0.01, 0.001)
WANTED_BARS = 100
FEWEST_BARS = 30


def expected_maximum(trials: float, variance: float) -> float:
    """The best Sharpe ratio to expect among independent trials that have no skill."""
    if trials <= 1:
        return 0.0
    gamma = np.euler_gamma
    best = (1 - gamma) * special.ndtri(1 - 1 / trials) + gamma * special.ndtri(1 - 1 / (trials * e))
    return sqrt(variance) * max(float(best), 0.0)


def probabilistic_sharpe(sharpe: float, benchmark: float, bars: int, skewness: float, kurtosis: float) -> float:
    """The probability that the true Sharpe ratio is above the benchmark."""
    variance = max(1 - skewness * sharpe + (kurtosis - 1) / 4 * sharpe**2, 1e-12)
    return float(special.ndtr((sharpe - benchmark) * sqrt((bars - 1) / variance)))


def effective_trials(trials: Sequence[Trial]) -> float:
    """ρ + (1 − ρ) M for M trials of mean correlation ρ. Trials on other rows count as independent of them."""
    groups = defaultdict(list)
    for trial in trials:
        if trial.pnl and np.ptp(trial.pnl):
            groups[trial.time_range, len(trial.pnl)].append(trial.pnl)
    repeats = 0.0
    for group in groups.values():
        if (count := len(group)) > 1:
            correlation = (np.corrcoef(group).sum() - count) / (count * (count - 1))
            repeats += max(float(correlation), 0.0) * (count - 1)
    return len(trials) - repeats


class Bars:
    """Equal spans of time. Those without a row, such as the night, are left out."""

    def __init__(self, timeline: Timeline, limits: GateSettings, trials: Sequence[Trial], looks: int) -> None:
        self.timeline = timeline
        for seconds in BAR_SECONDS if limits.bar_seconds is None else (limits.bar_seconds,):
            self.edges = _bar_edges(timeline.times, seconds)
            if len(self.edges) > WANTED_BARS:
                break
        bars = len(self.edges) - 1
        # A file that was gated without a trial, and the research behind the dense model, are trials too.
        others = limits.prior_trials + max(looks - len(trials), 0)
        effective = effective_trials(trials) + others
        seen = [trial.sharpe * sqrt(seconds / trial.bar_seconds) for trial in trials if trial.sharpe is not None]
        # Near copies vary less than luck does, so the variance is never taken below that of a ratio with no skill.
        variance = max(float(np.var(seen, ddof=1)) if len(seen) > 1 else 0.0, 1 / max(bars - 1, 1))
        self.deflation = Deflation(
            bars=bars,
            bar_seconds=seconds,
            trials=len(trials) + others,
            effective_trials=effective,
            benchmark=expected_maximum(effective, variance),
        )

    def ratios(self, pnl: Array) -> tuple[float, float] | tuple[None, None]:
        """The Sharpe ratio for one bar, and its deflated form. Neither exists for too few bars or a constant PnL."""
        bars = self.timeline.sums(pnl, self.edges)
        if len(bars) < FEWEST_BARS or not np.ptp(bars):
            return None, None
        standard = (bars - bars.mean()) / bars.std()
        sharpe = float(bars.mean() / bars.std(ddof=1))
        skewness, kurtosis = float(np.mean(standard**3)), float(np.mean(standard**4))
        return sharpe, probabilistic_sharpe(sharpe, self.deflation.benchmark, len(bars), skewness, kurtosis)


def _bar_edges(times: Array, seconds: float) -> NDArray[np.int64]:
    return run_edges(Derived(lambda part: part // round(seconds * 1e9), times))
