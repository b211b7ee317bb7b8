"""`auto` against its clock, a host whose speed drifts, and a ledger that is not the one it wrote to."""

import math
from dataclasses import replace

import pytest
from own_model import write_folder

from sparsegate.engines.timing import Timing
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import search
from sparsegate.exporter.pipeline.cache import StageCache
from sparsegate.exporter.pipeline.compressor import Compressor, Inputs
from sparsegate.exporter.pipeline.tiers import Tiering
from sparsegate.exporter.progress import silent
from sparsegate.parity.rules import GateSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "TIMING_SECONDS", 0.01)
    return Job.open(write_folder(tmp_path))


def searched(job, progress=silent, target="onnxruntime"):
    compressor = Compressor(Inputs.of(job, job.split), StageCache(job.root / "release"), progress)
    return search.search(job, compressor, Tiering(job, job.split), [target])


@pytest.fixture
def no_time(monkeypatch):
    """Only plain INT8 is tried."""
    readings = iter([0])
    monkeypatch.setattr(search, "monotonic", lambda: next(readings, math.inf))


def test_a_stage_that_is_running_stops_at_the_deadline(job, monkeypatch):
    stages = []
    monkeypatch.setattr(search, "monotonic", lambda: math.inf if any("2:4" in stage for stage in stages) else 0)
    metadata = searched(job, lambda stage, done: stages.append(stage)).metadata
    assert sum("2:4" in stage for stage in stages) == 1
    assert {candidate.recipe for candidate in metadata.candidates} == {"dense", "int8"}
    assert "ran out of time" in metadata.notes[-1]


@pytest.mark.usefixtures("no_time")
@pytest.mark.parametrize(("true_latency", "recipe"), [(0.9, "int8"), (1.2, "none")])
def test_a_host_that_speeds_up_does_not_make_a_slower_engine_win(job, monkeypatch, true_latency, recipe):
    slowness, opened, trial_engine = iter([1.6]), [], search.trial_engine

    def open_engine(spec, target):
        opened.append(spec.tiers[0].model)
        return trial_engine(spec, target)

    monkeypatch.setattr(search, "trial_engine", open_engine)
    monkeypatch.setattr(
        search.Search, "_latency", lambda *_: next(slowness, 1) * (1 if opened[-1] == opened[0] else true_latency)
    )
    assert searched(job).metadata.recipe == recipe


def test_a_stored_search_enters_its_trials_in_a_ledger_that_lacks_them(job, monkeypatch):
    job.config = job.config.model_copy(update={"build": job.config.build.model_copy(update={"search_minutes": 1e-9})})
    monkeypatch.setattr(search.Search, "_latency", lambda *_: 1.0)  # timings decide which candidates are tried
    selection = job.market.time_range(job.split.selection)
    searched(job)
    tried = job.ledger.trials(selection)
    assert tried
    job.ledger.path.unlink()
    chosen = searched(job)
    assert job.ledger.trials(selection) == tried
    monkeypatch.delattr(search.Search, "run")
    assert searched(job) == chosen


def test_a_fast_tier_that_pays_wins_with_a_reserve_and_spares_the_wide_candidates(job, monkeypatch):
    def timed(job, runners, batch, seconds):
        took = {"fast": 20.0, "main": 100.0}
        means = {name: took[engine.tiers[0].name] * (1 + (len(engine.tiers) == 1)) for name, engine in runners.items()}
        return {name: Timing(mean, 100, 100, 0, mean, 1, mean) for name, mean in means.items()}

    monkeypatch.setattr(search, "time_in_order", timed)
    monkeypatch.setattr(search, "FAST_WIDTH", 0.75)
    monkeypatch.setattr(search, "FRACTIONS", (0.125, 0.5))
    job.rules = replace(job.rules, gate=GateSettings(min_agreement=0.9, min_kappa=0.8, pnl_margin=1e6))
    chosen = searched(job, target="cpu")
    assert chosen.metadata.recipe == f"{chosen.reserve.metadata.recipe}+fast:0.25"
    assert (chosen.fast_tier.model.exists(), chosen.reserve.fast_tier) == (True, None)
    assert not any("structured" in candidate.recipe for candidate in chosen.metadata.candidates)
