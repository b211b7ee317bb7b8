"""Tiers, named features and finite outputs, on every target whose host code runs without a GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from gpu_chains import features
from onnx_chains import write_chain
from tiered_models import NAMES, TieredModel, ball, stand_in_resident, stand_in_torch

from sparsegate.engines import onnx_runtime, targets
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures, BadRelease
from sparsegate.engines.release import probe
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import Tier

ON_HOST = ["onnxruntime", "resident", "torch-sparse", "semi-structured"]
each_target = pytest.mark.parametrize("target", ON_HOST)
LAYOUTS = [Options(), Options(window=3), Options(window=3, features_first=True)]
each_layout = pytest.mark.parametrize("options", LAYOUTS, ids=["rows", "windows", "features first"])


@pytest.fixture
def serve(monkeypatch, tmp_path):
    with contextlib.ExitStack() as opened:

        def load(target, model):
            if target == "resident":
                stand_in_resident(monkeypatch)
            elif target in ("torch-sparse", "semi-structured"):
                stand_in_torch(monkeypatch)
            else:
                monkeypatch.setattr(onnx_runtime.cuda, "gpu", lambda: None)
            folder = tmp_path / target
            folder.mkdir()
            targets.build(target, model.spec, folder)
            return opened.enter_context(targets.load(target, model.spec, folder))

        yield load


@each_target
@pytest.mark.parametrize("radii", [(), (1.5,), (1.0, 2.5)])
def test_a_sample_goes_to_the_first_tier_that_may_answer_it(serve, tmp_path, target, radii):
    model = TieredModel(tmp_path, radii)
    engine, x = serve(target, model), model.samples(40)
    out = np.empty((1, 3), np.float32)
    model.assert_answers(engine(x), x)
    model.assert_answers(np.concatenate([engine(sample[None]) for sample in x]), x)
    model.assert_answers(np.concatenate([engine(sample[None], out).copy() for sample in x]), x)
    assert engine(x[:0]).shape == (0, 3)
    assert engine.tier_counts() == {tier: 3 * count for tier, count in model.counts(x).items()}
    assert min(model.counts(x).values()) > 0
    assert (engine.target, engine.feature_names, engine.identity) == (target, NAMES, model.spec.identity)


@each_layout
@pytest.mark.parametrize("target", ["onnxruntime", "resident"])
def test_a_window_is_handed_over_while_it_holds_a_row_beyond_the_range(serve, tmp_path, target, options):
    model = TieredModel(tmp_path, (1.5,), options)
    engine, rows = serve(target, model), 0.3 * features(12, len(NAMES))
    rows[5] *= 20
    stream = engine.stream()
    answers = [stream.push(row) for row in rows][options.window - 1 :]
    model.assert_answers(np.array(answers), model.windows(rows))
    assert engine.tier_counts() == {"main": len(answers) - options.window, "dense": options.window}


@each_layout
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("target", ["torch-sparse", "semi-structured"])
def test_tensors_on_the_device_are_handed_over_too(serve, tmp_path, target, options):
    model = TieredModel(tmp_path, (1.5,), options)
    engine, x = serve(target, model), model.samples(40)
    call = engine.module if target == "torch-sparse" else engine.on_device
    model.assert_answers(call(torch.tensor(x)).numpy(), x)
    assert engine.tier_counts() == model.counts(x)
    assert call(torch.tensor(x[:0])).shape == (0, 3)
    with pytest.raises(BadFeatures, match="must be"):
        call(torch.tensor(x).double())
    with pytest.raises(BadFeatures, match="overflow"):
        call(torch.tensor(np.sign(x) * np.float32(3e38)))
    x[31].flat[0] = np.nan
    with pytest.raises(BadFeatures, match=r"features\[31, 0"):
        call(torch.tensor(x))


@pytest.mark.parametrize("target", ["onnxruntime", "resident", "torch-sparse"])
def test_a_row_on_the_edge_goes_to_the_same_tier_on_every_path(serve, tmp_path, target):
    model, x = TieredModel(tmp_path, (1.5,)), features(100, len(NAMES))
    proven = model.spec.tiers[0].proven_range
    x = (proven.center + 1.5 * x / np.sqrt(np.mean(x**2, 1, keepdims=True)) / proven.inverse_scale).astype("f")
    x = x[((x >= proven.low) & (x <= proven.high)).all(1)]
    inside, engine = proven.contains(x), serve(target, model)
    assert 0.1 < inside.mean() < 0.9
    paths = [engine(x), np.concatenate([engine(row[None]) for row in x])]
    for outputs in paths + ([engine.module(torch.tensor(x)).numpy()] if target == "torch-sparse" else []):
        model.assert_answers(outputs, x, tiers=np.where(inside, 0, 1))


@each_target
@pytest.mark.parametrize("radii", [(), (1.5,)])
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_neither_features_nor_outputs_may_be_other_than_finite(serve, tmp_path, target, radii):
    model = TieredModel(tmp_path, radii)
    engine, x = serve(target, model), model.samples(20)
    engine(x[:1])
    before = engine.tier_counts()
    huge = np.sign(model.weights(-1)[:1]) * np.float32(3e38)
    for bad in (huge, huge.repeat(5, 0), huge.astype(np.float64)):
        for out in (None, np.empty((len(bad), 3), np.float32)):
            with pytest.raises(BadFeatures, match="overflow"):
                engine(bad, out)
    for value in (np.nan, np.inf, -np.inf):
        x[-1, 2] = value
        for batch in (x, x[-1:]):
            with pytest.raises(BadFeatures, match=rf"features\[{len(batch) - 1}, 2\]"):
                engine(batch)
    assert engine.tier_counts() == before
    model.assert_answers(engine(x[:1]), x[:1])


@each_target
@pytest.mark.parametrize("radii", [(), (1.5,)])
def test_out_may_overlap_the_features(serve, monkeypatch, tmp_path, target, radii):
    monkeypatch.setattr(onnx_runtime, "PIECE_VALUES", 4 * len(NAMES))
    model = TieredModel(tmp_path, radii, Options(batch_sizes=(1, 4)))
    engine, x = serve(target, model), model.samples(20)
    for count in (1, 3, 20):
        for start in (0, 5 * count):  # from the second, early outputs land on features that are not yet read
            shared = x[:count].copy()
            out = shared.ravel()[start : start + 3 * count].reshape(count, 3)
            model.assert_answers(engine(shared, out), x[:count])


@pytest.mark.parametrize("target", ["onnxruntime", "resident"])
def test_no_count_is_lost_between_threads(serve, tmp_path, target):
    model = TieredModel(tmp_path, (1.5,))
    engine, x = serve(target, model), model.samples(4000 if target == "onnxruntime" else 100)
    with ThreadPoolExecutor(4) as threads:
        model.assert_answers(np.concatenate(list(threads.map(engine, x[:, None]))), x)
    assert engine.tier_counts() == model.counts(x)
    engine.reset_tier_counts()
    engine(x[:7])
    assert engine.tier_counts() == model.counts(x[:7])


def test_a_second_tier_that_does_not_load_frees_the_first(monkeypatch, tmp_path):
    driver, model, folder = stand_in_resident(monkeypatch), TieredModel(tmp_path, (1.5,)), tmp_path / "resident"
    folder.mkdir()
    targets.build("resident", model.spec, folder)

    def refuse(*_):
        raise BadRelease("damaged")

    monkeypatch.setattr("sparsegate.engines.cpu.load_tiers", refuse)
    with pytest.raises(BadRelease, match="damaged") as failure:  # whose traceback keeps the first tier alive
        targets.load("resident", model.spec, folder)
    assert failure.traceback
    assert not driver.live


@pytest.mark.parametrize("wrong", ["main", "second", "dense"])
def test_the_replay_notices_a_change_in_any_tier(serve, tmp_path, wrong):
    model = TieredModel(tmp_path, (1.0, 2.5))
    engine, x = serve("onnxruntime", model), 0.2 * features(16, len(NAMES))
    assert model.counts(x)["main"] == len(x)
    probe.save(tmp_path / "probe.npz", x, {"onnxruntime": probe.replay(engine, x, large=False)})
    assert probe.check(engine, tmp_path / "probe.npz") is None
    write_chain(tmp_path / f"{wrong}.onnx", [len(NAMES), 8, 3], int8=False, seed=99)
    changed = targets.load("onnxruntime", model.spec, tmp_path / "onnxruntime")
    assert ("batch 1" if wrong == "main" else f"{wrong} tier") in probe.check(changed, tmp_path / "probe.npz")


def test_large_outputs_beyond_the_range_do_not_loosen_the_replay(serve, tmp_path):
    engine, x = serve("onnxruntime", TieredModel(tmp_path, (1.5,))), 0.2 * features(16, len(NAMES))
    x[-1] *= 1e6
    ways = probe.replay(engine, x, large=False)
    for way, row, change, noticed in [("batched", -1, 1.0, False), ("batched", 3, 1e-3, True)]:
        ways[way][row] += change
        probe.save(tmp_path / "probe.npz", x, {"onnxruntime": ways})
        assert bool(probe.check(engine, tmp_path / "probe.npz")) == noticed


def test_tiers_need_no_native_code(serve, monkeypatch, tmp_path):
    monkeypatch.setattr("sparsegate.engines.cpu.unavailable", lambda: "it needs Linux")
    model = TieredModel(tmp_path, (1.5,))
    engine, x = serve("onnxruntime", model), model.samples(20)
    model.assert_answers(np.concatenate([engine(sample[None]) for sample in x]), x)
    assert engine.tier_counts() == model.counts(x)


def test_only_the_last_tier_has_no_range(tmp_path):
    for ranges in ([], [ball(1)], [None, None], [None, ball(1)]):
        with pytest.raises(ValueError, match="proven range"):
            EngineSpec(tuple(Tier(str(place), tmp_path, proven) for place, proven in enumerate(ranges)))


class PolarsLike:
    """What the engine uses of a polars DataFrame."""

    def __init__(self, frame):
        self.columns, self._frame = list(frame.columns), frame

    def __getitem__(self, name):
        return self._frame[name].to_numpy()


TABLES = {
    "pandas": lambda frame: frame,
    "pyarrow": pa.Table.from_pandas,
    "polars": PolarsLike,
    "structured array": lambda frame: frame.to_records(index=False),
    "dict of columns": lambda frame: frame.to_dict("list"),
    "dicts": lambda frame: frame.to_dict("records"),
    "named tuples": lambda frame: list(frame.itertuples()),
    "series": lambda frame: [row for _, row in frame.iterrows()],
}


@pytest.mark.parametrize("target", ["cpu", "onnxruntime", "resident"])
def test_a_table_is_read_by_its_names(serve, tmp_path, target):
    model = TieredModel(tmp_path, (1.5,))
    engine, x = serve(target, model), model.samples(6)
    frame, expected = pd.DataFrame(x, columns=NAMES), engine(x)
    shuffled = frame[list(NAMES[::-1])].assign(symbol="A")
    for kind, table in TABLES.items():
        np.testing.assert_array_equal(engine(table(frame)), expected, kind)
        np.testing.assert_array_equal(engine(table(shuffled)), expected, kind)
        with pytest.raises(BadFeatures, match="missing: 'f_3'"):
            engine(table(frame.rename(columns={"f_3": "other"})))
    stream = engine.stream()
    for row in (shuffled.iloc[2], shuffled.to_records()[2], dict(shuffled.iloc[2]), [*shuffled.itertuples()][2]):
        np.testing.assert_array_equal(stream.push(row), engine(x[2:3])[0])
    with pytest.raises(BadFeatures, match="missing"):
        stream.push(pd.Series(x[0]))


@pytest.mark.parametrize("options", LAYOUTS[1:])
def test_a_window_model_takes_a_table_for_each_window(serve, tmp_path, options):
    model = TieredModel(tmp_path, (1.5,), options)
    engine, rows = serve("onnxruntime", model), features(6, len(NAMES))
    frame = pd.DataFrame(rows, columns=NAMES)[list(NAMES[::-1])]
    np.testing.assert_array_equal(engine([frame[i : i + 3] for i in range(4)]), engine(model.windows(rows)))
    with pytest.raises(BadFeatures, match="tables of 3 rows"):
        engine(frame)


def test_a_table_that_cannot_be_read_by_name_is_refused(serve, tmp_path):
    model = TieredModel(tmp_path, ())
    engine, frame = serve("onnxruntime", model), pd.DataFrame(model.samples(2), columns=NAMES)
    for table, words in [
        (pd.DataFrame(frame.to_numpy()), "'f_4' and 3 more"),
        (pd.concat([frame, frame[["f_1"]]], axis=1), "more than once: 'f_1'"),
        (frame.assign(f_2="bid"), "not an array of numbers"),
        (frame.to_dict("list") | {"f_0": [1.0]}, "differ in length"),
        ([frame.to_numpy()[0], frame.iloc[1]], "some have none"),
        (frame.iloc[0], "stream"),
    ]:
        with pytest.raises(BadFeatures, match=words):
            engine(table)
    unnamed = targets.load("onnxruntime", replace(model.spec, feature_names=()), tmp_path / "onnxruntime")
    with pytest.raises(BadFeatures, match="does not know its features' names"):
        unnamed(frame)
