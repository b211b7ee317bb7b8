"""Rules that read the book, take continuous positions, or rank symbols, against references in pandas."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gate_cases import market_of
from pydantic import ValidationError

from sparsegate.parity.data.market import Samples
from sparsegate.parity.data.sampling import sample_times
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.gate.direction import check_direction
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.positions import Decider
from sparsegate.parity.gate.rule_checks import check_rule
from sparsegate.parity.gate.stress import Stress
from sparsegate.parity.proof import strategies, world
from sparsegate.parity.report import coverage
from sparsegate.parity.rules import DecisionSettings, LabelSettings, Rules
from sparsegate.parity.verdict import PathResult, conclude

TOP = Rules(DecisionSettings(top=5))
SIGN = "np.sign(outputs[:, 0])"


def own_rule(folder, body, arguments="outputs, book", **keys):
    (folder / "rule.py").write_text(f"import numpy as np\n\nSEEN = []\n\ndef decide({arguments}):\n    return {body}\n")
    return Rules(DecisionSettings(function="rule.py:decide", **keys), root=folder)


def scores(features):
    return features.reshape(len(features), -1) @ world.SIGNAL[:, None]


def ticks(rows=6000):
    market = world.draw_market(rows, np.random.default_rng(0), symbols=2)
    return market, np.arange(rows), scores(market.features)


def bars(symbols=40, days=200):
    market = world.draw_bars(symbols, days, np.random.default_rng(0))
    return market, np.arange(len(market)), scores(market.features)


def noisy(outputs, noise):
    return outputs + noise * np.random.default_rng(1).standard_normal(outputs.shape, np.float32)


def by_name(judgement):
    return {check.name: check for check in judgement.checks}


def test_the_book_has_each_row_s_time_symbol_quotes_and_features_and_no_label(tmp_path):
    market, rows, outputs = ticks(400)
    market = replace(market, zone="Asia/Tokyo", feature_names=("a", "mid", "c"), labels=np.ones(400))
    rules = own_rule(tmp_path, "SEEN.append(book) or np.zeros(len(book))")
    Decider(market, rows[50:], rules).positions(outputs[50:])
    first, second = rules.function._function.__globals__["SEEN"]
    assert list(first) == ["time", "symbol", "bid", "ask", "mid", "a", "feature_mid", "c"]
    assert (set(first.symbol), set(second.symbol), list(second.index)) == ({"S0"}, {"S1"}, list(range(200)))
    assert first.time[0].isoformat() == pd.Timestamp(market.times[50], tz="Asia/Tokyo").isoformat()
    np.testing.assert_array_equal(second[["mid", "feature_mid"]].T, [market.mid[200:], market.features[200:, 1]])


def test_a_second_argument_with_a_default_is_not_the_book(tmp_path):
    market, rows, outputs = ticks(400)
    positions = Decider(market, rows, own_rule(tmp_path, f"size * {SIGN}", "outputs, size=3")).positions(outputs)
    np.testing.assert_array_equal(positions, 3 * np.sign(outputs[:, 0]))


@pytest.mark.parametrize(
    "body",
    [
        "np.sign(book.mid.shift(-1) - book.mid).fillna(0)",
        f"{SIGN} * (book.mid.shift(-50) - book.mid > 0.1)",  # seldom trades
        f"{SIGN} * ~({SIGN} * (book.mid.shift(-1) - book.mid) < -0.08)",  # sits out a few large losses
        f"{SIGN} * (book.mid > book.mid.mean())",
        "np.sign(book.a.rolling(9, center=True).mean().fillna(0))",
        f"{SIGN} * (book.time.dt.hour >= 15) * (book.mid.shift(-1) > book.mid)",  # late in the day only
        f"{SIGN} * ~(book.mid.shift(-2100) < book.mid + 1e6)",
    ],
)
def test_a_rule_that_reads_later_rows_is_refused(tmp_path, body):
    with pytest.raises(BadInput, match="looks ahead: its position at 2023-"):
        Judge(*ticks(), own_rule(tmp_path, body))


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        (f"{SIGN} * (book.mid > book.rolling('10min', on='time').mid.mean())", {}),
        ("(outputs[:, 0] / np.log(book.mid).diff().ewm(span=50).std() / 1e5).fillna(0)", {"tolerance": 0.1}),
    ],
)
def test_a_rule_may_read_earlier_rows(tmp_path, body, keys):
    market, rows, outputs = ticks()
    assert Judge(market, rows, outputs, own_rule(tmp_path, body, **keys)).judge(noisy(outputs, 0.005)).status == "pass"


@pytest.mark.parametrize("keys", [{}, {"across": "symbols"}])
def test_a_rule_that_does_not_repeat_itself_is_refused(tmp_path, keys):
    with pytest.raises(BadInput, match="called again"):
        Judge(*bars(), own_rule(tmp_path, "np.random.default_rng().integers(2, size=len(book))", **keys))


def test_an_error_that_is_slight_beside_a_price_is_not_taken_for_rounding():
    market, rows, outputs = ticks()
    market = replace(market, bid=market.bid - 900 * market.symbol, ask=market.ask - 900 * market.symbol)
    dense = (market.mid[:, None] + world.TICK * outputs).astype(np.float32)
    faulty = dense + np.float32(world.TICK) * (rows >= 5700)[:, None]
    judge = Judge(market, rows, dense, strategies.FORECAST_RULES)
    found = judge.judge(faulty)
    assert (found.status, found.agreement > 0.95, judge.judge(dense).exact) == ("fail", True, True)


def test_continuous_positions_are_measured_as_their_definitions_say():
    market, rows, outputs = ticks(3000)
    judgement = Judge(market, rows, outputs, strategies.SIZE_RULES).judge(candidate := noisy(outputs, 0.07))
    first, second = outputs[:, 0].clip(-2, 2), candidate[:, 0].clip(-2, 2)
    wrong, found = abs(first - second) > 0.1, by_name(judgement)
    assert judgement.agreement == pytest.approx(1 - wrong.mean())
    assert found[checks.KAPPA].estimate == pytest.approx(1 - wrong.mean() / (abs(first[:, None] - second) > 0.1).mean())
    assert found[checks.REVERSALS].estimate == pytest.approx((wrong & (first * second < 0)).mean())
    assert np.trace(judgement.details.confusion) == (~wrong).sum()
    assert judgement.details.position_errors.mean == pytest.approx(abs(first - second).mean())


@pytest.mark.parametrize(("swing", "least", "most"), [(0.04, 0, 0), (1.0, 50, 200)])
def test_a_slow_swing_changes_position_and_jitter_does_not(swing, least, most):
    """Five periods. The swing covers 20 in all, in moves of 0.01 or less."""
    outputs = (0.05 + swing * np.sin(np.linspace(0, 10 * np.pi, 4000))).astype(np.float32)[:, None]
    judge = Judge(market_of(np.ones(4000)), np.arange(4000), outputs, strategies.SIZE_RULES)
    assert least <= by_name(judge.judge(noisy(outputs, 0.01)))[checks.CHANGES].estimate <= most


@pytest.mark.parametrize(("tolerance", "status"), [(0.6, "pass"), (5.0, "inconclusive")])
def test_a_wide_tolerance_is_named_and_one_that_covers_everything_shows_nothing(tolerance, status):
    market, rows, outputs = ticks()
    rules = Rules(strategies.SIZE_RULES.decision.model_copy(update={"tolerance": tolerance}))
    judgement = Judge(market, rows, outputs, rules).judge(noisy(outputs, 0.01))
    verdict = conclude([PathResult(target="cpu", path="batch 1", judgement=judgement)], rules)
    assert verdict.status == status
    assert verdict.loosened[0].startswith(f"tolerance = {tolerance}")


@pytest.mark.parametrize(("top", "bottom"), [(1, None), (3, 2), (6, 6)])
def test_ranks_match_pandas_with_ties_missing_symbols_and_repeated_times(top, bottom):
    market, rows, outputs = bars(11, 60)
    market, outputs = replace(market, times=market.times // (2 * 86_400 * 10**9)), outputs.round()
    frame = pd.DataFrame({"time": market.times, "name": np.array(market.symbols)[market.symbol], "y": outputs[:, 0]})
    last = frame.groupby(["time", "name"]).last()
    rank, size = last.groupby("time").y.rank("first", ascending=False), last.groupby("time").y.transform("size")
    last["position"] = (rank <= top).astype(int) - (rank > size - (bottom or 0))
    found = Decider(market, rows, Rules(DecisionSettings(top=top, bottom=bottom))).positions(outputs)
    np.testing.assert_array_equal(found, frame.join(last.position, on=["time", "name"]).position)


def test_a_rule_across_symbols_sees_one_time_and_what_each_symbol_holds(tmp_path):
    market, rows, outputs = bars(6, 50)
    market = replace(market, segment=market.segment * 2 + (market.times > np.median(market.times)))
    rules = own_rule(tmp_path, "book.position + book.time.nunique() * book.symbol.is_unique", across="symbols")
    expected = pd.Series(rows).groupby(market.segment).cumcount() + 1
    np.testing.assert_array_equal(Decider(market, rows, rules).positions(outputs), expected)


def test_overlap_and_rank_correlation_match_pandas_and_are_reported():
    market, rows, outputs = bars()
    judgement = Judge(market, rows, outputs, TOP).judge(candidate := (outputs * 8).round() / 8)
    frame = pd.DataFrame({"dense": outputs[:, 0], "own": candidate[:, 0]}, np.array(market.symbols)[market.symbol])
    days = [day.sort_index() for _, day in frame.groupby(market.times)]
    shared = np.array([len(day.dense.nlargest(5).index.intersection(day.own.nlargest(5).index)) for day in days])
    correlations = [day.corr("spearman").iloc[0, 1] for day in days]
    baskets = judgement.details.baskets
    assert (judgement.agreement, baskets.overlap) == pytest.approx((shared.mean() / 5,) * 2)
    assert (baskets.differing, baskets.least_overlap) == pytest.approx(((shared < 5).mean(), shared.min() / 5))
    assert baskets.rank_correlation == pytest.approx(np.mean(correlations))
    assert baskets.least_rank_correlation == pytest.approx(min(correlations))
    verdict = conclude([PathResult(target="cpu", path="batch 1", judgement=judgement)], TOP)
    assert f"differing {baskets.differing:.1%} of 200 baskets" in dict(coverage.summary(verdict))["Baskets"]


def test_a_ranking_s_accuracy_is_that_of_its_baskets():
    market, rows, outputs = bars()
    judge = Judge(market, rows, outputs, replace(TOP, labels=LabelSettings(threshold=0)))
    moves = pd.Series(market.mid).groupby(market.symbol).diff(-1)[judge.dense.positions > 0].dropna()
    assert judge.judge(outputs).details.dense.accuracy == pytest.approx((moves < 0).mean())


def test_times_with_nothing_to_choose_do_not_dilute_the_overlap():
    market, rows, outputs = bars()
    alone = market.symbol >= 25
    market = replace(market, times=market.times + alone * market.symbol)
    found = Judge(market, rows, outputs, TOP).judge(noisy(outputs, 0.2))
    expected = Judge(market, rows[~alone], outputs[~alone], TOP).judge(noisy(outputs, 0.2)[~alone])
    assert found.details.baskets == expected.details.baskets


def test_a_time_whose_positions_are_all_within_the_tolerance_of_flat_has_no_basket(tmp_path):
    market, rows, outputs = bars(10, 40)
    body = "np.sign(outputs[:, 0]) * (0.08 if book.time[0].day % 2 else 1)"
    judge = Judge(market, rows, outputs, own_rule(tmp_path, body, across="symbols", tolerance=0.1))
    days = pd.to_datetime(judge.baskets.times[:], utc=True).tz_convert(market.zone).day
    assert len(days) > 10
    assert not (days % 2).any()


def test_many_rows_of_few_times_are_no_evidence():
    market, rows, outputs = bars(400, 20)
    found = Judge(market, rows, outputs, TOP).judge(noisy(outputs, 0.001))
    assert (found.status, by_name(found)[checks.BASKETS].status) == ("inconclusive", "inconclusive")


def test_an_audit_blocks_other_baskets_whose_rows_agree():
    market, rows, outputs = bars(300, 100)
    audit = Audit(market, rows, outputs, TOP)
    found = by_name(audit.judge(noisy(outputs, 0.12)))
    assert (found[checks.OVERLAP].status, found[checks.AGREEMENT].estimate > 0.99) == ("fail", True)
    assert audit.judge(noisy(outputs, 0.01)).status == "pass"


def test_symbols_that_share_no_times_cannot_be_ranked():
    market, rows, outputs = bars()
    with pytest.raises(BadInput, match=r"needs 6 or more\. A usual time has 1, of 40"):
        check_rule(replace(market, times=market.times + market.symbol), rows, outputs.__getitem__, TOP)


@pytest.mark.parametrize("rules", [TOP, strategies.BUFFER_RULES])
def test_a_ranking_that_is_upside_down_is_refused(rules):
    market, rows, outputs = bars(60, 300)
    assert check_direction(market, rows, outputs.__getitem__, rules, True, 16_384) == []
    with pytest.raises(BadInput, match="loses before costs"):
        check_direction(market, rows, (-outputs).__getitem__, rules, True, 16_384)


@pytest.mark.parametrize("kind", ["top", "across", "book", "size"])
def test_the_stress_fails_an_engine_whose_decisions_differ_only_far_out(tmp_path, kind):
    """Its error is too small for the check on outputs."""
    market, rows, _ = bars()
    rules = {
        "top": TOP,
        "across": strategies.BUFFER_RULES,
        "book": own_rule(tmp_path, "np.round(outputs[:, 0] + book.mid % 1).clip(-40, 40)"),
        "size": Rules(DecisionSettings(function="numpy:ravel", tolerance=0.1)),
    }[kind]

    def dense(samples):
        return np.tanh(scores(samples)) if rules.decision.ranks else scores(samples)

    def faulty(samples):
        far = abs(samples).max(1, keepdims=True) > 6
        return dense(samples) + far * np.sin(1e3 * samples[:, :1]) * (0.1 if rules.decision.ranks else 0.6)

    stress = Stress(Samples(market, rows, 1, (3,)), dense, rules)
    for engine, reasons in ((dense, set()), (faulty, {True})):
        records = [
            stress.judge("cpu", c, engine(c.samples[:]), stress.envelope, True) for c in stress.cases(stress.envelope)
        ]
        assert {"decisions" in record.reason for record in records if record.status == "fail"} == reasons


def test_the_stress_does_not_rank_the_rounding_of_scores_that_saturate():
    market, rows, _ = bars()
    stress = Stress(Samples(market, rows, 1, (3,)), lambda samples: np.tanh(scores(samples)), TOP)
    for case in stress.cases(stress.envelope):
        assert stress.judge("cpu", case, noisy(case.dense_outputs, 1e-7), stress.envelope, True).status == "pass"


def test_a_sample_for_a_ranking_keeps_whole_times_from_first_to_last():
    market, rows, _ = bars(20, 1000)
    sample = sample_times(market, rows, 4000, 20)
    assert 3500 < len(sample) < 4500
    np.testing.assert_array_equal(sample, rows[np.isin(market.times, market.times[sample])])
    assert market.time_range(sample) == market.time_range(rows)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"top": 3, "entry": 1}, "exactly one"),
        ({"entry": 1, "bottom": 3}, "bottom needs top"),
        ({"top": 3, "exit": 0}, "no exit"),
        ({"top": 3, "tolerance": 0.1}, "need function"),
        ({"top": 0}, "greater than or equal to 1"),
    ],
)
def test_settings_that_make_no_sense_are_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        DecisionSettings(**given)
