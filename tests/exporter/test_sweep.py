"""`sparsegate sweep`, and the unstructured recipes through the gate."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from own_model import write_folder
from small_job import run

from sparsegate.exporter.compress import device
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import compressor
from sparsegate.exporter.sweep import answers, controls, points, timing
from sparsegate.exporter.sweep.questions import Questions
from sparsegate.exporter.sweep.results import Sweep
from sparsegate.exporter.sweep.study import Study

RECIPES = ("unstructured:0.8", "structured:0.5", "lottery:2")
ARGUMENTS = (*(word for recipe in RECIPES for word in ("--recipe", recipe)), "--seeds", 2, "--rounds", 2)


def sweep(folder, *arguments):
    return run("sweep", folder / "ckpt.pt", "--out", folder / "sweep", *arguments)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("swept")).parent
    ran = sweep(folder, *ARGUMENTS, "--step", "trials")
    assert ran.code == 0, ran.text
    return folder


@pytest.fixture
def folder(swept, tmp_path):
    return shutil.copytree(swept, tmp_path / "copy")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def study_of(folder):
    job = Job.open(folder / "ckpt.pt")
    return Study.of(job, job.rules.labels_for(job.market))


def test_the_table_holds_what_each_file_does_on_the_selection_rows(swept):
    job, found = Job.open(swept / "ckpt.pt"), Sweep.read(swept / "sweep")
    rows, book = job.split.selection, pd.read_parquet(swept / "book.parquet")
    features, mid = job.market.features[rows], job.market.mid[rows]
    assert [point.recipe for point in found.points] == ["dense fp32", *RECIPES[:2]]
    narrowed = 1 - (32 * 16 + 16 * 16 + 16 * 3) / (32 * 32 * 2 + 32 * 3)
    assert [point.sparsity for point in found.points] == pytest.approx([0, 0.8, narrowed], abs=1e-3)
    for point in found.points:
        model = swept / "sweep" / point.model
        classes = ReferenceEvaluator(str(model)).run(None, {"features": features})[0].argmax(1)
        assert point.bytes == model.stat().st_size
        assert point.accuracy == pytest.approx((classes == book["label"][rows]).mean(), abs=0.002)
        assert point.agreement == pytest.approx((classes == job.run_dense(features).argmax(1)).mean(), abs=0.002)
    positions = job.run_dense(features).argmax(1) - 1
    assert found.points[0].pnl_gross == pytest.approx(positions[:-1] @ np.diff(mid), abs=0.02)


def test_the_page_states_its_labels_its_gaps_and_three_answers(swept):
    page, found = (swept / "sweep/sweep.md").read_text(), Sweep.read(swept / "sweep")
    assert "Labels: the classes in the data's label column" in page
    assert "A count of zeros is not a speed-up" in page
    assert "lottery:2 has no point: a lottery recipe rewinds" in page
    assert "µs" not in page
    assert [len(answer.comparisons) for answer in found.answers] == [3, 8, 3]
    assert all(c.loss.low < c.loss.high for answer in found.answers for c in answer.comparisons)
    assert (swept / "sweep/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_trials_enter_the_ledger_and_the_gate_rows_stay_unseen(swept):
    job, found = Job.open(swept / "ckpt.pt"), Sweep.read(swept / "sweep")
    selection, gate = (job.market.time_range(rows) for rows in (job.split.selection, job.split.gate))
    assert [trial.onnx_sha256 for trial in job.ledger.trials(selection)] == [p.sha256 for p in found.points[1:]]
    assert job.ledger.trials(gate) == []
    assert '"look"' not in job.ledger.path.read_text()
    assert study_of(swept).market.times.max() == selection[1] < gate[0]


def test_a_rerun_runs_no_trial_and_owes_nothing_to_the_gate_rows(swept, folder, monkeypatch):
    book, gate = pd.read_parquet(folder / "book.parquet"), Job.open(folder / "ckpt.pt").split.gate
    book.loc[gate, ["f_000", "bid", "ask"]] += 5
    book.loc[gate, "label"] = 0
    book.to_parquet(folder / "book.parquet")
    for trial in (points.PointTrial, controls.TicketTrial, controls.TransferTrial):
        monkeypatch.delattr(trial, "run")
    assert sweep(folder, *ARGUMENTS, "--step", "trials").code == 0
    assert Sweep.read(folder / "sweep") == Sweep.read(swept / "sweep")


def change_book(folder, column):
    book = pd.read_parquet(folder / "book.parquet")
    book.loc[100, column] = (book.loc[100, column] + 1) % 3
    book.to_parquet(folder / "book.parquet")


CHANGES = {
    "a feature": lambda folder: change_book(folder, "f_003"),
    "a label": lambda folder: change_book(folder, "label"),
    "the weights": lambda folder: shutil.copyfile(folder / "init.pt", folder / "ckpt.pt"),
    "the model's code": lambda folder: edit(folder / "net.py", "self.body(x)", "self.body(2 * x)"),
    "a setting": lambda folder: edit(folder / "ckpt.toml", "retrain_samples = 640", "retrain_samples = 704"),
    "the split": lambda folder: edit(folder / "ckpt.toml", "horizon = 20", "horizon = 30"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_trial_is_reused_after_a_change_to(change, folder):
    before = study_of(folder).fingerprint()
    CHANGES[change](folder)
    assert study_of(folder).fingerprint() != before


def test_the_timing_step_resumes_and_refuses_a_changed_file(folder, monkeypatch):
    measure, calls = timing.time_calls, []

    def interrupted_once(job, engine, batch, seconds):
        calls.append(batch)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(job, engine, batch, 0.01)

    monkeypatch.setattr(timing, "time_calls", interrupted_once)
    assert sweep(folder, "--step", "timing").code != 0
    ran = sweep(folder, "--step", "timing")
    assert (ran.code, calls) == (0, [1, 256, 1, 1, 256, 1, 256])
    assert "Batch 256, µs p50 / p95 / p99" in ran.text
    rows = list(csv.DictReader((folder / "sweep/sweep.csv").read_text().splitlines()))
    assert len(rows) == 3
    assert all(0 < float(row["batch_1_p50_us"]) <= float(row["batch_1_p99_us"]) for row in rows)
    (folder / "sweep" / rows[1]["model"]).write_bytes(b"other")
    ran = sweep(folder, "--step", "timing")
    assert (ran.code, "unstructured:0.8, is missing or has changed" in ran.text) == (2, True)


def test_a_control_that_the_data_cannot_bear_says_so(swept):
    study = study_of(swept)
    questions = Questions(replace(study, labels=study.labels * np.nan), 3, 2)
    assert questions.trials() == []
    assert [answer.answer[:41] for answer in questions.answers({})] == ["Not measured: the controls train on label"] * 3
    rare = replace(study.regimes["volatile"], held_out=study.selection[:50])
    questions = Questions(replace(study, regimes=study.regimes | {"volatile": rare}), 3, 2)
    assert questions.trials() == [controls.TicketTrial(seed, 2) for seed in range(3)]
    assert "the volatile regime has" in questions.no_transfer


def test_a_ticket_beats_a_random_mask_where_one_feature_holds_the_signal(swept):
    study = study_of(swept)
    labels = np.digitize(study.market.features[:, 5], np.quantile(study.market.features[:, 5], [1 / 3, 2 / 3]))
    keys = {"retrain_samples": 4000, "retrain_rate": 0.02, "round_fraction": 0.7}
    settings = study.inputs.settings.model_copy(update=keys)
    study = replace(study, labels=labels.astype(float), inputs=replace(study.inputs, settings=settings))
    questions = Questions(study, 4, 2)
    scores = [controls.ARMS.validate_json(trial.run(study)[controls.SCORES]) for trial in questions.tickets]
    assert all(arms["ticket"].loss < arms["random mask"].loss for arms in scores)
    assert all(arms["ticket"].accuracy > 0.8 for arms in scores)


def test_the_constant_guess_scores_as_the_training_labels_frequencies_do(swept):
    study = study_of(swept)
    training, held_out = (
        study.labelled(rows).labels for rows in (study.inputs.calibration.samples.rows, study.selection)
    )
    shares = np.bincount(training.astype(int)) / len(training)
    guess = controls.ARMS.validate_json(controls.TicketTrial(0, 1).run(study)[controls.SCORES])[answers.GUESS]
    assert guess.loss == pytest.approx(-np.log(shares[held_out.astype(int)]).mean(), abs=1e-3)
    assert guess.accuracy == pytest.approx((held_out == shares.argmax()).mean())


@pytest.mark.parametrize("trial", [controls.TicketTrial, controls.TransferTrial])
def test_the_controls_train_on_the_cpu_a_model_that_fails_on_the_gpu(swept, trial, monkeypatch):
    class Pinned(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x - torch.zeros(32))

    study = study_of(swept)
    monkeypatch.setattr(device, "accelerator", lambda: "meta")
    with pytest.warns(UserWarning, match="on the CPU"):
        outcome = trial(0, 1).run(replace(study, inputs=replace(study.inputs, dense=Pinned(32, 3).eval())))
    assert all(np.isfinite(score.loss) for score in controls.ARMS.validate_json(outcome[controls.SCORES]).values())


def test_a_misspelt_layer_stops_the_sweep(folder):
    edit(folder / "ckpt.toml", "[compress]", '[compress]\nkeep_dense = ["bodi.0"]')
    ran = sweep(folder, *ARGUMENTS)
    assert (ran.code, "bodi.0" in ran.text) == (2, True), ran.text


@pytest.mark.slow
def test_points_from_two_kinds_of_device_are_called_incomparable(folder, monkeypatch):
    assert "not comparable" not in (folder / "sweep/sweep.md").read_text()
    monkeypatch.setattr(compressor, "accelerator", lambda: "other")
    ran = sweep(folder, "--recipe", RECIPES[0], "--recipe", "int8", "--seeds", 0, "--step", "trials")
    assert "The points are not comparable" in ran.text
    assert "int8 on other" in ran.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--seeds", 1), "an interval needs 2"),
        (("--rounds", 0), "a ticket needs 1"),
        (("--recipe", "auto"), "unknown recipe 'auto'"),
        (("--target", "tpu"), "no target 'tpu'"),
        (("--step", "timing", "--target", "onnxruntime"), "were judged on cpu"),
        (("--step", "timing", "--out", "no-such-sweep"), "Run the trials first"),
    ],
)
def test_bad_arguments(swept, arguments, words):
    ran = sweep(swept, *arguments)
    assert (ran.code, words in ran.text) == (2, True), ran.text


@pytest.mark.slow
def test_a_config_with_no_labels_gets_a_stated_definition(folder):
    edit(folder / "ckpt.toml", 'label = "label"\n', "")
    ran = sweep(folder, "--recipe", "2:4", "--seeds", 0, "--step", "trials")
    assert "as the mid moves by more than 0 in 20 rows. The config defines no labels" in ran.text
    assert Sweep.read(folder / "sweep").points[1].accuracy > 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["unstructured:0.9", "lottery:10", "movement:0.9"])
def test_each_method_meets_the_gate_and_its_report_warns_about_zeros(folder, recipe):
    both = {"trained": torch.load(folder / "ckpt.pt"), "start": torch.load(folder / "init.pt")}
    torch.save(both, folder / "both.pt")
    edit(folder / "ckpt.toml", "[compress]", '[compress]\ninitial_weights = "both.pt"\ninitial_key = "start"')
    ran = run("build", folder / "ckpt.pt", "--out", folder / "release", "--recipe", recipe, "--target", "cpu")
    assert ran.code == 1, ran.text
    assert not (folder / "release/current").exists()
    assert "A count of zeros is not a speed-up" in ran.text
    (report,) = (folder / "release/refused").glob("*/report.html")
    assert "A count of zeros is not a speed-up" in report.read_text()
