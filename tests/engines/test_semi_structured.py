"""The `semi-structured` and `torch-sparse` targets, as far as a CPU can run them. cuSPARSELt itself never runs here."""

import json
from dataclasses import replace

import interpreted
import numpy as np
import onnx_chains
import onnx_windows
import pytest
import torch
from gpu_chains import REFERENCE_WORKLOAD, assert_matches, chain, features, write_residual, write_window_model
from onnx_tensors import random_tensor_model
from tiered_models import torch_on_the_cpu

from sparsegate.engines import reference
from sparsegate.engines.cuda import with_torch
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.gpu import interpreter, semi_structured, torch_sparse
from sparsegate.engines.gpu.operations import ACTIVATIONS
from sparsegate.engines.gpu.semi_structured.relu import fold_relu
from sparsegate.engines.gpu.torch_sparse.module import CompressedLinear, TorchSparseEngine
from sparsegate.engines.graph import Activation, Dense, Graph, Input, Linear, Lookup, Operation, Slide
from sparsegate.engines.lowering import lower
from sparsegate.engines.torch_chain import TorchActivation, torch_chain

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from sparsegate.engines.gpu.semi_structured import kernels, network, tuning  # noqa: E402

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def process():
    with interpreted.process() as pool:
        yield pool


@slow
@pytest.mark.parametrize(
    ("widths", "settings", "kinds", "tiling"),
    [
        ([100, 200, 132, 72, 3], {"int8": [0, 1, 1, 0]}, ["float", "sparse int8", "sparse fp16", "head"], 0),
        ([100, 200, 132, 72, 9], {"int8": [0, 1, 1, 0]}, ["float", "dense", "sparse int32", "float"], 1),
        ([8, 300, 8], {"int8": [1, 0], "activation": "sigmoid", "last": "tanh"}, ["dense", "head"], 0),
        ([100, 200, 132, 300, 3], {"int8": [0, 1, 1, 1]}, ["half", "sparse int8", "sparse int8", "int8 head"], 2),
        ([8, 44, 3], {}, ["sparse int8", "dense"], 0),
        ([8, 44, 8], {"activation": "identity", "last": "tanh"}, ["sparse int8", "int8 head"], 0),
        ([8, 44, 1], {"activation": "tanh"}, ["sparse int32", "int8 head"], 0),
        ([5, 1], {"int8": False}, ["head"], 0),
        ([37, 44, 20, 150], {"activation": "sigmoid", "last": "softmax"}, ["dense"] + 2 * ["sparse int32"], 0),
        ([8, 12, 9, 130], {"int8": [1, 0, 0], "activation": "gelu"}, ["sparse fp16", "float", "float"], 2),
    ],
)
def test_every_kind_of_kernel_matches_the_reference(process, tmp_path, widths, settings, kinds, tiling):
    layers, x = chain(tmp_path, widths, two_four=True, **settings), features(128, widths[0])
    x[0] *= 10
    tiles = network.TILINGS[tiling]
    outputs, runs = process.submit(interpreted.semi_structured, tmp_path / "model.onnx", kinds, tiles, x).result()
    assert_matches(outputs, layers, x, rounding=4e-3 if "half" in kinds else 2e-4)
    assert [run.precision == "fp16" for run in runs] == [kind == "half" for kind in kinds]


@pytest.mark.parametrize("size", [0.3, 1, 20], ids=["small", "usual", "saturating"])
def test_a_folded_relu_clips_where_the_file_does_and_rounds_more_finely(tmp_path, size):
    layers, x = chain(tmp_path, [32, 64, 64, 3], two_four=True), size * features(500, 32)
    unrounded = reference.run_chain(layers[:1], x)
    for layer in layers[1:]:
        limit = 127 * layer.input_scale / layer.input_multiplier
        sums = np.minimum(unrounded, limit) @ layer.float_weight.T + layer.bias
        unrounded = reference.activate(layer.activation, sums)
    folded = fold_relu(layers)
    plain_error, folded_error = (np.abs(reference.run_chain(each, x) - unrounded).mean() for each in (layers, folded))
    assert folded_error < 0.6 * plain_error
    assert {layer.activation.kind for layer in folded} == {"identity"}


