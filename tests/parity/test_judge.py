from dataclasses import replace

import numpy as np
import pytest
from gate_cases import judge_of, market_of, named, outputs_for, scattered, spoiled, trading, with_limits
from scipy.stats import bootstrap
from sklearn.metrics import cohen_kappa_score, confusion_matrix

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.bounds import Interval
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.rules import DecisionSettings, Rules

MARKET, POSITIONS = trading()
ROWS = len(MARKET)
JUDGE = judge_of(MARKET, POSITIONS)


def test_kappa_matches_the_published_worked_example():
    # Two graders of 100 essays: theprimecalculator.com/education/inter-rater-reliability
    first, second = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [40, 10, 20, 30], axis=1)
    judgement = judge_of(market_of(np.full(100, 10)), first).judge(outputs_for(second))
    assert judgement.agreement == pytest.approx(0.7)
    assert named(judgement, checks.KAPPA).estimate == pytest.approx(0.4)


@pytest.mark.parametrize("seed", range(4))
def test_estimates_match_direct_calculation(seed):
    rng = np.random.default_rng(seed)
    other = np.where(scattered(ROWS, 0.1, seed), rng.integers(-1, 2, ROWS), POSITIONS)
    judgement, same = JUDGE.judge(outputs_for(other)), other == POSITIONS
    change = abs(np.diff(other, prepend=0)) - abs(np.diff(POSITIONS, prepend=0))
    gross = (other - POSITIONS)[:-1] @ np.diff(MARKET.mid)
    expected = {
        checks.AGREEMENT: same.mean(),
        checks.KAPPA: cohen_kappa_score(POSITIONS, other),
        checks.REVERSALS: (other * POSITIONS < 0).mean(),
        checks.GROSS: gross,
        checks.NET: gross - change @ (MARKET.ask - MARKET.bid) / 2,
        checks.STRETCH: np.convolve(same, np.ones(300) / 300, "valid").min(),
        checks.DECISION: min(same[position == POSITIONS].mean() for position in (-1, 0, 1)),
        checks.OUTPUTS: 0,
        checks.ROWS: ROWS,
        checks.CHANGES: np.count_nonzero(np.diff(POSITIONS)),
    }
    assert {check.name: check.estimate for check in judgement.checks} == pytest.approx(expected)
    details = judgement.details
    assert details.confusion == confusion_matrix(POSITIONS, other).tolist()
    assert [period.agreement for period in details.periods] == pytest.approx(same.reshape(10, -1).mean(1))
    assert sum(period.pnl for period in details.periods) == pytest.approx(details.candidate.net)
    net = named(judgement, checks.NET)
    assert (details.series.delta_low[-1], details.series.delta_high[-1]) == pytest.approx((net.low, net.high), abs=1e-4)


def test_a_first_look_has_the_percentiles_of_scipy_s_bootstrap():
    wrong = scattered(ROWS, 0.04)
    outputs = spoiled(POSITIONS, wrong)
    judgement, move = JUDGE.judge(outputs), np.diff(MARKET.mid, append=MARKET.mid[-1])
    for name, rows in ((checks.AGREEMENT, ~wrong / ROWS), (checks.GROSS, (outputs.argmax(1) - 1 - POSITIONS) * move)):
        reference = bootstrap([rows.reshape(30, -1).sum(1)], np.sum, confidence_level=0.98, method="percentile", rng=1)
        found = named(judgement, name)
        assert not found.widened
        assert (found.low, found.high) == pytest.approx(reference.confidence_interval, abs=reference.standard_error / 5)


def test_the_pnl_margin_is_the_larger_of_a_standard_error_and_a_tenth():
    dense = (POSITIONS * np.diff(MARKET.mid, append=MARKET.mid[-1])).reshape(30, -1).sum(1)
    outputs = outputs_for(POSITIONS)
    assert named(JUDGE.judge(outputs), checks.GROSS).limit == pytest.approx(dense.sum() / 10)
    no_share = judge_of(MARKET, POSITIONS, with_limits(pnl_share=0)).judge(outputs)
    assert named(no_share, checks.GROSS).limit == pytest.approx(dense.std() * 30**0.5, rel=0.05)
    in_currency = judge_of(MARKET, POSITIONS, with_limits(pnl_margin=0.25)).judge(outputs)
    assert (named(in_currency, checks.NET).limit, in_currency.status) == (0.25, "pass")


@pytest.mark.parametrize(
    ("side", "low", "high", "status"),
    [
        ("at least", 1, 3, "pass"),
        ("at least", 0.9, 3, "inconclusive"),
        ("at least", 0, 0.9, "fail"),
        ("at most", 0, 1, "pass"),
        ("at most", 0, 1.1, "inconclusive"),
        ("at most", 1.1, 2, "fail"),
        ("within", -1, 1, "pass"),
        ("within", -5, 5, "inconclusive"),
        ("within", -1.1, 0, "inconclusive"),
        ("within", -3, -1.1, "fail"),
        ("within", 1.1, 3, "fail"),
    ],
)
def test_only_a_whole_interval_concludes(side, low, high, status):
    found = checks.check("x", "", "number", Interval((low + high) / 2, low, high), side, 1)
    assert (found.status, bool(found.shortfall)) == (status, status != "pass")


