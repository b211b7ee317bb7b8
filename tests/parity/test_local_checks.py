from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gate_cases import named, outputs_for, rounded, spoiled, trading, with_limits
from scipy.stats import binom

from sparsegate.parity.data.timeline import local_seconds
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.audit import Audit, FoldAudit
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.local import most_by_chance
from sparsegate.parity.proof import world
from sparsegate.parity.rules import DecisionSettings, GateSettings, Rules

ROWS = 40_000
RNG = np.random.default_rng(0)
MARKET = world.draw_market(ROWS, RNG, symbols=10, days=20)  # three rows in each symbol's first five minutes
DENSE = world.logits(MARKET.features, world.SIGNAL)
GOOD = world.compressed(DENSE, RNG)
EVERY_ROW = np.arange(ROWS)
AUDIT = Audit(MARKET, EVERY_ROW, DENSE, world.RULES)
ANOTHER = np.where(DENSE.argmax(1) == 1, 2, 1)
OPEN, HALF = world.at_the_open(MARKET), RNG.random(ROWS) < 0.5
FAULTS = {
    "one symbol": ((MARKET.symbol == 3) & (RNG.random(ROWS) < 0.12), "of S3"),
    "every open": (OPEN & HALF, "09:30:00 to 09:3"),
    "one symbol's opens": (OPEN & (MARKET.symbol == 7), "of S7"),
    "half an hour of one day": ((abs(MARKET.times - MARKET.times[1100]) < 900 * 10**9) & HALF, "2023-11-20 12:"),
    "the furthest rows": ((np.square(MARKET.features).mean(1) > 4) & HALF, "standard deviations out"),
    "one feature far out": ((abs(MARKET.features).max(1) > 3) & HALF, "the furthest feature"),
}


def failed(judgement):
    return {check.name for check in judgement.checks if check.status == "fail"}


@pytest.mark.parametrize("kind", [Audit, Judge])
def test_a_fault_that_the_averages_hide_fails_and_is_located(kind):
    judge = kind(MARKET, EVERY_ROW, DENSE, world.RULES)
    assert judge.judge(GOOD).status == "pass"
    for name, (rows, where) in FAULTS.items():
        judgement = judge.judge(world.overruled(GOOD, rows, ANOTHER))
        found = named(judgement, checks.LOCAL_AGREEMENT)
        assert (judgement.agreement > 0.96, found.status, where in found.detail) == (True, "fail", True), name


def test_a_fault_is_found_in_a_sample_of_the_rows():
    rows = np.flatnonzero(np.random.default_rng(1).random(ROWS) < 0.2)
    audit = Audit(MARKET, rows, DENSE[rows], world.RULES)
    assert audit.judge(GOOD[rows]).status == "pass"
    assert checks.LOCAL_AGREEMENT in failed(audit.judge(world.overruled(GOOD, OPEN, ANOTHER)[rows]))


@pytest.mark.parametrize("count", [1, 2, 15, 30, 200, 2000])
def test_an_audit_of_few_rows_passes_a_good_engine_and_fails_a_wild_one(count):
    for start in range(0, 20_000, 2000):
        rows = np.arange(start, start + count)
        audit = Audit(MARKET, rows, DENSE[rows], world.RULES)
        assert (audit.judge(GOOD[rows]).status, audit.judge(-9 * DENSE[rows]).status) == ("pass", "fail")


def test_an_audit_fails_a_lost_decision_but_is_never_inconclusive():
    lost = world.overruled(GOOD, DENSE.argmax(1) == 3, np.full(ROWS, 2))
    assert checks.DECISION in failed(AUDIT.judge(lost))
    strict = replace(world.RULES, gate=GateSettings(min_agreement=AUDIT.judge(GOOD).agreement))
    statuses = [kind(MARKET, EVERY_ROW, DENSE, strict).judge(GOOD).status for kind in (Judge, Audit)]
    assert statuses == ["inconclusive", "pass"]


@pytest.mark.parametrize(("length", "status"), [(40, "pass"), (400, "fail")])
def test_one_run_of_errors_is_an_accident_only_while_the_market_could_stay_the_same(length, status):
    dense, run = DENSE.copy(), slice(2000, 2000 + length)
    dense[run] = [0, 0.4, 0.3, -2]
    outputs = dense + 0.001
    outputs[run, 2] += 0.11
    assert Audit(MARKET, EVERY_ROW, dense, world.RULES).judge(outputs).status == status


def test_symbols_that_repeat_each_other_repeat_their_near_ties():
    symbol, row = np.divmod(np.arange(ROWS, dtype=np.int32), 200)
    copies = {name: getattr(MARKET, name)[row] for name in ("times", "bid", "ask", "features")}
    market = replace(MARKET, symbol=symbol, segment=symbol, symbols=("S",) * 200, **copies)
    judgement = Audit(market, EVERY_ROW, DENSE[row], world.RULES).judge(GOOD[row])
    assert (judgement.agreement < 1, judgement.status) == (True, "pass")


@pytest.mark.parametrize("limit", ["min_local_agreement", "min_agreement", "min_stretch_agreement"])
def test_a_looser_limit_on_agreement_eases_the_local_one(limit):
    rules = replace(world.RULES, gate=GateSettings(**{limit: 0.7}))
    outputs = world.overruled(GOOD, FAULTS["one symbol"][0], ANOTHER)
    assert Audit(MARKET, EVERY_ROW, DENSE, rules).judge(outputs).status == "pass"


