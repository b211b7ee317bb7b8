"""Recurrent layers in 16-bit fixed point: their sums, their accuracy, and when a build takes them."""

import numpy as np
import pytest
from cpu_paths import PATHS, built, graph_engine
from onnx_windows import WindowModel, literal_outputs, random_model, windows_of

from sparsegate.engines.cpu import fixed_point, machine_code
from sparsegate.engines.cpu.compiler import trial_outputs
from sparsegate.engines.cpu.data import Data
from sparsegate.engines.cpu.ir import F32, I64, POINTER, define, loop
from sparsegate.engines.cpu.kernels import gate_products, gates
from sparsegate.engines.cpu.kernels.packing import padded
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.graph import Linear
from sparsegate.engines.lowering import lower

GROUPS = (fixed_point.FINE_GROUP, fixed_point.COARSE_GROUP)
every_path = pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.name, marks=() if path is PATHS[0] else pytest.mark.slow) for path in PATHS]
)


def stack(path, *layers, head="last", rows=20, gain=1.0):
    model = WindowModel(0, rows=rows, channels=6)
    normal = model.normal
    model.normal = lambda *shape, inputs=1: gain * normal(*shape, inputs=inputs)
    for layer in layers:
        model.recurrent(*layer)
    model.head(path, head)
    ticks = np.random.default_rng(1).standard_normal((2 * rows + 30, 6), dtype=np.float32)
    return model.options, ticks, windows_of(ticks, model.options, model.input_shape)


def precisions(engine):
    return [layer.precision for layer in engine.layers()]


def streamed(engine, ticks):
    stream = engine.stream()
    return np.array([outputs for row in ticks if (outputs := stream.push(row)) is not None])


def awkward_weights(rng, outputs, inputs):
    """Heavy tails over many magnitudes, and rows that are zero, or equal throughout."""
    weight = rng.standard_t(2, (outputs, inputs)) * 10 ** rng.uniform(-6, 3, (outputs, 1))
    weight[0], weight[1], weight[2] = 0, 0.7, -0.7
    return weight.astype(np.float32)


@pytest.mark.parametrize("group", GROUPS)
def test_no_state_can_overflow_a_sum(group):
    rng = np.random.default_rng(0)
    for inputs in (1, 2, 3, 31, 64, 333):
        codes, _ = gate_products.rounded(awkward_weights(rng, 500, inputs), group)
        state_norm = gate_products.STATE_NORM + np.sqrt(group) / 2 + 1  # with rounding, of the codes and of their norm
        assert state_norm < 2**15
        assert np.linalg.norm(codes.astype(np.float64), axis=2).max() * state_norm < 2**31


@every_path
@pytest.mark.parametrize("group", GROUPS)
def test_products_keep_to_their_documented_bound(path, group):
    rng = np.random.default_rng(0)
    for inputs, outputs, fixed in ((64, 256, 256), (33, 132, 99), (101, 303, 202)):
        weight, data = awkward_weights(rng, outputs, inputs), Data()
        layer = Linear("gates", weight, None, np.zeros(outputs, np.float32))
        products = gate_products.GateProducts(layer, fixed, group, path, data.place)
        multiply = define(path, products.multiply, [POINTER] * 3 + [I64] * 2, "multiply")
        # The first states line up with some weights, which gives the largest sums that there can be.
        aligned = [weight[1:9] / abs(weight[1:9]).max(1, keepdims=True), np.sign(weight[:9]), np.eye(4, inputs)]
        x = np.vstack([*aligned, rng.uniform(-1, 1, (8, inputs)) * 10 ** rng.uniform(-3, 0, (8, 1))]).astype(np.float32)
        out = np.zeros((2 * len(x), outputs), np.float32)
        places = x.ctypes.data, out.ctypes.data, out[len(x) :].ctypes.data
        machine_code.loaded(multiply, data=data).call("multiply", *places, len(x), 0)
        errors = abs(out[: len(x)] - x.astype(np.float64) @ weight.T)
        states, weights = (np.linalg.norm(padded(a, 1, group).reshape(len(a), -1, group), axis=2) for a in (x, weight))
        assert (errors <= np.sqrt(group) / 20000 * np.maximum(states, 1 / 8) @ weights.T).all()
        assert (errors[:, fixed:] <= 2e-6 * abs(weight[fixed:]).sum(1)).all()