def test_a_relu_stays_where_no_quantizer_can_do_its_work(tmp_path):
    first, second = chain(tmp_path, [8, 8, 2], two_four=True)
    for layers in (
        [first, replace(second, input_multiplier=second.input_multiplier * np.resize([1, -1], 8))],
        chain(tmp_path, [8, 8, 2], two_four=True, int8=[1, 0]),
        chain(tmp_path, [8, 8, 2], two_four=True, activation="tanh"),
    ):
        assert fold_relu(layers) == layers


@slow
@pytest.mark.parametrize(
    "kinds", [["sparse int8", "sparse int8", "sparse fp16", "head"], ["dense", "sparse int32", "dense", "head"]]
)
def test_every_kernel_leaves_a_folded_relu_to_the_quantizer(process, tmp_path, kinds):
    layers, x = chain(tmp_path, [20, 132, 72, 44, 3], int8=[1, 1, 1, 0], two_four=True), features(64, 20)
    run = process.submit(interpreted.semi_structured, tmp_path / "model.onnx", kinds, network.TILINGS[0], x, True)
    assert_matches(run.result()[0], fold_relu(layers), x, rounding=2e-3 if "sparse fp16" in kinds else 2e-4)


@slow
@pytest.mark.parametrize("style", ["pre", "post", "window"])
def test_the_kernels_run_a_whole_graph(process, tmp_path, style):
    path = tmp_path / "model.onnx"
    graph = lower(write_window_model(path) if style == "window" else write_residual(path, style))
    x = features(9, graph.operations[0].size).reshape(9, *graph.input_shape)
    outputs, runs = process.submit(interpreted.semi_structured, path, None, network.TILINGS[0], x).result()
    assert "yes" in [run.sparse for run in runs]
    assert_matches(outputs, graph, x, rounding=4e-3)


@pytest.mark.parametrize(
    ("write", "seed"),
    [(onnx_windows.random_model, seed) for seed in range(25)] + [(random_tensor_model, seed) for seed in range(10)],
)
def test_the_interpreter_matches_the_reference_on_random_graphs(tmp_path, write, seed):
    model = write(tmp_path / "model.onnx", seed)
    layout = (model.options.window, model.options.features_first) if seed % 2 else ()
    graph = lower(tmp_path / "model.onnx", *layout)
    x = features(5, graph.operations[0].size).reshape(5, *graph.input_shape)
    products = [torch_chain(found.layers) for found in interpreter.chains_of(graph)]
    assert_matches(interpreter.Interpreter(graph, products, "cpu")(torch.tensor(x)).numpy(), graph, x)


def test_a_row_that_a_table_lacks_spoils_its_sample_even_through_a_quantizer():
    ids = Input("ids", (), 1, 1)
    found = Lookup("table", (ids,), 1, 2, np.float32([[1, 2], [3, 4]]))
    layer = Linear("head", np.ones((1, 2), np.float32), None, np.zeros(1, np.float32))
    graph = Graph((1,), 1, [ids, found, Dense("head", (found,), 1, 1, Slide(1), Slide(1), 2, layer)])
    run = interpreter.Interpreter(graph, [lambda x: x.nan_to_num().sum(1)], "cpu")
    np.testing.assert_array_equal(run(torch.tensor([[1.0], [2], [0], [-1]])).ravel(), [7, np.nan, 3, np.nan])


def test_torch_sparse_serves_residuals_and_layer_norm(monkeypatch, tmp_path):
    torch_on_the_cpu(monkeypatch)
    monkeypatch.setattr(interpreter, "MOST_VALUES", 128 * 10)
    graph, x = lower(write_residual(tmp_path / "model.onnx", "pre")), features(33, 10)
    assert interpreter.batch_sizes(graph, Options()) == [1, 10]
    assert [len(found.layers) for found in interpreter.chains_of(graph)] == [1, 2, 2, 1]
    engine = TorchSparseEngine(graph, Options())
    assert_matches(engine(x), graph, x, rounding=4e-3)
    np.testing.assert_allclose(engine.module.to("cpu")(torch.tensor(x)), engine(x), atol=2e-3)


def test_an_operation_with_no_gpu_code_is_refused_by_name(tmp_path):
    class Novel(Operation):
        pass

    graph = lower(onnx_chains.write_chain(tmp_path / "model.onnx", [8, 2]))
    graph.operations.append(Novel("newcomer", (graph.operations[-1],), 1, 2))
    with pytest.raises(Unsupported, match=r"'newcomer' \(novel\)"):
        interpreter.chains_of(graph)


