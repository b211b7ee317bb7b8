"""The `cpu` engine as its callers see it."""

import copy
import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cpu_paths import engine_of, graph_engine, graph_of, layer, passing
from onnx_chains import write_chain
from onnx_windows import literal_outputs

from sparsegate.engines import cpu, graph
from sparsegate.engines.cpu import schedule
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures, Unsupported


@pytest.fixture(scope="module")
def layers():
    rng = np.random.default_rng(0)
    return [layer(rng, 20, 256, "float"), layer(rng, 256, 256, "2:4"), layer(rng, 256, 3, "float", "identity")]


@pytest.fixture(scope="module")
def engine(layers):
    return engine_of(layers)


@pytest.fixture(scope="module")
def x():
    return np.random.default_rng(1).standard_normal((700, 20), np.float32)


def test_a_built_engine_answers_as_its_onnx_file_does(tmp_path):
    shape = {"input_shape": (5, 8), "int8": [False, True, True], "two_four": [False, True, False]}
    model = write_chain(tmp_path / "model.onnx", [40, 200, 64, 3], equalized=True, last="softmax", **shape)
    cpu.build(model, tmp_path, Options(window=5))
    engine = cpu.load(model, tmp_path, Options(window=5))
    x = np.random.default_rng(0).standard_normal((100, 5, 8), np.float32)
    assert np.isclose(engine(x), literal_outputs(model, x), atol=1e-5).all(1).mean() > 0.9
    packed = "no" if engine.instruction_set == "portable" else "yes"
    assert [(run.precision, run.sparse) for run in engine.layers()] == [
        ("fp32", "no"),
        ("int8", packed),
        ("int8", "no"),
    ]
    stream = engine.stream()
    np.testing.assert_array_equal([stream.push(row) for row in x[0]][-1], engine(x[:1])[0])


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        np.asmatrix,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    ],
)
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_features_in_any_form(engine, x, disguise, rows):
    np.testing.assert_array_equal(engine(disguise(x[:rows])), engine(x)[:rows])


def test_integers_are_converted_and_not_read_as_floats(engine):
    np.testing.assert_array_equal(engine(np.ones((2, 20), np.int32)), engine(np.ones((2, 20), np.float32)))


def test_an_empty_batch(engine, x):
    assert engine(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("shape", [(), (20,), (2, 19), (2, 21), (1, 1, 20), (1, 20, 1), (20, 1)])
def test_the_wrong_shape_is_refused(engine, shape):
    with pytest.raises(BadFeatures, match=r"shape \(batch, 20\)"):
        engine(np.zeros(shape, np.float32))


def test_out_is_filled_and_returned(engine, x, tmp_path):
    for out in (np.empty((5, 3), np.float32), np.memmap(tmp_path / "out", np.float32, "w+", shape=(5, 3))):
        assert engine(x[:5], out=out) is out
        np.testing.assert_array_equal(out, engine(x[:5]))


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((4, 3), np.float32),
        np.zeros((5, 4), np.float32),
        np.zeros(15, np.float32),
        np.zeros((5, 3)),
        np.zeros((5, 6), np.float32)[:, ::2],
        np.frombuffer(bytes(60), np.float32).reshape(5, 3),
    ],
)
def test_a_wrong_out_is_refused_and_left_alone(engine, x, out):
    with pytest.raises(BadFeatures, match="out must be"):
        engine(x[:5], out)
    assert not out.any()


def test_out_may_be_the_features(x):
    engine = engine_of([layer(np.random.default_rng(0), 20, 20, "float")])
    both = x.copy()
    np.testing.assert_array_equal(engine(both, both), engine(x))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("rows", "row", "column"), [(1, 0, 0), (1, 0, 19), (130, 64, 7), (700, 699, 19)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_value_that_is_not_finite_is_named(layers, x, value, rows, row, column, threads):
    engine, spoiled = engine_of(layers, threads=threads), x[:rows].copy()
    spoiled[row, column] = value
    with pytest.raises(BadFeatures, match=rf"features\[{row}, {column}\] is"):
        engine(spoiled)
    assert np.isfinite(engine(x[:rows])).all()


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("kind", ["int8", "float"])
def test_an_overflow_inside_the_model_never_becomes_an_answer(rows, kind):
    rng = np.random.default_rng(0)
    grows = replace(passing(4), weight=np.full((4, 4), 10, np.float32))
    cancels = replace(passing(4, "relu"), weight=np.resize(np.float32([1, -1]), (4, 4)))
    with pytest.raises(BadFeatures, match="overflow"):
        engine_of([grows, cancels, layer(rng, 4, 256, kind)])(np.full((rows, 4), 3e38, np.float32))


def test_calls_from_many_threads_do_not_mix(engine, x):
    expected = engine(x)

    def call(start):
        rows = [slice(start, start + size) for size in (1, 300, 70)] * 10
        return all(np.array_equal(engine(x[part]), expected[part]) for part in rows)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(0, 400, 25)))