def test_earning_more_than_the_dense_model_fails_too():
    dear = replace(MARKET, ask=MARKET.bid + 1)
    found = named(judge_of(dear, POSITIONS).judge(outputs_for(0 * POSITIONS)), checks.NET)
    assert (found.status, found.estimate > 0) == ("fail", True)


def test_the_same_errors_in_a_few_bursts_get_wider_bounds():
    evenly, in_bursts = np.arange(ROWS) % 50 == 0, np.arange(ROWS) % 1500 < 30
    first, second = (named(JUDGE.judge(spoiled(POSITIONS, wrong)), checks.AGREEMENT) for wrong in (evenly, in_bursts))
    assert first.estimate == second.estimate
    assert (first.widened, first.status, second.widened, second.status) == (False, "pass", True, "inconclusive")


def test_each_look_is_harder_until_the_rows_are_used_up():
    outputs = spoiled(POSITIONS, scattered(ROWS, 0.01))
    judgements = [judge_of(MARKET, POSITIONS, looks=looks).judge(outputs) for looks in (1, 2, 3, 10, 100)]
    for name in (checks.AGREEMENT, checks.KAPPA, checks.REVERSALS, checks.GROSS, checks.NET):
        room = [check.room(check.bound) for check in (named(judgement, name) for judgement in judgements)]
        assert (np.diff(room) < 0).all()
    assert judgements[2].status == "pass"
    assert judge_of(MARKET, POSITIONS, looks=1000).judge(outputs_for(POSITIONS)).status == "inconclusive"


@pytest.mark.parametrize("looks", [1, 500])
def test_widening_never_hides_a_plain_failure(looks):
    judgement = judge_of(MARKET, POSITIONS, looks=looks).judge(spoiled(POSITIONS, slice(None)))
    assert [check.status for check in judgement.checks[:2]] == ["fail", "fail"]


def test_too_little_evidence_is_inconclusive():
    short, positions = trading(2999)
    judgement = judge_of(short, positions).judge(outputs_for(positions))
    assert judgement.status == "inconclusive"
    assert judgement.reasons == ["Gate rows: 2,999 misses the limit of ≥ 3,000 by 1."]
    idle = judge_of(MARKET, 0 * POSITIONS).judge(outputs_for(0 * POSITIONS))
    assert [(c.name, c.status) for c in idle.checks if c.status != "pass"] == [(checks.CHANGES, "inconclusive")]


@pytest.mark.parametrize("rows", [30, 31, 119])
def test_the_fewest_rows_are_judged(rows):
    market, positions = trading(rows)
    assert judge_of(market, positions).judge(spoiled(positions, [3])).status == "inconclusive"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda good: np.where(np.arange(ROWS)[:, None] == 77, np.nan, good),
        lambda good: np.where(good > 0, np.inf, good),
        lambda good: good[1:],
        lambda good: good[:, :2],
        lambda good: good[:, 0],
        lambda good: good.astype(str),
        lambda good: None,
    ],
)
def test_unusable_outputs_fail(spoil):
    judgement = JUDGE.judge(spoil(outputs_for(POSITIONS)))
    assert (judgement.status, judgement.checks[0].name) == ("fail", checks.OUTPUTS)
    assert "outputs" in judgement.reasons[0]


def test_faults_of_the_dense_model_or_the_data_are_bad_input():
    with pytest.raises(BadInput, match="dense model's own outputs are not finite on 6,000"):
        Judge(MARKET, np.arange(ROWS), np.full((ROWS, 1), np.nan, np.float32), Rules(DecisionSettings(entry=1)))
    with pytest.raises(BadInput, match="29 rows are too few"):
        judge_of(*trading(29))


def test_one_symbol_cannot_hide_among_the_others():
    symbol = (np.arange(ROWS) // 600).astype(np.int32)
    times = np.tile(MARKET.times[:600], 10)
    market = replace(MARKET, times=times, symbol=symbol, segment=symbol, symbols=tuple("ABCDEFGHIJ"))
    judgement = judge_of(market, POSITIONS).judge(spoiled(POSITIONS, slice(600, 1200, 5)))
    assert named(judgement, checks.STRETCH).status == "fail"
    assert [(part.name, part.agreement) for part in judgement.details.symbols[:3]] == [("A", 1), ("B", 0.8), ("C", 1)]
    assert [part.agreement for part in judgement.details.periods] == pytest.approx([0.98] * 10)


@pytest.mark.parametrize(
    ("share_paid", "statement"),
    [(0.0, "has an edge after costs"), (0.99, "no edge after costs that luck"), (2.0, "has no edge after costs")],
)
def test_the_dense_model_s_edge_is_stated(share_paid, statement):
    spread = share_paid * 2 * (POSITIONS[:-1] @ np.diff(MARKET.mid)) / abs(np.diff(POSITIONS, prepend=0)).sum()
    judgement = judge_of(replace(MARKET, ask=MARKET.bid + spread), POSITIONS).judge(outputs_for(POSITIONS))
    assert statement in judgement.details.edge
    assert judgement.status == "pass"
