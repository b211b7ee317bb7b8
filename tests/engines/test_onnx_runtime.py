"""The `onnxruntime` target, and the whole-window stream that any engine has."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_chains import Writer, write_chain
from onnx_windows import WindowModel, literal_outputs, windows_of

from sparsegate.engines import cuda, onnx_runtime, reference
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures, HostLacks, Unsupported
from sparsegate.engines.lowering import lower


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(cuda, "gpu", lambda: None)


def engine_of(path, options=None):
    onnx_runtime.build(path, path.parent, options or Options())
    return onnx_runtime.load(path, path.parent, options or Options())


def test_for_cuda_no_weight_is_left_to_dequantize_on_each_call(tmp_path):
    path = write_chain(tmp_path / "model.onnx", [20, 64, 3], equalized=True)
    prepared = tmp_path / "prepared.onnx"
    prepared.write_bytes(onnx_runtime._prepared(onnx.load(path), onnx_runtime.CUDA))
    nodes = onnx.load(prepared).graph.node
    quantized = {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
    assert {node.input[0] for node in nodes if node.op_type == "DequantizeLinear"} == quantized
    x = np.random.default_rng(0).standard_normal((50, 20), dtype=np.float32)
    np.testing.assert_allclose(literal_outputs(prepared, x), literal_outputs(path, x), atol=1e-5)


def check_chain(folder):
    path = write_chain(folder / "model.onnx", [20, 64, 64, 3], int8=[False, True, True], equalized=True)
    engine, x = engine_of(path), np.random.default_rng(0).standard_normal((200, 20), dtype=np.float32)
    errors = np.abs(engine(x) - reference.run(lower(path), x))
    assert np.quantile(errors, 0.9) < 1e-4
    assert errors.max() < 0.05  # float noise now and then rounds an activation the other way
    return engine.layers()


@pytest.mark.usefixtures("on_cpu")
def test_threads_keep_their_own_answers_and_a_large_batch_is_cut_up(tmp_path):
    path = write_chain(tmp_path / "model.onnx", [300, 32, 3], int8=False)
    engine, x = engine_of(path), np.random.default_rng(0).standard_normal((1750, 300), dtype=np.float32)
    expected = reference.run(lower(path), x)
    np.testing.assert_allclose(engine(x), expected, atol=1e-4)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(np.concatenate(list(pool.map(engine, x[:, None]))), expected, atol=1e-4)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("batch", [1, 300])
def test_a_size_that_has_been_served_is_still_checked(tmp_path, batch):
    path = write_chain(tmp_path / "model.onnx", [20, 8, 3], int8=False)
    engine, x = engine_of(path), np.random.default_rng(0).standard_normal((batch, 20), dtype=np.float32)
    first, expected, out = engine(x), reference.run(lower(path), x), np.empty((batch, 3), np.float32)
    assert engine(-x, out) is out
    np.testing.assert_allclose(out, reference.run(lower(path), -x), atol=1e-5)
    for answer in (first, engine(x.astype(np.float64)), engine(x.tolist()), engine(x.repeat(2, 1)[:, ::2])):
        np.testing.assert_allclose(answer, expected, atol=1e-5)
    assert engine(x[:0]).shape == (0, 3)
    with pytest.raises(BadFeatures, match="takes features of shape"):
        engine(x[:, :1].copy())  # which NumPy would spread over a bound buffer
    with pytest.raises(BadFeatures, match="out must be"):
        engine(x, out.astype(np.float64))
    for bad in (np.nan, np.inf, -np.inf):
        x[-1, 7] = bad
        with pytest.raises(BadFeatures, match=rf"features\[{batch - 1}, 7\]"):
            engine(x)


@pytest.mark.usefixtures("on_cpu")
def test_int8_layers_are_fused_into_integer_kernels(tmp_path):
    layers = check_chain(tmp_path)
    assert [layer.precision for layer in layers] == ["fp32", "int8", "int8"]
    assert [(layer.name, layer.kernel) for layer in layers[1:]] == [(f"layer_{n}", "cpu: QGemm") for n in (1, 2)]


@pytest.mark.gpu
def test_cuda_runs_every_layer_and_is_not_called_int8(tmp_path):
    cuda.require()
    if onnx_runtime.CUDA not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this onnxruntime has no CUDA provider, so that path is untested")
    assert {(layer.precision, layer.kernel[:4]) for layer in check_chain(tmp_path)} == {("fp32", "cuda")}


@pytest.mark.usefixtures("on_cpu")
def test_the_largest_products_do_not_saturate(tmp_path):
    w = Writer()
    w.node(
        "Add", w.node("Gemm", w.quantized("features", 1.0), w.quantized_weight(np.full((16, 64), 127.0)), transB=1), 0.5
    )
    engine = engine_of(w.save(tmp_path / "model.onnx", [64], 16))
    assert [layer.precision for layer in engine.layers()] == ["int8"]
    for batch in (1, 37):
        np.testing.assert_array_equal(engine(np.full((batch, 64), 127, np.float32)), 64 * 127 * 127 + 0.5)


@pytest.mark.usefixtures("on_cpu")
def test_layers_may_share_their_tensors(tmp_path):
    w, x, rng = Writer(), "features", np.random.default_rng(0)
    shared = [w.constant(part) for part in (rng.integers(-127, 128, (4, 4), np.int8), [0.01] * 4, np.zeros(4, np.int8))]
    for inputs in (shared, shared, shared[:2], shared[:2]):
        weight = w.node("DequantizeLinear", *inputs, axis=0)
        x = w.node("Add", w.node("Gemm", w.quantized(x, 0.0625), weight, transB=1), rng.standard_normal(4))
    path, features = w.save(tmp_path / "model.onnx", [4], 4), rng.standard_normal((9, 4), dtype=np.float32)
    engine = engine_of(path)
    np.testing.assert_allclose(engine(features), reference.run(lower(path), features), atol=1e-5)
    assert [layer.precision for layer in engine.layers()] == ["int8"] * 4


def test_a_gpu_host_never_falls_back_to_the_cpu(tmp_path, monkeypatch):
    path = write_chain(tmp_path / "model.onnx", [8, 3])
    monkeypatch.setattr(cuda, "gpu", lambda: cuda.Gpu("A100", (8, 0), 108, 1 << 17))
    monkeypatch.setattr(onnx_runtime, "_installed", lambda: [onnx_runtime.CPU])
    with pytest.raises(Unsupported, match="no CUDA provider"):
        onnx_runtime.build(path, tmp_path, Options())


@pytest.mark.usefixtures("on_cpu")
def test_an_engine_gated_on_cuda_needs_cuda(tmp_path):
    path = write_chain(tmp_path / "model.onnx", [8, 3])
    (tmp_path / "engine.json").write_text(json.dumps({"format_version": 1, "provider": onnx_runtime.CUDA}))
    with pytest.raises(HostLacks, match="gated on CUDA"):
        onnx_runtime.load(path, tmp_path, Options())


@pytest.mark.skipif(cuda.gpu() is not None, reason="needs a host where CUDA cannot start")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_cannot_start_cuda_is_refused(tmp_path):
    with pytest.raises(HostLacks, match="could not start CUDA"):
        onnx_runtime.OnnxRuntime(write_chain(tmp_path / "model.onnx", [8, 3]), onnx_runtime.CUDA, Options())


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("features_first", [False, True])
def test_whole_windows(tmp_path, features_first):
    model = WindowModel(0, rows=5, channels=3, features_first=features_first)
    engine = engine_of(model.head(tmp_path / "model.onnx", "flatten"), model.options)
    stream, rows = engine.stream(), np.random.default_rng(0).standard_normal((18, 3), dtype=np.float32)
    assert "does not cache" in stream.reason
    for start in (0, 3):
        answers = []
        for row in rows[start:]:
            with pytest.raises(BadFeatures, match="nan"):
                stream.push(row * np.nan)
            answers.append(stream.push(row))
        assert answers[:4] == [None] * 4
        expected = engine(windows_of(rows[start:], model.options, model.input_shape))
        np.testing.assert_allclose(answers[4:], expected, atol=1e-6)
        stream.reset()