def test_threads_change_no_bit(engine, layers, x):
    threaded = engine_of(layers, threads=3, batch_sizes=(1,))
    for rows in (*threaded.path_sizes(), len(x)):
        np.testing.assert_array_equal(threaded(x[:rows]), engine(x[:rows]))
    assert any(thread.name.startswith("sparsegate") for thread in threading.enumerate())


def test_python_runs_in_another_thread_during_a_batch(engine, x):
    features, out = np.resize(x, (100_000, 20)), np.full((100_000, 3), np.nan, np.float32)
    seen_half_done = False
    for _ in range(20):
        out[:] = np.nan
        (worker := threading.Thread(target=engine, args=(features, out))).start()
        while worker.is_alive():
            started, unfinished = not np.isnan(out[0, 0]), np.isnan(out[-1, 0])
            seen_half_done |= started and unfinished
        if seen_half_done:
            break
    assert seen_half_done


@pytest.mark.parametrize("rows", [1, 70])
def test_a_call_with_out_allocates_nothing(engine, x, rows):
    features, out, calls = x[:rows], np.empty((rows, 3), np.float32), [None] * 100
    engine(features, out)
    tracemalloc.start()
    for _ in calls:
        engine(features, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200  # the loop's own iterator, and Python's arguments


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("calls", [200_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_calls_leak_nothing(calls):
    engine, features = engine_of([passing(4)]), np.ones((1, 4), np.float32)
    spoiled, dtype = features * np.nan, features.dtype

    def state():
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])  # resident pages come and go by themselves
        return np.array([data_pages, sys.getallocatedblocks(), sys.getrefcount(dtype), sys.getrefcount(features)])

    engine(features)
    gc.collect()
    before = state()
    for _ in range(calls):
        engine(features)
    for _ in range(calls // 10):
        engine._call(spoiled, None)
    pages, blocks, dtype_references, references = state() - before
    assert max(pages, blocks, abs(dtype_references)) < 100  # all three are shared with the rest of the process
    assert references == 0


def test_the_c_pointer_outlives_the_callers_engine(layers, engine, x):
    native, out = engine_of(layers).native(), np.empty((70, 3), np.float32)
    function, context = native.function, native.context
    del native
    gc.collect()
    assert function(context, x.ctypes.data, out.ctypes.data, 70) == 0
    np.testing.assert_array_equal(out, engine(x[:70]))
    spoiled = np.full(20, np.nan, np.float32)
    assert function(context, spoiled.ctypes.data, out.ctypes.data, 1) == 1
    assert function(context, None, None, 0) == 0


def test_an_engine_cannot_be_copied(engine):
    with pytest.raises(TypeError, match="in each process"):
        copy.deepcopy(engine)


def test_layers_that_cannot_be_served_are_named(layers):
    lowest = replace(layers[1], weight=np.full((256, 256), -128, np.int8))
    long = layer(np.random.default_rng(0), 140_000, 1)
    for given, words in ((lowest, "256-256 has a weight of -128"), (long, "140000 inputs")):
        with pytest.raises(Unsupported, match=words):
            engine_of([given])


@pytest.mark.parametrize("stage", ["schedule", "code generator"])
def test_an_unknown_operation_is_an_error(monkeypatch, stage):
    class Novel(graph.Operation):
        pass

    if stage == "code generator":
        monkeypatch.setattr(schedule, "ROW_BY_ROW", schedule.ROW_BY_ROW | Novel)
    model = graph_of([passing(4)])
    model.operations.append(Novel("novelty", (model.operations[-1],), 1, 4))
    with pytest.raises(Unsupported, match="'novelty' is a Novel"):
        graph_engine(model, Options())
