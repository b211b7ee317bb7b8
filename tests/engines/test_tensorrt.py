"""NVIDIA's real parser and builder, through TensorRT-RTX, and how the evidence about each layer is read."""

import ctypes
import importlib
import re
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx_chains
import pytest
from onnx_windows import WindowModel
from stand_in_driver import Driver

from sparsegate.engines import cuda
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.gpu import tensorrt
from sparsegate.engines.gpu.tensorrt import evidence
from sparsegate.engines.gpu.tensorrt.faults import model_is_at_fault


@pytest.fixture
def builder():
    pytest.importorskip("tensorrt_rtx")


def test_the_builder_accepts_a_mixed_two_four_chain(builder, tmp_path):
    mixed = [0, 1, 1, 0]
    model = onnx_chains.write_chain(tmp_path / "a model.onnx", [100, 64, 64, 64, 3], mixed, mixed, equalized=True)
    assert "has not run" in tensorrt.build_check(model)
    assert evidence.weighted_nodes(model) == ["layer_0", "layer_1", "layer_2", "layer_3"]


def test_a_rejected_graph_is_reported_by_its_node(builder, tmp_path):
    writer = onnx_chains.Writer()
    writer.node("Det", "features", name="determinant")
    with pytest.raises(Unsupported, match=r"determinant.*Det"):
        tensorrt.build_check(writer.save(tmp_path / "model.onnx", [4], 4))


def test_a_broken_installation_is_not_blamed_on_the_model(builder, monkeypatch, tmp_path):
    (tmp_path / "tensorrt_rtx.py").write_text("raise ImportError('libnvinfer.so: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(HostLacks, match="builder stopped"):
        tensorrt.build_check(onnx_chains.write_chain(tmp_path / "model.onnx", [4, 2]))


def test_a_graph_that_parses_and_does_not_build_is_blamed_by_its_error_code(builder, tmp_path):
    writer = onnx_chains.Writer()
    writer.node("Reshape", "features", np.array([2, 4]))
    with pytest.raises(Unsupported, match="changes volume"):
        tensorrt.build_check(writer.save(tmp_path / "model.onnx", [4], 4))


OUT_OF_MEMORY = """
import tensorrt_rtx as trt
def build(builder, *_):
    builder.error_recorder.report_error(trt.ErrorCodeTRT.FAILED_ALLOCATION, "no room")
trt.Builder.build_serialized_network = build
"""


def test_a_builder_that_runs_out_of_memory_does_not_blame_the_model(builder, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OUT_OF_MEMORY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(HostLacks, match="no room"):
        tensorrt.build_check(onnx_chains.write_chain(tmp_path / "model.onnx", [4, 2]))


@pytest.mark.parametrize(
    ("codes", "on_a_gpu", "with_none"),
    [
        (set(), False, False),
        ({"INVALID_CONFIG"}, True, True),
        ({"INVALID_CONFIG", "FAILED_ALLOCATION"}, False, False),
        ({"INTERNAL_ERROR", "UNSUPPORTED_STATE"}, False, True),
    ],
)
def test_a_code_that_may_mean_a_lack_of_gpu_memory_does_not_blame_the_model(codes, on_a_gpu, with_none):
    trt = pytest.importorskip("tensorrt_rtx")
    codes = {getattr(trt.ErrorCodeTRT, code) for code in codes}
    assert [model_is_at_fault(trt, codes, on_gpu) for on_gpu in (True, False)] == [on_a_gpu, with_none]


def test_the_builder_gets_the_gpu_memory_that_torch_has_finished_with(monkeypatch, tmp_path):
    events = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="11.0"))
    monkeypatch.setattr(cuda, "require", lambda *_: cuda.Gpu("A10", (8, 6), 72, 101_376))
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: events.append("returned"))
    monkeypatch.setattr(tensorrt, "_run_builder", lambda *_, **__: events.append("built") or "")
    tensorrt.build(tmp_path / "model.onnx", tmp_path, Options())
    assert events == ["returned", "built"]


SIZES = (1, 256, 4096)


def real_listing(model):
    """The log's account of every profile's layers, in the inspector's keys. The inspector itself needs a GPU."""
    log = tensorrt._run_builder(model, model.with_suffix(".plan"), Options(SIZES), None, rtx=True)
    pattern = r"^ +Name: (.*?), LayerType: (\w+), Inputs: \[(.*?)\], Constants: .*TacticName: (.*?), .*Metadata: (.*)"
    return [
        {"Name": name, "LayerType": kind, "TacticName": tactic, "Metadata": metadata}
        | {
            "Inputs": [
                {"Name": tensor, "Dimensions": shape, "Datatype": datatype}
                for tensor, shape, datatype in re.findall(r"Name: (.*?), Dimensions: (\S*), .*?Datatype: (\w+)", inputs)
            ]
        }
        for name, kind, inputs, tactic, metadata in re.findall(pattern, log, re.MULTILINE)
    ]


