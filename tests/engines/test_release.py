"""What `engines.load` refuses, and what a store survives."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from small_job import run

from sparsegate import engines
from sparsegate.engines.release import Release
from sparsegate.engines.release.store import Store

KILLER = Path(__file__).parents[1] / "support/kill_builds.py"


def overwrite(path, content):
    path.chmod(0o644)
    path.write_bytes(content)


def reseal(folder, **fields):
    text = json.dumps(json.loads((folder / "manifest.json").read_text()) | fields).encode()
    overwrite(folder / "manifest.json", text)
    overwrite(folder / "manifest.sha256", hashlib.sha256(text).hexdigest().encode())


def test_a_change_to_any_file_is_refused(project):
    files = [path for path in project.current.rglob("*") if path.is_file()]
    assert len(files) >= 8
    for path in files:
        original = path.read_bytes()
        changed = bytearray(original)
        changed[len(changed) // 2] ^= 1
        overwrite(path, changed)
        with pytest.raises(engines.BadRelease):
            engines.load(project.out)
        path.unlink()
        assert run("verify", project.out).code == 2
        path.write_bytes(original)
    assert run("verify", project.out).code == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"status": "inconclusive"}, "did not pass"), ({"format_version": 99}, "upgrade"), ({"targets": []}, "no gated")],
)
def test_an_ungated_or_newer_release_is_refused(project, fields, words):
    reseal(project.current, **fields)
    with pytest.raises(engines.BadRelease, match=words):
        engines.load(project.out)


def test_an_added_file_is_refused_only_where_an_engine_could_read_it(project):
    (project.current / "cpu/a.out").write_bytes(b"as example.c builds")
    assert engines.load(project.out, "cpu").outputs == 3
    (project.current / "onnxruntime/other.onnx").write_bytes(b"")
    with pytest.raises(engines.BadRelease, match=r"other\.onnx was added"):
        engines.load(project.out, "cpu")


def test_a_host_that_computes_differently_is_caught_at_load(project):
    path = project.current / "probe.npz"
    recorded = dict(np.load(path))
    recorded["cpu:batched"][5, 0] += 0.01
    path.unlink()
    np.savez(path, **recorded)
    files = json.loads((project.current / "manifest.json").read_text())["files"]
    reseal(project.current, files=files | {"probe.npz": hashlib.sha256(path.read_bytes()).hexdigest()})
    with pytest.raises(engines.HostLacks, match=r"computes differently.*--from"):
        engines.load(project.out, "cpu")
    assert engines.load(project.out, "onnxruntime").outputs == 3


def test_a_copied_release_loads_and_rejects_non_finite_input(project, tmp_path):
    copy = shutil.copytree(project.out / "current", tmp_path / "deployed")
    features = np.zeros((3, 32), "f")
    features[2, 7] = np.inf
    for target in Release.open(copy).manifest.targets:
        with engines.load(copy, target) as engine, pytest.raises(engines.BadFeatures, match=r"\[2, 7\]"):
            engine(features)


def test_every_target_serves_the_tiers_and_counts_from_its_load(project):
    release = Release.open(project.out)
    recorded, usual = np.load(release.folder / "probe.npz"), np.zeros((2, 32), "f")
    for target in release.manifest.targets:
        with release.engine(target) as engine:
            assert f"{target}:dense tier" in recorded
            assert engine.tier_counts() == {"main": 0, "dense": 0}
            engine(np.vstack([usual, usual[:1] + 1e4]))
            assert engine.tier_counts() == {"main": 2, "dense": 1}
            assert (engine.feature_names, engine.identity) == (tuple(release.manifest.features), release.spec.identity)


def republish(out, source):
    store = Store(out)
    with store.staging() as staged:
        shutil.copytree(source.folder, staged, dirs_exist_ok=True, ignore=shutil.ignore_patterns("manifest.*"))
        return store.publish(staged, source.manifest)


def test_racing_builds_form_one_history_that_rollback_walks(project):
    first = Release.open(project.out)
    with ThreadPoolExecutor(6) as pool:
        published = sorted(pool.map(republish, [project.out] * 12, [first] * 12))
    assert len(set(published)) == 12
    for expected in [*published[-2::-1], first.folder]:
        assert Store(project.out).rollback().folder == expected == project.current
    assert Store(project.out).rollback(published[3].name).folder == published[3]


def test_rollback_never_moves_to_a_damaged_release(project):
    first = Release.open(project.out)
    second = republish(project.out, first)
    overwrite(first.model, b"")
    assert run("rollback", project.out).code == 2
    assert project.current == second


@pytest.mark.slow
@pytest.mark.parametrize(("trial", "count"), [("kill-build", 100), ("kill-publish", 100), ("fill-disk", 8)])
def test_an_interrupted_build_leaves_a_whole_release(project, trial, count):
    command = [sys.executable, KILLER, trial, str(count), project.folder]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.split()[-1] == str(count)
    assert project.build("--replace").code == 0
    assert not list((project.out / ".staging").iterdir())
