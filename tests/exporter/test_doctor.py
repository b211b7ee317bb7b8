"""The host checks, on a played GPU host. Only the test marked `gpu` is evidence about a real one."""

import sys
import sysconfig
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from small_job import run
from stand_in_driver import GPU, Driver

from sparsegate.engines import onnx_runtime, targets
from sparsegate.engines.cuda import driver
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.gpu import tensorrt
from sparsegate.engines.host import checks, diagnosis, trial
from sparsegate.engines.lowering import lower
from sparsegate.engines.spec import EngineSpec
from sparsegate.exporter.cli import explain
from sparsegate.exporter.pipeline import build
from sparsegate.exporter.pipeline.targets import build_engines, choose_targets
from sparsegate.exporter.progress import silent

GPU_TARGETS = ["resident", "tensorrt", "semi-structured", "torch-sparse"]
ON_TORCH, ON_THE_CARD = GPU_TARGETS[2:], [*GPU_TARGETS, "onnxruntime"]


class Host:
    """A healthy Ampere host with the CUDA 13 wheels, until a test breaks it."""

    def __init__(self, patch, folder):
        self.patch, self.folder, self.driver = patch, folder, Driver(patch)
        self.wheels = {"tensorrt-cu13": "11.4", "onnxruntime-gpu": "1.32", "triton": "3.7"}
        self.providers = [onnx_runtime.CUDA]
        self.onnx_runtime = SimpleNamespace(
            __version__="1.32", cuda_version="13.0", get_available_providers=lambda: self.providers
        )
        for name in ("tensorrt", "triton"):
            patch.setitem(sys.modules, name, SimpleNamespace(__version__="11.4", __spec__=ModuleSpec(name, None)))
        patch.setattr(checks, "_version", self.wheels.get)
        patch.setattr(onnx_runtime, "library", lambda: self.onnx_runtime)
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.backends.cusparselt, "is_available", lambda: True)

    def set(self, **settings):
        vars(self.driver).update(settings)

    def uninstall(self, module):
        self.patch.setitem(sys.modules, module, None)


@pytest.fixture
def host(monkeypatch, tmp_path):
    return Host(monkeypatch, tmp_path)


def blocked():
    findings = list(diagnosis.diagnose(diagnosis.default_targets()))
    return {target for finding in findings for target in finding.blocks}