@pytest.mark.parametrize("head", ["fp32", "int8"])
def test_every_layer_is_found_in_real_listings_and_in_its_own_profile(builder, tmp_path, head):
    int8 = [0, 1, 1, head == "int8"]
    model = onnx_chains.write_chain(tmp_path / "model.onnx", [32, 256, 256, 256, 3], int8, [0, 1, 1, 0])
    listing, nodes = real_listing(model), evidence.weighted_nodes(model)
    runs = evidence.layer_runs(nodes, dict.fromkeys(SIZES, listing), [])
    assert [run.precision for run in runs] == [kind for kind in ("fp32", "int8", "int8", head) for _ in SIZES]
    assert "yes" not in {run.sparse for run in runs}  # TensorRT-RTX chooses its products' kernels at load
    assert ["MulSum" in run.kernel for run in runs[:3]] == [True, False, False]
    for profile, size in enumerate(SIZES):
        # A profile has one shape, and these products have nothing of another profile's.
        (product,) = evidence._products("layer_1", evidence._of_profile(listing, profile))
        assert product["Inputs"][0]["Dimensions"] == f"[{size},256]"
    allowed = evidence.layer_runs(nodes[:1], dict.fromkeys(SIZES, listing), [], tf32=True)
    assert [run.precision for run in allowed] == ["fp32", "fp32 or tf32", "fp32 or tf32"]


def test_convolutions_are_found_in_a_real_listing(builder, tmp_path):
    writer = WindowModel(0, 12, 16)
    for int8 in (True, False):
        writer.conv(16, int8=int8, activation="relu", kernel=(3, 1))
    model = writer.head(tmp_path / "model.onnx", "last")
    runs = evidence.layer_runs(evidence.weighted_nodes(model), dict.fromkeys(SIZES, real_listing(model)), [])
    assert [run.precision for run in runs] == ["int8"] * 3 + ["fp32"] * 6


def test_a_plan_that_cannot_be_captured_or_inspected_still_serves(monkeypatch, tmp_path):
    class NoCapture(Driver):
        def cuStreamEndCapture(self, *_):
            return 901  # the capture was invalidated

        def cuMemcpyDtoHAsync_v2(self, target, source, size, _):
            ctypes.memmove(target, source, size)

    def context(strategy):
        """It doubles its input."""
        assert strategy is bindings.ExecutionContextAllocationStrategy.ON_PROFILE_CHANGE
        at, made = {}, MagicMock()

        def execute(_):
            count = 3 * made.set_input_shape.call_args.args[1][0]
            source, target = (np.ctypeslib.as_array((ctypes.c_float * count).from_address(at[end])) for end in "xy")
            target[:] = 2 * source
            return True

        made.set_tensor_address, made.execute_async_v3 = at.setdefault, execute
        return made

    driver, bindings = NoCapture(monkeypatch), MagicMock(TensorIOMode=SimpleNamespace(INPUT="x"))
    plan = bindings.Runtime().deserialize_cuda_engine()
    plan.configure_mock(num_io_tensors=2, get_tensor_name="xy".__getitem__, get_tensor_mode=str)
    plan.create_execution_context, plan.create_engine_inspector.side_effect = context, RuntimeError
    monkeypatch.setitem(sys.modules, "tensorrt", bindings)
    spec = importlib.util.find_spec(f"{tensorrt.__name__}.runtime")
    spec.loader.exec_module(runtime := importlib.util.module_from_spec(spec))
    model, x = onnx_chains.write_chain(tmp_path / "model.onnx", [3, 3]), np.arange(33, dtype="f").reshape(11, 3)
    with runtime.TensorRTEngine(model, b"", [], False, Options((1, 4))) as engine:
        np.testing.assert_array_equal(engine(x), 2 * x)
        assert [(run.precision, run.sparse) for run in engine.layers()] == [("unknown", "unknown")] * 2
    assert not driver.live


def inspected(node, tactic, kind="gemm", **first_input):
    layer = {"Name": "fused", "LayerType": kind, "Inputs": [first_input], "Metadata": f"[ONNX Layer: {node}]"}
    return layer | {"HasSparseWeights": 1} | ({"TacticName": tactic} if tactic else {})


SPARSE, DENSE = "sm80_xmma_sparse_gemm_i8i8_i8i32_f32_tn", "sm80_xmma_gemm_i8f32_i8i32_f32_tn"
CAST = inspected("fc", "__myl_MulCast", "kgen", Datatype="Float")
NONE_CHOSEN, ONE_CHOSEN = ["Chose 0 layer(s) using sparse tactics:"], ["Chose 1 layer(s) using sparse tactics: x"]


@pytest.mark.parametrize(
    ("layers", "log", "precision", "sparse"),
    [
        ([inspected("fc", SPARSE, Datatype="Int8", Format="Row major")], [], "int8", "yes"),
        ([inspected("fc", DENSE, **{"Format/Datatype": "Row major Int8 format"})], ONE_CHOSEN, "int8", "no"),
        ([inspected("fc", None, Datatype="Float")], NONE_CHOSEN, "fp32", "no"),
        ([inspected("fc", None, Datatype="Half")], NONE_CHOSEN + ONE_CHOSEN, "fp16", "unknown"),
        ([inspected("fc", None)], [], "unknown", "unknown"),
        ([CAST, inspected("fc", DENSE, Datatype="Int8")], [], "int8", "no"),
        ([inspected("fc_2", SPARSE, Datatype="Int8")], NONE_CHOSEN, "unknown", "unknown"),
        ([{"Name": "fc + relu", "TacticName": SPARSE}], [], "unknown", "yes"),
        (["fc"], [], "unknown", "unknown"),
    ],
)
def test_a_layer_is_called_sparse_or_int8_only_on_evidence(layers, log, precision, sparse):
    """Only TensorRT on a GPU names a library's tactics, so these are written out."""
    (run,) = evidence.layer_runs(["fc"], {256: layers}, log)
    assert (run.name, run.precision, run.sparse) == ("fc (batch 256)", precision, sparse)


def test_the_log_is_cut_down_to_its_sparsity_lines():
    assert evidence.sparsity_lines(f"[X] Timing\n[X] (Sparsity) {ONE_CHOSEN[0]}\n[I] Done") == ONE_CHOSEN
