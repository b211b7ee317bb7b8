"""Near ties against the rule itself: a small change of the outputs alters a decision only among them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.pipeline.near_ties import near_ties_of
from sparsegate.parity.rules import DecisionSettings, Rules

FUNCTIONS = """
import numpy as np
from scipy.special import softmax

def confident(outputs):
    chances = softmax(outputs, 1)
    return np.where(chances.max(1) > 0.6, chances.argmax(1) - 1, 0)

def sized(outputs):
    return np.clip(np.round(outputs[:, 2] - outputs[:, 0]), -2, 2)
"""
THREE, TWO = (-1, 0, 1), (-1, 1)
CASES = {
    "classes": (3, {"positions": THREE}),
    "classes that share a position": (5, {"positions": (-1, -1, 0, 1, 1)}),
    "confident logits": (3, {"positions": THREE, "outputs": "logits", "min_confidence": 0.6}),
    "a confidence for each": (3, {"positions": THREE, "outputs": "probabilities", "min_confidence": (0.4, 0, 0.9)}),
    "one logit": (1, {"positions": TWO, "outputs": "logits"}),
    "one confident logit": (1, {"positions": TWO, "outputs": "logits", "min_confidence": (0.6, 0.8)}),
    "one probability": (1, {"positions": (0, 1), "outputs": "probabilities", "min_confidence": 0.7}),
    "a score": (1, {"entry": 0.5}),
    "a score with an exit": (3, {"entry": 1.0, "exit": -0.3, "score_output": 1}),
    "a function of probabilities": (3, {"function": "rule.py:confident"}),
    "a function that sizes": (3, {"function": "rule.py:sized"}),
}


@pytest.mark.parametrize("case", CASES)
def test_near_ties_hold_the_decisions_that_noise_changes_and_few_others(tmp_path, case):
    (tmp_path / "rule.py").write_text(FUNCTIONS)
    (width, settings), random = CASES[case], np.random.default_rng(0)
    rules = Rules(DecisionSettings(**settings), root=tmp_path)
    logits = 1.5 * random.standard_normal((6000, width))
    exact, noisy = logits, logits + random.uniform(-0.03, 0.03, logits.shape)
    if settings.get("outputs") == "probabilities":
        exact, noisy = (softmax(values, 1) if width > 1 else expit(values) for values in (exact, noisy))
    exact, noisy = exact.astype("f"), noisy.astype("f")

    ties = near_ties_of(rules, exact, rules.decide(exact))
    near = replace(ties, margin=float(np.quantile(ties.distance(noisy), 0.12))).contains(noisy)
    served = np.where(near[:, None], exact, noisy)
    assert (rules.decide(noisy) != rules.decide(exact)).sum() > 10
    np.testing.assert_array_equal(rules.decide(served), rules.decide(exact))


def test_a_rule_with_no_usable_edges_is_named():
    outputs = np.random.default_rng(0).standard_normal((100, 40)).astype("f")
    rules = Rules(DecisionSettings(positions=tuple(range(40))))
    with pytest.raises(NoEffect, match="up to 32 outputs"):
        near_ties_of(rules, outputs, rules.decide(outputs))
    with pytest.raises(NoEffect, match="one position"):
        near_ties_of(Rules(DecisionSettings(positions=THREE)), outputs[:, :3], np.ones(100))
