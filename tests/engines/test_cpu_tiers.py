"""Tiers inside one library."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cpu_libraries import FEATURES, KINDS, NAMES, Built, ball
from cpu_paths import PATHS
from onnx_chains import write_chain
from onnx_windows import WindowModel

from sparsegate.engines import targets
from sparsegate.engines.cpu.engine import CpuEngine
from sparsegate.engines.cpu.range_test import range_test
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Options, rows_of
from sparsegate.engines.errors import BadFeatures, Unsupported
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import ProvenRange, Tier, answering_tier


def streamed(engine, rows):
    stream = engine.stream()
    return np.array([outputs for row in rows if (outputs := stream.push(row)) is not None])


def one_by_one(engine, x):
    return np.concatenate([engine(sample[None]) for sample in x])


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_has_the_bits_of_its_tier_alone_in_a_batch_and_in_a_stream(tmp_path, kind):
    built = Built.of(tmp_path, kind, radii=(0.8, 2.0))
    engine, rows = built.load(), built.rows(200)
    x = built.windows(rows)
    expected, counts = built.expected(x), np.bincount(built.tiers_of(x))
    assert counts.min() > 3
    assert (engine.stream().reason is None) == ("stream" in kind)
    assert engine.tier_counts() == {"fast": 0, "main": 0, "dense": 0}
    for answers in (engine(x), one_by_one(engine, x), streamed(engine, rows)):
        np.testing.assert_array_equal(answers, expected)
    assert engine.tier_counts() == dict(zip(["fast", "main", "dense"], 3 * counts, strict=True))
    for tier in (0, 2):  # runs that are longer than a tile
        own = built.tiers_of(x) == tier
        np.testing.assert_array_equal(engine(x[own].repeat(20, 0)), expected[own].repeat(20, 0))


@pytest.mark.parametrize(
    ("kind", "softmax", "radii"),
    [
        ("mlp", False, (0.8, 2.0)),
        ("mlp", True, (2.0, 0.8)),  # a near tie may lie beyond the main tier's range
        ("flat window, features first", False, (0.8, 2.0)),
        ("stream", False, (0.8, 2.0)),
    ],
)
def test_a_fast_tier_hands_over_the_same_near_ties_on_every_path(tmp_path, kind, softmax, radii):
    built = Built.with_near_ties(tmp_path, kind, softmax, radii)
    engine, rows = built.load(), built.rows(600)
    x = built.windows(rows)
    expected, counts = built.expected(x), np.bincount(built.tiers_of(x))
    in_range = np.bincount(answering_tier(built.spec.tiers, rows_of(x, built.spec.options)))[0]
    assert 0.2 * in_range < counts[0] < 0.8 * in_range
    for answers in (engine(x), one_by_one(engine, x), streamed(engine, rows)):
        np.testing.assert_array_equal(answers, expected)
    assert engine.tier_counts() == dict(zip(["fast", "main", "dense"], 3 * counts, strict=True))


def test_other_targets_serve_from_the_main_tier(tmp_path):
    built = Built.with_near_ties(tmp_path, "mlp")
    (folder := tmp_path / "onnxruntime").mkdir()
    targets.build("onnxruntime", built.spec, folder)
    engine, x = targets.load("onnxruntime", built.spec, folder), built.rows()
    expected = Built(built.spec.without_fast_tier(), folder).expected(x)
    np.testing.assert_allclose(engine(x), expected, atol=0.02 * expected.std())
    assert list(engine.tier_counts()) == ["main", "dense"]
    assert engine.identity != built.spec.identity


@pytest.mark.parametrize("kind", ["mlp", pytest.param("stream", marks=pytest.mark.slow), "flat window, features first"])
def test_a_row_on_the_edge_has_one_tier_on_every_path(tmp_path, kind):
    built, rng = Built.of(tmp_path, kind, this_host_only=False), np.random.default_rng(0)
    proven, rows = built.spec.tiers[0].proven_range, built.rows(600) * np.float32(0.01)
    edge = rng.uniform(-1, 1, (100, FEATURES))
    rows[::6] = proven.center + 1.5 * edge / np.sqrt(np.mean(edge**2, 1, keepdims=True)) / proven.inverse_scale
    first, x = built.load(), built.windows(rows)
    expected = first(x)
    assert min(first.tier_counts().values()) > 3
    for path in first.description.layers.keys() & {path.name for path in PATHS}:
        engine = CpuEngine(first.library, built.spec.options, path)
        assert engine.instruction_set == path
        for answers in (engine(x), one_by_one(engine, x), streamed(engine, rows)):
            np.testing.assert_array_equal(answers, expected)


def test_a_stream_is_right_as_soon_as_a_row_that_overflows_has_left_the_window(tmp_path):
    built = Built.of(tmp_path, "stream")
    engine, rows = built.load(), built.rows(30) * np.float32(0.1)
    rows[10] = 1e30
    stream, x = engine.stream(), built.windows(rows)
    for row in rows[:10]:
        stream.push(row)
    for row in rows[10:16]:
        with pytest.raises(BadFeatures, match="overflow"):
            stream.push(row)
    np.testing.assert_array_equal([stream.push(row) for row in rows[16:]], built.expected(x[11:]))
    assert engine.tier_counts() == {"main": 5 + 14, "dense": 0}


@pytest.mark.parametrize("kind", ["mlp", "flat window, features first"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_no_range_admits_a_feature_that_is_not_finite(tmp_path, kind, value):
    built, ones = Built.of(tmp_path, kind), (1.0,) * FEATURES
    endless = ProvenRange((-np.inf,) * FEATURES, (np.inf,) * FEATURES, ones, ones, np.inf)
    built.spec = replace(built.spec, tiers=(replace(built.spec.tiers[0], proven_range=endless), built.spec.tiers[1]))
    targets.build("cpu", built.spec, built.folder)
    native, x, out = built.load().native(), built.windows(built.rows(6))[:1], np.zeros(3, np.float32)
    for place in range(x.size):
        spoiled = x.copy()
        spoiled.flat[place] = value
        assert native.function(native.context, spoiled.ctypes.data, out.ctypes.data, 1) == 1
    assert not out.any()


def test_named_features_and_the_identity(tmp_path):
    built = Built.of(tmp_path, "mlp")
    engine, rows = built.load(), built.rows()
    shuffled = pd.DataFrame(rows, columns=NAMES).iloc[:, ::-1]
    np.testing.assert_array_equal(engine(shuffled), engine(rows))
    np.testing.assert_array_equal(engine.stream().push(shuffled.iloc[3]), engine(rows)[3])
    assert (engine.feature_names, engine.identity) == (NAMES, engine.library.text("model_identity"))


def test_the_dense_tier_is_plain_float(tmp_path):
    model = WindowModel(0, rows=8, channels=FEATURES)
    model.recurrent("LSTM", 32, "forward")
    path, found = model.head(tmp_path / "model.onnx", "last"), []
    for name in ("main", "dense"):
        targets.build("cpu", spec := EngineSpec((Tier(name, path),), model.options, this_host_only=True), tmp_path)
        found.append({layer.precision for layer in targets.load("cpu", spec, tmp_path).layers()})
    assert found == [{"fp32", "int16"}, {"fp32"}]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_dense_tier_is_stored_once_and_is_resident_only_while_it_is_used(tmp_path):
    main = write_chain(tmp_path / "main.onnx", [FEATURES, 8, 3], int8=False)
    dense = write_chain(tmp_path / "dense.onnx", [FEATURES, 1536, 1536, 3], int8=False)
    spec = EngineSpec((Tier("main", main, ball(1.5)), Tier("dense", dense)))
    targets.build("cpu", spec, tmp_path)
    weights = dense.stat().st_size
    assert (tmp_path / "libmodel.so").stat().st_size < 1.05 * weights

    def resident():
        own = rf"{re.escape(str(tmp_path))}/libmodel\.so\n(?:.*\n)*?Rss: +(\d+)"
        return 1024 * sum(map(int, re.findall(own, Path("/proc/self/smaps").read_text())))

    engine = targets.load("cpu", spec, tmp_path)
    engine(np.zeros((5, FEATURES), np.float32))
    assert resident() < weights / 2
    engine(np.full((1, FEATURES), 50, np.float32))
    assert resident() > 0.95 * weights
    engine.reset_tier_counts()
    assert resident() < weights / 2


def test_parts_that_do_not_fit_together_are_refused(tmp_path):
    three, four = (write_chain(tmp_path / f"{size}.onnx", [FEATURES, size]) for size in (3, 4))
    short = ProvenRange((0.0,), (1.0,), (0.0,), (1.0,), 1.0)
    for spec, words in (
        (EngineSpec((Tier("main", three, ball(1)), Tier("dense", four))), "other inputs or outputs"),
        (EngineSpec((Tier("main", three, short), Tier("dense", three))), "not of the 20 features"),
        (EngineSpec((Tier("main", three),), Options(window=3)), "cannot hold a window"),
        (EngineSpec((Tier("main", three),), rule=DecisionRule(positions=(-1, 1))), "rule does not fit"),
        (EngineSpec((Tier("main", three),), rule=DecisionRule(entry=1, score_output=3)), "rule does not fit"),
    ):
        with pytest.raises(Unsupported, match=words):
            targets.build("cpu", spec, tmp_path)


@pytest.mark.parametrize("features_first", [False, True])
def test_the_range_test_for_other_targets_passes_only_what_numpy_does(features_first):
    proven, rng = ball(1.0), np.random.default_rng(0)
    rows = rng.standard_normal((400, 2, FEATURES)) * 0.9
    rows[:200, 0] = 0
    rows[:200, 1] = proven.center + rows[:200, 1] / np.sqrt(np.mean(rows[:200, 1:] ** 2, 2)) / proven.inverse_scale
    rows = rows.astype(np.float32)
    x = np.ascontiguousarray(rows.swapaxes(1, 2)) if features_first else rows
    surely, inside = (
        range_test(proven, Options(window=2, features_first=features_first), x.shape[1:]),
        proven.contains(rows).all(1),
    )
    found = np.array([surely(sample[None]) for sample in x])
    assert 0.1 < inside[200:].mean() < 0.9
    np.testing.assert_array_equal(found[200:], inside[200:])
    assert inside[found].all()
    assert surely(x[found])
    assert not surely(x)
