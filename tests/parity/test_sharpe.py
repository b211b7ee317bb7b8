from dataclasses import replace

import numpy as np
import pytest
from gate_cases import judge_of, named, outputs_for, trading, with_limits
from scipy import stats

from sparsegate.parity.gate.checks import SHARPE
from sparsegate.parity.gate.sharpe import effective_trials, expected_maximum, probabilistic_sharpe
from sparsegate.parity.records import Trial

MARKET, POSITIONS = trading()
FREE = replace(MARKET, ask=MARKET.bid)


def trial(pnl, time_range=(0, 1)):
    return Trial("hash", "2:4", time_range, "pass", 1.0, 0.1, 1.0, tuple(pnl))


def judged(market, **limits):
    return judge_of(market, POSITIONS, with_limits(**limits)).judge(outputs_for(POSITIONS))


def test_the_numerical_example_of_bailey_and_lopez_de_prado():
    # 100 trials whose yearly ratios have variance 1/2, and a best of 2.5 over 1,250 days, at 250 days a year.
    benchmark = expected_maximum(100, 0.5 / 250)
    assert round(benchmark, 4) == 0.1132
    assert round(probabilistic_sharpe(2.5 / 250**0.5, benchmark, 1250, skewness=-3, kurtosis=10), 4) == 0.9004


def test_the_expected_maximum_matches_simulation_and_never_falls():
    best = np.random.default_rng(0).normal(0, 2, (4000, 50)).max(1).mean()
    assert expected_maximum(50, 4) == pytest.approx(best, rel=0.02)
    few = [expected_maximum(trials, 1) for trials in np.linspace(1, 3, 50)]
    assert few[0] == 0
    assert few == sorted(few)


def test_near_copies_count_as_one_trial():
    rng = np.random.default_rng(0)
    shared, own = rng.normal(size=5000), rng.normal(size=(9, 5000))
    assert effective_trials([trial(shared)] * 9) == pytest.approx(1)
    assert effective_trials([trial(row) for row in own]) == pytest.approx(9, abs=0.1)
    assert effective_trials([trial(shared + row) for row in own]) == pytest.approx(0.5 + 0.5 * 9, abs=0.2)
    assert effective_trials([trial(shared), trial(shared, (0, 2)), trial([]), trial([0, 0])]) == 4


def test_the_ratio_is_taken_on_time_bars():
    uneven = replace(FREE, times=np.random.default_rng(0).exponential(1e8, len(FREE)).cumsum().astype(np.int64))
    details = judged(uneven, bar_seconds=5, prior_trials=999).details
    bars = np.bincount(uneven.times // (5 * 10**9), POSITIONS * np.diff(uneven.mid, append=uneven.mid[-1]))
    sharpe, benchmark = bars.mean() / bars.std(ddof=1), expected_maximum(1000, 1 / (len(bars) - 1))
    moments = stats.skew(bars), stats.kurtosis(bars, fisher=False)
    assert details.dense.sharpe == pytest.approx(sharpe)
    assert details.deflation.benchmark == pytest.approx(benchmark)
    deflated = probabilistic_sharpe(sharpe, benchmark, len(bars), *moments)
    assert stats.norm.ppf(details.candidate.deflated_sharpe) == pytest.approx(stats.norm.ppf(deflated))


def test_it_blocks_only_when_a_minimum_is_set():
    dear = replace(MARKET, ask=MARKET.bid + 1)
    assert judged(dear).status == "pass"
    assert judged(dear, min_deflated_sharpe=0.95).status == "fail"
    assert judged(FREE, min_deflated_sharpe=0.95).status == "pass"
    too_few_bars = named(judged(FREE, min_deflated_sharpe=0.95, bar_seconds=3600), SHARPE)
    assert (too_few_bars.status, too_few_bars.detail) == ("inconclusive", "it needs 30 bars whose PnL varies")


def test_more_trials_deflate_more():
    thin = replace(MARKET, ask=MARKET.bid + 0.014)
    ratios = [judged(thin, prior_trials=count).details.candidate.deflated_sharpe for count in (0, 10, 1000)]
    assert ratios[0] > ratios[1] > ratios[2]
