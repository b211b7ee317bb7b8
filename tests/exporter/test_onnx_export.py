import numpy as np
import onnx
import pytest
import spellings
import torch
import zoo
from spellings import Forward
from torch import nn

from sparsegate.engines.onnx_runtime import library
from sparsegate.exporter.errors import BrokenPattern
from sparsegate.exporter.export.compare import check_export
from sparsegate.exporter.export.folding import fold_batch_norms
from sparsegate.exporter.export.pattern import check_two_four
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.models.outputs import standardise
from sparsegate.parity.errors import BadInput
from sparsegate.parity.records import LayerRecord

X = np.random.default_rng(0).standard_normal((40, *spellings.SHAPE), dtype=np.float32)


def slow_but(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def assert_matches(path, model, features):
    session = library().InferenceSession(path)
    assert [(put.name, put.shape[0]) for put in session.get_inputs()] == [("features", "batch")]
    assert [(put.name, put.shape[0]) for put in session.get_outputs()] == [("outputs", "batch")]
    expected = model(torch.from_numpy(features)).detach().numpy()
    for count in (1, 3, len(features)):
        found = session.run(None, {"features": features[:count]})[0]
        np.testing.assert_allclose(found, expected[:count], atol=2e-5, strict=True)


@pytest.mark.parametrize("name", slow_but(spellings.SPELLINGS, "flat_lstm", "bidirectional_gru"))
def test_public_spellings_export_with_a_free_batch(name, tmp_path):
    torch.manual_seed(0)
    model = standardise(spellings.SPELLINGS[name](), spellings.SHAPE)
    export_onnx(model, X[:10], tmp_path / "model.onnx")
    assert_matches(tmp_path / "model.onnx", model, X)


def test_an_export_is_quiet_repeatable_and_holds_no_paths(tmp_path, capfd, recwarn):
    family = zoo.FAMILIES["deeplob"]
    for name in ("first.onnx", "second.onnx"):
        export_onnx(family.make(), family.inputs(8), tmp_path / name)
    assert tuple(capfd.readouterr()) == ("", "")
    assert not recwarn.list
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.onnx", "second.onnx"]
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
    assert b".py" not in (tmp_path / "first.onnx").read_bytes()
    assert_matches(tmp_path / "first.onnx", family.make(), family.inputs(9, seed=1))
    (lstm,) = [node for node in onnx.load(tmp_path / "first.onnx").graph.node if node.op_type == "LSTM"]
    assert len(lstm.input) == 4, "a zero initial state is left out"


def branches(self, x):
    if x.max() > 100:
        x = -x
    while self.head.bias[0] + x.min() < -100:
        x = x / 2
    return self.head(x.flatten(1))


def loops(self, x):
    return torch.stack([self.head(x[row].flatten()) for row in range(x.shape[0])])


def converts(self, x):
    return self.head(x.view(int(x.shape[0]), -1))


def uses_numpy(self, x):
    return self.head(torch.from_numpy(np.tanh(x.numpy())).flatten(1))


def changes_for_big_batches(self, x):
    return self.head(x.flatten(1)) * (2 if x.shape[0] > 500 else 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"test_onnx_export\.py, line \d+: if x\.max\(\) > 100:\).*torch\.where.*\n.*line \d+: while self"),
        (loops, r"fixes the batch size \(.*test_onnx_export\.py, line \d+: return torch\.stack"),
        (converts, r"fixes the batch size \(.*line \d+: .*int\(x\.shape\[0\]\)"),
        (uses_numpy, r"line \d+: .*np\.tanh.*Stay in torch"),
        (changes_for_big_batches, r"fixes the batch size \(.*> 500"),
    ],
)
def test_a_forward_that_cannot_be_exported_gets_its_line_and_a_fix(function, message, tmp_path, capfd):
    with pytest.raises(BadInput, match=message):
        export_onnx(standardise(Forward(function, head=nn.Linear(24, 3)), spellings.SHAPE), X, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert tuple(capfd.readouterr()) == ("", "")


class Rounded(nn.Module):
    """Rounds to 8 bits, as an INT8 layer does to its input."""

    def forward(self, x):
        return (x * 32).round().clamp(-128, 127) / 32


def test_the_check_allows_rounding_flips_but_not_a_wrong_graph(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(24, 512), Rounded(), nn.Linear(512, 3))
    export_onnx(model, X, tmp_path / "model.onnx")
    graph = (tmp_path / "model.onnx").read_bytes()

    # Put one activation just past a rounding boundary that it lies just short of in the graph.
    steps = model[:2](torch.from_numpy(X[:32])).detach() * 32
    gaps = (steps.round() + 0.5 - steps).amin(dim=0)
    before = model(torch.from_numpy(X[:32]))
    model[1].bias.data[gaps.argmin()] += (gaps.min() + 1e-5) / 32
    assert (model(torch.from_numpy(X[:32])) - before).abs().max() > 2e-4 * before.abs().max()
    check_export(model, graph, X[:32], quantized=True)

    one_row_wrong = Forward(lambda self, x: self.inner(x) + 0.1 * (torch.arange(len(x)) == 5)[:, None], inner=model)
    with pytest.raises(BadInput, match="worst row"):
        check_export(one_row_wrong, graph, X[:32], quantized=True)
    model[3].weight.data *= 1.002
    with pytest.raises(BadInput, match="median row"):
        check_export(model, graph, X[:32], quantized=True)


def test_the_check_catches_a_graph_that_is_wrong_only_for_one_sample():
    graph = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> g (float[n, 4] features) => (float[?, ?] outputs)'
        "{ outputs = Squeeze(features) }"
    )
    with pytest.raises(BadInput, match="batch size 1:"):
        check_export(nn.Identity(), graph.SerializeToString(), X[:, 0], quantized=False)


