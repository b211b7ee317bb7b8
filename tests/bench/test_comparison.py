"""Engines beside their peers, and the command that reports it."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from cpu_paths import graph_engine
from onnx_chains import write_chain
from onnx_windows import WindowModel
from small_job import run

from sparsegate.bench import report
from sparsegate.bench.compare import TimingMethod, _other_memory, compare
from sparsegate.bench.matrix.mlps import write_mlp
from sparsegate.bench.peers import graphs, open_vino, tensor_rt
from sparsegate.bench.results import Cell, Measurement
from sparsegate.bench.roofline import Roofline
from sparsegate.bench.work import works
from sparsegate.engines import onnx_runtime, reference
from sparsegate.engines.baseline import dense_baseline
from sparsegate.engines.engine import Options
from sparsegate.engines.gpu.tensorrt import build_check
from sparsegate.engines.lowering import lower
from sparsegate.engines.timing import Timing

INPUTS = np.random.default_rng(0).standard_normal((300, 20), np.float32)
QUICK = ("--seconds", 0.002)
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is optional")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_mlp(tmp_path_factory.mktemp("mlp") / "model.onnx", [20, 256, 256, 3], "relu", True, INPUTS)


def engine_of(model):
    return graph_engine(lower(model), Options())


def entry(name, role, precision, p50, error=0.0, best=None):
    return Measurement(name, role, precision, Timing(p50, p50, p50, 0, best or p50, 10), error, 0)


def test_the_matrix_mlps_look_like_a_release(model):
    first, hidden, head = lower(model).chain()
    assert (first.is_int8, hidden.is_int8, hidden.is_two_four, head.is_int8) == (False, True, True, False)
    assert np.mean(reference.linear(first, INPUTS) == 0) == pytest.approx(0.5, abs=0.03)


def test_the_fp16_peer_gets_a_graph_in_fp16_that_tensorrt_builds(tmp_path):
    dense = write_chain(tmp_path / "dense.onnx", [20, 32, 3], int8=False)
    half = graphs.write_half(dense, tmp_path / "half.onnx")
    assert {weight.data_type for weight in onnx.load(half).graph.initializer} == {onnx.TensorProto.FLOAT16}
    np.testing.assert_allclose(dense_baseline(half)(INPUTS), dense_baseline(dense)(INPUTS), atol=0.02)
    pytest.importorskip("tensorrt_rtx")
    assert "built the graph" in build_check(half)


def test_the_float_graph_has_the_same_weights(tmp_path):
    quantized = write_chain(tmp_path / "int8.onnx", [20, 32, 3], equalized=True)
    in_float, x = graphs.write_float(quantized, tmp_path / "float.onnx"), INPUTS
    for layer in lower(quantized).chain():
        weight = layer.weight * layer.weight_scale[:, None]
        x = reference.activate(layer.activation, x * layer.input_multiplier @ weight.T + layer.bias)
    assert not graphs.is_quantized(in_float)
    baseline = dense_baseline(in_float)
    answers = [baseline(INPUTS[:1]), baseline(INPUTS[1:2]), baseline(INPUTS[2:])]
    np.testing.assert_allclose(np.concatenate(answers), x, atol=1e-5)


def test_every_runner_is_checked_and_skipped_weights_are_not_counted(model):
    names = ["onnxruntime", "torch", *["openvino"] * bool(find_spec("openvino"))]
    found = compare(model, {"cpu": engine_of(model)}, INPUTS, [1, 256], method=TimingMethod(0.002, names))
    assert [note for note in found.notes if "not timed" in note] == []
    for cell in found.cells:
        errors = {entry.name: entry.error for entry in cell.entries}
        assert errors["cpu"] < 0.01
        assert errors["torch eager fp32"] == pytest.approx(errors["ONNX Runtime fp32"], abs=1e-4)
        assert 0 < errors["ONNX Runtime fp32"] < 0.05
        # These forms depend on the CPU's INT8 instructions for being right, and the results say when they are not.
        assert all(e.name.endswith(("Q/DQ", "OpenVINO static INT8")) for e in cell.entries if e.wrong)
    float_layers = 4 * 256 * (20 + 3)
    assert found.cells[0].engines[0].bytes_moved - float_layers == pytest.approx(256 * 256 / 2, abs=20_000)
    assert found.cells[0].engines[0].floor > 0


def test_products_in_16_bits_are_set_against_their_own_rate(tmp_path):
    lstm = WindowModel(0, rows=10, channels=6)
    lstm.recurrent("LSTM", 64, "forward")
    path = lstm.head(tmp_path / "lstm.onnx", "last")
    engine = graph_engine(lower(path, 10), lstm.options, fine_rows=4)
    macs = works(engine, path, INPUTS, [2])[2].macs
    gate = 64 * 64  # the last four rows keep one gate of their four in float
    assert macs == {"fp32": 2 * (10 * 6 * 256 + 4 * gate + 64 * 3), "int16": 2 * (6 * 4 + 4 * 3) * gate, "int8": 0}
    assert Roofline({1: 1.0}, 1, 2, 4).floor(1, 0, macs) == macs["fp32"] + macs["int16"] / 2


def test_an_engine_with_other_outputs_is_caught(model, tmp_path):
    other = engine_of(write_mlp(tmp_path / "other.onnx", [20, 256, 256, 3], "relu", False, INPUTS))
    found = compare(model, {"cpu": other}, INPUTS, [8], method=TimingMethod(0.002, []))
    assert not found.engines_are_right
    assert "cpu (wrong outputs)" in report.summary(found.cells).rows[0]


def test_a_missing_peer_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    found = compare(model, {"cpu": engine_of(model)}, INPUTS, [1], method=TimingMethod(0.002, ["openvino"]))
    assert "OpenVINO Q/DQ was not timed: openvino is not installed." in found.notes
    assert found.cells[0].peer is None


@needs_openvino
def test_openvino_loads_no_telemetry():
    script = f"import sys, {open_vino.__name__} as peer; peer.import_openvino().Core(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "openvino" in modules
    assert [name for name in modules if "telemetry" in name] == []


def test_the_two_gains_have_their_own_baselines():
    entries = [entry("cpu", "engine", "int8", 10), entry("a", "peer", "int8", 30), entry("b", "peer", "fp32", 50)]
    assert report.summary([Cell("m", 1, entries)]).rows[0][6:] == ["a", "30.0", "3.00×", "b", "50.0", "5.00×"]
    entries += [entry("c", "dense", "fp32", 80), entry("d", "peer", "int8", 5, error=float("nan"))]
    expected = ["d (wrong outputs)", "5.00", "0.50×", "c", "80.0", "8.00×"]
    assert report.summary([Cell("m", 1, entries)]).rows[0][6:] == expected


def test_a_peer_slowed_by_a_busy_host_makes_the_cell_noisy():
    steady = [entry("cpu", "engine", "int8", 10), entry("a", "peer", "int8", 30)]
    assert not Cell("m", 1, steady).is_noisy
    assert Cell("m", 1, [*steady, entry("b", "peer", "int8", 90, best=12)]).is_noisy
    assert Cell("m", 1, [*steady, entry("b", "peer", "fp32", 900, best=60)]).is_noisy


def test_bench_on_a_release_and_its_checkpoint(project, tmp_path):
    choices = "--peer", "onnxruntime", "--peer", "torch", "--batch", 1, "--batch", 16, "--threads", 2
    ran = run("bench", project.out, "--model", project.checkpoint, *choices, *QUICK, "--out", tmp_path / "found")
    assert ran.code == 0, ran.text
    cells = json.loads((tmp_path / "found" / "bench.json").read_text())["cells"]
    assert [cell["batch"] for cell in cells] == [1, 16]
    entries = {entry["name"]: entry for entry in cells[0]["entries"]}
    assert {"cpu", "cpu with out", "cpu on 2 threads", "ONNX Runtime Q/DQ"} <= set(entries)
    dense = [entries[f"{name} dense fp32"] for name in ("ONNX Runtime", "torch eager")]
    assert max(entry["error"] for entry in dense) < 1e-4
    fastest = min(entry["timing"]["p50"] for entry in dense)
    assert entries["cpu"]["release_gain"] == fastest / entries["cpu"]["timing"]["p50"]
    assert (tmp_path / "found" / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_bench_refuses_another_checkpoint(project):
    project.checkpoint.write_bytes(project.checkpoint.read_bytes() + b"\0")
    ran = run("bench", project.out, "--model", project.checkpoint)
    assert (ran.code, "was not built from" in ran.text) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "either a release or --matrix"),
        (("nowhere",), "holds no release"),
        (("somewhere", "--full"), "are for --matrix"),
        (("somewhere", "--data", "book.csv"), "need --model"),
        (("--matrix", "--threads", 2), "are for a release"),
        (("--matrix", "--only", "mlp-9*"), "matches no model"),
        (("--matrix", "--peer", "tvm"), "no peer 'tvm'"),
        (("--matrix", "--target", "tpu"), "no target 'tpu'"),
    ],
)
def test_bad_arguments(arguments, words, tmp_path):
    ran = run("bench", *arguments, "--out", tmp_path)
    assert (ran.code, words in ran.text) == (2, True), ran.text


def test_one_cell_of_the_matrix(tmp_path):
    ran = run("bench", "--matrix", "--only", "mlp-64x2*", "--peer", "onnxruntime", *QUICK, "--out", tmp_path)
    assert ran.code == 0, ran.text
    assert "| mlp-64x2-relu-dense | 4096 | cpu |" in (tmp_path / "bench.md").read_text()


@pytest.mark.slow
def test_every_family_of_the_matrix(tmp_path):
    families = ("residual", "conv1d", "deeplob", "lstm", "gru", "transformer", "bilinear")
    only = [argument for name in families for argument in ("--only", name)]
    ran = run("bench", "--matrix", *only, "--batch", 1, "--peer", "onnxruntime", *QUICK, "--out", tmp_path)
    assert ran.code == 0, ran.text
    cells = {cell["model"]: cell["entries"] for cell in json.loads((tmp_path / "bench.json").read_text())["cells"]}
    assert all(any(entry["role"] == "engine" for entry in cells[name]) for name in families)
    assert "cpu stream" in [entry["name"] for entry in cells["deeplob"]]


def test_tensorrt_is_a_peer_only_beside_a_gpu(model, monkeypatch):
    def names():
        found = compare(model, {"cpu": engine_of(model)}, INPUTS, [8], method=TimingMethod(0.002, ["tensorrt"]))
        return {entry.name for entry in found.cells[0].entries if entry.error < 0.25}

    monkeypatch.setattr("sparsegate.bench.entrants.gpu", lambda: None)
    assert names() == {"cpu"}
    monkeypatch.setattr("sparsegate.bench.entrants.gpu", lambda: "a card")
    monkeypatch.setattr(tensor_rt, "build", onnx_runtime.build)  # stands in for TensorRT
    monkeypatch.setattr(tensor_rt, "load", onnx_runtime.load)
    assert names() == {"cpu", "TensorRT Q/DQ", "TensorRT fp32"}


@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu"])
def test_xnnpack_runs_the_same_weights_in_each_form(tmp_path, activation):
    pytest.importorskip("ai_edge_litert")
    model = write_mlp(tmp_path / "model.onnx", [20, 64, 64, 3], activation, False, INPUTS)
    found = compare(model, {}, INPUTS, [1, 8], method=TimingMethod(0.002, ["xnnpack"]))
    for cell in found.cells:
        errors = {entry.name: entry.error for entry in cell.entries}
        assert errors.keys() == {"XNNPACK fp32", "XNNPACK dynamic INT8", "XNNPACK static INT8"}
        assert max(errors.values()) < 0.1


def test_a_cold_call_follows_a_write_to_all_the_other_memory():
    other, features = _other_memory(1), INPUTS[:1]
    before = other.copy()
    given = TimingMethod(0.002, cold_megabytes=1).setup(lambda sample: sample[0])(features)
    assert other.nbytes == 1 << 20
    assert (other != before).all()
    np.testing.assert_array_equal(given, features[0])
