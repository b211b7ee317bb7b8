"""Several inputs, a state, the previous position and an ensemble all become one table in and one table out."""

from dataclasses import replace

import many_tensors as models
import numpy as np
import pytest
import torch
from books import book as small_book
from books import read
from cpu_paths import built
from spellings import Forward

from sparsegate.engines import onnx_runtime
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.onnx_runtime import library
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.config import parse_config
from sparsegate.exporter.export.compare import check_export
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.job import run_module
from sparsegate.exporter.models.assemble import state_width
from sparsegate.exporter.models.inputs import inputs_of
from sparsegate.exporter.models.load import load_model
from sparsegate.exporter.models.stored import load_compressed, save_compressed
from sparsegate.exporter.samples import integer_columns, model_samples, with_categories
from sparsegate.parity.data import arrays
from sparsegate.parity.data.splits import complete_rows
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.carried import stream_carried, with_states
from sparsegate.parity.gate.paths import run_batched
from sparsegate.parity.gate.stress import Stress
from sparsegate.parity.rules import Rules

ROWS, GAP = 200, 90
VALUES = np.random.default_rng(0).standard_normal((ROWS, 3), np.float32)
FRAME = small_book(ROWS).assign(**{f"f_{place}": VALUES[:, place] for place in range(3)}, f_3=np.arange(ROWS) % 6)
MARKET = replace(read(FRAME), segment=(np.arange(ROWS) >= GAP).astype(np.int32))
STATE = {"input_shape": [4], "output": 0, "state": 1}
NAMED = {
    "book": {"columns": ["f_2", "f_0"], "features_first": True},
    "hour": {"columns": "f_3", "integer": True, "window": 1},
    "spread": {"columns": ["f_1"], "window": 1},
}


class Loaded:
    def __init__(self, folder, kind, keys, window=1, decision=None, seeds=1):
        self.originals = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            self.originals.append(kind().eval().requires_grad_(False))
            torch.save(self.originals[-1].state_dict(), folder / f"{seed}.pt")
        sections = {"model": {"class": f"many_tensors:{kind.__name__}"} | keys, "data": {"features": "f_*"}}
        sections["data"]["window"], sections["decision"] = window, decision or {"positions": [-1, 0, 1]}
        self.config = config = parse_config(sections, "config")
        self.model = load_model(folder / "0.pt", config.model, folder, lambda: self.samples(MARKET), config.decision)

    def samples(self, market):
        return model_samples(self.config, market, complete_rows(market, self.config.data.window)[:])

    def __call__(self, samples):
        return run_module(self.model, samples)

    def in_order(self, size=1):
        return run_batched(self, self.samples(with_states(MARKET, self, state_width(self.model)).load()), size)


def ticks(step, first=None):
    """As a user's own loop runs a model: `step` maps a row and a state to outputs and a state."""
    outputs, state = [], None
    for number, row in enumerate(torch.tensor(MARKET.features)):
        answer, state = step(row[None], (first and first()) if number in (0, GAP) else state)
        outputs.append(answer.reshape(-1))
    return torch.stack(outputs).numpy()


def spread_step(model, row, state):
    outputs, *state = model(row, *(state or ()))
    return outputs, state


@pytest.mark.parametrize(
    ("kind", "keys", "step", "first", "width"),
    [
        (models.Gru, {}, lambda model, row, state: model(row, state=state), None, 16),
        (models.Lstm, {}, None, None, 32),
        (models.Spread, {"state": [1, 2]}, spread_step, None, 16),
        (models.LearnedStart, {}, None, None, 17),
        (models.StartsFromItsRow, {"output": "logits", "state": "memory"}, lambda m, *own: m(*own).values(), None, 5),
        (models.ByHand, {"initial_state": "init_hidden"}, None, lambda: torch.ones(1, 8), 9),
        (models.ByHand, {"initial_state": ["batch", 8]}, None, lambda: torch.zeros(1, 8), 8),
    ],
)
def test_a_state_is_carried_as_in_the_users_own_loop(kind, keys, step, first, width, tmp_path):
    loaded = Loaded(tmp_path, kind, STATE | keys)
    original = loaded.originals[0]
    expected = ticks((lambda *own: step(original, *own)) if step else original, first)
    assert state_width(loaded.model) == width
    for size in (1, 3, 256):
        np.testing.assert_allclose(loaded.in_order(size), expected, atol=1e-5)


def test_states_do_not_depend_on_the_chunks(tmp_path, monkeypatch):
    loaded = Loaded(tmp_path, models.Lstm, STATE)
    expected = with_states(MARKET, loaded, 32).features[:]
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 10)
    np.testing.assert_allclose(with_states(MARKET, loaded, 32).features[:], expected, atol=1e-6)


