from dataclasses import replace

import numpy as np
import pytest
from gate_cases import (
    THREE_WAY,
    judge_of,
    market_of,
    named,
    outputs_for,
    rounded,
    scattered,
    spoiled,
    trading,
    with_limits,
)
from scipy.stats import bootstrap
from sklearn.metrics import cohen_kappa_score, confusion_matrix

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.bounds import Interval
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.proof import world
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
    assert {name: named(judgement, name).estimate for name in expected} == pytest.approx(expected)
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
    outputs = rounded(outputs_for(POSITIONS))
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
    assert judge_of(MARKET, POSITIONS, looks=1000).judge(spoiled(POSITIONS, [])).status == "inconclusive"


@pytest.mark.parametrize("looks", [1, 500])
def test_widening_never_hides_a_plain_failure(looks):
    judgement = judge_of(MARKET, POSITIONS, looks=looks).judge(spoiled(POSITIONS, slice(None)))
    assert [check.status for check in judgement.checks[:2]] == ["fail", "fail"]


def test_too_little_evidence_is_inconclusive():
    short, positions = trading(2999)
    judgement = judge_of(short, positions).judge(spoiled(positions, []))
    assert judgement.status == "inconclusive"
    assert judgement.reasons == ["Gate rows: 2,999 misses the limit of ≥ 3,000 by 1."]
    idle = judge_of(MARKET, 0 * POSITIONS).judge(spoiled(0 * POSITIONS, []))
    assert [(c.name, c.status) for c in idle.checks if c.status != "pass"] == [(checks.CHANGES, "inconclusive")]


@pytest.mark.parametrize("rows", [1, 2, 29, 30, 119])
def test_the_fewest_rows_are_judged(rows):
    market, positions = trading(rows)
    assert judge_of(market, positions).judge(spoiled(positions, [])).status == "inconclusive"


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
    with pytest.raises(BadInput, match="no rows"):
        Judge(MARKET, np.arange(0), outputs_for([]), THREE_WAY)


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


def test_no_edge_and_no_sharpe_ratio_on_rows_that_may_have_trained_the_model():
    free, outputs = replace(MARKET, ask=MARKET.bid), outputs_for(POSITIONS)
    rules = with_limits(min_deflated_sharpe=0.0)
    assert judge_of(free, POSITIONS, rules).judge(outputs).status == "pass"
    judgement = judge_of(free, POSITIONS, rules, unseen=False).judge(outputs)
    assert (judgement.status, "trained_until" in judgement.reasons[0]) == ("inconclusive", True)
    assert judgement.details.edge.startswith("No edge is claimed")
    models = judgement.details.dense, judgement.details.candidate
    assert {ratio for model in models for ratio in (model.sharpe, model.deflated_sharpe)} == {None}


@pytest.mark.parametrize(("rows", "looks"), [(1, 1), (40, 1), (400, 2), (6000, 1000)])
def test_an_exact_copy_passes_on_any_rows_though_a_tie_flips(rows, looks):
    market, _ = trading(rows)
    dense = world.logits(market.features, world.SIGNAL)
    dense[0] = [1, 1, 0, 0]
    copy = np.nextafter(dense, np.float32([-9, 9, 9, 9]))
    judgement = Judge(market, np.arange(rows), dense, world.RULES, looks=looks).judge(copy)
    assert (judgement.status, judgement.exact) == ("pass", True)
    assert judgement.agreement == pytest.approx(1 - 1 / rows)


def test_half_precision_is_not_exact_and_nor_are_decisions_that_rest_on_rounding():
    market, _ = trading(400)
    dense = world.logits(market.features, world.SIGNAL)
    half = Judge(market, np.arange(400), dense, world.RULES).judge(dense.astype(np.float16))
    assert (half.status, half.exact) == ("inconclusive", False)
    tied = np.ones((ROWS, 3), np.float32)
    assert Judge(MARKET, np.arange(ROWS), tied, THREE_WAY).judge(tied + np.float32([0, 0, 2e-7])).status == "fail"


