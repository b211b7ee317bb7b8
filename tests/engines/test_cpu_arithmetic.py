"""Functions, lookups and fused loops of the `cpu` target: their edges, and what they cost."""

import math

import numpy as np
import pytest
from cpu_paths import PATHS, before_a_guard_page, built, graph_engine, row_by_row
from onnx import TensorProto
from onnx_chains import Writer
from onnx_tensors import BLOCKS, TensorModel, random_tensor_model
from onnx_windows import WindowModel, literal_outputs, windows_of

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import schedule
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.lowering import lower

RNG = np.random.default_rng(0)
SIZES = np.concatenate([np.geomspace(1e-44, 3e38, 1500), RNG.uniform(0, 100, 1500), np.arange(0, 24, 0.5)])
GRID = np.concatenate([SIZES, -SIZES]).astype(np.float32)
MARKS = {"NaN": 1.25e33, "above": 2.5e33, "below": -2.5e33}  # an engine gives only finite outputs


def marked(values):
    with np.errstate(over="ignore"):
        return np.nan_to_num(values.astype(np.float32), nan=MARKS["NaN"], posinf=MARKS["above"], neginf=MARKS["below"])


@pytest.mark.parametrize(
    ("kind", "operands", "function", "relative", "absolute", "largest"),
    [
        ("Exp", [], np.exp, 3e-7, 3e-38, math.inf),
        ("Log", [], np.log, 4e-7, 0, math.inf),
        ("Sqrt", [], np.sqrt, 0, 0, math.inf),
        ("Sin", [], np.sin, 4e-7, 1e-9, 1e6),
        ("Cos", [], np.cos, 4e-7, 1e-9, 1e6),
        ("Atan", [], np.arctan, 4e-7, 0, math.inf),
        ("Erf", [], np.vectorize(math.erf), 1e-6, 1e-44, math.inf),
        ("Asinh", [], np.arcsinh, 1e-6, 0, math.inf),
        ("Round", [], np.rint, 0, 0, math.inf),
        ("Floor", [], np.floor, 0, 0, math.inf),
        ("Ceil", [], np.ceil, 0, 0, math.inf),
        ("Sign", [], np.sign, 0, 0, math.inf),
        ("Pow", [0.25], lambda x: x**0.25, 4e-6, 0, math.inf),
        ("Pow", [21.0], lambda x: x**21, 2e-5, 3e-38, math.inf),
        ("Pow", [-1.5], lambda x: abs(x) ** -1.5 + 0 * np.sqrt(x), 3e-7, 0, 1e20),
    ],
)
def test_functions_over_the_whole_range_of_float(tmp_path, kind, operands, function, relative, absolute, largest):
    w, x = Writer(), GRID[abs(GRID) < largest][None]
    y = w.node(kind, "features", *operands)
    y = w.node("Where", w.node("IsInf", y), w.node("Mul", w.node("Sign", y), MARKS["above"]), y)
    w.node("Where", w.node("IsNaN", y), MARKS["NaN"], y)
    graph = lower(w.save(tmp_path / "model.onnx", [x.size], x.size))
    first, *others = (graph_engine(graph, Options(), path)(x) for path in PATHS)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(first, marked(function(x.astype(np.float64))), relative, absolute)
    for other in others:
        np.testing.assert_array_equal(other, first)


def rows_and_windows(model, count=30):
    rows = RNG.standard_normal((model.options.window + count, model.input_shape[-1]), dtype=np.float32)
    return rows, windows_of(rows, model.options, model.input_shape)


@pytest.mark.parametrize(
    "seed", [6, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(7, 7 + len(BLOCKS)))]
)
def test_every_instruction_set_gives_the_same_bits(tmp_path, seed):
    model = random_tensor_model(tmp_path / "model.onnx", seed)
    graph, (_, x) = lower(tmp_path / "model.onnx", model.rows), rows_and_windows(model)
    first, *others = (graph_engine(graph, Options(), path)(x) for path in PATHS)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("block", ["rearranged", "norm_by_hand", "covariance", "masked"])
