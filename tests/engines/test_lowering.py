"""Lowering gives the graph that ONNX Runtime computes, or refuses by name."""

import math

import numpy as np
import onnx
import pytest
from onnx_chains import Writer, write_chain
from onnx_windows import WindowModel, literal_outputs

from sparsegate.engines import reference
from sparsegate.engines.errors import BadRelease, Unsupported
from sparsegate.engines.graph import POINTWISE
from sparsegate.engines.lowering import lower
from sparsegate.engines.signature import signature

RNG = np.random.default_rng(0)
X = 3 * RNG.standard_normal((37, 8), dtype=np.float32)
SQUARE, HEAD, VECTOR = RNG.standard_normal((8, 8)) / 3, RNG.standard_normal((8, 3)) / 3, RNG.uniform(0.5, 2, 8)


@pytest.fixture
def around(tmp_path):
    """Writes a model with `middle(writer, value)` between two linear layers."""

    def write(middle):
        w = Writer()
        w.node("MatMul", middle(w, w.node("Add", w.node("MatMul", "features", SQUARE), VECTOR)), HEAD)
        return w.save(tmp_path / "model.onnx", [8], 3)

    return write


def checked(path, x=X):
    graph = lower(path)
    np.testing.assert_allclose(reference.run(graph, x), literal_outputs(path, x), rtol=1e-4, atol=1e-4)
    return graph


@pytest.mark.parametrize("kind", POINTWISE)
def test_chains_of_every_activation(tmp_path, kind):
    flags = {"int8": [False, True, True], "two_four": [False, True, False], "equalized": True}
    path = write_chain(tmp_path / "model.onnx", [8, 20, 9, 3], activation=kind, last="softmax", **flags)
    layers = checked(path).chain()
    assert [layer.activation.kind for layer in layers] == [kind, kind, "softmax"]
    assert [layer.is_int8 for layer in layers] == flags["int8"]
    assert [layer.is_two_four for layer in layers] == flags["two_four"]
    np.testing.assert_allclose(reference.run_chain(layers, X), literal_outputs(path, X), atol=1e-5)


def erf_gelu(w, x, root=2**0.5):
    return w.node("Mul", w.node("Mul", x, w.node("Add", w.node("Erf", w.node("Div", x, root)), 1.0)), 0.5)


def tanh_gelu(w, x):
    inner = w.node("Mul", w.node("Add", x, w.node("Mul", 0.044715, w.node("Pow", x, 3.0))), math.sqrt(2 / math.pi))
    return w.node("Mul", x, w.node("Mul", 0.5, w.node("Add", w.node("Tanh", inner), 1.0)))


