"""The envelope of real rows, the proven range, and the stress beyond it."""

import numpy as np
import pytest
from gate_cases import THREE_WAY, market_of

from sparsegate.parity.data.market import Samples
from sparsegate.parity.gate import envelope as envelope_module
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.stress import WIDENINGS, Stress
from sparsegate.parity.rules import DecisionSettings, Rules

WIDTH = 6
WEIGHTS = np.random.default_rng(0).normal(size=(WIDTH, 3)).astype("f")


def dense(samples):
    return samples.reshape(len(samples), -1, WIDTH).mean(1) @ WEIGHTS


def clipping_at(limit):
    return lambda samples: dense(samples.clip(-limit, limit))


def stress_on(features, window=1, model=dense):
    market = market_of(np.ones(len(features)), features=features.astype("f"))
    return Stress(Samples(market, np.arange(window - 1, len(features)), window, (window, WIDTH)), model, THREE_WAY)


def normal(rows=20_000, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, WIDTH)).astype("f")


def records(stress, engine, proven, hands_over):
    cases = stress.cases(proven)
    return {case.name: stress.judge("cpu", case, engine(case.samples[:]), proven, hands_over) for case in cases}


@pytest.mark.parametrize("seed", range(3))
def test_the_envelope_is_the_third_most_extreme_of_20000_rows_in_any_chunks(seed, monkeypatch):
    features = normal(seed=seed) * np.arange(1, WIDTH + 1, dtype="f") + 1000 * seed
    monkeypatch.setattr(envelope_module, "CHUNK_VALUES", 10 ** (3 + seed))
    found, ordered = Envelope.of(features, np.arange(len(features))), np.sort(features, 0)
    assert np.array_equal([found.low, found.high], ordered[[2, -3]])
    assert found.scale == pytest.approx(features.std(0, dtype=float), rel=2e-3)
    assert found.radius == pytest.approx(np.sort(np.sqrt((((features - found.center) / found.scale) ** 2).mean(1)))[-3])


@pytest.mark.parametrize("window", [1, 2, 5, 8])
def test_a_window_reaches_as_far_as_its_furthest_row(window):
    features, rows = normal(300), np.arange(window - 1, 300)
    envelope = Envelope.of(features, rows)
    expected = [envelope.reach(features[row + 1 - window : row + 1]).max() for row in rows]
    assert np.array_equal(envelope.window_reach(features, rows, window), expected)


def test_a_corrupt_tick_is_outside_and_a_rare_regime_a_flag_and_a_constant_are_inside():
    features = normal()
    features[:100, :2] *= 6
    features[:, 4], features[:, 5] = features[:, 4] > 1, 0.1
    features[5000, 0] = 1e6
    proven = stress_on(features).proven_range(dense)
    assert np.flatnonzero(proven.reach(features) > 1).tolist() == [5000]
    assert proven.reach(features[6000] + np.float32([0, 0, 0, 0, 0, 0.01])) > 1


@pytest.mark.parametrize("window", [1, 4])
def test_the_proven_range_ends_about_where_a_model_starts_to_clip(window):
    stress = stress_on(normal(), window)
    assert stress.proven_range(dense).radius == pytest.approx(WIDENINGS[-1] * stress.envelope.radius)
    for limit in (6, 12):
        assert 0.6 * limit < stress.proven_range(clipping_at(limit)).high.mean() < 1.7 * limit


def test_the_range_is_not_widened_over_real_rows_that_the_model_gets_wrong():
    features = normal()
    features[77] = [7, 0, 0, 0, 0, 0]

    def wrong_on_that_row(samples):
        return dense(np.where((samples == features[77]).all(-1, keepdims=True), -samples, samples))

    assert stress_on(features).proven_range(wrong_on_that_row).reach(features[77]) > 1


def test_an_engine_that_hands_over_passes_and_one_that_only_claims_to_fails():
    stress, main = stress_on(normal()), clipping_at(6)
    proven = stress.proven_range(main)

    def tiered(samples):
        return np.where(proven.reach(samples) <= 1, main(samples), dense(samples))

    honest = records(stress, tiered, proven, hands_over=True)
    assert {record.status for record in honest.values()} == {"pass"}
    assert honest["all features scaled × 50"].handed_over == 1
    assert honest["one feature shifted to the range's edge"].handed_over < 0.01
    assert "beyond the range" in records(stress, main, proven, hands_over=True)["some features scaled × 50"].reason