def test_the_coarse_gate_functions_are_within_their_bound():
    def emit(x, tanh, sigmoid, count):
        with loop(count * 4, 4) as place:
            for out, function in ((tanh, gates.COARSE.tanh), (sigmoid, gates.COARSE.sigmoid)):
                out.at(place).store(function(x.at(place).load(F32)))

    x = np.float32([*np.linspace(-20, 20, 40001), -np.inf, np.inf, np.nan])
    tanh, sigmoid = np.empty_like(x), np.empty_like(x)
    library = machine_code.loaded(define(PATHS[0], emit, [POINTER] * 3 + [I64], "gates"))
    library.call("gates", x.ctypes.data, tanh.ctypes.data, sigmoid.ctypes.data, len(x))
    np.testing.assert_allclose(tanh, np.tanh(x.astype(np.float64)), rtol=2e-5, atol=0)
    np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-x.astype(np.float64))), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "head"),
    [
        ([("LSTM", 64, "forward")] * 2, "last"),
        ([("GRU", 33, "forward"), ("LSTM", 45, "forward")], "last"),
        ([("LSTM", 40, "bidirectional"), ("GRU", 70, "forward")], "ReduceMean"),
        ([("GRU", 7, "forward"), ("GRU", 32, "reverse")], "flatten"),
    ],
)
def test_a_build_takes_fixed_point_and_stays_close_to_the_onnx_file(tmp_path, layers, head):
    options, ticks, x = stack(path := tmp_path / "model.onnx", *layers, head=head, gain=0.6)
    engine, expected = built(path, options), literal_outputs(path, x)
    assert precisions(engine)[-3:] == ["int16", "int16", "fp32"]
    whole = engine(x)
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-4 * expected.std())
    for batch in (1, 2, 5):
        np.testing.assert_array_equal(engine(x[:batch]), whole[:batch])
    np.testing.assert_array_equal(streamed(engine, ticks), whole)


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
@pytest.mark.parametrize("fine_rows", [1, 8, 30])
def test_every_instruction_set_gives_the_same_bits(tmp_path, path, fine_rows):
    options, ticks, x = stack(tmp_path / "model.onnx", ("LSTM", 51, "forward"), ("GRU", 64, "forward"), rows=30)
    graph = lower(tmp_path / "model.onnx", options.window)
    engine, expected = graph_engine(graph, options, path, fine_rows), graph_engine(graph, options, None, fine_rows)(x)
    np.testing.assert_array_equal(engine(x), expected)
    np.testing.assert_array_equal(streamed(engine, ticks), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_random_models_in_fixed_point_stream_the_same_bits(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(fixed_point, "FEWEST_UNITS", 1)
    model = random_model(path := tmp_path / "model.onnx", seed)
    options = model.options
    engine = graph_engine(lower(path, options.window, options.features_first), options, fine_rows=1 + seed % 5)
    features = np.prod(model.input_shape) // options.window
    ticks = np.random.default_rng(0).standard_normal((3 * options.window, features), np.float32)
    x = windows_of(ticks, options, model.input_shape)
    expected = literal_outputs(path, x)
    np.testing.assert_allclose(engine(x), expected, rtol=0, atol=1e-3 * abs(expected).max())
    np.testing.assert_array_equal(streamed(engine, ticks), engine(x))


def test_an_int8_layer_after_the_recurrence_seldom_rounds_the_other_way(tmp_path):
    model = WindowModel(0, rows=20, channels=6)
    model.recurrent("LSTM", 64, "forward")
    model.conv(32, int8=True, activation="relu", kernel=(1, 1))
    engine = built(path := model.head(tmp_path / "model.onnx", "last"), model.options)
    assert precisions(engine) == ["fp32", "int16", "int8", "fp32"]
    x = np.random.default_rng(1).standard_normal((1000, *model.input_shape), np.float32)
    errors = abs(engine(x) - literal_outputs(path, x))
    assert np.quantile(errors, 0.95) < 1e-5
    assert errors.max() < 0.02


def test_a_recurrence_that_amplifies_errors_stays_in_float(tmp_path):
    options, _, _ = stack(path := tmp_path / "model.onnx", ("LSTM", 64, "forward"), gain=5)
    assert precisions(built(path, options)) == ["fp32"] * 3


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1e-4), (500, 2)], ids=["returns", "prices"])
def test_it_does_so_too_in_a_model_that_standardizes_its_own_features(tmp_path, mean, deviation):
    """Standard normal features saturate it, and it then forgets every error."""
    model = WindowModel(0, rows=60, channels=6)
    model.x = model.node("Div", model.node("Sub", model.x, float(mean)), float(deviation))
    normal = model.normal
    model.normal = lambda *shape, inputs=1: 8 * normal(*shape, inputs=inputs)
    model.recurrent("LSTM", 64, "forward")
    assert precisions(built(model.head(tmp_path / "model.onnx", "last"), model.options)) == ["fp32"] * 3


