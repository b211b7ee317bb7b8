"""Releases and ledgers that an earlier sparsegate wrote must open, whole, in every later one."""

import json
import shlex

import numpy as np
import pytest
from small_job import run
from stored_releases import FORMAT_1, NETWORKS, stored_project

from sparsegate import engines
from sparsegate.engines.release import Release, probe

each_release = pytest.mark.parametrize("name", NETWORKS)


@each_release
@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_every_path_gives_the_outputs_that_were_gated(name, target):
    release = Release.open(FORMAT_1 / name / "release")
    recorded = np.load(release.folder / "probe.npz")
    with engines.load(release.folder, target) as engine:
        replayed = probe.replay(engine, recorded["inputs"], large=True)
    assert {f"{target}:{path}" for path in replayed} == {key for key in recorded if key.startswith(target)}
    for path, outputs in replayed.items():
        if target == "cpu":
            np.testing.assert_array_equal(outputs, recorded[f"cpu:{path}"])
        else:  # ONNX Runtime's last bits depend on its version and on the instruction set
            np.testing.assert_allclose(outputs, recorded[f"{target}:{path}"], atol=1e-5)


def test_the_stored_precisions_are_served():
    precisions = {
        name: {layer.precision for layer in engines.load(FORMAT_1 / name / "release", "cpu").layers()}
        for name in NETWORKS
    }
    assert precisions["mlp"] == {"int8"}
    assert "int16" in precisions["lstm"]


@each_release
def test_verify_says_that_older_rules_gated_it(name):
    out = FORMAT_1 / name / "release"
    ran = run("verify", out)
    assert ran.code == 0, ran.text
    assert "gated by older rules" in ran.text
    assert f"sparsegate build CKPT --out {shlex.quote(str(out.resolve()))}" in ran.text


def test_it_is_gated_again_on_its_own_ledger(tmp_path):
    project = stored_project("mlp", tmp_path)
    ledger = (project.folder / "sparsegate.ledger").read_bytes()
    ran = project.gate(project.out, "--target", "cpu")
    assert ran.code == 0, ran.text
    assert (project.folder / "sparsegate.ledger").read_bytes().startswith(ledger)


def test_it_is_monitored(tmp_path):
    project = stored_project("mlp", tmp_path)
    ran = run("monitor", project.out, "--model", project.checkpoint, "--data", project.book)
    assert ran.code == 0, ran.text


def test_engines_are_built_from_it_and_it_can_be_rolled_back_to(tmp_path):
    project = stored_project("mlp", tmp_path)
    old = project.current
    ran = project.build("--from", project.out)
    assert ran.code == 0, ran.text
    assert (project.current / "model.onnx").read_bytes() == (old / "model.onnx").read_bytes()
    assert json.loads((project.current / "manifest.json").read_text())["previous"] == old.name
    assert "older rules" not in run("verify", project.out).text
    assert run("rollback", project.out).code == 0
    assert project.current == old


def test_it_decides_by_the_rule_that_it_was_gated_with():
    engine = engines.load(FORMAT_1 / "mlp/release", "cpu")
    assert engine.decide(np.eye(3)).tolist() == [-1, 0, 1]


def test_a_library_that_was_never_gated_is_refused(tmp_path):
    project = stored_project("mlp", tmp_path)
    (project.current / "cpu/libmodel.so").write_bytes(b"")
    with pytest.raises(engines.BadRelease, match=r"libmodel\.so was added"):
        engines.load(project.out)
