"""The Docker and CI files, as far as they run without a Docker engine or GitHub."""

import csv
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()


def test_the_image_gets_every_file_that_the_install_reads():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= {"docker/constraints.sh", "docker/requirements.py"}
    needed |= set(project["tool"]["setuptools"]["package-dir"].values())
    copied = {name for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]}
    sent = set(re.findall(r"^!(.*)", (ROOT / "docker/Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert copied == sent == needed


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def make(*words):
    """Apart from the settings of any make that runs these tests."""
    env = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "TOOLCHAIN")}
    return subprocess.run(["make", "-s", *words], cwd=ROOT, env=env, capture_output=True, text=True)


def workflow():
    return pytest.importorskip("yaml").safe_load((ROOT / "docs/examples/parity-gate.yml").read_text())


def run_step(step, folder, **env):
    return subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=os.environ | env).returncode


@pytest.mark.parametrize("extra", ["gpu", "gpu12"])
def test_every_dependency_of_the_image_has_one_pin_that_it_allows(extra):
    def lines(*command):
        found = subprocess.check_output([*command, extra], cwd=ROOT, text=True).splitlines()
        return [Requirement(line) for line in found if not line.startswith("#")]

    wanted, pins = lines(sys.executable, "docker/requirements.py"), lines("bash", "docker/constraints.sh")
    exact = {
        (pin.name.lower(), rule.version) for pin in wanted + pins for rule in pin.specifier if rule.operator == "=="
    }
    versions = dict(exact)
    assert len(versions) == len(exact)
    assert {"numpy", "torch", "onnxruntime-gpu"} <= {each.name for each in wanted}
    assert [each for each in wanted if each.name != "triton" and versions[each.name] not in each.specifier] == []


@pytest.mark.parametrize(
    ("driver", "settings", "extra", "image"),
    [
        (None, [], "build", "gpu"),
        ("535.183.01", [], "gpu12", "gpu12"),
        ("580.65.06", [], "gpu", "gpu"),
        ("580.65.06", ["CUDA=12"], "gpu12", "gpu12"),
        ("535.183.01", ["TOOLCHAIN=build"], "build", "gpu12"),
    ],
)
def test_make_chooses_the_wheels_that_suit_the_driver(tmp_path, monkeypatch, driver, settings, extra, image):
    listing = f'[ "$1" = -L ] && echo "GPU 0: A100" || echo {driver}'
    script(tmp_path / "nvidia-smi", listing if driver else "echo NVIDIA-SMI has failed; exit 9")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA", "/usr/local/cuda")
    commands = make("-n", "install", "image", f"VENV={tmp_path}/venv", *settings).stdout
    assert f"-e '.[{extra}]'" in commands
    assert f"--build-arg EXTRA={image} " in commands


def test_make_keeps_two_toolchains_out_of_one_environment(tmp_path):
    (tmp_path / ".gpu-dev").touch()
    assert make("-n", "install", f"VENV={tmp_path}", "TOOLCHAIN=gpu", "CUDA=13").returncode == 0
    for settings in (["TOOLCHAIN=build"], ["TOOLCHAIN=gpu", "CUDA=12"]):
        assert "holds sparsegate[gpu], which clashes" in make("-n", "install", f"VENV={tmp_path}", *settings).stderr


def test_docker_engine_keeps_awkward_paths_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    docker, log = tmp_path / "docker", tmp_path / "arguments"
    script(docker, f"printf '%s\\0' \"$@\" > '{log}'")
    model, data, out = tmp_path / "Tom's $models/my ckpt.pt", tmp_path / 'a, "b"/day *.csv', tmp_path / "new/out put"
    for path in (model, data):
        path.parent.mkdir()
    settings = {"DOCKER": docker, "MODEL": model, "DATA": data, "OUT": out, "TARGET": "resident,cpu", "RECIPE": "2:4"}
    assert make("docker-engine", *(f"{k}={v}" for k, v in settings.items())).returncode == 0

    words = log.read_text().split("\0")[:-1]
    assert words[words.index("sparsegate") + 1 :] == [
        *("build", "--recipe", "2:4", "--target", "resident", "--target", "cpu"),
        *("--out", str(out), "--data", str(data), "--", str(model)),
    ]
    mounts = csv.reader(word for word in words if word.startswith("type=bind"))
    folders = (ROOT.resolve(), model.parent, data.parent, out)
    pairs = [(folder, folder) for folder in folders] + [(tmp_path / "sparsegate/docker", "/home/sparsegate")]
    assert sorted(mounts) == sorted(["type=bind", f"source={source}", f"target={target}"] for source, target in pairs)
    assert (tmp_path / "sparsegate/docker").is_dir()
    assert words[words.index("CUDA_VISIBLE_DEVICES") - 1] == "--env"