@pytest.mark.parametrize("reduced", [False, True])
def test_a_build_stores_a_kernel_for_every_layer_and_format_1_opens(monkeypatch, tmp_path, reduced):
    torch_on_the_cpu(monkeypatch)
    monkeypatch.setattr(network.DeviceLayer, "__call__", lambda layer, values, kernel: values)
    activations = set()

    def run(self, x, chosen):
        activations.update(layer.linear.activation.kind for layer in self.layers)
        return x.new_zeros(len(x), self.layers[-1].written)

    monkeypatch.setattr(network.Network, "__call__", run)
    monkeypatch.setattr(tuning, "_time", lambda *_: 1)
    monkeypatch.setattr(tuning, "_fastest", lambda layer, x, kinds: network.Kernel(kinds[-1]))
    model, options, record = write_residual(tmp_path / "model.onnx", "post"), Options((64,)), tmp_path / "engine.json"
    semi_structured.build(model, tmp_path, options, reduced)
    if not reduced:
        fields = json.loads(record.read_text()) | {"format_version": 1}
        record.write_text(json.dumps({key: fields[key] for key in ("format_version", "gpu", "libraries", "kernels")}))
    runs = semi_structured.load(model, tmp_path, options).layers()
    assert [run.precision for run in runs] == ["fp16" if reduced else "fp32", *["int8"] * 8, "fp32"]
    assert ("relu" in activations) != reduced


@slow
@pytest.mark.parametrize("arch", [80, 86, 89, 90])
def test_the_triton_kernels_compile_for_the_reference_workload(monkeypatch, tmp_path, arch):
    from sparsegate.engines.gpu.resident.compiler import resources

    built = []

    class Compile:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.compile

        def compile(self, *arguments, **options):
            named = dict(zip(self.kernel.arg_names, arguments, strict=True))
            constants = {name: value for name, value in named.items() if not isinstance(value, torch.Tensor)}
            kinds = {
                name: triton.runtime.jit.mangle_type(value) for name, value in named.items() if name not in constants
            }
            aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(named) if name in kinds}
            signature = {name: kinds.get(name, "constexpr") for name in named}
            source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
            built.append(triton.compile(source, GPUTarget("cuda", arch, 32), options))

    for name in ("convert", "float_layer", "head"):
        monkeypatch.setattr(kernels, name, Compile(getattr(kernels, name)))
    monkeypatch.setattr(torch, "_cslt_compress", torch.clone)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", interpreted.sparse_product)
    workload, x = network.Network(chain(tmp_path, **REFERENCE_WORKLOAD), "cpu"), torch.zeros(128, 100)
    workload(x, [network.Kernel(kind) for kind in ("float", "dense", "sparse fp16", "head")])
    for tiling in network.TILINGS[1:]:
        workload.layers[0](network.Values(x), network.Kernel("float", tiling=tiling))
    for tiling in network.TILINGS:
        workload.layers[0](network.Values(x), network.Kernel("half", tiling=tiling))
    (head,) = network.Network(chain(tmp_path, [2048, 3]), "cpu").layers
    head(
        network.Values(torch.zeros(128, 2048, dtype=torch.int8), activation=Activation("relu")),
        network.Kernel("int8 head"),
    )
    assert len(built) == 3 + 2 * len(network.TILINGS)
    assert all(resources(kernel.asm["cubin"])[1] == 0 and kernel.metadata.shared <= 101_376 for kernel in built)


def test_a_fused_kernel_is_offered_only_where_it_computes_the_layer(tmp_path):
    def kinds(**settings):
        layers = network.Network(chain(tmp_path, [8, 8, 8, 2], **settings), "cpu").layers
        return [layer.kinds()[-1] for layer in layers]

    assert kinds(two_four=True) == ["sparse int8", "sparse int8", "sparse int32"]
    assert kinds(two_four=True, int8=[1, 1, 0], activation="tanh") == ["sparse int32", "sparse fp16", "head"]
    assert kinds(two_four=[0, 1, 0])[::2] == ["dense", "int8 head"]