@pytest.mark.parametrize("lasting", ["features", "decisions", "symbols"])
def test_evidence_is_counted_in_the_stretches_for_which_the_data_lasts(lasting):
    held = np.arange(ROWS) // 100 * 100
    market, positions = replace(MARKET, features=MARKET.features[held]), POSITIONS
    if lasting == "decisions":
        market, positions = MARKET, np.random.default_rng(0).integers(-1, 2, ROWS)[held]
    if lasting == "symbols":  # a hundred copies of one
        symbol, row = np.divmod(np.arange(ROWS, dtype=np.int32), 60)
        copies = {"times": MARKET.times[row], "features": MARKET.features[100 * row], "symbols": ("A",) * 100}
        market = replace(MARKET, symbol=symbol, segment=symbol, **copies)
    limits = {"min_position_changes": 0}
    judgement = judge_of(market, positions, with_limits(**limits)).judge(spoiled(positions, []))
    assert [(c.name, c.status) for c in judgement.checks if c.shortfall] == [(checks.STRETCHES, "inconclusive")]
    assert named(judgement, checks.STRETCHES).estimate == pytest.approx(60, rel=0.25)
    for eased in ({"min_stretches": 40}, {"min_rows": 800}):
        assert (
            judge_of(market, positions, with_limits(**limits, **eased)).judge(spoiled(positions, [])).status == "pass"
        )


def test_profit_is_bounded_only_where_there_is_some():
    outputs = spoiled(POSITIONS, scattered(ROWS, 0.01))
    judgement = JUDGE.judge(outputs)
    kept = judgement.details.candidate.net / judgement.details.dense.net
    assert (named(judgement, checks.PROFIT).estimate, named(judgement, checks.PROFIT).limit) == pytest.approx(
        (kept, 0.9)
    )
    dear, in_currency = replace(MARKET, ask=MARKET.bid + 1), with_limits(pnl_margin=5)
    for judge in (judge_of(dear, POSITIONS), judge_of(MARKET, POSITIONS, in_currency)):
        assert checks.PROFIT not in {check.name for check in judge.judge(outputs).checks}


@pytest.mark.parametrize("position", [-1, 1])
def test_a_stub_quote_does_not_set_the_margins(position):
    entry, ask = np.flatnonzero((POSITIONS[:-1] == 0) & (POSITIONS[1:] == position))[100] + 1, MARKET.ask.copy()
    ask[entry] = 199_999.99
    outputs = spoiled(POSITIONS, [])
    usual, stubbed = JUDGE.judge(outputs), judge_of(replace(MARKET, ask=ask), POSITIONS).judge(outputs)
    assert abs(stubbed.details.dense.gross) > 1000 * abs(usual.details.dense.gross)
    for name in (checks.GROSS, checks.NET, checks.PROFIT):
        assert named(stubbed, name).limit == pytest.approx(named(usual, name).limit, rel=0.1)


def test_the_margin_on_a_slight_profit_is_a_fifth_of_it_and_not_its_standard_error():
    thin, outputs = replace(MARKET, ask=MARKET.bid + 0.013), spoiled(POSITIONS, [])
    judgement = judge_of(thin, POSITIONS).judge(outputs)
    assert named(judgement, checks.NET).limit == pytest.approx(judgement.details.dense.net / 5)
    eased = judge_of(thin, POSITIONS, with_limits(min_profit_kept=0)).judge(outputs)
    assert named(eased, checks.NET).limit > 1.2 * named(judgement, checks.NET).limit


def test_drawdown_turnover_and_nights_are_those_of_the_whole_book():
    # Two symbols on the same three days. Their losses on the second day partly cancel.
    symbol, days = np.int32([0, 0, 0, 1, 1, 1]), np.tile(np.arange(3), 2) * 86_400 * 10**9
    market = market_of([10, 12, 7, 20, 21, 24], 0, times=days, symbol=symbol, segment=symbol, symbols=("A", "B"))
    details = judge_of(market, [1, 1, 0, 1, 1, 0]).judge(outputs_for([0, -1, 0, 0, 0, 0])).details
    assert (details.dense.drawdown, details.dense.turnover, details.dense.overnight) == (2, 4, 4)
    assert (details.candidate.drawdown, details.candidate.turnover, details.candidate.overnight) == (0, 2, 1)