def test_the_verdict_passes_only_if_every_gate_ran_and_passed(tmp_path):
    jobs = workflow()["jobs"]
    verdict = jobs.pop("verdict")
    assert (verdict["if"], set(verdict["needs"])) == ("always()", set(jobs))
    assert all("head.repo.full_name == github.repository" in job["if"] for job in jobs.values())
    ends = ("success", "skipped", "failure", "cancelled")
    results = ["", *ends, *(f"{cpu} {gpu}" for cpu in ends for gpu in ends)]
    passed = [each for each in results if run_step(verdict["steps"][0], tmp_path, RESULTS=each) == 0]
    assert passed == ["success", "success success"]


def test_the_workflow_installs_the_named_commit_and_nothing_that_can_move(tmp_path):
    (step,) = [step for step in workflow()["jobs"]["cpu"]["steps"] if step.get("name") == "Install sparsegate"]
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@invalid"]
    subprocess.run([*git, "init", "-qb", "main"], check=True)
    for version in ("pinned", "later"):
        (tmp_path / "Makefile").write_text(f"install:\n\techo {version} > $(VENV)\n")
        subprocess.run([*git, "add", "Makefile"], check=True)
        subprocess.run([*git, "commit", "-qm", version], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD~"], text=True).strip()
    env = {"RUNNER_TEMP": str(tmp_path), "GITHUB_PATH": str(tmp_path / "path")}
    for url in ("", f"git+file://{tmp_path}", f"git+file://{tmp_path}@main"):
        assert run_step(step, tmp_path, SPARSEGATE_URL=url, **env) == 1
    assert run_step(step, tmp_path, SPARSEGATE_URL=f"git+file://{tmp_path}@{commit}", **env) == 0
    assert (tmp_path / "venv").read_text() == "pinned\n"


def test_the_workflow_keeps_the_ledger_across_fresh_checkouts(tmp_path):
    steps = {step.get("name"): step.get("run") for step in workflow()["jobs"]["gpu"]["steps"]}
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "origin"], check=True)

    def job(name, committed, look, origin="origin"):
        folder, env = tmp_path / name, os.environ | workflow()["env"]
        (folder / "model").mkdir(parents=True)
        env |= {"RUNNER_TEMP": str(folder), "GITHUB_ENV": str(folder / "env"), "GITHUB_SHA": name}
        ledger = folder / env["LEDGER"]
        (folder / "env").touch()
        if committed:
            ledger.write_text(committed)

        def run(script):
            subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=folder, env=env, check=True)

        run(f"git init -q && git remote add origin ../{origin}")
        run(steps["Fetch the ledger"])
        seen = ledger.read_text() if ledger.exists() else ""
        ledger.write_text(seen + look)
        env |= dict(line.split("=") for line in (folder / "env").read_text().splitlines())
        run(steps["Keep the ledger"])
        return seen

    assert job("first", "", "a\n") == ""
    assert job("second", "a\nlocal\n", "b\n") == "a\nlocal\n"
    assert job("third", "", "") == job("fourth", "a\n", "") == "a\nlocal\nb\n"
    with pytest.raises(subprocess.CalledProcessError):
        job("offline", "", "", origin="unreachable")
    with pytest.raises(subprocess.CalledProcessError):
        job("forked", "a\nother\n", "")
