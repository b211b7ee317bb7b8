"""The GPU back ends on a real GPU: `make test-gpu`. Without one these fail, as a skip would look like a pass."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import onnx_chains
import pytest
from gpu_chains import REFERENCE_WORKLOAD, assert_matches, features, write_residual, write_window_model
from tiered_models import TieredModel

from sparsegate import engines
from sparsegate.engines import cuda, onnx_runtime
from sparsegate.engines.cuda import card, stamp
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures, HostLacks
from sparsegate.engines.gpu.operations import ACTIVATIONS
from sparsegate.engines.gpu.resident import mailbox, plan
from sparsegate.engines.gpu.semi_structured.relu import fold_relu
from sparsegate.engines.lowering import lower
from sparsegate.engines.targets import backend, build, load

pytestmark = pytest.mark.gpu

OPTIONS = Options(batch_sizes=(1, 64, 512))
ROUNDING = {"resident": 1e-3, "tensorrt": 1e-3, "semi-structured": 4e-3, "torch-sparse": 1e-2}
INSTALLED = [target for target in ROUNDING if target != "tensorrt" or find_spec("tensorrt")]
SMALL = {"widths": [20, 64, 64, 3], "int8": [0, 1, 0], "two_four": [0, 1, 0]}
WIDE = SMALL | {"widths": [20, 1024, 1024, 3]}
AWKWARD = {"widths": [37, 300, 44, 521, 5], "two_four": True, "activation": "gelu", "last": "softmax"}


@pytest.fixture
def built(tmp_path):
    opened = []

    def make(target, settings, **build_options):
        """`settings` describe a chain, or else write a model to the path that they are given."""
        cuda.require()
        if target not in INSTALLED:
            pytest.skip("TensorRT is not installed, so the tensorrt target is untested")
        folder = tmp_path / str(len(opened))
        folder.mkdir()
        model = folder.with_suffix(".onnx")
        if callable(settings):
            settings(model)
        else:
            onnx_chains.write_chain(model, equalized=True, seed=len(opened), **settings)
        backend(target).build(model, folder, OPTIONS, **build_options)
        opened.append(backend(target).load(model, folder, OPTIONS))
        return opened[-1], lower(model) if callable(settings) else lower(model).chain()

    yield make
    for engine in opened:
        engine.close()


@pytest.mark.parametrize("settings", [SMALL, AWKWARD, REFERENCE_WORKLOAD], ids=["small", "awkward", "reference"])
@pytest.mark.parametrize("target", ROUNDING)
def test_every_path_matches_the_reference(built, target, settings):
    engine, layers = built(target, settings)
    x = features(600, settings["widths"][0])
    for size in engine.path_sizes():
        outputs = np.concatenate([engine(x[start : start + size]) for start in range(0, len(x), size)])
        assert_matches(outputs, layers, x, ROUNDING[target])
    assert {run.name.split()[0] for run in engine.layers()} == {layer.name for layer in layers}
    with pytest.raises(BadFeatures):
        engine(x[:1] * np.nan)
    engine.close()
    with pytest.raises(ValueError, match="closed"):
        engine(x)


@pytest.mark.parametrize(("style", "width"), [("pre", 20), ("pre", 512), ("post", 300), ("none", 512)])
@pytest.mark.parametrize("target", ROUNDING)
def test_residuals_and_layer_norm(built, target, style, width):
    engine, graph = built(target, lambda path: write_residual(path, style, 10, width, 2 * width))
    x = features(100_000, 10)
    outputs = engine(x)
    assert_matches(outputs[::100], graph, x[::100], ROUNDING[target])
    assert target != "resident" or np.array_equal(engine(x[::-1])[::-1], outputs)


@pytest.mark.parametrize("target", ["tensorrt", "semi-structured", "torch-sparse"])
def test_a_convolution_and_a_recurrent_layer(built, target):
    engine, graph = built(target, write_window_model)
    x = features(70, graph.operations[0].size).reshape(70, *graph.input_shape)
    assert_matches(engine(x), graph, x, ROUNDING[target])


@pytest.mark.parametrize("target", ["tensorrt", "semi-structured"])
def test_reduced_precision(built, target):
    engine, layers = built(target, REFERENCE_WORKLOAD | {"int8": [0, 1, 1, 1]}, reduced=True)
    layers = fold_relu(layers) if target == "semi-structured" else layers
    assert_matches(engine(features(600, 100)), layers, features(600, 100), 1e-2)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("target", ["resident", "semi-structured"])
def test_every_activation(built, target, activation):
    engine, layers = built(target, SMALL | {"activation": activation})
    assert_matches(engine(features(99, 20)), layers, features(99, 20), ROUNDING[target])


@pytest.mark.parametrize("tiling", range(3))
def test_every_tiling_of_a_float_layer(built, monkeypatch, tiling):
    from sparsegate.engines.gpu.semi_structured import network, tuning

    monkeypatch.setattr(tuning, "TILINGS", (network.TILINGS[tiling], network.TILINGS[0]))
    monkeypatch.setattr(tuning, "_time", lambda layer, x, kernel: kernel.tiling != network.TILINGS[tiling])
    engine, layers = built("semi-structured", SMALL | {"widths": [100, 256, 256, 20]})
    assert_matches(engine(features(512, 100)), layers, features(512, 100), ROUNDING["semi-structured"])


@pytest.mark.parametrize("team", plan.TEAMS)
@pytest.mark.parametrize("spread", [2, 3])
def test_packed_weights_on_every_team(built, monkeypatch, team, spread):
    from sparsegate.engines.gpu.resident import compiler

    monkeypatch.setattr(compiler, "candidates", lambda *model: [plan.lay_out(*model, team, 4, True, spread)])
    engine, layers = built("resident", WIDE)
    assert [run.sparse for run in engine.layers()] == ["no", "yes", "no"]
    assert_matches(engine(features(999, 20)), layers, features(999, 20), ROUNDING["resident"])


@pytest.mark.parametrize("settings", [SMALL, WIDE], ids=["one block", "grid"])
def test_no_stale_answer_in_many_requests_across_wraps(built, monkeypatch, settings):
    monkeypatch.setattr(mailbox, "LAST_REQUEST", 70_001)
    engine, layers = built("resident", settings)
    x = features(300_000, 20)
    outputs = engine(x)
    assert np.array_equal(engine(x[::-1])[::-1], outputs)
    assert_matches(outputs[::100], layers, x[::100], ROUNDING["resident"])


def test_idle_spells_and_other_cuda_work(built):
    import torch

    (engine, _), x = built("resident", WIDE), features(5, 20)
    engine.launcher.idle_polls = 2000
    expected = engine(x)
    for pause in np.linspace(0, 0.01, 200):  # some requests arrive just as the kernel leaves
        time.sleep(pause)
        assert np.array_equal(engine(x), expected)
    torch.cuda.synchronize()  # returns when the kernel idles out
    engine.launcher.idle_polls = 1 << 24
    assert np.array_equal(engine(x), expected)
    with card.exclusive():
        assert torch.ones(9, device="cuda").sum().item() == 9
    assert np.array_equal(engine(x), expected)


def test_threads_and_engines_take_turns(built):
    served = [built(target, WIDE)[0] for target in ("resident", "resident", "semi-structured")]
    x = features(3, 20)
    expected = [engine(x) for engine in served]
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda turn: np.array_equal(served[turn % 3](x), expected[turn % 3]), range(600)))


def test_ctrl_c_leaves_the_engine_usable(built):
    (engine, _), x = built("resident", WIDE), features(5, 20)
    expected = engine(x)

    def serve_until_interrupted():
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(2_000_000):
            engine(x)

    with pytest.raises(KeyboardInterrupt):
        serve_until_interrupted()
    assert np.array_equal(engine(x), expected)


def test_a_kernel_that_never_starts_is_a_time_out(built, monkeypatch):
    (engine, _), x = built("resident", WIDE), features(1, 20)
    expected = engine(x)
    monkeypatch.setattr(engine.launcher, "timeout", 0.2)
    with monkeypatch.context() as patch, card.exclusive():
        patch.setattr("sparsegate.engines.cuda.session.Session.launch_together", lambda *_: None)
        with pytest.raises(TimeoutError):
            engine(x)
    assert np.array_equal(engine(x), expected)


def test_device_tensors_and_the_torch_module(built):
    import torch

    x = features(70, 20)
    on_gpu = torch.tensor(x, device="cuda")
    (graphs, _), (eager, _) = built("semi-structured", WIDE), built("torch-sparse", WIDE)
    assert np.array_equal(graphs.on_device(on_gpu).cpu(), graphs(x))
    assert np.array_equal(eager.module(on_gpu).cpu(), eager(x))
    assert isinstance(eager.module.first_tier.products[0][3].weight, torch.sparse.SparseSemiStructuredTensor)
    assert not any("failed" in run.kernel or "other answers" in run.kernel for run in graphs.layers())
    on_gpu[69, 3] = torch.nan
    for call in (graphs.on_device, eager.module):
        with pytest.raises(BadFeatures):
            call(on_gpu)


@pytest.mark.parametrize("radii", [(1.5,), (1.0, 2.5)])
@pytest.mark.parametrize("target", [*ROUNDING, "onnxruntime"])
def test_every_path_hands_over_beyond_the_proven_range(tmp_path, target, radii):
    import torch

    cuda.require()
    if reason := backend(target).unavailable():
        pytest.skip(f"the {target} target is untested: {reason}")
    if target == "onnxruntime" and onnx_runtime.CUDA not in onnx_runtime.library().get_available_providers():
        pytest.skip("this onnxruntime has no CUDA provider, so that path is untested")
    model, folder = TieredModel(tmp_path, radii, OPTIONS), tmp_path / target
    x, huge = model.samples(600), np.sign(model.weights(-1)[:1]) * np.float32(3e38)
    folder.mkdir()
    build(target, model.spec, folder)
    with load(target, model.spec, folder) as engine:
        paths = [engine, lambda x: np.concatenate([engine(row[None]) for row in x])]
        paths.append(lambda x: np.array(list(map(engine.stream().push, x))))
        if on_device := getattr(engine, "on_device", None) or getattr(engine, "module", None):
            paths.append(lambda x: on_device(torch.tensor(x, device="cuda")).cpu().numpy())
        for path in paths:
            model.assert_answers(path(x), x)
        assert engine.tier_counts() == {tier: len(paths) * count for tier, count in model.counts(x).items()}
        for path in paths:
            with pytest.raises(BadFeatures, match="finite"):
                path(x[:1] * np.nan)
            if target != "tensorrt":  # whose kernels may turn a NaN into a number
                with pytest.raises(BadFeatures, match="overflow"):
                    path(huge)
        shared = x.copy()
        model.assert_answers(engine(shared, shared.ravel()[-3 * len(x) :].reshape(-1, 3)), x)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_cuda_graph_peer_computes_the_model(built, tmp_path, precision):
    from sparsegate.bench.peers.cuda_graphs import CublasChain, cuda_graph

    # In float, since the peer does not quantize its activations.
    (engine, layers), x = built("resident", {"widths": [20, 256, 256, 3], "int8": False}), features(8, 20)
    run = cuda_graph(CublasChain(layers), tmp_path / "0.onnx", precision)(8)
    np.testing.assert_allclose(run(x), engine(x), atol=0.02 if precision == "fp16" else 1e-4)


def test_a_plan_of_another_tensorrt_is_refused(built, tmp_path):
    built("tensorrt", SMALL)
    record = tmp_path / "0" / stamp.FILE
    record.write_text(json.dumps(json.loads(record.read_text()) | {"libraries": {"TensorRT": "9.0"}}))
    with pytest.raises(HostLacks, match=r"TensorRT 9\.0"):
        backend("tensorrt").load(tmp_path / "0.onnx", record.parent, OPTIONS)


def test_build_from_a_cpu_release_adds_every_gpu_target(tmp_path):
    from small_job import Project

    from sparsegate.exporter.demo import write_demo

    cuda.require()
    write_demo(tmp_path)
    project = Project(tmp_path)
    # The default is every target, which on a GPU host is an error without TensorRT.
    named = [] if "tensorrt" in INSTALLED else [f"--target={target}" for target in ("cpu", *INSTALLED)]
    for arguments in (("--recipe", "2:4", "--target", "cpu"), ("--from", project.out, *named)):
        ran = project.build(*arguments)
        assert ran.code == 0, ran.text
    assert set(INSTALLED) <= set(json.loads((project.current / "manifest.json").read_text())["targets"])
    for target in INSTALLED:
        engines.load(project.out, target).close()  # replays the recorded inputs
