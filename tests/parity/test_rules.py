from dataclasses import replace

import numpy as np
import pytest
from gate_cases import THREE_WAY, market_of, outputs_for, trading
from pydantic import ValidationError
from scipy.special import softmax
from sklearn.metrics import accuracy_score, f1_score

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.rules import DecisionSettings, GateSettings, LabelSettings, Rules

PROBABILITIES = np.array([[0.7, 0.2, 0.1], [0.2, 0.3, 0.5], [0.05, 0.05, 0.9], [0.1, 0.8, 0.1]], np.float32)


def rules_of(**decision):
    return Rules(DecisionSettings(**decision))


def own_function(folder, body):
    (folder / "rule.py").write_text(f"import numpy as np\n\ndef decide(outputs):\n    return {body}\n")
    return Rules(DecisionSettings(function="rule.py:decide"), root=folder)


def judged(rules, outputs, market=None):
    market = market or trading(len(outputs))[0]
    return Judge(market, np.arange(len(outputs)), outputs, rules).judge(outputs)


def test_classes_follow_the_stated_order():
    assert rules_of(positions=(1, 0, -1)).decide(PROBABILITIES).tolist() == [1, -1, -1, 0]


@pytest.mark.parametrize(("kind", "outputs"), [("probabilities", PROBABILITIES), ("logits", np.log(PROBABILITIES) + 5)])
def test_a_confidence_threshold_means_the_same_for_logits_and_probabilities(kind, outputs):
    rules = rules_of(positions=(-1, 0, 1), outputs=kind, min_confidence=0.6)
    assert rules.decide(outputs).tolist() == [-1, 0, 1, 0]
    assert rules.margin(outputs) == pytest.approx([0.1, 0.1, 0.3, 0.2], abs=1e-6)
    for_each_class = rules_of(positions=(-1, 0, 1), outputs=kind, min_confidence=(0.75, 0, 0.4))
    assert for_each_class.decide(outputs).tolist() == [0, 1, 1, 0]


def test_probabilities_are_never_put_through_softmax_twice():
    assert THREE_WAY.probabilities(PROBABILITIES) == pytest.approx(PROBABILITIES)
    assert THREE_WAY.probabilities(PROBABILITIES * 900) == pytest.approx(softmax(PROBABILITIES * 900, 1))
    assert rules_of(entry=1).probabilities(PROBABILITIES[:, :1]) is None


def test_one_output_can_stand_for_two_classes():
    outputs = np.array([[0.2], [0.7]], np.float32)
    assert rules_of(positions=(-1, 1), outputs="probabilities").decide(outputs).tolist() == [-1, 1]
    assert rules_of(positions=(-1, 1), outputs="logits").decide(outputs).tolist() == [1, 1]


@pytest.mark.parametrize("leave", [None, 0.25, 0.0, -0.5])
def test_entry_and_exit_match_a_state_machine(leave):
    rng = np.random.default_rng(1)
    scores, segment = rng.integers(-6, 7, (500, 1)).astype(np.float32) / 4, (rng.random(500) < 0.05).cumsum()
    expected, held = [], 0
    for row, (score,) in enumerate(scores):
        if (row and segment[row] != segment[row - 1]) or held * score <= (1 if leave is None else leave):
            held = 0
        held = np.sign(score) if abs(score) > 1 else held
        expected.append(held)
    assert rules_of(entry=1, exit=leave).decide(scores, segment).tolist() == expected


def test_a_function_is_called_for_each_stretch(tmp_path):
    rules = own_function(tmp_path, "np.arange(len(outputs))")
    assert rules.decide(PROBABILITIES, np.array([0, 0, 0, 1])).tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("outputs[:, 7]", r"IndexError.*rule\.py, line 4"),
        ("outputs", r"one position for each row.*\(200, 2\)"),
        ("outputs[:, 0] * np.nan", "not finite"),
        ("outputs[:, 0]", "200 different positions"),
        ("np.sign(np.roll(outputs[:, 0], -1))", "only on its own row and earlier"),
        ("outputs[:, 0] > np.median(outputs[:, 0])", "only on its own row and earlier"),
    ],
)
def test_a_bad_function_is_named(tmp_path, body, message):
    with pytest.raises(BadInput, match=message):
        judged(own_function(tmp_path, body), np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32))


