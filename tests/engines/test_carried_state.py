"""A stream feeds a model's state back, on every target."""

import ctypes

import numpy as np
import pytest
from onnx_chains import write_chain

from sparsegate.engines import targets
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures, Unsupported
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import ProvenRange, Tier

FEATURES, STATE, OUTPUTS = 5, 11, 3
WIDTH, NAMES = FEATURES + STATE, tuple("abcde")
ROWS = np.random.default_rng(0).standard_normal((60, FEATURES), np.float32)


def spec_in(folder, state=STATE):
    for seed, name in enumerate(("main", "dense")):
        write_chain(folder / name, [WIDTH, 32, OUTPUTS + STATE], [False] * 2, False, seed=seed)
    proven = ProvenRange((-2.0,) * WIDTH, (2.0,) * WIDTH, (0.0,) * WIDTH, (1.0,) * WIDTH, 9.0)
    tiers = Tier("main", folder / "main", proven), Tier("dense", folder / "dense")
    return EngineSpec(tiers, Options(state=state), NAMES, DecisionRule((-1, 0, 1)), this_host_only=True)


@pytest.fixture(scope="module", params=["cpu", "onnxruntime"])
def engine(request, tmp_path_factory):
    spec, folder = spec_in(tmp_path_factory.mktemp("models")), tmp_path_factory.mktemp("engine")
    targets.build(request.param, spec, folder)
    with targets.load(request.param, spec, folder) as engine:
        yield engine


def by_hand(engine, rows):
    answers = [np.zeros(OUTPUTS + STATE, np.float32)]
    for row in rows:
        answers.append(engine(np.append(row, answers[-1][OUTPUTS:])[None])[0])
    return np.array(answers)[1:, :OUTPUTS]


def test_a_stream_carries_the_state_across_tiers_until_it_is_reset(engine):
    stream, other = engine.stream(), engine.stream()
    for rows in (ROWS, ROWS[::-1]):
        engine.reset_tier_counts()
        found = np.array([(stream.push(row), stream.prepare(), other.push(-row))[0] for row in rows])
        assert all(engine.tier_counts().values())
        np.testing.assert_array_equal(found, by_hand(engine, rows))
        assert not np.allclose(found[1], by_hand(engine, rows[1:])[0])
        stream.reset()
    np.testing.assert_array_equal(engine.decide(found), found.argmax(1) - 1)


@pytest.mark.parametrize("bad", [np.nan, 3e38])
def test_a_refused_row_leaves_the_state(engine, bad):
    stream = engine.stream()
    stream.push(dict(zip(NAMES, ROWS[0], strict=True)))
    with pytest.raises(BadFeatures):
        stream.push(np.full(FEATURES, bad, np.float32))
    np.testing.assert_array_equal(stream.push(ROWS[1]), by_hand(engine, ROWS[:2])[1])


@pytest.mark.parametrize("rows", [ROWS, dict(zip(NAMES, ROWS.T, strict=True))])
def test_rows_without_their_state_are_sent_to_the_stream(engine, rows):
    with pytest.raises(BadFeatures, match=r"state: engine.stream\(\)"):
        engine(rows)


@pytest.mark.parametrize("engine", ["cpu"], indirect=True)
def test_the_library_takes_several_rows_at_once_and_may_answer_over_them(engine):
    library, push, rows = engine.library, engine.stream().native(), ROWS.copy()
    assert [library.call(f"model_{size}") for size in ("features", "state", "outputs")] == [FEATURES, STATE, OUTPUTS]
    assert push.function(push.context, rows.ctypes.data, rows.ctypes.data, len(rows)) == 0
    np.testing.assert_array_equal(rows[0, :OUTPUTS], by_hand(engine, ROWS)[-1])
    np.testing.assert_array_equal(rows.ravel()[OUTPUTS:], ROWS.ravel()[OUTPUTS:])
    kind = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_double)
    assert kind(library.address("model_decide"))(engine.model.address, rows.ctypes.data, 0) == rows[0, :3].argmax() - 1


def test_a_state_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(Unsupported, match="cannot carry a state of 14"):
        targets.build("cpu", spec_in(tmp_path, OUTPUTS + STATE), tmp_path)