def norms_left(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]


@pytest.mark.parametrize(
    ("name", "left"),
    [("mlp", []), ("mlp_residual", []), ("conv1d", []), ("deeplob", ["conv2.2", "inp1.2", "inp1.5", "inp2.3"])],
)
def test_batch_norm_is_folded_wherever_that_is_exact(name, left):
    family = zoo.FAMILIES[name]
    model, x = family.make(), torch.from_numpy(family.inputs(16))
    folded = fold_batch_norms(model, x)
    assert norms_left(folded) == left
    assert len(norms_left(model)) > len(left)
    torch.testing.assert_close(folded(x), model(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.norm(y := self.a(x[:, 0])) + y,  # the raw output is used too
        lambda self, x: self.norm(self.a(x[:, 0])) + self.a(x[:, 1]),  # the layer is used twice
        lambda self, x: self.norm(self.a(x[:, 0]).relu_()),  # an activation in place lies between
        lambda self, x: self.norm(self.a(x[:, :4])).mean(dim=1),  # the norm runs over time
        lambda self, x: self.norm(self.a(x[:, 0])) @ self.a.weight,  # the weight is tied
    ],
)
def test_batch_norm_stays_where_folding_would_change_the_function(function):
    model = Forward(function, a=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
    assert norms_left(fold_batch_norms(model, torch.from_numpy(X))) == ["norm"]


def two_four(shape, axis):
    keep = (np.arange(shape[axis]) % 4 < 2).reshape([-1 if index == axis else 1 for index in range(len(shape))])
    return (np.ones(shape) * keep).astype(np.float32)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "stored", "axis", "shape"),
    [
        ("Gemm", ["x", "w"], {"transB": 1}, (8, 8), 1, (8, 8)),
        ("Gemm", ["x", "w"], {}, (8, 8), 0, (8, 8)),
        ("MatMul", ["x", "w"], {}, (8, 8), 0, (8, 8)),
        ("MatMul", ["w", "x"], {}, (8, 8), 1, (8, 8)),
        ("Conv", ["x", "w"], {}, (8, 8, 4), 1, (8, 8, 4)),
        ("LSTM", ["x", "w", "r"], {}, (1, 32, 8), 2, (32, 8)),
        ("GRU", ["x", "v", "w"], {}, (1, 24, 8), 2, (24, 8)),
    ],
)
def test_the_pattern_must_run_along_the_summed_axis(
    operator, inputs, attributes, stored, axis, shape, quantized, tmp_path
):
    def check(weight, records=1):
        nodes = [onnx.helper.make_node("DequantizeLinear", ["q", "scale"], ["w"])] * quantized
        nodes.append(onnx.helper.make_node(operator, inputs, ["y"], **attributes))
        tensor = onnx.numpy_helper.from_array(
            weight.astype(np.int8) if quantized else weight, "q" if quantized else "w"
        )
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], [tensor])), tmp_path / "m.onnx")
        record = LayerRecord("hidden", "linear", shape, weight.size, weight.size, weight.size // 2, "2:4", "fp32")
        check_two_four(tmp_path / "m.onnx", [record] * records)

    check(two_four(stored, axis))
    one_too_many = two_four(stored, axis)
    one_too_many.flat[-1] = 1
    other_axes = [two_four(stored, other) for other in range(len(stored)) if other != axis]
    for weight in (one_too_many, *other_axes):
        with pytest.raises(BrokenPattern, match="hidden"):
            check(weight)
    with pytest.raises(BrokenPattern):
        check(two_four(stored, axis), records=2)