@pytest.mark.parametrize(
    ("fault", "times", "chosen", "note"),
    [
        (None, (9, 7, 5), "sparse int8", "sparse int8 5.0 µs"),
        (None, (4, 7, 5), "dense", "sparse int8 5.0 µs"),
        ("wrong", (9, 7, 5), "sparse int32", "sparse int8 gave other answers"),
        ("raises", (9, 7, 5), "sparse int32", "sparse int8 failed: no such kernel"),
    ],
)
def test_tuning_takes_the_fastest_kernel_that_is_right(monkeypatch, tmp_path, fault, times, chosen, note):
    def result(layer, x, kernel):
        if kernel.kind == "sparse int8" and fault == "raises":
            raise RuntimeError("no such kernel\nand a long trace")
        return x.tensor // 2 if kernel.kind == "sparse int8" and fault == "wrong" else x.tensor

    speeds = dict(zip(("dense", "sparse int32", "sparse int8"), times, strict=True))
    monkeypatch.setattr(torch, "_cslt_compress", torch.clone)
    monkeypatch.setattr(tuning, "search", lambda *_: (3, 1, -1))
    monkeypatch.setattr(tuning, "_result", result)
    monkeypatch.setattr(network.DeviceLayer, "__call__", lambda layer, values, kernel: values)
    monkeypatch.setattr(tuning, "_time", lambda layer, x, kernel: speeds[kernel.kind])
    first, _ = tuning.tune(network.Network(chain(tmp_path, [8, 8, 9], two_four=[1, 0]), "cpu"), 1)
    assert first.kind == chosen
    assert note in first.note


def test_tuning_does_not_take_a_lack_of_memory_for_a_missing_kernel(monkeypatch, tmp_path):
    def search(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "_cslt_compress", torch.clone)
    monkeypatch.setattr(tuning, "search", search)
    monkeypatch.setattr(network.DeviceLayer, "__call__", lambda layer, values, kernel: values)
    monkeypatch.setattr(tuning, "_time", lambda *_: 1)
    with pytest.raises(torch.OutOfMemoryError):
        tuning.tune(network.Network(chain(tmp_path, [8, 9], two_four=True), "cpu"), 1)


@pytest.mark.parametrize(("batch", "tiling"), [(1, (64, 64, 4)), (130, (64, 64, 4)), (256, (128, 32, 8))])
def test_a_float_layer_gets_the_fastest_tiles_that_divide_the_batch(monkeypatch, tmp_path, batch, tiling):
    monkeypatch.setattr(network.DeviceLayer, "__call__", lambda layer, values, kernel: values)
    monkeypatch.setattr(tuning, "_time", lambda layer, x, kernel: 1 / np.prod(kernel.tiling))
    first, last = tuning.tune(network.Network(chain(tmp_path, [8, 8, 2], int8=False), "cpu"), batch)
    assert (first.tiling, last.kind) == (tiling, "head")


@pytest.mark.parametrize("target", [semi_structured, torch_sparse])
def test_a_model_with_no_two_four_layer_is_refused(tmp_path, target):
    with pytest.raises(Unsupported, match="2:4"):
        target.build(onnx_chains.write_chain(tmp_path / "model.onnx", [8, 8, 2]), tmp_path, Options())


def test_a_cpu_build_of_torch_is_named(monkeypatch):
    monkeypatch.setattr(with_torch.cuda, "lacks", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "install a CUDA build" in torch_sparse.unavailable()


def test_the_torch_module_matches_the_reference_with_dense_tensors(monkeypatch, tmp_path):
    given = []
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda weight: given.append(weight) or weight)
    layers, x = chain(tmp_path, [37, 72, 40, 12, 3], int8=[1, 1, 0, 0], two_four=[0, 1, 1, 0]), features(33, 37)
    module = torch_chain(layers, lambda layer: CompressedLinear(layer, "cpu"))
    assert_matches(module(torch.tensor(x)).numpy(), layers, x, rounding=4e-3)
    assert [(weight.dtype, weight.shape) for weight in given] == [(torch.half, (64, 128)), (torch.half, (64, 64))]
    assert all((weight.view(-1, 4) != 0).sum(1).max() <= 2 for weight in given)


@pytest.mark.parametrize("kind", [*ACTIVATIONS[1:], "softmax", "log_softmax"])
def test_the_torch_module_has_every_activation(kind):
    activation, x = Activation(kind, 0.3), 4 * features(5, 7)
    np.testing.assert_allclose(
        TorchActivation(activation)(torch.tensor(x)), reference.activate(activation, x), atol=1e-5
    )
