"""`auto` against its clock, a host whose speed drifts, and a ledger that is not the one it wrote to."""

import math

import pytest
from own_model import write_folder

from sparsegate.engines.release.store import Store
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import search
from sparsegate.exporter.pipeline.workshop import Builder, export_dense
from sparsegate.exporter.progress import silent

pytestmark = pytest.mark.slow


@pytest.fixture
def workshop(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "TIMING_SECONDS", 0.01)
    job = Job.open(write_folder(tmp_path))
    return Builder(job, job.split, export_dense(job, tmp_path), Store(tmp_path / "release"), silent)


@pytest.fixture
def no_time(monkeypatch):
    """Only plain INT8 is tried."""
    readings = iter([0])
    monkeypatch.setattr(search, "monotonic", lambda: next(readings, math.inf))


def test_a_stage_that_is_running_stops_at_the_deadline(workshop, monkeypatch):
    stages = []
    workshop.progress = lambda stage, done: stages.append(stage)
    monkeypatch.setattr(search, "monotonic", lambda: math.inf if any("2:4" in stage for stage in stages) else 0)
    making = search.search(workshop, ["onnxruntime"]).making
    assert sum("2:4" in stage for stage in stages) == 1
    assert {candidate.recipe for candidate in making.candidates} == {"dense", "int8"}
    assert "ran out of time" in making.notes[-1]


@pytest.mark.usefixtures("no_time")
@pytest.mark.parametrize(("true_latency", "recipe"), [(0.9, "int8"), (1.2, "none")])
def test_a_host_that_speeds_up_does_not_make_a_slower_engine_win(workshop, monkeypatch, true_latency, recipe):
    slowness, opened, trial_engine = iter([1.6]), [], search.trial_engine
    monkeypatch.setattr(search, "trial_engine", lambda model, *rest: opened.append(model) or trial_engine(model, *rest))
    monkeypatch.setattr(
        search.Search, "_latency", lambda *_: next(slowness, 1) * (1 if opened[-1] == opened[0] else true_latency)
    )
    assert search.search(workshop, ["onnxruntime"]).making.recipe == recipe


def test_a_stored_search_enters_its_trials_in_a_ledger_that_lacks_them(workshop, monkeypatch):
    job = workshop.job
    job.config = job.config.model_copy(update={"build": job.config.build.model_copy(update={"search_minutes": 1e-9})})
    span = job.market.time_range(job.split.selection)
    search.search(workshop, ["onnxruntime"])
    tried = job.ledger.trials(span)
    assert tried
    job.ledger.path.unlink()
    chosen = search.search(workshop, ["onnxruntime"])
    assert job.ledger.trials(span) == tried
    monkeypatch.delattr(search.Search, "run")
    assert search.search(workshop, ["onnxruntime"]) == chosen