@pytest.mark.parametrize("chunk", [7, 1000])
def test_a_stream_is_pushed_every_row_since_the_last_gap(chunk, monkeypatch):
    class Counter(list):
        reset = list.clear

        def push(self, row):
            self.append(row)
            return np.array([len(self), row[0]], np.float32)

    monkeypatch.setattr(arrays, "CHUNK_ROWS", chunk)
    rows = np.r_[30:50, 60:95, 150:ROWS]
    found = stream_carried(Counter(), MARKET, rows, lambda done: None)[:]
    np.testing.assert_array_equal(found.T, [np.where(rows < GAP, rows, rows - GAP) + 1, MARKET.features[rows, 0]])


def test_a_step_is_exported_and_stored_as_linear_layers(tmp_path):
    loaded = Loaded(tmp_path, models.LearnedStart, STATE)
    samples = with_states(MARKET, loaded, 17).features[:]
    export_onnx(loaded.model, samples, tmp_path / "model.onnx")
    found = library().InferenceSession(tmp_path / "model.onnx").run(None, {"features": samples})[0]
    np.testing.assert_allclose(found, loaded(samples), atol=1e-5)
    save_compressed(loaded.model, {}, tmp_path / "stored")
    again, row = load_compressed(tmp_path / "stored", models.LearnedStart())[0], torch.ones(1, 4)
    assert isinstance(again.gru.hh[1], torch.nn.Linear)
    torch.testing.assert_close(again(row), loaded.originals[0](row))


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        (models.Counts, {}, "state holds int"),
        (models.Grows, {}, "cannot take .model. state back as 'cache'"),
        (models.Ignores, {}, "does not depend on what .model. state"),
        (models.ByHand, {}, "set .model. initial_state"),
        (models.Gru, {"state": 2}, "must name an item of what Gru returns: 0, 1"),
        (models.Gru, {"state": 0}, "different items"),
        (models.Gru, {"state": None}, "takes it back as 'state'.*state = 1"),
        (models.Holds, {"input_shape": [], "inputs": {"x": "f_*"}, "state": None}, "needs 'held'"),
        (models.Holds, {"input_shape": [], "inputs": {"y": "f_*"}}, "names 'y', and Holds.forward takes: x, held"),
        (models.Holds, {"input_shape": [], "inputs": {"x": "g_*"}}, "'g_.' is not among the features"),
        (models.Gru, {"ensemble": ["*.pth"], "average": "outputs"}, "matches no file"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(kind, keys, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        Loaded(tmp_path, kind, STATE | keys)


@pytest.mark.parametrize(
    "rule",
    [
        {"positions": (-1, 0, 2)},
        {"positions": (-1, 0, 1), "outputs": "logits", "min_confidence": (0.9, 0.0, 0.7)},
        {"entry": 2.0, "exit": -1.0, "score_output": 2},
    ],
)
def test_an_ensemble_with_states_is_given_the_position_that_its_average_took(rule, tmp_path):
    keys = {"inputs": {"x": "f_*", "held": "@position"}, "output": 0, "state": 1}
    loaded = Loaded(tmp_path, models.Holds, keys | {"ensemble": ["*.pt"], "average": "outputs"}, decision=rule, seeds=2)
    taken = set()

    def step(row, state):
        held, *states = state or (0.0, None, None)
        answers = [model(row, torch.tensor([held]), own) for model, own in zip(loaded.originals, states, strict=True)]
        outputs = (answers[0][0] + answers[1][0]) / 2
        taken.add(held := float(DecisionRule(**rule).decide(outputs.numpy(), held)[0]))
        return outputs, (held, *(answer[1] for answer in answers))

    np.testing.assert_allclose(loaded.in_order(), ticks(step), atol=1e-4)
    assert len(taken) > 1


def test_named_inputs_are_cut_from_the_window_for_each_member(tmp_path):
    keys = {"inputs": NAMED, "ensemble": ["1.pt", "2.pt"], "average": "probabilities"}
    loaded = Loaded(tmp_path, models.Named, keys, window=3, seeds=3)
    x = torch.tensor(loaded.samples(MARKET)[:])
    each = [own(x[:, :, [2, 0]].mT, x[:, -1, 3].long(), x[:, -1, 1:2]).softmax(1) for own in loaded.originals]
    np.testing.assert_allclose(loaded(x.numpy()), torch.stack(each).mean(0), atol=1e-6)


def test_inputs_alone_name_the_features():
    config = parse_config({"model": {"inputs": NAMED}, "data": {"window": 3}, "decision": {"entry": 1}}, "config")
    assert config.data.features == ["f_2", "f_0", "f_3", "f_1"]
    with pytest.raises(BadInput, match=r"takes 'f_3' as an integer, and it is 0\.5"):
        integer_columns(config, read(FRAME.assign(f_3=0.5)))


def test_inputs_may_share_columns():
    def columns(**inputs):
        config = parse_config({"model": {"inputs": inputs}, "data": {}, "decision": {"entry": 1}}, "config")
        names = read(FRAME, features=config.data.features).feature_names
        return [[names[place] for place in own.columns] for own in inputs_of(config.model, names, 1)]

    assert columns(hour="F_3", book="f_*") == [["f_3"], ["f_0", "f_1", "f_2", "f_3"]]
    with pytest.raises(BadInput, match="matches a feature twice"):
        columns(first="f_[01]", second="f_[12]")


def test_made_up_rows_keep_a_category_that_the_model_shows_to_be_one(tmp_path):
    loaded, random = Loaded(tmp_path, models.Named, {"inputs": NAMED}, window=3), np.random.default_rng(0)
    counted = read(FRAME.assign(f_1=np.arange(ROWS) % 7, f_3=FRAME.f_3 // 3 * 5))
    samples = loaded.samples(with_categories(loaded.config, loaded.samples(counted), loaded, []))
    assert samples.market.categories == (3,)
    config = loaded.config
    stress = Stress(samples, loaded, Rules(config.decision))
    proven = stress.envelope.widened(3)
    assert (proven.low[3], proven.high[3]) == (0, 5)
    for made in [
        Augmenter(TrainingData(samples)).varied(999, random).numpy(),
        *(c.samples[:] for c in stress.cases(proven)),
    ]:
        assert set(made[..., 3].ravel()) == {0, 5}
        assert (made[..., 1] % 1).any()


def test_probabilities_do_not_get_a_second_softmax(tmp_path):
    with pytest.raises(BadInput, match="Shifted sum to 1 already"):
        Loaded(
            tmp_path, models.Shifted, {"input_shape": [4], "ensemble": ["1.pt"], "average": "probabilities"}, seeds=2
        )


def test_a_category_may_be_shifted_first_and_one_that_the_model_lacks_is_named(tmp_path):
    loaded = Loaded(tmp_path, models.Shifted, {"input_shape": [4]})

    def categories(values):
        return with_categories(loaded.config, loaded.samples(read(FRAME.assign(f_3=values))), loaded, []).categories

    assert categories(FRAME.f_3 - 2) == (3,)
    with pytest.raises(BadInput, match=r"'f_3' is 9 at .*Shifted cannot run.*index out of range"):
        categories(np.where(np.arange(ROWS) == 2, 9, FRAME.f_3))


def test_every_engine_refuses_a_category_that_torch_refuses(tmp_path):
    loaded, path = Loaded(tmp_path, models.Shifted, {"input_shape": [4]}), tmp_path / "model.onnx"
    rows = MARKET.features[:6]
    export_onnx(loaded.model, rows, path)
    for engine in (built(path, Options()), onnx_runtime.OnnxRuntime(path, onnx_runtime.CPU, Options())):
        for category, count in [(-3, 1), (6, 1), (-3, 2000)]:
            with pytest.raises(BadFeatures, match="domain"):
                engine(np.tile(np.float32([0, 0, 0, category]), (count, 1)))
        np.testing.assert_allclose(engine(rows[:1]), loaded(rows[:1]), atol=1e-6)


def test_the_check_of_an_int8_export_keeps_a_large_category_within_its_embedding(tmp_path):
    model = Forward(lambda self, x: self.minute(x[:, 0].long()) * x[:, 1:], minute=torch.nn.Embedding(1440, 3))
    rows = np.insert(VALUES, 0, 1439, axis=1)
    export_onnx(model, rows, path := tmp_path / "model.onnx")
    check_export(model, path.read_bytes(), rows, quantized=True)


def test_a_stored_ensemble_opens_from_its_class(tmp_path):
    loaded = Loaded(tmp_path, models.Shifted, {"input_shape": [4], "ensemble": ["1.pt"], "average": "outputs"}, seeds=2)
    save_compressed(loaded.model, {}, tmp_path / "stored")
    again = load_compressed(tmp_path / "stored", models.Shifted())[0]
    np.testing.assert_array_equal(run_module(again, MARKET.features), loaded(MARKET.features))