def test_the_allowance_for_chance_is_never_below_the_binomial_quantile():
    for rows in (30, 300, 3000):
        exact = binom.isf(1e-5, rows, 0.05)
        assert exact <= rows * most_by_chance(0.05, np.log(1e5) / rows) <= 1.25 * exact


def test_agreement_by_time_of_day_follows_the_clocks_through_their_change():
    times = pd.date_range("2024-03-09", "2024-03-12", periods=ROWS, tz="America/New_York").as_unit("ns")
    assert (local_seconds(times.asi8, "America/New_York") == times.tz_localize(None).asi8 // 10**9).all()
    single = world.draw_market(ROWS, np.random.default_rng(0))
    audit = Audit(replace(single, times=times.asi8, zone="America/New_York"), EVERY_ROW, DENSE, world.RULES)
    day = audit.judge(GOOD).time_of_day
    wrong = pd.Series(GOOD.argmax(1) != DENSE.argmax(1)).groupby(times.hour * 60 + times.minute // 5 * 5)
    assert (day.minute, day.rows, day.wrong) == (list(wrong.groups), wrong.size().tolist(), wrong.sum().tolist())


def test_the_near_ties_of_a_model_of_one_feature_are_no_group():
    market = replace(MARKET, features=MARKET.features[:, :1])
    audit = Audit(market, EVERY_ROW, market.features, Rules(DecisionSettings(entry=0.7)))
    judgement = audit.judge(market.features * np.float32(1.06))
    assert (round(judgement.agreement, 2), judgement.status) == (0.98, "pass")


SCORE = DENSE[:, 2]
UNREAD = {
    "a size": 100 + 20 * MARKET.features[:, 0],
    "a tiny one": 1e-6 * MARKET.features[:, 0],
    "a constant": np.full(ROWS, 5, np.float32),
    "a rare flag": (EVERY_ROW % 1000 == 7).astype(np.float32),
    "one with an outlier": np.where(EVERY_ROW == 5, 6e4, MARKET.features[:, 0]),
}


@pytest.mark.parametrize("unread", UNREAD.values(), ids=UNREAD)
def test_an_output_that_the_rule_does_not_read_is_bounded_at_its_own_scale(unread):
    dense = np.column_stack([SCORE, unread]).astype(np.float32)
    audit = Audit(MARKET, EVERY_ROW, dense, Rules(DecisionSettings(entry=1.0, score_output=0)))
    assert audit.judge(dense * np.float32(1.001)).status == "pass"
    for rows, factor in ((slice(None), 2), (MARKET.symbol == 3, -1), ([7], -1000)):
        outputs = dense.copy()
        outputs[rows, 1] *= factor
        judgement = audit.judge(outputs)
        assert (judgement.agreement, checks.LOCAL_OUTPUTS in failed(judgement)) == (1, True)
        assert "output 1" in judgement.reasons[-1]


def test_an_output_that_is_always_zero_must_stay_small():
    dense = np.column_stack([SCORE, 0 * SCORE])
    audit = Audit(MARKET, EVERY_ROW, dense, Rules(DecisionSettings(entry=1.0, score_output=0)))
    statuses = [audit.judge(dense + np.float32([0, value])).status for value in (1e-4, 0.1, 3e38)]
    assert statuses == ["pass", "fail", "fail"]


@pytest.mark.parametrize(("declared", "status"), [("logits", "pass"), (None, "fail")])
def test_only_declared_logits_may_share_a_shift(declared, status):
    audit = Audit(MARKET, EVERY_ROW, DENSE, Rules(DecisionSettings(positions=(-1, 0, 1, 2), outputs=declared)))
    assert (audit.judge(GOOD + 5).status, audit.judge(GOOD * 2).status) == (status, "fail")


def test_a_rare_class_s_probability_is_held_to_the_scale_of_all():
    def probabilities(logits, rare):
        powers = np.exp(logits + np.float32([0, 0, 0, rare]))
        return powers / powers.sum(1, keepdims=True)

    rules = Rules(DecisionSettings(positions=(-1, 0, 1, 2), outputs="probabilities"))
    audit = Audit(MARKET, EVERY_ROW, probabilities(DENSE, -12), rules)
    assert audit.judge(probabilities(GOOD, -11)).status == "pass"
    assert checks.OUTPUT_ERROR in failed(audit.judge(probabilities(DENSE, -12) / 2))


def test_a_fold_is_blocked_by_a_fault_and_not_by_a_want_of_edge_or_of_rows():
    market, positions = trading()
    rules = with_limits(min_deflated_sharpe=0.95, min_rows=9000)
    losing = outputs_for(-positions)
    assert Judge(market, np.arange(len(market)), losing, rules).judge(rounded(losing)).status == "fail"
    fold = FoldAudit(market, np.arange(len(market)), losing, rules)
    judgement = fold.judge(rounded(losing))
    assert (judgement.status, judgement.details.candidate.sharpe < 0) == ("pass", True)
    assert fold.judge(spoiled(-positions, slice(1000, 1200))).status == "fail"
