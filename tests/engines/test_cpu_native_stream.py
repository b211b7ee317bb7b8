"""Window models and their streams through C function pointers."""

import gc
import runpy
from pathlib import Path

import numpy as np
import pytest
from cpu_paths import built
from onnx_windows import WindowModel, windows_of

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
WINDOW, FEATURES = 9, 5
FILLING = 4


@pytest.fixture(params=["caching", "whole windows", "whole windows, features first"])
def served(request, tmp_path):
    """An engine, some rows, and their windows."""
    model = WindowModel(0, rows=WINDOW, channels=FEATURES, features_first="first" in request.param)
    if request.param != "caching":
        model.x = model.node("Add", model.x, model.normal(FEATURES, WINDOW, 1))
    model.conv(8, activation="relu", kernel=(3, 1))
    model.recurrent("LSTM", 16, "forward")
    model.x = model.node("Mul", model.x, 30.0)  # or the head's bias would decide every class
    path = model.head(tmp_path / "model.onnx", "last")
    engine = built(path, model.options)
    assert (engine.stream().reason is None) == (request.param == "caching")
    rows = np.random.default_rng(0).standard_normal((60, FEATURES), np.float32) * 3
    return engine, rows, windows_of(rows, model.options, model.input_shape)


@pytest.fixture(scope="module")
def numba_loops():
    return [runpy.run_path(str(EXAMPLES / name))["classes"] for name in ("quote_loop.py", "stream_loop.py")]


def test_the_numba_examples(served, numba_loops):
    (engine, rows, windows), (whole_windows, ticks) = served, numba_loops
    expected, native = engine(windows).argmax(1), engine.native()
    assert len(set(expected)) > 1
    found = whole_windows(native.function, native.context, windows.reshape(-1, native.inputs), native.outputs)
    np.testing.assert_array_equal(found, expected)

    rows[30, 2], native = np.nan, engine.stream().native()
    found = ticks(native.function, native.reset, native.context, rows, native.outputs)
    assert list(found) == [*[-1] * (WINDOW - 1), *expected[: 31 - WINDOW], *[-1] * WINDOW, *expected[31:]]


def test_rows_may_come_several_at_once_and_a_bad_one_stops_them_all(served):
    engine, rows, windows = served
    expected, native, out = engine(windows), engine.stream().native(), np.zeros(3, np.float32)
    gc.collect()  # `native` alone keeps the stream alive

    def push(some):
        return native.function(native.context, some.ctypes.data, out.ctypes.data, len(some))

    assert push(rows[: WINDOW - 1]) == FILLING
    assert push(np.vstack([rows[:3], np.full((1, FEATURES), np.inf, np.float32)])) == 1
    for first, stop in ((WINDOW - 1, WINDOW), (WINDOW, 40), (40, 40)):
        assert push(rows[first:stop]) == 0
        np.testing.assert_array_equal(out, expected[stop - WINDOW])
    np.testing.assert_array_equal(native.stream.push(rows[40].astype(np.float64)), expected[41 - WINDOW])
    assert native.reset(native.context) == 0
    assert push(rows[:1]) == FILLING
