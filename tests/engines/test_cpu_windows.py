"""The `cpu` engine on graphs that are not chains, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from cpu_paths import PATHS, built, graph_engine
from onnx_tensors import BLOCKS, random_tensor_model
from onnx_windows import WindowModel, literal_outputs, random_model, windows_of

from sparsegate.engines import cpu, reference
from sparsegate.engines import graph as g
from sparsegate.engines.cpu import schedule
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.lowering import lower


def rows_for(model, count, seed=0):
    features = np.prod(model.input_shape) // model.options.window
    return np.random.default_rng(seed).standard_normal((count, features), dtype=np.float32)


def pushed(stream, rows):
    """With `prepare` called never, once or twice before each row."""
    answers = []
    for row, calls in zip(rows, np.random.default_rng(0).integers(0, 3, len(rows)), strict=True):
        for _ in range(calls):
            stream.prepare()
        answers.append(stream.push(row))
    return np.array([outputs for outputs in answers if outputs is not None])


def check_random_model(path, seed, write=random_model):
    model = write(path, seed)
    window = model.options.window
    rows = rows_for(model, 3 * window + 50)
    x = windows_of(rows, model.options, model.input_shape)
    expected = literal_outputs(path, x)
    tolerance = {"rtol": 0, "atol": 3e-5 * np.abs(expected).max()}
    np.testing.assert_allclose(reference.run(lower(path), x), expected, **tolerance)

    engine = built(path, model.options)
    whole = engine(x)
    np.testing.assert_allclose(whole, expected, **tolerance)
    for batch in (1, 2, 5):
        np.testing.assert_array_equal(engine(x[:batch]), whole[:batch])
    stream = engine.stream()
    np.testing.assert_array_equal(pushed(stream, rows), whole)
    stream.reset()
    np.testing.assert_array_equal(pushed(stream, rows[7 : window + 10]), whole[7:11])


@pytest.mark.parametrize("seed", range(24))
def test_random_models_match_onnx_runtime_and_stream_the_same_bits(tmp_path, seed):
    check_random_model(tmp_path / "model.onnx", seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 300))
def test_many_more_random_models(tmp_path, seed):
    check_random_model(tmp_path / "model.onnx", seed)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed >= len(BLOCKS) else ()) for seed in range(210)]
)
def test_random_tensor_arithmetic_does_so_too(tmp_path, seed):
    check_random_model(tmp_path / "model.onnx", seed, random_tensor_model)


def small_deeplob(path, int8=False):
    model = WindowModel(0, rows=20, channels=1, positions=8)
    model.conv(8, activation="leaky_relu", kernel=(1, 2), strides=(1, 2))
    model.conv(8, int8, activation="relu", kernel=(4, 1))
    model.conv(16, int8, activation="tanh", kernel=(3, 3), pads=(1, 1, 1, 1))
    model.inception()
    model.recurrent("LSTM", 16, "forward")
    model.head(path, "last")
    return model


def stacked(path, kind="LSTM", head="last"):
    model = WindowModel(0, rows=20, channels=6)
    model.recurrent(kind, 16, "forward")
    model.layer_norm()
    model.recurrent(kind, 11, "forward")
    model.head(path, head)
    return model


def plan_of(path, model):
    graph = lower(path, model.options.window)
    needed = schedule.needed_rows(graph)
    return graph, needed, schedule.reusable_rows(graph, needed)


def test_a_tick_computes_one_row_and_the_edges_that_padding_touches(tmp_path):
    path = tmp_path / "model.onnx"
    graph, needed, reuse = plan_of(path, small_deeplob(path))
    computed = [len(needed[op]) - len(reuse[op].rows) for op in graph.operations if isinstance(op, g.Dense)]
    assert computed == [1, 1, 1 + 2, 1 + 2 + 4, 1 + 2 + 4, 1]
    assert not schedule.in_flight(graph, needed, reuse)  # the edges differ from window to window


def test_a_stride_keeps_a_cache_for_each_phase(tmp_path):
    model = WindowModel(0, rows=32, channels=4)
    for _ in range(2):
        model.conv(8, activation="tanh", kernel=(3, 1), strides=(2, 1))
    graph, needed, reuse = plan_of(model.head(tmp_path / "model.onnx", "flatten"), model)
    convolutions = [op for op in graph.operations if isinstance(op, g.Dense)][:2]
    assert [(reuse[op].period, len(needed[op]) - len(reuse[op].rows)) for op in convolutions] == [(2, 1), (4, 1)]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(("head", "layers_in_flight"), [("last", 2), ("ReduceMean", 0)])
def test_stacked_recurrent_layers_advance_all_windows_together(tmp_path, kind, head, layers_in_flight):
    path = tmp_path / "model.onnx"
    model = stacked(path, kind, head)
    assert sum(isinstance(op, g.Recurrent) for op in schedule.in_flight(*plan_of(path, model))) == layers_in_flight
    rows, stream = rows_for(model, 70), built(path, model.options).stream()
    assert stream.reason is None
    expected = literal_outputs(path, windows_of(rows, model.options, model.input_shape))
    np.testing.assert_allclose(pushed(stream, rows), expected, atol=2e-5)


def test_int8_convolutions_run_as_int8(tmp_path):
    path = tmp_path / "model.onnx"
    model = small_deeplob(path, int8=True)
    engine, rows = built(path, model.options), rows_for(model, 200)
    assert [layer.precision for layer in engine.layers()] == ["fp32", "int8", "int8", *["fp32"] * 4]
    x = windows_of(rows, model.options, model.input_shape)
    errors = np.abs(engine(x) - literal_outputs(path, x))
    assert np.median(errors) < 1e-5
    assert errors.max() < 0.02  # float noise now and then rounds an activation the other way
    np.testing.assert_array_equal(pushed(engine.stream(), rows), engine(x))


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
@pytest.mark.parametrize("write", [small_deeplob, stacked])
def test_every_instruction_set_gives_the_same_bits(tmp_path, path, write):
    model = write(tmp_path / "model.onnx")
    graph, rows = lower(tmp_path / "model.onnx", model.options.window), rows_for(model, 60)
    x = windows_of(rows, model.options, model.input_shape)
    engine = graph_engine(graph, model.options, path)
    expected = graph_engine(graph, model.options)(x)
    np.testing.assert_array_equal(engine(x), expected)
    np.testing.assert_array_equal(pushed(engine.stream(), rows), expected)


@pytest.mark.parametrize("seed", range(8))
def test_int8_convolutions_quantized_once_match_those_quantized_by_tap(tmp_path, seed):
    """Whole windows take the first way and streams the second."""
    model = WindowModel(seed, rows=24, channels=(4, 12, 40)[seed % 3], positions=1 + 5 * (seed % 2))
    for _ in range(2):
        model.conv(20, int8=True, activation=model.pick("relu", "identity"))
    graph, rows = lower(model.head(tmp_path / "model.onnx", model.pick("last", "flatten")), 24), rows_for(model, 60)
    engine = graph_engine(graph, model.options, PATHS[seed % len(PATHS)])
    x = windows_of(rows, model.options, model.input_shape)
    assert np.median(np.abs(engine(x) - literal_outputs(tmp_path / "model.onnx", x))) < 1e-5
    np.testing.assert_array_equal(pushed(engine.stream(), rows), engine(x))


@pytest.mark.parametrize("seed", range(6))
def test_float_convolutions_that_copy_no_patches(tmp_path, seed):
    """A tick with few patches still copies them, so the stream checks one way against the other."""
    model = WindowModel(seed, rows=24, channels=(16, 19, 40)[seed % 3], positions=1 + 5 * (seed % 2))
    for _ in range(2):
        model.conv(model.pick(17, 32))
    path, rows = model.head(tmp_path / "model.onnx", model.pick("last", "flatten")), rows_for(model, 60)
    engine, x = built(path, model.options), windows_of(rows, model.options, model.input_shape)
    np.testing.assert_allclose(engine(x), literal_outputs(path, x), atol=2e-5)
    np.testing.assert_array_equal(pushed(engine.stream(), rows), engine(x))


def test_a_position_dependent_model_says_why_it_cannot_stream(tmp_path):
    model = WindowModel(0, rows=10, channels=4)
    model.x = model.node("Add", model.x, model.normal(4, 10, 1), name="positions")
    model.conv(8, kernel=(3, 1))
    path = model.head(tmp_path / "model.onnx", "ReduceMean")
    rows, stream = rows_for(model, 25), built(path, model.options).stream()
    assert "'positions' depends on where a row lies in the window" in stream.reason
    expected = literal_outputs(path, windows_of(rows, model.options, model.input_shape))
    np.testing.assert_allclose(pushed(stream, rows), expected, atol=1e-5)


@pytest.mark.parametrize("write", [small_deeplob, stacked])
def test_bad_rows_are_rejected_and_change_nothing(tmp_path, write):
    model = write(tmp_path / "model.onnx")
    engine, rows = built(tmp_path / "model.onnx", model.options), rows_for(model, 50)
    stream, answers = engine.stream(), []
    for number, row in enumerate(rows):
        bad = row.copy()
        bad[number % len(row)] = (np.nan, np.inf, -np.inf)[number % 3]
        with pytest.raises(BadFeatures, match=rf"features\[{number % len(row)}\]"):
            stream.push(bad)
        with pytest.raises(BadFeatures, match="rows of shape"):
            stream.push(row[1:])
        answers.append(stream.push(row.tolist()))
    x = windows_of(rows, model.options, model.input_shape)
    assert answers[:19] == [None] * 19
    np.testing.assert_array_equal(answers[19:], engine(x))
    x[-1].flat[-1] = np.nan
    with pytest.raises(BadFeatures, match=r"features\[30, 19"):
        engine(x)


def test_a_nan_that_a_quantizer_hid_is_never_served_from_the_cache(tmp_path):
    model = WindowModel(0, rows=8, channels=4)
    square = model.node("Mul", model.x, model.x)
    model.x = model.node("Add", model.x, model.node("Sub", square, square))  # NaN where the square overflows
    model.conv(8, int8=True, kernel=(2, 1))
    engine, rows = built(model.head(tmp_path / "model.onnx", "ReduceMean"), model.options), rows_for(model, 30)
    rows[10] = 1e30
    x, stream = windows_of(rows, model.options, model.input_shape), engine.stream()
    pushed(stream, rows[:10])
    for number in range(10, 18):
        with pytest.raises(BadFeatures, match="overflow"):
            engine(x[number - 7][None])
        with pytest.raises(BadFeatures, match="overflow"):
            stream.push(rows[number])
    np.testing.assert_array_equal(pushed(stream, rows[18:]), engine(x[11:]))


def test_streams_and_threads_share_an_engine_without_meeting(tmp_path):
    model = small_deeplob(tmp_path / "model.onnx")
    engine = built(tmp_path / "model.onnx", model.options)
    threaded = cpu.load(tmp_path / "model.onnx", tmp_path, replace(model.options, threads=3))

    def serve(seed):
        rows = rows_for(model, 400, seed)
        x = windows_of(rows, model.options, model.input_shape)
        return np.array_equal(pushed(engine.stream(), rows), engine(x)) and np.array_equal(threaded(x), engine(x))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, range(8)))
