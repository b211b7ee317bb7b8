"""NVIDIA's real parser and builder, through TensorRT-RTX, and how the evidence about each layer is read."""

import numpy as np
import onnx_chains
import pytest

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
        ([{"Name": "fc + relu [profile 1]", "TacticName": SPARSE}], [], "unknown", "yes"),
        (["fc"], [], "unknown", "unknown"),
    ],
)
def test_a_layer_is_called_sparse_or_int8_only_on_evidence(layers, log, precision, sparse):
    (run,) = evidence.layer_runs(["fc"], {256: layers}, log)
    assert (run.name, run.precision, run.sparse) == ("fc (batch 256)", precision, sparse)


def test_the_log_is_cut_down_to_its_sparsity_lines():
    assert evidence.sparsity_lines(f"[X] Timing\n[X] (Sparsity) {ONE_CHOSEN[0]}\n[I] Done") == ONE_CHOSEN
