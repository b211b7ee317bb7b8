"""A shifted book raises an alert, and another day of the same market does not."""

import json

import numpy as np
import pytest
import torch
import zoo
from books import read
from onnx_chains import write_chain
from small_job import run

from sparsegate.engines import lowering, reference
from sparsegate.engines.errors import BadRelease
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.monitor import baselines, compare
from sparsegate.exporter.monitor.activations import Activations
from sparsegate.parity.data.market import Samples
from sparsegate.parity.data.simulate import simulate_book
from sparsegate.parity.errors import BadInput
from sparsegate.parity.rules import DecisionSettings, Rules

RULES = Rules(DecisionSettings(positions=(-1, 0, 1)))
FEATURES = [f"f_{i:03}" for i in range(32)]


def samples(frame):
    return Samples(read(frame), np.arange(len(frame)), 1, (32,))


def changed(change, rows=slice(None), columns=FEATURES):
    frame = simulate_book(8000, 99)
    frame.loc[rows, columns] = change(frame.loc[rows, columns])
    return frame


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chain(tmp_path_factory.mktemp("monitor") / "model.onnx", [32, 48, 48, 3])


@pytest.fixture(scope="module")
def stored(model):
    return json.loads(json.dumps(baselines(model, samples(simulate_book(30_000, 0)), RULES)))


@pytest.fixture(scope="module")
def watch(model, stored):
    return lambda frame: compare(stored, model, samples(frame), RULES)


def test_layer_measures_equal_a_numpy_reference(model):
    x = 3 * np.random.default_rng(0).standard_normal((1500, 32), np.float32)
    x[:, 1:] = x[:, :1] * 0.1 + 2  # one direction only, so that some units never fire
    outputs, measures = Activations(model)(x)
    first, *rest = lowering.lower(model).chain()
    hidden = reference.linear(first, x)
    assert measures["activation sparsity", "layer_0"] == pytest.approx((hidden == 0).mean(), abs=1e-4)
    assert measures["dead units", "layer_0"] == (hidden == 0).all(0).mean() > 0
    assert measures["INT8 saturation", "layer_0"] == pytest.approx((abs(x) / first.input_scale > 127.5).mean())
    assert measures["INT8 saturation", "layer_0"] > 0
    np.testing.assert_allclose(outputs, reference.run_chain(rest, hidden), atol=0.05)


@pytest.mark.parametrize("rows", [300, 2000, 20_000])
def test_other_days_of_the_same_market_raise_no_alert(watch, rows):
    assert [alert for seed in range(1, 6) for alert in watch(simulate_book(rows, seed)).alerts] == []


@pytest.mark.parametrize(
    ("frame", "alert"),
    [
        (changed(lambda f: f + 1), "feature shift"),
        (changed(lambda f: f * 3), "INT8 saturation: layer_0"),
        (changed(lambda f: f * 3), "entropy"),
        (changed(lambda f: f / 3), "feature spread"),
        (changed(lambda f: f * 0 + 1), "dead units: layer_0"),
        (changed(lambda f: f - 3), "decisions"),
        (changed(lambda f: f + 1.2, rows=slice(6000, None)), "feature shift is"),
    ],
)
def test_a_shifted_book_raises_an_alert(watch, frame, alert):
    assert any(raised.startswith(alert) for raised in watch(frame).alerts)


@pytest.mark.parametrize(("change", "note"), [(lambda f: f * 0, "Frozen: f_007."), (lambda f: f + 3, ": f_007 (+")])
def test_one_broken_feature_is_named(watch, change, note):
    report = watch(changed(change, columns=["f_007"]))
    assert report.alerts
    assert note in " ".join(report.notes)


def test_too_few_rows_and_newer_baselines_are_refused(watch, model, stored):
    with pytest.raises(BadInput, match="too few rows"):
        watch(simulate_book(100, 1))
    with pytest.raises(BadRelease, match="format 2"):
        compare(stored | {"format_version": 2}, model, samples(simulate_book(300, 1)), RULES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp_activations", "conv1d", "lstm", "transformer", "tabl"])
def test_each_kind_of_model_has_layers_to_watch(name, tmp_path):
    family = zoo.FAMILIES[name]
    dense, inputs = family.make(), np.asarray(family.inputs(9))
    export_onnx(dense, inputs, tmp_path / "model.onnx")
    outputs, measures = Activations(tmp_path / "model.onnx")(inputs)
    np.testing.assert_allclose(outputs, dense(torch.from_numpy(inputs)).detach(), atol=1e-4)
    sparsity = [value for (kind, _), value in measures.items() if kind == "activation sparsity"]
    assert 0 < np.mean(sparsity) < 1


def test_the_command_needs_only_the_release(project, tmp_path):
    live = simulate_book(8000, 1).drop(columns="label")
    live[live.columns[::-1]].to_csv(tmp_path / "same.csv", index=False)
    quiet = run("monitor", project.out, "--data", tmp_path / "same.csv")
    assert (quiet.code, quiet.text.endswith("No alerts.")) == (0, True)

    changed(lambda f: f * 2 + 1).to_parquet(tmp_path / "shifted.parquet")
    loud = run("monitor", project.out, "--data", tmp_path / "shifted.parquet", "--json", "--model", project.checkpoint)
    report = json.loads(loud.text)
    assert (loud.code, report["rows"], bool(report["alerts"])) == (1, 8000, True)
    assert {"agreement", "INT8 saturation", "dead units"} <= {measure["kind"] for measure in report["measures"]}

    live.drop(columns="f_003").to_parquet(tmp_path / "short.parquet")
    refused = run("monitor", project.out, "--data", tmp_path / "short.parquet")
    assert (refused.code, "no column 'f_003'" in refused.text) == (2, True)


@pytest.mark.slow
def test_a_users_function_is_found_only_through_their_config(project):
    (project.folder / "mine.py").write_text("def make(book):\n    return book.filter(like='f_')\n")
    project.config.write_text(project.config.read_text().replace("[data]", '[data]\nfunction = "mine.py:make"'))
    assert project.build("--target", "cpu", "--replace").code == 0
    alone = run("monitor", project.out, "--data", project.book)
    assert (alone.code, "Pass --config" in alone.text) == (2, True)
    assert run("monitor", project.out, "--data", project.book, "--config", project.config).code == 0