def test_a_single_model_is_refused_within_the_real_rows_and_only_reported_beyond():
    stress = stress_on(normal())
    far = records(stress, clipping_at(5), stress.envelope, hands_over=False)
    assert {record.status for record in far.values()} == {"pass"}
    assert min(record.agreement for record in far.values()) < 0.85
    near = records(stress, clipping_at(1), stress.envelope, hands_over=False)
    assert "within the range" in near["one feature shifted to the range's edge"].reason


def test_rows_outside_the_dense_models_domain_are_left_out():
    def of_sizes(samples):
        with np.errstate(invalid="ignore"):
            return dense(np.log(samples))

    stress = stress_on(np.exp(normal()), model=of_sizes)
    found = records(stress, of_sizes, stress.proven_range(of_sizes), hands_over=True)
    assert {record.agreement for record in found.values()} == {1}
    assert found["one feature shifted by 10 σ"].rows < 400


def test_outputs_that_are_not_finite_count_as_wrong():
    stress = stress_on(normal())
    case = stress.cases(stress.envelope)[0]
    unusable = case.dense_outputs * np.nan
    assert stress.judge("cpu", case, unusable, stress.envelope, hands_over=True).agreement == 0


def test_an_output_that_the_rule_does_not_read_limits_the_range_and_can_block():
    def two(samples, limit=np.inf):
        return np.stack([dense(samples)[:, 0], dense(samples.clip(-limit, limit))[:, 1]], 1)

    stress = stress_on(normal(), model=two)
    stress.rules = Rules(DecisionSettings(entry=0.5, score_output=0))
    assert stress.proven_range(lambda samples: two(samples, 6)).radius < 3 * stress.envelope.radius
    found = records(stress, lambda samples: two(samples, 0.5), stress.envelope, hands_over=False)
    assert {record.agreement for record in found.values()} == {1}
    assert "in output 1" in found["all features scaled to the range's edge"].reason


def test_the_dense_model_itself_must_be_right_beyond_the_real_rows():
    stress = stress_on(normal())
    case = next(case for case in stress.cases(stress.envelope) if case.name == "some features scaled × 50")
    for engine, status in ((dense, "pass"), (clipping_at(5), "fail")):
        record = stress.judge("cpu", case, engine(case.samples[:]), stress.envelope, hands_over=False, is_dense=True)
        assert (record.status, record.handed_over) == (status, 0)


def test_the_range_ends_where_a_model_starts_to_raise():
    def overflowing(samples):
        if abs(samples).max() > 9:
            raise ValueError("the outputs are not finite")
        return dense(samples)

    assert 6 < stress_on(normal()).proven_range(overflowing).high.max() <= 9


def test_one_flipped_tie_that_a_rule_holds_on_to_is_not_many_errors():
    def score(samples):
        return dense(samples)[:, :1]

    stress = stress_on(normal(), model=score)
    for case in stress.cases(stress.envelope):
        entry = 0.9999 * float(abs(case.dense_outputs).max())
        stress.rules = Rules(DecisionSettings(entry=entry, exit=-entry))
        record = stress.judge("cpu", case, 0.999 * case.dense_outputs, stress.envelope, hands_over=True)
        assert (record.status, record.agreement < 1) == ("pass", True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_outside_the_rules_domain_are_left_out(tmp_path):
    (tmp_path / "rule.py").write_text(
        "import numpy as np\n\ndef decide(outputs):\n    powers = np.exp(outputs.astype('f'))\n"
        "    return np.round((powers[:, 2] - powers[:, 0]) / powers.sum(1))\n"
    )
    stress = stress_on(normal())
    stress.rules = Rules(DecisionSettings(function="rule.py:decide"), root=tmp_path)
    found = records(stress, dense, stress.proven_range(dense), hands_over=True)
    assert {record.agreement for record in found.values()} == {1}
    assert 100 < found["all features scaled × 50"].rows < 500
