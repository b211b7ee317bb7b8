"""`decide`, in Python and in the library, against the rules that the gate applies."""

import ctypes

import numpy as np
import pytest
from onnx_chains import write_chain

from sparsegate.engines import targets
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.errors import BadFeatures, Unsupported
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import MAIN, Tier
from sparsegate.parity.rules import DecisionSettings, Rules

SIDES = (-1.0, 0.0, 1.0)
RULES = [
    (3, {"positions": SIDES}),
    (4, {"positions": (0.5, -2.0, 0.1, 1.0), "outputs": "logits", "min_confidence": (0.4, 0.5, 0.6, 0.0)}),
    (3, {"positions": SIDES, "outputs": "probabilities", "min_confidence": (0.5, 0.6, 0.75)}),
    (3, {"positions": SIDES, "outputs": "logits", "min_confidence": 0.45}),
    (1, {"positions": (-1.0, 1.0), "outputs": "logits", "min_confidence": (0.6, 0.7)}),
    (1, {"positions": (-1.0, 1.0), "outputs": "probabilities", "min_confidence": (0.7, 0.6)}),
    (1, {"positions": (0.0, 1.0), "outputs": "probabilities"}),
    (1, {"entry": 0.3}),
    (1, {"entry": 0.0}),
    (2, {"entry": 0.7, "exit": 0.1, "score_output": 1}),
    (1, {"entry": 0.7, "exit": -0.7}),
]


def engine_with(folder, outputs, rule, target="cpu"):
    model = write_chain(folder / "model.onnx", [4, outputs], int8=False)
    spec = EngineSpec((Tier(MAIN, model),), rule=rule, this_host_only=True)
    targets.build(target, spec, folder)
    return targets.load(target, spec, folder)


def in_c(engine):
    kind = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_double)
    function = kind(engine.library.address("model_decide"))
    return lambda row, previous: function(engine.model.address, row.ctypes.data, previous)


@pytest.mark.parametrize(("width", "settings"), RULES)
def test_positions_are_those_of_the_gate(tmp_path, width, settings):
    """Half of the outputs lie on a grid, so they tie with each other and with the thresholds."""
    rule = DecisionRule.of(DecisionSettings(**settings).model_dump(mode="json"))
    rng, engine = np.random.default_rng(0), engine_with(tmp_path, width, rule)
    outputs = rng.uniform(0 if settings.get("outputs") == "probabilities" else -1, 1, (2000, width))
    outputs[::2] = outputs[::2].round(1)
    outputs = outputs.astype(np.float32)
    expected = Rules(DecisionSettings(**settings)).decide(outputs)
    assert len(set(expected)) > 1
    np.testing.assert_array_equal(engine.decide(outputs), expected)
    for start in range(1, 30):
        np.testing.assert_array_equal(engine.decide(outputs[start:], expected[start - 1]), expected[start:])
    for decide in (engine.decide, in_c(engine)):
        assert list(map(decide, outputs, [0.0, *expected])) == list(expected)


def test_a_ranking_takes_one_time_s_symbols(tmp_path):
    rule = DecisionRule.of(DecisionSettings(top=2, bottom=1, score_output=1).model_dump(mode="json"))
    engine, outputs = engine_with(tmp_path, 2, rule), np.float32([[9, 1], [0, 3], [0, 2], [0, 2], [0, 1]])
    assert engine.decide(outputs).tolist() == [0, 1, 1, 0, -1]
    assert engine.decide(outputs[:2]).tolist() == [0, 1]
    with pytest.raises(BadFeatures, match="one time's symbols"):
        engine.decide(outputs[0])
    assert np.isnan(in_c(engine)(outputs[0], 0.0))


def test_every_target_decides(tmp_path):
    engine = engine_with(tmp_path, 3, DecisionRule(positions=SIDES), "onnxruntime")
    assert engine.decide([0.0, 0.1, 0.7]) == 1
    assert engine.decide(np.empty((0, 3))).shape == (0,)
    for bad in ([0.0, 1.0], [0.0, np.nan, 1.0], np.zeros((1, 1, 3)), 1.0, None):
        with pytest.raises(BadFeatures):
            engine.decide(bad)


def test_a_rule_that_is_the_users_function_gives_no_position(tmp_path):
    engine, row = engine_with(tmp_path, 3, None), np.zeros(3, np.float32)
    with pytest.raises(Unsupported, match="names a function"):
        engine.decide(row)
    assert np.isnan(in_c(engine)(row, 0.0))
