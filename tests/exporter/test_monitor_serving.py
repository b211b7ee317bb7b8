"""`monitor` judges what a release serves on every row, as the gate does."""

import numpy as np
import pytest
import torch
from small_job import run
from stored_releases import amend, book, stored_project

from sparsegate import engines
from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import DENSE_MODEL, MODEL, StoredTier
from sparsegate.engines.tiers import DENSE, MAIN, ProvenRange
from sparsegate.exporter.config import read_config
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.models.load import load_model
from sparsegate.exporter.monitor import monitor_release
from sparsegate.exporter.user_sources import sources

ROWS, REACH = 20_000, 5.0
FEATURES = [f"f_{i}" for i in range(8)]


def dense_of(project):
    return load_model(project.checkpoint, read_config(project.config).model, project.folder)


def new_rows(project, wild=slice(0), **columns):
    """The model clips the `wild` rows, which have a feature far beyond its INT8 range."""
    frame = book(ROWS).assign(**columns)
    frame.loc[frame.index[wild], "f_0"] -= 40 * np.sign(frame.f_0)
    frame.to_parquet(project.folder / "new.parquet")
    return project.folder / "new.parquet", frame[FEATURES].to_numpy("f")


def measured(report, kind):
    return {measure.subject: measure.overall.value for measure in report.measures if measure.kind == kind}


@pytest.fixture
def old(tmp_path):
    return stored_project("mlp", tmp_path, ROWS)


@pytest.fixture(scope="module")
def tiered(tmp_path_factory):
    project = stored_project("mlp", tmp_path_factory.mktemp("tiered"), ROWS)
    export_onnx(dense_of(project), book(9)[FEATURES].to_numpy("f"), project.current / DENSE_MODEL)
    proven = ProvenRange((-REACH,) * 8, (REACH,) * 8, (0.0,) * 8, (0.0,) * 8, 1.0)
    tiers = [StoredTier(name=MAIN, file=MODEL, proven_range=proven), StoredTier(name=DENSE, file=DENSE_MODEL)]
    amend(project, format_version=2, tiers=tiers)
    return project


def test_a_short_wrong_stretch_raises_an_alert_that_says_when(old):
    data, x = new_rows(old, slice(3000, 3100))
    report = monitor_release(old.out, data, old.checkpoint)
    same = engines.load(old.out, "cpu")(x).argmax(1) == dense_of(old)(torch.tensor(x)).argmax(1).numpy()
    assert measured(report, "agreement")["dense model"] == pytest.approx(same.mean(), abs=1e-3)
    assert same.mean() > 0.98
    assert any(alert.startswith("agreement") and "2024-01-02 09:5" in alert for alert in report.alerts)


def test_one_thin_symbol_that_is_wrong_is_named(old):
    thin = slice(None, None, 200)
    data, _ = new_rows(old, thin, symbol=np.where(np.arange(ROWS) % 200, "BIG", "THIN"))
    ran = run("monitor", old.out, "--data", data, "--model", old.checkpoint)
    assert (ran.code, "of THIN" in ran.text) == (1, True)


@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_an_old_release_is_quiet_on_its_own_book_and_says_what_it_lacks(name, tmp_path):
    project = stored_project(name, tmp_path, ROWS)
    assert not monitor_release(project.out, project.book, project.checkpoint).alerts
    alone = monitor_release(project.out, project.book)
    assert (alone.alerts, alone.checks, "--model" in alone.notes[-1]) == ([], [], True)


@pytest.mark.parametrize(("wild", "alerts"), [(slice(3000, 3100), False), (slice(None, None, 10), True)])
def test_rows_that_are_handed_over_are_right_and_counted(tiered, wild, alerts):
    data, x = new_rows(tiered, wild)
    report, beyond = monitor_release(tiered.out, data), (abs(x) > REACH).any(1).mean()
    assert measured(report, "tier share") == pytest.approx({MAIN: 1 - beyond, DENSE: beyond})
    assert any(alert.startswith("tier share: dense") for alert in report.alerts) == alerts
    assert {check.status for check in report.checks} == {"pass"}


def test_changed_feature_code_stops_it(old):
    code = old.folder / "mine.py"
    code.write_text("def make(book):\n    return book.filter(like='f_')\n")
    old.config.write_text(old.config.read_text().replace("[data]", '[data]\nfunction = "mine.py:make"'))
    config, built = read_config(old.config), Release.open(old.out).manifest.config
    built["data"]["function"] = config.data.function
    amend(old, format_version=2, config=built, code=sources(config, old.folder))
    assert run("monitor", old.out, "--data", old.book, "--config", old.config).code == 0
    code.write_text("def make(book):\n    return 1.01 * book.filter(like='f_')\n")
    ran = run("monitor", old.out, "--data", old.book, "--config", old.config)
    assert (ran.code, "mine.py: the code of [data] function" in ran.text) == (2, True)