def test_a_function_with_several_sizes_is_judged(tmp_path):
    outputs = np.random.default_rng(0).normal(size=(3000, 1)).astype(np.float32)
    judgement = judged(own_function(tmp_path, "np.clip(np.round(outputs[:, 0]), -2, 2) / 2"), outputs)
    assert (judgement.status, judgement.details.positions) == ("pass", [-1, -0.5, 0, 0.5, 1])


@pytest.mark.parametrize(
    ("decision", "outputs", "message"),
    [
        ({"positions": (-1, 1)}, PROBABILITIES, "has 2 entries, and the model gives 3"),
        ({"positions": (-1, 1)}, PROBABILITIES[:, :1], "one output for two classes"),
        ({"entry": 1}, PROBABILITIES, "score_output"),
        ({"entry": 1, "score_output": 3}, PROBABILITIES, "0 to 2"),
        ({"positions": (-1, 0, 1), "outputs": "logits"}, PROBABILITIES, "sum to 1"),
        ({"positions": (-1, 0, 1), "outputs": "probabilities"}, -PROBABILITIES, 'Set it to "logits"'),
    ],
)
def test_a_rule_must_fit_the_model(decision, outputs, message):
    with pytest.raises(BadInput, match=message):
        rules_of(**decision).check(outputs)


@pytest.mark.parametrize(
    ("section", "given", "message"),
    [
        (DecisionSettings, {}, "exactly one"),
        (DecisionSettings, {"positions": (0, 1), "entry": 1}, "exactly one"),
        (DecisionSettings, {"positions": (0, 1), "min_confidence": 0.6}, "needs outputs"),
        (DecisionSettings, {"positions": (0, 1), "exit": 0}, "need entry"),
        (DecisionSettings, {"entry": 1, "exit": 2}, "between"),
        (LabelSettings, {"horizon": 5}, "needs threshold"),
        (LabelSettings, {"threshold": 1, "threshold_bps": 1}, "only one"),
        (GateSettings, {"min_agreement": 95}, "less than or equal to 1"),
        (GateSettings, {"min_agrement": 0.9}, "Did you mean 'min_agreement'"),
    ],
)
def test_settings_that_make_no_sense_are_refused(section, given, message):
    with pytest.raises(ValidationError, match=message):
        section(**given)


@pytest.mark.parametrize("threshold", [{"threshold": 0.01}, {"threshold_bps": 1.2}])
def test_labels_from_prices_stop_at_gaps_and_follow_the_class_order(threshold):
    market = market_of([100.0, 100.01, 100.05, 100.0, 200, 200], segment=np.array([0, 0, 0, 0, 1, 1], np.int32))
    rules = Rules(DecisionSettings(positions=(1, 0, -1)), labels=LabelSettings(**threshold), horizon=1)
    np.testing.assert_array_equal(rules.labels_for(market), [1, 0, 2, np.nan, 1, np.nan])


def test_labels_may_not_look_past_the_purge():
    with pytest.raises(BadInput, match=r"Raise \[data\] horizon"):
        replace(THREE_WAY, labels=LabelSettings(threshold=0, horizon=30), horizon=20)


def test_a_label_column_is_never_guessed():
    market = market_of([1, 2, 3], labels=np.array([-1, 1, np.nan]))
    with pytest.raises(BadInput, match=r"book\.csv.*holds -1.*\[labels\] classes"):
        THREE_WAY.labels_for(market)
    stated = replace(THREE_WAY, labels=LabelSettings(classes=(1, 0, -1)))
    np.testing.assert_array_equal(stated.labels_for(market), [2, 0, np.nan])


@pytest.mark.parametrize("source", ["prices", "classes", "score"])
def test_accuracy_and_f1_match_scikit_learn(source):
    market, positions = trading(500)
    move = market.mid[5:] - market.mid[:-5]
    truth = np.sign(move) * (abs(move) > 0.02)
    column = np.append(truth, [np.nan] * 5)
    if source == "prices":
        judgement = judged(replace(THREE_WAY, labels=LabelSettings(threshold=0.02), horizon=5), outputs_for(positions))
        assert "more than 0.02 in 5 rows" in judgement.details.labels
    elif source == "classes":
        judgement = judged(THREE_WAY, outputs_for(positions), replace(market, labels=column + 1))
    else:
        judgement = judged(rules_of(entry=2), positions[:, None].astype(np.float32), replace(market, labels=column / 9))
    assert judgement.details.dense.accuracy == pytest.approx(accuracy_score(truth, positions[:-5]))
    assert judgement.details.candidate.f1 == pytest.approx(f1_score(truth, positions[:-5], average="macro"))
