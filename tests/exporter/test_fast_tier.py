"""A release with a fast tier, through every command."""

import numpy as np
import pandas as pd
import pytest
import torch
from small_job import run

from sparsegate import engines
from sparsegate.engines.release import Release
from sparsegate.exporter.demo import DemoModel
from sparsegate.exporter.job import Job
from sparsegate.exporter.monitor import LiveLog, monitor_release
from sparsegate.exporter.pipeline import build
from sparsegate.exporter.pipeline.candidate import Candidate, Variant
from sparsegate.exporter.pipeline.fast_tier import make_whole
from sparsegate.parity.errors import BadInput
from sparsegate.parity.verdict import Verdict

RECIPE = "int8+fast:0.75"


@pytest.fixture(scope="module")
def first_fast_build(first_build, tmp_path_factory):
    project = first_build[0].copy(tmp_path_factory.mktemp("fast") / "project")
    (project.folder / "sparsegate.ledger").unlink()
    ran = project.build("--recipe", RECIPE)
    assert ran.code == 0, ran.text
    return project


@pytest.fixture
def fast(first_fast_build, tmp_path):
    return first_fast_build.copy(tmp_path / "project")


def features_of(project):
    return pd.read_parquet(project.book).filter(like="f_").to_numpy("float32")


@pytest.mark.parametrize("text", ["+fast", "fast", "2:4+fast:", "2:4+fast:0.0", "2:4+fast:1", "2:4+faster", "3:4+fast"])
def test_a_recipe_that_is_misspelt_is_refused(text):
    with pytest.raises(BadInput, match="recipe"):
        Variant.parse(text)


def test_a_recipe_names_both_tiers():
    found = [Variant.parse(text) for text in ("2:4 + Fast", "structured:0.5+2:4+fast:.9", "int8")]
    assert [(str(one.recipe), one.fast) for one in found] == [("2:4", 0.875), ("structured:0.5+2:4", 0.9), ("int8", 0)]


@pytest.mark.slow
def test_it_answers_most_rows_and_hands_over_its_errors_and_the_unusual_rows(fast):
    features, dense = features_of(fast), DemoModel(64)
    dense.load_state_dict(torch.load(fast.checkpoint))
    expected = dense.eval()(torch.tensor(features)).argmax(1).numpy()
    engine, tiers = engines.load(fast.out, "cpu"), Verdict.read(fast.current / "parity.json").tiers
    wrong = np.mean(engine(features).argmax(1) != expected)
    shares = {name: count / len(features) for name, count in engine.tier_counts().items()}
    assert shares == pytest.approx({tier.name: tier.share for tier in tiers}, abs=0.003)
    assert 0.5 < shares["fast"] < 0.99
    alone = engines.load(fast.out, "onnxruntime")
    assert np.mean(alone(features).argmax(1) != expected) < wrong < 0.05
    assert list(alone.tier_counts()) == ["main", "dense"]
    engine.reset_tier_counts()
    engine(features[:500] + np.float32(4) * features.std(0))
    assert engine.tier_counts()["fast"] == 0


@pytest.mark.slow
def test_building_from_it_and_gating_it_are_the_same_look_and_other_limits_are_not(fast):
    first = Release.open(fast.out)
    assert fast.build("--from", fast.out).code == 0
    assert Release.open(fast.out).spec.identity == first.spec.identity
    assert fast.gate(fast.out, "--out", fast.folder / "gated").code == 0
    verdict = Verdict.read(fast.folder / "gated/parity.json")
    assert (verdict.looks, verdict.recipe, verdict.tiers[0].name) == (1, RECIPE, "fast")
    assert {case.target for case in verdict.stress if "fast tier" in case.name} == {"cpu"}
    assert run("verify", fast.out).code == 0

    candidate = Candidate.of_release(first, Job.open(fast.checkpoint))
    stored = candidate.metadata.model_dump()
    stored["fast"]["near_ties"]["margin"] *= 2
    wider = Candidate(candidate.model, type(candidate.metadata).model_validate(stored))
    assert len({candidate.sha256, wider.sha256, candidate.without_fast_tier().sha256}) == 3


@pytest.mark.slow
def test_a_live_log_is_held_against_the_tiers_of_its_target(fast):
    book = pd.read_parquet(fast.book)[-3000:]
    outputs = engines.load(fast.out, "cpu")(features_of(fast)[-3000:])
    book.assign(**{f"out_{n}": column for n, column in enumerate(outputs.T)}).to_parquet(fast.folder / "log.parquet")
    log = LiveLog(fast.folder / "log.parquet", ["out_*"], None)
    assert monitor_release(fast.out, log=log, target="cpu").live.outputs is None
    assert monitor_release(fast.out, log=log, target="onnxruntime").live.outputs.rows > 1000


@pytest.mark.slow
def test_bench_times_it_beside_another_release(fast, first_build, monkeypatch):
    monkeypatch.setattr("sparsegate.bench.in_order.SECONDS", 0.05)
    ran = run("bench", fast.out, "--model", fast.checkpoint, "--beside", first_build[0].out, "--target", "cpu")
    assert (ran.code, "consecutive selection rows" in ran.text) == (0, True), ran.text
    quick = "--target", "cpu", "--peer", "onnxruntime", "--batch", 1, "--seconds", 0.01
    ran = run("bench", fast.out, *quick, "--out", fast.folder / "bench")
    assert (ran.code, "without its fast tier" in ran.text) == (0, True), ran.text


@pytest.mark.slow
def test_auto_releases_its_reserve_as_a_second_look_if_the_gate_refuses_its_first_choice(fast, monkeypatch):
    def search(job, compressor, tiering, targets):
        candidate = make_whole(Variant.parse(RECIPE), compressor, tiering)
        stored = candidate.metadata.model_dump()
        stored["fast"]["near_ties"]["margin"] = 0
        return Candidate(
            candidate.model, type(candidate.metadata).model_validate(stored), candidate.without_fast_tier()
        )

    monkeypatch.setattr(build, "search", search)
    fast.configure("[gate]\nmin_agreement = 0.97")
    assert fast.build("--recipe", "auto").code == 0
    verdict, refused = (Verdict.read(folder / "parity.json") for folder in (fast.current, fast.out / "refused/0001"))
    assert (refused.recipe, verdict.recipe, verdict.looks) == (RECIPE, "int8", refused.looks + 1)
    assert not (fast.current / "fast.onnx").exists()


@pytest.mark.slow
def test_a_fold_makes_its_own_fast_tier(fast):
    fast.config.write_text(fast.config.read_text().replace("[build]", "[build]\nwalk_forward = 1"))
    assert fast.build("--recipe", RECIPE, "--target", "cpu", "--replace").code == 0
    job = Job.open(fast.checkpoint)
    assert [trial.recipe for trial in job.ledger.trials(job.market.time_range(job.split.gate))] == [RECIPE, RECIPE]


def test_a_fast_tier_needs_the_cpu_target(project):
    ran = project.build("--recipe", "2:4+fast", "--target", "onnxruntime")
    assert (ran.code, "--target cpu" in ran.text) == (2, True)