def test_a_loop_reads_nothing_past_the_callers_features(tmp_path, block):
    model = TensorModel(3, 5, 21)
    model.x = getattr(model, block)(model.x)
    path, (_, x) = model.head(tmp_path / "model.onnx", "flatten"), rows_and_windows(model)
    np.testing.assert_allclose(built(path, Options())(before_a_guard_page(x)), literal_outputs(path, x), atol=2e-5)


def embedded(path):
    """Categories are numbered from 1, so the zeros of a stream that is still filling are out of range."""
    model = TensorModel(0, 4, 1)
    numbers = model.node("Cast", model.node("Sub", model.node("Squeeze", model.x, [2]), 1.0), to=TensorProto.INT64)
    model.width = 8
    model.x = model.linear(model.node("Gather", model.normal(3, 8), model.node("CumSum", numbers, 1)))
    model.x = model.node("Add", model.x, model.linear(model.node("Gather", model.normal(3, 8), numbers)))
    return built(model.head(path, "flatten"), model.options)


def test_an_index_out_of_range_is_an_error_for_as_long_as_it_is_in_the_window(tmp_path):
    engine, good = embedded(tmp_path / "model.onnx"), np.ones((1, 4, 1), np.float32)
    np.testing.assert_allclose(engine(good), literal_outputs(tmp_path / "model.onnx", good), atol=1e-5)
    for bad in (4, 0, -1e9, 3e38):
        stream, x = engine.stream(), good.copy()
        x[0, 2] = bad
        with pytest.raises(BadFeatures, match="outside its domain"):
            engine(x)
        np.testing.assert_array_equal([stream.push(row) for row in good[0]][-1], engine(good)[0])
        for row in [x[0, 2], *good[0, :3]]:
            with pytest.raises(BadFeatures, match="outside its domain"):
                stream.push(row)
        np.testing.assert_array_equal(stream.push(good[0, 0]), engine(good)[0])


def test_a_quotient_that_is_whole_stays_whole(tmp_path):
    w, x = Writer(), 41 * np.arange(64, dtype=np.float32)[None]
    w.node("Floor", w.node("Div", "features", 41.0))
    assert (np.floor(x * np.float32(1 / 41)) != x / 41).any()
    np.testing.assert_array_equal(built(w.save(tmp_path / "model.onnx", [64], 64), Options())(x), x / 41)


@pytest.mark.parametrize("seed", range(4))
def test_a_pointwise_expression_is_one_loop(tmp_path, seed):
    model = TensorModel(seed, 6, 16)
    model.x = model.masked(model.expression(model.x, depth=1))
    graph = lower(model.head(tmp_path / "model.onnx", "last"), 6)
    assert [type(op) for op in graph.operations] == [g.Input, g.Map, g.Gather, g.Dense]


def test_a_last_step_head_needs_one_row_of_the_last_attention(tmp_path):
    model = TensorModel(0, 12, 16)
    model.x = model.linear(model.attention(model.x))
    graph = lower(model.head(tmp_path / "model.onnx", "last"), 12)
    needed = schedule.needed_rows(graph)
    assert {len(needed[op]) for op in graph.operations if isinstance(op, g.Reduce)} == {1}
    assert sorted(len(needed[op]) for op in graph.operations if isinstance(op, g.Dense)) == [1, 1, 1, 12, 12]


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("channels", "outputs", "groups"), [(40, 40, 40), (64, 128, 64), (32, 64, 4)])
def test_a_grouped_convolution_gives_the_bits_of_a_full_one_for_its_own_work(tmp_path, int8, channels, outputs, groups):
    model = WindowModel(0, rows=9, channels=channels, positions=2)
    model.conv(outputs, int8, "relu", groups, kernel=(3, 2), pads=(2, 1, 0, 0))
    path, rows = model.head(tmp_path / "model.onnx", "flatten"), RNG.standard_normal((30, 2 * channels), np.float32)
    engine, x = built(path, model.options), windows_of(rows, model.options, model.input_shape)
    assert engine.description.multiplications == 9 * 2 * outputs * (6 * channels // groups + 3)
    np.testing.assert_array_equal(row_by_row(engine, x), graph_engine(lower(path, 9, merged=False), Options())(x))
    stream = engine.stream()
    assert stream.reason is None
    np.testing.assert_array_equal([stream.push(row) for row in rows][8:], engine(x))