def test_offsets_between_the_outputs_do_not_excuse_amplified_errors(tmp_path):
    options, _, x = stack(path := tmp_path / "model.onnx", ("LSTM", 64, "forward"), rows=60, gain=8)
    graph = lower(path, options.window)
    graph.operations[-1].layer.bias[:] = 3000, 0, -3000
    fine_rows = fixed_point.fewest_fine_rows(graph, trial_outputs)
    expected = graph_engine(graph, options)(x)
    errors = abs(graph_engine(graph, options, fine_rows=fine_rows)(x) - expected)
    assert np.quantile(errors, 0.99) < 5e-4 * (expected - expected.mean(0)).std()


def test_a_nan_in_a_state_is_not_hidden_by_its_code(tmp_path):
    """Only the output gate meets the NaN, so the cell state does not carry it on."""
    options, ticks, x = stack(tmp_path / "model.onnx", ("LSTM", 32, "forward"))
    graph = lower(tmp_path / "model.onnx", options.window)
    cell = next(iter(fixed_point.readers_of_states(graph)))
    cell.layer.bias[32] = np.inf
    cell.source.layer.weight[32, 0] = -1e10
    engine = graph_engine(graph, options, fine_rows=8)
    engine(x[:1])
    ticks[2, 0] = x[0, 2, 0, 0] = 1e30
    with pytest.raises(BadFeatures, match="overflow"):
        engine(x[:1])
    with pytest.raises(BadFeatures, match="overflow"):
        streamed(engine, ticks)


@pytest.mark.slow
def test_qlibs_trained_lstm_takes_fixed_point_and_stays_close_to_torch(shared, tmp_path):
    import spellings
    import torch

    from sparsegate.exporter.export.to_onnx import export_onnx

    trained = spellings.FlatLSTM()
    trained.load_state_dict(torch.load(shared / "checkpoints/qlib_lstm.pkl", map_location="cpu"))
    model = spellings.Forward(lambda self, x: self.trained(x).reshape(-1, 1), trained=trained).eval()
    steps = np.random.default_rng(1).standard_t(4, (500, 6, 60))
    x = np.vstack([steps, steps.cumsum(2) / 7]).clip(-3, 3).astype(np.float32).reshape(-1, 360)  # returns, and prices
    export_onnx(model, x[:32], tmp_path / "model.onnx")
    engine = built(tmp_path / "model.onnx", Options(window=60, features_first=True))
    assert precisions(engine) == ["fp32", "int16", "int16", "int16", "fp32"]
    expected = model(torch.from_numpy(x)).detach().numpy()
    errors = abs(engine(x) - expected) / expected.std()
    assert np.quantile(errors, 0.99) < 1e-4
    assert errors.max() < 1e-3
