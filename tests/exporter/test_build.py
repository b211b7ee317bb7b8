"""The main job and the commands around it, through the command line."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from small_job import run

from sparsegate import engines, exporter
from sparsegate.engines.cuda import gpu
from sparsegate.engines.release import Release
from sparsegate.exporter import api
from sparsegate.exporter.compress import stages
from sparsegate.exporter.demo import DemoModel
from sparsegate.exporter.pipeline import release
from sparsegate.exporter.pipeline.compressor import own_code
from sparsegate.exporter.pipeline.gate import Gate
from sparsegate.parity.records import LatencyRecord
from sparsegate.parity.verdict import Verdict

CPU = ("--target", "cpu", "--replace")


def dense_model(project):
    model = DemoModel(64)
    model.load_state_dict(torch.load(project.checkpoint))
    return model.eval()


def verdict_of(folder):
    return Verdict.read(folder / "parity.json")


def test_the_released_engines_decide_like_the_checkpoint(project):
    features = pd.read_parquet(project.book).filter(like="f_").to_numpy("float32")[-4000:].copy()
    expected = dense_model(project)(torch.from_numpy(features)).argmax(1).numpy()
    for target in ("cpu", "onnxruntime"):
        assert (engines.load(project.out, target)(features).argmax(1) == expected).mean() > 0.95
    files = {"manifest.json", "model.onnx", "compressed.safetensors", "probe.npz", "parity.json", "report.html"}
    assert files <= {path.name for path in project.current.iterdir()}
    weights = [onnx.numpy_helper.to_array(t) for t in onnx.load(project.current / "model.onnx").graph.initializer]
    hidden = [w for w in weights if w.shape == (64, 64)]
    assert len(hidden) == 2
    assert all(w.dtype == np.int8 and (w.reshape(-1, 4) != 0).sum(1).max() == 2 for w in hidden)
    ran = {(path.target, path.path) for path in verdict_of(project.current).paths}
    assert {(target, f"batch {size}") for target in ("cpu", "onnxruntime") for size in (1, 256, 4096)} <= ran


@pytest.mark.skipif(gpu() is not None, reason="describes a host with no GPU")
def test_a_host_with_no_gpu_gives_the_command_that_finishes_the_job(first_build, project):
    assert "simulated" in first_build[1].text
    assert "No TensorRT engine was released" in first_build[1].text
    first = Release.open(project.out)
    ran = project.build("--from", project.out)
    command = shlex.split(ran.text[ran.text.rindex("sparsegate build") :])
    assert command[2:5] == [str(project.checkpoint), "--from", str(project.out)]
    second = Release.open(project.out)
    assert second.folder != first.folder
    assert second.model.read_bytes() == first.model.read_bytes()
    assert verdict_of(second.folder).files_gated == 1
    assert project.build("--target", "tensorrt").code == 3


def test_a_refusal_says_why_and_a_loosened_limit_is_named(project):
    before = project.current
    refused = project.build("--recipe", "structured:0.97", *CPU)
    assert refused.code == 1
    assert "Nothing was released" in refused.text
    assert project.current == before
    assert {path.name for path in (project.out / "refused/0001").iterdir()} == {"parity.json", "report.html"}
    assert verdict_of(project.out / "refused/0001").advice

    loose = "min_agreement = 0.1\nmin_kappa = -1\nmax_reversals = 1\nmin_stretch_agreement = 0\nmin_decision_match = 0"
    project.configure(f"[gate]\n{loose}\npnl_margin = 1e9")
    assert project.build("--recipe", "structured:0.97", *CPU).code == 0
    assert len(Release.open(project.out).manifest.loosened) == 6
    assert "min_agreement = 0.1" in run("verify", project.out).text
    assert verdict_of(project.current).looks == 2

    assert run("rollback", project.out).code == 0
    assert project.current == before
    assert run("rollback", project.out).code == 2


def test_only_the_code_of_compression_discards_finished_stages(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(exporter.__file__).parent, tmp_path / "exporter")
    monkeypatch.setattr(exporter, "__file__", copy / "__init__.py")
    before = own_code()
    for path in (copy / "cli").glob("*.py"):
        path.write_text("other help")
    assert own_code() == before
    (copy / "compress/structured/pruning.py").write_text("other pruning")
    assert own_code() != before


def test_a_gpu_that_runs_out_of_memory_in_the_gate_is_a_fault_of_the_host(project, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("sparsegate.exporter.pipeline.evaluator.Evaluator.stressed", out_of_memory)
    ran = project.build("--from", project.out, *CPU)
    assert (ran.code, "out of memory" in ran.text) == (3, True)


def test_a_rerun_resumes_and_a_changed_input_does_not(project, monkeypatch):
    def interrupted(*_):
        raise MemoryError

    monkeypatch.setattr(stages, "prune", interrupted)
    project.configure("int8_tolerance = 0.03")
    assert project.build(*CPU).code == 0

    book = pd.read_parquet(project.book)
    changed = book.copy()
    changed.loc[100, "f_003"] += 1
    changed.to_parquet(project.book)
    assert project.build(*CPU).code == 3
    book.to_parquet(project.book)
    project.configure("seed = 1")
    assert project.build(*CPU).code == 3


def test_a_file_changed_between_gate_and_release_is_refused(project, monkeypatch):
    def tamper(verdict, folder, write=release.write_verdict):
        engine_file = next((folder / "cpu").iterdir())
        engine_file.write_bytes(engine_file.read_bytes() + b"\0")
        write(verdict, folder)

    monkeypatch.setattr(release, "write_verdict", tamper)
    before, ran = project.current, project.build(*CPU)
    assert (ran.code, project.current) == (1, before)
    assert "changed between the gate and the release" in ran.text


def test_one_engine_that_is_wrong_at_batch_1_stops_every_engine(project, monkeypatch):
    from sparsegate.engines import onnx_runtime

    def load(*arguments, real=onnx_runtime.load):
        engine = real(*arguments)

        class Wrong(type(engine)):
            def __call__(self, features, out=None):
                return super().__call__(-features if len(features) == 1 else features, out)

        engine.__class__ = Wrong
        return engine

    monkeypatch.setattr(onnx_runtime, "load", load)
    before, ran = project.current, project.build()
    assert (ran.code, project.current) == (1, before)
    assert "onnxruntime, batch 1" in ran.text


def test_fewer_targets_or_other_features_need_replace(project):
    before = project.current
    assert "onnxruntime" in project.build("--target", "cpu").text
    pd.read_parquet(project.book).rename(columns={"f_031": "f_099"}).to_parquet(project.book)
    ran = project.build()
    assert (ran.code, project.current) == (1, before)
    assert "--replace" in ran.text
    assert project.gate(project.out).code == 2


def test_other_positions_need_replace(project):
    project.config.write_text(project.config.read_text().replace("[-1, 0, 1]", "[0, 0, 1]"))
    ran = project.build()
    assert ran.code == 1
    assert "meaning of the outputs" in ran.text


def test_a_rerun_meets_the_same_deflated_sharpe_ratio(project):
    project.configure("int8_tolerance = 0.5")
    found = []
    for _ in range(2):
        assert project.build(*CPU).code == 0
        found.append(verdict_of(project.current).worst.judgement.details.deflation)
    assert found[0].trials == 2
    assert found[0] == found[1]


def test_nothing_is_written_inside_a_release(project):
    inside = project.out / "current/more"
    assert project.gate(project.out, "--out", inside).code == 2
    assert project.build("--out", inside).code == 2
    assert run("bench", project.out, "--out", inside).code == 2
    assert run("sweep", project.checkpoint, "--out", inside).code == 2
    assert engines.load(project.out, threads=2).outputs == 3


def test_gate_judges_a_release_or_a_file_and_publishes_nothing(project, tmp_path):
    before = project.current
    assert project.gate(project.out, "--junit", tmp_path / "ci/gate.xml", "--out", tmp_path / "ci").code == 0
    assert not ElementTree.parse(tmp_path / "ci/gate.xml").findall(".//failure")
    assert verdict_of(tmp_path / "ci").files_gated == 1

    swapped = dense_model(project)
    swapped[-1].weight.data, swapped[-1].bias.data = swapped[-1].weight.flip(0), swapped[-1].bias.flip(0)
    shapes = ({0: torch.export.Dim("rows")},)
    torch.onnx.export(
        swapped, (torch.zeros(4, 32),), tmp_path / "theirs.onnx", dynamic_shapes=shapes, external_data=False
    )
    assert project.gate(tmp_path / "theirs.onnx", "--junit", tmp_path / "theirs.xml").code == 1
    assert ElementTree.parse(tmp_path / "theirs.xml").findall(".//failure")
    assert project.current == before


def test_a_release_is_not_gated_on_rows_that_made_it(project, tmp_path):
    pd.read_parquet(project.book)[:35_000].to_parquet(tmp_path / "early.parquet")
    for candidate in (project.out, shutil.copy(project.current / "model.onnx", tmp_path)):
        ran = project.gate(candidate, "--data", tmp_path / "early.parquet")
        assert ran.code == 1
        assert "was made from the rows of" in ran.text


def test_serving_and_verify_import_no_toolchain(project):
    program = (
        "import sys, numpy\n"
        "for name in 'torch pandas onnxruntime scipy matplotlib jinja2 filelock pyarrow'.split():\n"
        "    sys.modules[name] = None\n"
        "from sparsegate import engines\n"
        "print(engines.load(sys.argv[1], 'cpu')(numpy.zeros((2, 32), 'f')).shape)\n"
        "from sparsegate.exporter.cli import main\n"
        "main(['verify', sys.argv[1]])"
    )
    ran = subprocess.run([sys.executable, "-c", program, project.out], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith("(2, 3)")


@pytest.mark.slow
def test_a_live_module_and_a_dataframe_with_walk_forward(project, tmp_path):
    config = tomllib.loads(project.config.read_text())
    config["build"] = {"walk_forward": 2}
    model = dense_model(project).train()
    result = api.build(model, pd.read_parquet(project.book), config, tmp_path / "live", recipe="int8", root=tmp_path)
    assert result.released
    assert model.training
    first, second = (fold.judgement for fold in result.verdict.walk_forward if fold.target == "cpu")
    assert first.time_range[1] < second.time_range[0]
    assert min(first.agreement, second.agreement) > 0.95


@pytest.mark.slow
def test_auto_chooses_without_the_gate_rows_and_a_rerun_chooses_the_same(project):
    book = pd.read_parquet(project.book)
    assert project.build("--recipe", "auto").code == 0
    verdict, model = verdict_of(project.current), (project.current / "model.onnx").read_bytes()
    [chosen] = [candidate for candidate in verdict.candidates if candidate.chosen]
    tried = {candidate.recipe for candidate in verdict.candidates}
    assert {"dense", "int8", "2:4"} <= tried
    assert "structured:0.25" in tried or any("+fast" in recipe for recipe in tried)  # which a slow host adds
    assert chosen.status == "pass" or (chosen.status == "inconclusive" and "structured" not in chosen.recipe)
    assert all(("short on" in c.note) == (c.status in ("fail", "inconclusive")) for c in verdict.candidates)
    assert chosen.latency <= verdict.candidates[0].latency
    entries = [json.loads(line[17:]) for line in (project.folder / "sparsegate.ledger").read_text().splitlines()[1:]]
    refused = len(list(project.out.glob("refused/*")))  # the first choice, if a reserve was released
    assert len({entry["look"]["onnx_sha256"] for entry in entries if "look" in entry}) <= 2 + refused
    selection_trials = [e for e in entries if "trial" in e and e["trial"]["time_range"][1] < book.ts[40_000].value]
    assert len(selection_trials) == sum(c.agreement is not None for c in verdict.candidates) - 1
    assert project.build("--recipe", "auto").code == 0
    assert (project.current / "model.onnx").read_bytes() == model


@pytest.mark.parametrize("dense_p50", [1e-3, 1e9])
def test_an_engine_that_is_slower_than_the_dense_model_says_so(project, dense_p50, monkeypatch):
    def timed(self, name, run, size, baseline=False):
        return [LatencyRecord(name, 1, size, *[dense_p50 if baseline else 5.0] * 3, baseline)]

    monkeypatch.setattr(Gate, "_time", timed)
    ran = project.gate(project.out, "--target", "cpu")
    assert ran.code == 0, ran.text
    assert ("SLOWER than the dense model: at batch 1, cpu takes 5.0 µs" in ran.text) == (dense_p50 < 5)