FAULTS = {
    "an old driver": (lambda host: host.set(version=12020), GPU_TARGETS[1:] + ON_THE_CARD[4:], "`gpu12` extra"),
    "a driver for CUDA 11": (lambda host: host.set(version=11040), ON_THE_CARD, "driver 525"),
    "a driver that was just updated": (lambda host: host.set(failing={"cuInit": 803}), GPU_TARGETS, "Reboot"),
    "an old card": (lambda host: host.set(gpu=replace(GPU, capability=(7, 5))), GPU_TARGETS, "sm_75"),
    "little memory": (lambda host: host.set(memory=(300 << 20, 24 << 30)), ON_THE_CARD, "0.3 of 24.0 GiB"),
    "no memory": (lambda host: host.set(failing={"cuDevicePrimaryCtxRetain": 2}), ON_THE_CARD, "out of memory"),
    "a taken card": (lambda host: host.set(failing={"cuDevicePrimaryCtxRetain": 46}), ON_THE_CARD, "exclusive-process"),
    "an exclusive card": (lambda host: host.set(compute_mode=3), ["tensorrt"], "--compute-mode=DEFAULT"),
    "no TensorRT": (lambda host: host.uninstall("tensorrt"), ["tensorrt"], "`gpu` extra"),
    "an old TensorRT": (lambda _: setattr(sys.modules["tensorrt"], "__version__", "8.6"), ["tensorrt"], "10 or later"),
    "two TensorRTs": (lambda host: host.wheels.update({"tensorrt-cu12": "11.4"}), ["tensorrt"], "tensorrt-cu12"),
    "torch for the CPU": (lambda host: host.patch.setattr(torch.version, "cuda", None), ON_TORCH, "without CUDA"),
    "no Triton": (lambda host: host.uninstall("triton"), ["resident", "semi-structured"], "triton is not installed"),
    "no compiler": (lambda host: host.patch.setenv("PATH", str(host.folder)), ["semi-structured"], "gcc and libc6-dev"),
    "no headers": (
        lambda host: host.patch.setattr(sysconfig, "get_path", lambda _: host.folder),
        ["semi-structured"],
        "Python.h",
    ),
    "two ONNX Runtimes": (lambda host: host.wheels.update(onnxruntime="1.32"), ["onnxruntime"], "onnxruntime-gpu"),
    "ONNX Runtime for the CPU": (lambda host: host.providers.clear(), ["onnxruntime"], "no CUDA provider"),
    "an install that only serves": (lambda host: host.uninstall("onnxscript"), ["cpu", *ON_THE_CARD], "only serve"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stops_just_the_targets_that_it_concerns_and_names_the_remedy(host, fault):
    cause, concerned, remedy = FAULTS[fault]
    host.patch.delenv("CC", raising=False)
    host.patch.setattr(trial, "run", lambda _: "played")
    cause(host)
    assert blocked() == set(concerned)
    ran = run("doctor")
    assert (ran.code, remedy in ran.text) == (3, True), ran.text
    with pytest.raises(HostLacks, match=remedy):
        choose_targets([])
    if rest := [target for target in targets.MODULES if target not in concerned]:
        assert choose_targets(rest).names == rest


@pytest.mark.parametrize(("version", "wheels"), [(13000, "13.0"), (13000, "12.8"), (12020, "12.8")])
def test_a_driver_runs_the_wheels_of_its_own_cuda_and_older_ones(host, version, wheels):
    host.set(version=version)
    host.wheels[f"tensorrt-cu{wheels[:2]}"] = host.wheels.pop("tensorrt-cu13")
    host.onnx_runtime.cuda_version = torch.version.cuda = wheels
    assert choose_targets([]).names == list(targets.MODULES)


@pytest.mark.parametrize("status", ["NO_DEVICE", "STUB_LIBRARY"])
def test_a_host_with_no_gpu_is_healthy_for_the_cpu_targets(monkeypatch, status):
    Driver(monkeypatch).failing["cuInit"] = driver.CONSTANTS[f"CUDA_ERROR_{status}"]
    ran = run("doctor")
    assert (ran.code, "can build cpu, onnxruntime." in ran.text) == (0, True)
    assert [run("doctor", "--target", target).code for target in ("cpu", "tensorrt", "tpu")] == [0, 3, 2]


def test_a_build_stops_before_it_compresses(tmp_path, monkeypatch):
    Host(monkeypatch, tmp_path).set(memory=(0, 24 << 30))
    config = SimpleNamespace(build=SimpleNamespace(recipe="2:4", optimize_for=SimpleNamespace(target=None)))
    with pytest.raises(HostLacks, match="--target cpu"):
        build.build(SimpleNamespace(config=config), tmp_path / "release")  # a job with no model and no data


def test_a_target_that_fails_as_memory_runs_out_is_not_skipped(host, tmp_path):
    def refuse(*_):
        host.set(memory=(0, 24 << 30))
        raise Unsupported("it cannot open the model")

    host.patch.setattr(onnx_runtime, "build", refuse)
    chosen = replace(choose_targets([]), names=["onnxruntime"])
    with pytest.raises(HostLacks, match="GPU memory"):
        build_engines(EngineSpec.of(tmp_path / "model.onnx", Options()), tmp_path, chosen, silent)


def test_torch_s_errors_are_the_host_s_by_type_and_code_alone():
    taken, illegal_address = torch.AcceleratorError(), torch.AcceleratorError()
    taken.error_code, illegal_address.error_code = 46, 700
    errors = [torch.OutOfMemoryError(), taken, illegal_address, RuntimeError("CUDA out of memory")]
    assert [explain(error)[0] for error in errors] == [3, 3, 4, 4]


def test_the_trial_model_is_two_four_int8_and_nvidia_s_builder_takes_it(tmp_path):
    trial.write_model(model := tmp_path / "model.onnx")
    assert [(layer.is_int8, layer.is_two_four) for layer in lower(model).chain()] == [(True, True), (True, False)]
    pytest.importorskip("tensorrt_rtx")
    assert "has not run" in tensorrt.build_check(model)


@pytest.mark.parametrize(("error", "code", "text"), [(0, 0, "right outputs"), (1, 3, "wrong by up to 1")])
def test_the_doctor_judges_the_outputs_of_its_trial(host, error, code, text):
    """The `cpu` engine stands in for the plan."""
    write_model = trial.write_model

    def off_by_error(path):
        features, outputs = write_model(path)
        outputs[-1, -1] += error
        return features, outputs

    host.patch.setattr(trial, "write_model", off_by_error)
    host.patch.setitem(targets.MODULES, "tensorrt", "cpu")
    ran = run("doctor")
    assert (ran.code, text in ran.text) == (code, True), ran.text


@pytest.mark.gpu
def test_a_gpu_host_is_healthy_and_runs_the_sparse_plan():
    pytest.importorskip("tensorrt")
    ran = run("doctor", *(f"--target={target}" for target in targets.MODULES))
    assert (ran.code, "right outputs" in ran.text) == (0, True), ran.text
