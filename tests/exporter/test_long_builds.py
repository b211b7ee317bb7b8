"""On long data the gate and `monitor` still run every row, and give what they give from memory."""

import numpy as np
import pandas as pd
import pytest
from compare import assert_alike

from sparsegate.engines.release import Release
from sparsegate.exporter import chunked
from sparsegate.exporter.job import Job
from sparsegate.exporter.monitor import LiveLog, monitor_release
from sparsegate.exporter.pipeline import regate, runner
from sparsegate.exporter.pipeline.tiers import envelope_of
from sparsegate.parity.data import arrays


@pytest.fixture
def shorten(monkeypatch):
    def use():
        monkeypatch.setattr(arrays, "CHUNK_ROWS", 6000)
        monkeypatch.setattr(chunked, "MOST_ROWS", 2048)
        for name, value in (("EVERY_PATH_ROWS", 1000), ("SPREAD_RUNS", 2), ("RUN_ROWS", 16), ("OF_EACH_KIND", 8)):
            monkeypatch.setattr(runner, name, value)

    return use


def test_the_verdict_on_disk_is_that_from_memory(project, shorten):
    expected = regate.gate(Job.open(project.checkpoint), project.out, ["cpu"])
    shorten()
    job = Job.open(project.checkpoint)
    assert len(job.market) < len(job.stored) / 2
    found = regate.gate(job, project.out, ["cpu"])
    same = {"status", "paths", "audits", "tiers", "provenance", "looks"}
    assert_alike(found.model_dump(include=same), expected.model_dump(include=same))
    assert any("stands for the paths" in note for note in found.notes)


def test_a_path_that_differs_only_on_the_furthest_row_runs_every_row(project, shorten, monkeypatch):
    shorten()
    job = Job.open(project.checkpoint)
    features = job.stored.features[job.stored_split.gate[:]]
    furthest = features[envelope_of(Release.open(project.out).spec.tiers).reach(features).argmax()]
    paths_of, run_alone = runner.paths_of, []

    def with_a_fault(engine, sizes):
        paths = paths_of(engine, sizes)

        def alone(samples, on_progress):
            run_alone.append(len(samples))
            return paths["batch 1"](samples, on_progress) + 50 * (samples[:] == furthest).all(1)[:, None] * np.eye(3)[0]

        return paths | {"batch 1": alone}

    monkeypatch.setattr(runner, "paths_of", with_a_fault)
    verdict = regate.gate(job, project.out, ["cpu"])
    assert [path.path for path in verdict.paths if path.judgement.status == "fail"] == ["batch 1"]
    assert sum(run_alone) > verdict.paths[0].judgement.rows > 20 * run_alone[0]


def test_the_monitor_s_report_on_disk_is_that_from_memory(project, shorten):
    book = pd.read_parquet(project.book)[:20_000]
    book.to_parquet(project.book)
    log = book.assign(f_003=book.f_003.where(book.index < 15_000, book.f_003.shift()))[book.index % 7 > 0]
    log.to_parquet(project.folder / "log.parquet")
    live = LiveLog(project.folder / "log.parquet")
    expected = monitor_release(project.out, project.book, log=live)
    assert [feature.name for feature in expected.live.features] == ["f_003"]
    assert expected.live.decisions_changed
    shorten()
    assert_alike(monitor_release(project.out, project.book, log=live).model_dump(), expected.model_dump())
