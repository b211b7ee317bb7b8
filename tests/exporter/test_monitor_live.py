"""A live log that differs from the build's features raises an alert that names them, and a faithful one none."""

import json

import numpy as np
import pandas as pd
import pytest
from small_job import run
from stored_releases import amend, book, stored_project

from sparsegate import engines
from sparsegate.engines.release import Release
from sparsegate.exporter.monitor import LiveLog, monitor_release
from sparsegate.parity.errors import BadInput

ROWS, ALPHA = 4000, 0.8
FEATURES = [f"f_{i}" for i in range(8)]
RAW = book(ROWS)
RAW["ts"] = RAW.ts.dt.floor("3s") + pd.Timedelta(123_456_789, "ns")  # three rows share each time


def make_project(name, folder):
    project = stored_project(name, folder, 1)
    (project.folder / "mine.py").write_text(
        f"def make(book):\n    return book.filter(like='f_').ewm(alpha={ALPHA}, adjust=False).mean()\n"
    )
    project.config.write_text(project.config.read_text().replace("[data]", '[data]\nfunction = "mine.py:make"'))
    built = Release.open(project.out).manifest.config
    built["data"]["function"] = "mine.py:make"
    amend(project, config=built)
    RAW.to_parquet(project.book)
    return project


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    return make_project("mlp", tmp_path_factory.mktemp("mlp"))


def quote_loop(alpha=ALPHA, raw=RAW):
    """The features again, as a live program would compute them: a row at a time, in float32."""
    values, alpha = raw[FEATURES].to_numpy("f", copy=True), np.float32(alpha)
    for row in range(1, len(values)):
        values[row] = values[row - 1] + alpha * (values[row] - values[row - 1])
    return raw.assign(**dict(zip(FEATURES, values.T, strict=True)))


def with_outputs(project, log):
    stream = engines.load(project.out, "cpu").stream()
    pushed = (stream.push(row) for row in log[FEATURES].to_numpy("f").copy(order="C"))
    outputs = np.array([np.full(3, np.nan) if y is None else y.copy() for y in pushed])
    return log.assign(**{f"out_{i}": column for i, column in enumerate(outputs.T)})


def decisions(project, log):
    return with_outputs(project, log).filter(like="out_").to_numpy().argmax(1)


def watch(project, log, with_book=True, data=None):
    log.to_parquet(project.folder / "log.parquet")
    live = LiveLog(project.folder / "log.parquet", ["out_*"] if "out_0" in log else [])
    return monitor_release(project.out, data or project.book if with_book else None, None, project.config, live)


def live_alerts(report):
    return [alert for alert in report.alerts if alert.startswith("live")]


@pytest.mark.parametrize("name", ["mlp", "lstm"])
def test_a_faithful_log_raises_no_alert(name, tmp_path):
    project = make_project(name, tmp_path)
    log = with_outputs(project, quote_loop()).assign(ts=RAW.ts.dt.round("us"))
    log[log.columns[::-1]].to_csv(tmp_path / "log.csv", index=False, float_format="%g")
    words = "monitor", project.out, "--log", tmp_path / "log.csv", *(f"--outputs=out_{i}" for i in range(3))
    ran = run(*words, "--data", project.book, "--config", project.config, "--json")
    alerts, live = (json.loads(ran.text)[key] for key in ("alerts", "live"))
    assert alerts == []
    assert (ran.code, live["matched_rows"], live["decisions_changed"], live["features"]) == (0, ROWS, 0, [])
    assert run(*words).code == 0


def test_a_feature_that_is_a_row_late_is_named_with_its_start_and_its_cost(mlp):
    log = quote_loop()
    log.loc[3000:, "f_2"] = log.f_2.shift()
    report = watch(mlp, with_outputs(mlp, log))
    (alert,), (late,) = live_alerts(report), report.live.features
    assert alert.startswith("live feature f_2")
    assert alert.endswith("a row late")
    assert pd.Timestamp(late.time_range[0]) == RAW.ts[3000].floor("us")
    changed = (decisions(mlp, log) != decisions(mlp, quote_loop())).sum()
    assert changed > 5
    assert late.decisions_changed == report.live.decisions_changed == pytest.approx(changed, abs=1)


def test_each_feature_with_another_smoothing_constant_is_named(mlp):
    alpha = np.where(np.isin(FEATURES, ["f_1", "f_5"]), 0.75, ALPHA)
    found = {feature.name: feature for feature in watch(mlp, quote_loop(alpha)).live.features}
    assert found.keys() == {"f_1", "f_5"}
    alone = quote_loop().assign(f_5=quote_loop(alpha).f_5)
    changed = (decisions(mlp, alone) != decisions(mlp, quote_loop())).sum()
    assert found["f_5"].decisions_changed == pytest.approx(changed, abs=2)


def test_a_log_may_skip_rows_and_round_its_times(mlp):
    log = quote_loop().assign(ts=RAW.ts.dt.floor("ms"))
    kept = np.random.default_rng(0).random(ROWS) < 0.4
    report = watch(mlp, log[kept])
    assert (live_alerts(report), report.live.matched_rows) == ([], kept.sum())
    late = watch(mlp, log.assign(f_2=log.f_2.shift(fill_value=0))[kept])
    assert [feature.name for feature in late.live.features] == ["f_2"]


def test_a_fault_on_one_symbol_names_it(mlp, tmp_path):
    pd.concat([RAW.assign(symbol=name) for name in "ABC"]).to_parquet(tmp_path / "book.parquet")
    log = pd.concat([quote_loop().assign(symbol="B"), quote_loop().assign(symbol="C", f_7=0.0)])
    (found,) = watch(mlp, log, data=tmp_path / "book.parquet").live.features
    assert (found.name, found.symbols) == ("f_7", ["C"])
    with pytest.raises(BadInput, match="names none"):
        watch(mlp, quote_loop(), data=tmp_path / "book.parquet")


@pytest.mark.parametrize("with_book", [True, False])
def test_outputs_of_another_model_raise_an_alert(mlp, with_book):
    log = with_outputs(mlp, quote_loop())
    log.loc[2000:2099, ["out_0", "out_2"]] = log.loc[2000:2099, ["out_2", "out_0"]].to_numpy()
    report = watch(mlp, log, with_book)
    (alert,) = live_alerts(report)
    assert alert.startswith("live outputs")
    assert 50 < report.live.outputs.decisions_changed <= 100


def test_a_log_that_cannot_be_held_against_the_book_is_never_called_faithful(mlp):
    log = quote_loop()
    with pytest.raises(BadInput, match="not of your own clock"):
        watch(mlp, log.assign(ts=log.ts + pd.Timedelta(40, "us")))
    with pytest.raises(BadInput, match="no column 'f_3'"):
        watch(mlp, log.drop(columns="f_3"))
    log.loc[2001:, "ts"] += pd.Timedelta(40, "us")
    (alert,) = live_alerts(watch(mlp, log))
    assert "could not be checked" in alert


def test_a_config_of_its_own_says_how_to_read_the_log(mlp, tmp_path):
    quote_loop().rename(columns={"ts": "seen_at"}).to_parquet(tmp_path / "log.parquet")
    (tmp_path / "log.toml").write_text('[data]\ntime = "seen_at"\n')
    words = "monitor", mlp.out, "--log", tmp_path / "log.parquet"
    refused = run(*words)
    assert (refused.code, "--log-config" in refused.text) == (2, True)
    assert run(*words, "--log-config", tmp_path / "log.toml").code == 0
    assert run("monitor", mlp.out).code == 2