SPELLINGS = {
    "gelu": erf_gelu,
    "gelu_tanh": tanh_gelu,
    "silu": lambda w, x: w.node("Mul", w.node("Sigmoid", x), x),
    "mish": lambda w, x: w.node("Mul", x, w.node("Tanh", w.node("Softplus", x))),
    "softplus": lambda w, x: w.node("Where", w.node("Greater", x, 20.0), x, w.node("Softplus", x)),
    "hardswish": lambda w, x: w.node("Mul", x, w.node("HardSigmoid", x, alpha=1 / 6)),
    "relu": lambda w, x: w.node("Clip", x, 0.0),
    "leaky_relu": lambda w, x: w.node("PRelu", x, [0.25]),
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_decomposed_activations_become_one(around, kind):
    assert [layer.activation.kind for layer in checked(around(SPELLINGS[kind])).chain()] == [kind, "identity"]


def batch_norm(w, x):
    return w.node("BatchNormalization", x, -VECTOR, VECTOR[::-1], VECTOR - 1, VECTOR)


def int8_layer(w, x):
    return w.node("Gemm", w.quantized(x, 0.0625), w.quantized_weight(SQUARE), transB=1)


def flatten_by_shape(w, x):
    batch = w.node("Unsqueeze", w.node("Gather", w.node("Shape", x), 0), [0])
    return w.node("Reshape", w.node("Reshape", x, [-1, 2, 4]), w.node("Concat", batch, [-1], axis=0))


CHAINS = {
    "norm after an activation": lambda w, x: batch_norm(w, w.node("Relu", x)),
    "negative norm after an INT8 layer": lambda w, x: w.node("Relu", batch_norm(w, int8_layer(w, x))),
    "scaling": lambda w, x: w.node("Div", w.node("Sub", VECTOR, w.node("Tanh", x)), VECTOR),
    "gemm with factors": lambda w, x: w.node("Gemm", x, SQUARE, VECTOR, alpha=0.5, beta=2.0),
    "reshape by shape": flatten_by_shape,
    "permutation": lambda w, x: w.node("Gather", w.node("Relu", x), RNG.permutation(8), axis=1),
    "dropout": lambda w, x: w.node("Dropout", x),
    "int8 weights alone": lambda w, x: w.node("Gemm", x, w.quantized_weight(SQUARE), transB=1),
}
GRAPHS = {
    "residual": lambda w, x: w.node("Add", x, w.node("Relu", w.node("MatMul", x, SQUARE))),
    "two readers of one layer": lambda w, x: w.node("Mul", w.node("Relu", x), w.node("Add", x, VECTOR)),
    "shift before INT8": lambda w, x: int8_layer(w, batch_norm(w, w.node("Relu", x))),
    "negative scale before INT8": lambda w, x: int8_layer(w, w.node("Mul", w.node("Relu", x), -VECTOR)),
    "hidden softmax": lambda w, x: w.node("LogSoftmax", x),
    "centring": lambda w, x: w.node("Sub", x, w.node("ReduceMean", x, [1])),
    "slopes by channel": lambda w, x: w.node("PRelu", x, VECTOR - 1),
    "group norm": lambda w, x: w.node(
        "Flatten", w.node("InstanceNormalization", w.node("Reshape", x, [-1, 2, 4]), VECTOR[:2], VECTOR[2:4])
    ),
    "a constant that adds an axis": lambda w, x: w.node(
        "Squeeze", w.node("Softmax", w.node("Max", w.node("Add", x, [[[0.0]]]), 0.0), axis=2), [0]
    ),
    "a ReLU that is clipped far out": lambda w, x: w.node("Clip", x, 0.0, 1e6),
    "clip": lambda w, x: w.node("Clip", x, -1.0, 2.0),
    "clip with an open end": lambda w, x: w.node("Clip", x, -np.inf, 2.0),
    "bounds by channel": lambda w, x: w.node("Min", VECTOR, w.node("Max", x, -VECTOR[::-1])),
    "near gelu": lambda w, x: erf_gelu(w, x, root=1.42),
    "a floor just over zero": lambda w, x: w.node("Log", w.node("Max", x, 1e-12)),
    "NaN as a mark": lambda w, x: w.node(
        "Cast", w.node("IsNaN", w.node("Where", w.node("Less", x, 0.0), np.full(8, np.nan), x)), to=1
    ),
    "near silu": lambda w, x: w.node("Mul", x, w.node("Sigmoid", w.node("Mul", x, 1.702))),
}
REFUSED = {
    r"hardmax_2' \(Hardmax\)": lambda w, x: w.node("Hardmax", x),
    r"\(CumSum\) mixes": lambda w, x: w.node("CumSum", x, 0),
    r"\(MatMul\) mixes": lambda w, x: w.node("MatMul", w.node("MatMul", x, w.node("Transpose", x)), x),
    "mixes the samples": lambda w, x: w.node("Sub", x, w.node("ReduceMean", x, [0])),
    r"\(Softmax\) mixes": lambda w, x: w.node("Softmax", x, axis=0),
    "another batch size": lambda w, x: w.node("Mul", x, w.node("Cast", w.node("Size", x), to=1)),
    "every batch size": lambda w, x: w.node("Reshape", x, [2, 8]),
    "covers only part": lambda w, x: w.node(
        "Flatten",
        w.node(
            "ScatterElements",
            y := w.node("Reshape", x, [-1, 2, 4]),
            w.node("ArgMax", part := w.node("ReduceMax", y, [1]), axis=2),
            w.node("ReduceMax", part, [2]),
            axis=2,
        ),
    ),
    "float16": lambda w, x: w.node("Cast", w.node("Cast", x, to=10), to=1),
    "symmetric": lambda w, x: w.node("DequantizeLinear", w.node("QuantizeLinear", x, 0.1, np.int8(3)), 0.1, np.int8(3)),
    "does not undo": lambda w, x: w.node("DequantizeLinear", w.node("QuantizeLinear", x, 0.1, np.int8(0)), 0.2),
    "needs int8 weights": lambda w, x: w.quantized(x, 0.1),
    "takes quantized values": lambda w, x: w.node("Relu", w.quantized(x, 0.1)),
    "RandomNormal": lambda w, x: w.node("Add", x, w.node("RandomNormal", shape=[8], seed=1.0)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_what_folds_leaves_a_chain(around, name):
    path = around(CHAINS[name])
    np.testing.assert_allclose(reference.run_chain(lower(path).chain(), X), literal_outputs(path, X), atol=1e-4)


@pytest.mark.parametrize("name", GRAPHS)
def test_what_does_not_fold_is_no_chain(around, name):
    with pytest.raises(Unsupported, match=r"node '\w+'.*does not fit a plain chain"):
        checked(around(GRAPHS[name])).chain()


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_understood_is_refused(around, message):
    with pytest.raises(Unsupported, match=message):
        lower(around(REFUSED[message]))


@pytest.mark.parametrize("edge", [1e-2, 1e-6])
@pytest.mark.parametrize("shifted", [False, True])
def test_a_dead_zone_is_no_relu(tmp_path, edge, shifted):
    w, x = Writer(), X * np.float32(edge)
    if shifted:
        w.node("Relu", w.node("Sub", "features", edge))
    else:
        w.node("Where", w.node("Greater", "features", edge), "features", 0.0)
    found = reference.run(lower(w.save(tmp_path / "model.onnx", [8], 8)), x)
    np.testing.assert_allclose(found, np.where(x > edge, x - np.float32(edge * shifted), 0), rtol=1e-6)


def test_centring_raw_prices_keeps_its_precision(tmp_path):
    w = Writer()
    w.node("MatMul", w.node("Div", w.node("Sub", "features", np.full(8, 5.7e6)), VECTOR), HEAD)
    checked(w.save(tmp_path / "model.onnx", [8], 3), X + np.float32(5.7e6))


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([], {"clip": 3.0}, "clip=3.0"),
        ([], {"activations": ["Relu", "Tanh", "Tanh"]}, "activations="),
        (["", "", "", "", np.ones((1, 12))], {}, "peepholes"),
    ],
)
def test_unusual_lstms_are_refused(tmp_path, inputs, attributes, message):
    w = Writer()
    steps = w.node("Transpose", "features", perm=[1, 0, 2])
    states = w.node("LSTM", steps, np.ones((1, 16, 2)), np.ones((1, 16, 4)), *inputs, hidden_size=4, **attributes)
    w.node("Reshape", w.node("Gather", states, -1), [-1, 4])
    with pytest.raises(Unsupported, match=message):
        lower(w.save(tmp_path / "model.onnx", [5, 2], 4))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(tmp_path, mode):
    model = WindowModel(0, rows=9, channels=2, positions=4)
    model.x = model.node("Conv", model.x, model.normal(2, 2, 4, 2), auto_pad=mode, strides=[2, 1])
    model.positions -= mode == "VALID"
    checked(model.head(tmp_path / "model.onnx", "ReduceMean"), RNG.standard_normal((5, 9, 4, 2), dtype=np.float32))


def test_signature_refuses_files_that_cannot_be_served(tmp_path):
    path = write_chain(tmp_path / "model.onnx", [12, 3], input_shape=(3, 4))
    assert signature(path) == ((3, 4), 3)
    (tmp_path / "short.onnx").write_bytes(path.read_bytes()[:100])
    (tmp_path / "empty.onnx").touch()
    onnx.save(onnx.load(path), tmp_path / "outside.onnx", save_as_external_data=True, size_threshold=0)
    w = Writer()
    w.node("Relu", "features")
    w.save(tmp_path / "frozen.onnx", [4], 4, batch=1)
    w.save(tmp_path / "open.onnx", ["rows"], 4)
    faults = {"absent": "cannot be read", "short": "truncated", "empty": "not a valid", "outside": "another file"}
    for name, message in (faults | {"frozen": "frozen at 1", "open": "dynamic axis"}).items():
        with pytest.raises(BadRelease, match=f"{name}.onnx.*{message}"):
            signature(tmp_path / f"{name}.onnx")
