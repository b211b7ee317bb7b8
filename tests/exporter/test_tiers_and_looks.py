"""A release's tiers, and the rows and looks that the gate counts, through the command line."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from small_job import run

from sparsegate import engines
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.gpu import tensorrt
from sparsegate.engines.onnx_runtime import OnnxRuntime
from sparsegate.engines.release import Release
from sparsegate.engines.windows import WholeWindows
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.demo import DemoModel
from sparsegate.exporter.pipeline import walk_forward
from sparsegate.exporter.pipeline.candidate import Variant
from sparsegate.exporter.pipeline.compressor import Compressor
from sparsegate.parity.verdict import Verdict

ONNXRUNTIME = ("--target", "onnxruntime")


def dense_model(project):
    model = DemoModel(64)
    model.load_state_dict(torch.load(project.checkpoint))
    return model.eval().requires_grad_(False)


class ReversedAbove(torch.nn.Module):
    """Long and short change places where the last feature is above a limit."""

    def __init__(self, model, limit):
        super().__init__()
        self.model, self.limit = model, limit

    def forward(self, x):
        return torch.where(x[:, -1:] > self.limit, self.model(x).flip(1), self.model(x))


class OverflowsAbove(ReversedAbove):
    def forward(self, x):
        return self.model(x) / (x.abs().amax(1, keepdim=True) <= self.limit)


def gated(project, candidate, *arguments):
    if isinstance(candidate, torch.nn.Module):
        module, candidate = candidate.eval(), project.folder / "theirs.onnx"
        shapes = ({0: torch.export.Dim("rows")},)
        torch.onnx.export(module, (torch.zeros(4, 32),), candidate, dynamic_shapes=shapes, external_data=False)
    ran = project.gate(candidate, "--out", project.folder / "gated", *ONNXRUNTIME, *arguments)
    assert ran.code in (0, 1), ran.text
    return Verdict.read(project.folder / "gated/parity.json")


def next_day(project, shifted_rows=0):
    book = pd.read_parquet(project.book)[:16_000]
    book["ts"] += pd.Timedelta(days=7)
    book.loc[: shifted_rows - 1, "f_031"] += 100
    book.to_parquet(project.folder / "later.parquet")
    return "--data", project.folder / "later.parquet"


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_usual_rows_stay_on_the_main_tier_and_wild_ones_get_the_dense_models_outputs(project, target):
    features, dense = pd.read_parquet(project.book).filter(like="f_").to_numpy("float32"), dense_model(project)
    engine = engines.load(project.out, target)

    def handed_over(rows):
        before = engine.tier_counts()["dense"]
        outputs = engine(rows)
        return (engine.tier_counts()["dense"] - before) / len(rows), outputs, dense(torch.tensor(rows)).numpy()

    main, last = Verdict.read(project.current / "parity.json").tiers
    assert handed_over(features)[0] == pytest.approx(last.share, abs=1e-4)
    assert main.share > 0.99
    for factor in (2, 3, 5):
        _, outputs, expected = handed_over(features[-4000:] * np.float32([factor, 1] * 16))
        assert (outputs.argmax(1) == expected.argmax(1)).mean() > 0.95
    share, outputs, expected = handed_over(features[-4000:] * 50)
    assert share == 1
    np.testing.assert_allclose(outputs, expected, atol=1e-4 * expected.std())


def test_a_release_records_its_audits_its_stress_and_its_data(project):
    verdict, manifest = Verdict.read(project.current / "parity.json"), Release.open(project.out).manifest
    for target in manifest.targets:
        audited = {audit.path: audit.judgement.rows for audit in verdict.audits if audit.target == target}
        assert sum(audited.values()) + verdict.worst.judgement.rows > 49_900
        assert {0, 1} <= {round(record.handed_over) for record in verdict.stress if record.target == target}
    assert [tier.file for tier in manifest.tiers] == ["model.onnx", "dense.onnx"]
    assert engines.load(project.out).identity == verdict.provenance["identity"]
    assert gated(project, project.out).provenance["data sha256"] == manifest.data_sha256
    assert gated(project, project.out, *next_day(project)).provenance["data sha256"] != manifest.data_sha256


def test_gate_judges_every_later_row(project):
    later = next_day(project, shifted_rows=4000)
    verdict = gated(project, ReversedAbove(dense_model(project), 50), *later)
    assert (verdict.status, verdict.worst.judgement.rows) == ("fail", 16_000)

    verdict = gated(project, project.out, *later)
    assert (verdict.status, verdict.tiers[1].gate_share) == ("pass", pytest.approx(0.25, abs=0.01))
    assert [audit.judgement.rows for audit in verdict.audits] == [round(16_000 * verdict.tiers[0].gate_share)]
    assert any("beyond the proven range" in note for note in verdict.notes)


def test_a_fault_on_early_rows_alone_blocks_a_pass(project):
    book = pd.read_parquet(project.book)
    book.loc[:299, "f_031"] += 100
    book.to_parquet(project.book)
    verdict = gated(project, ReversedAbove(dense_model(project), 50))
    assert {path.judgement.status for path in verdict.paths} == {"pass"}
    assert (verdict.status, verdict.audits[0].judgement.status) == ("fail", "fail")


def test_a_file_that_overflows_only_beyond_the_real_rows_is_reported_and_passes(project):
    largest = float(pd.read_parquet(project.book).filter(like="f_").abs().max().max())
    verdict = gated(project, OverflowsAbove(dense_model(project), 1.01 * largest))
    assert verdict.status == "pass", verdict.reasons
    assert min(record.agreement for record in verdict.stress) < 0.5


def test_the_dense_model_is_not_released_on_an_engine_that_clips(project, monkeypatch):
    run_model = OnnxRuntime.__call__
    largest = float(pd.read_parquet(project.book).filter(like="f_").abs().max().max())
    monkeypatch.setattr("sparsegate.exporter.pipeline.build.search", lambda job, maker, *_: maker.make(Variant()))
    monkeypatch.setattr(OnnxRuntime, "__call__", lambda engine, x: run_model(engine, x.clip(-largest, largest)))
    ran = project.build("--recipe", "auto", "--replace", *ONNXRUNTIME)
    assert (ran.code, "rows beyond the range" in ran.text) == (1, True), ran.text


def test_an_engine_is_not_blamed_for_earlier_rows_on_which_the_dense_model_overflows(project):
    book = pd.read_parquet(project.book)
    book.loc[101, book.filter(like="f_").columns] = 3e38
    book.to_parquet(project.book)
    ran = project.gate(project.out, *ONNXRUNTIME)
    assert (ran.code, "the dense model's own outputs" in ran.text) == (2, True), ran.text


def test_a_stream_that_is_wrong_once_it_has_prepared_fails(project, monkeypatch):
    class Stale(WholeWindows):
        sign = 1

        def prepare(self):
            self.sign = -1

        def push(self, row):
            outputs, self.sign = self.sign * super().push(row), 1
            return outputs

    monkeypatch.setattr(OnnxRuntime, "stream", lambda engine: Stale(engine, None))
    verdict = gated(project, project.out)
    assert [path.path for path in verdict.paths if path.judgement.status == "fail"] == ["stream"]


def test_another_rule_is_a_further_look_and_another_model_is_not(project):
    assert gated(project, project.out).looks == 1
    rule = '[-1, 0, 1]\noutputs = "logits"\nmin_confidence = 0.4'
    project.config.write_text(project.config.read_text().replace("[-1, 0, 1]", rule))
    verdict = gated(project, project.out)
    assert (verdict.looks, [(look.status, look.differs) for look in verdict.earlier]) == (2, [("pass", "another rule")])

    other = dense_model(project)
    other[-1].weight *= 1.5
    torch.save(other.state_dict(), project.checkpoint)
    assert gated(project, other).looks == 1


def test_changed_feature_code_needs_replace_and_stops_the_gate(project):
    code = project.folder / "features.py"
    code.write_text("def make(book):\n    return book.filter(like='f_')\n")
    project.config.write_text(project.config.read_text().replace("[data]", '[data]\nfunction = "features.py:make"'))
    assert project.build(*ONNXRUNTIME).code == 2
    assert project.build(*ONNXRUNTIME, "--replace").code == 0
    assert Release.open(project.out).manifest.code["features"]["features.py"].source == code.read_text()
    code.write_text(code.read_text().replace("return", "return 2 *"))
    for ran in (project.build(*ONNXRUNTIME), project.gate(project.out)):
        assert (ran.code, "features.py" in ran.text, "--replace" in ran.text) == (2, True, True)


def test_no_gpu_host_is_advised_for_a_graph_that_tensorrt_rejects(project, monkeypatch):
    def reject(model, options):
        raise Unsupported("no such operator")

    monkeypatch.setattr(tensorrt, "build_check", reject)
    monkeypatch.setattr(tensorrt, "unavailable", lambda: "there is no GPU")
    monkeypatch.setattr("sparsegate.exporter.pipeline.targets.gpu", lambda: None)
    ran = project.build("--from", project.out)
    assert (ran.code, "REJECTED" in ran.text, "run this on the GPU host" in ran.text) == (0, True, False)


@pytest.mark.slow
def test_folds_remake_the_variant_that_auto_chose_and_a_failing_one_blocks(project, monkeypatch):
    chosen, made = [], []

    def search(job, compressor, *_):
        chosen.append(Variant(Recipe(), recovery=0.0, tolerance=0.25))
        return compressor.make(chosen[0])

    class SpoilsTheSecondFold(Compressor):
        def make(self, variant):
            made.append(variant)
            recipe = Recipe.parse("structured:0.97")
            return super().make(Variant(recipe, recovery=0.0) if len(made) == 2 else variant)

    monkeypatch.setattr("sparsegate.exporter.pipeline.build.search", search)
    monkeypatch.setattr(walk_forward, "Compressor", SpoilsTheSecondFold)
    project.config.write_text(project.config.read_text().replace('recipe = "2:4"', "walk_forward = 2"))
    assert project.build().code == 1
    assert made == 2 * chosen
    folds = json.loads((project.out / "refused/0001/parity.json").read_text())["walk_forward"]
    found = [(fold["target"], fold["judgement"]["status"] == "fail") for fold in folds]
    assert found == [("cpu", False), ("onnxruntime", False), ("cpu", True), ("onnxruntime", True)]
    assert run("verify", project.out).code == 0
    assert gated(project, dense_model(project)).earlier[-1].status == "fail"

    assert project.build("--from", project.out, "--replace", *ONNXRUNTIME).code == 0
    assert made[2:] == 2 * [Variant.parse("2:4")]
    folds = json.loads((project.out / "current/parity.json").read_text())["walk_forward"]
    assert [fold["target"] for fold in folds] == 2 * ["onnxruntime"]
