"""What `prepare` takes off the answer's path, and that it changes no bit."""

import numpy as np
import pytest
from cpu_paths import PATHS, built, graph_engine
from onnx_chains import write_chain
from onnx_windows import WindowModel, random_model, windows_of

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import schedule, ticks
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.lowering import lower


def check_bits(engine):
    options, random = engine.options, np.random.default_rng(0)
    rows = random.standard_normal((2 * options.window + 9, engine.row_features), np.float32)
    whole, stream = engine(windows_of(rows, options, engine.input_shape)), engine.stream()
    for share in (0, 0.5, 1):
        answers = []
        for row in rows:
            if random.random() < share:
                stream.prepare()
                with pytest.raises(BadFeatures):
                    stream.push(row * np.nan)
            answers.append(stream.push(row))
        np.testing.assert_array_equal(answers[options.window - 1 :], whole)
        stream.prepare()
        stream.reset()


def products(tasks):
    weighted = [(op, rows) for op, rows in tasks if isinstance(op, g.Dense | g.Recurrent)]
    return sum(
        len(rows) * op.layer.weight.size * (op.across.places if isinstance(op, g.Dense) else 1) for op, rows in weighted
    )


def answer_share(graph, window):
    """Of a tick's multiplications."""
    graph = ticks.by_rows(graph, window, False)
    phases = ticks.Phases.of(schedule.for_ticks(graph), set(graph.operations))
    return products(phases.answer) / products(phases.catch_up + phases.ahead + phases.answer)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("int8", "two_four"), [(False, False), (True, False), (True, True)])
def test_a_flat_window_waits_only_for_its_newest_row(tmp_path, path, int8, two_four):
    model = write_chain(tmp_path / "model.onnx", [20 * 18, 45, 3], [int8, False], two_four, equalized=int8)
    assert answer_share(lower(model), 20) == pytest.approx((18 * 45 + 45 * 3) / (360 * 45 + 45 * 3))
    check_bits(graph_engine(lower(model), Options(window=20), path))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrence_answers_with_one_step_of_one_window(tmp_path, kind):
    model = WindowModel(0, rows=30, channels=6)
    for _ in range(2):
        model.recurrent(kind, 64, "forward")
    path = model.head(tmp_path / "model.onnx", "last")
    assert answer_share(lower(path, 30), 30) < 1.5 / 30
    check_bits(built(path, model.options))


@pytest.mark.parametrize("int8", [False, True])
def test_a_recurrence_after_padding_runs_ahead_as_far_as_the_padding_allows(tmp_path, int8):
    model = WindowModel(0, rows=40, channels=8, positions=4)
    model.conv(32, int8, activation="relu", kernel=(4, 1))
    model.conv(8, int8, activation="tanh", kernel=(3, 1), pads=(1, 0, 1, 0))
    model.recurrent("LSTM", 32, "forward")
    path = model.head(tmp_path / "model.onnx", "last")
    assert answer_share(lower(path, 40), 40) < 0.2
    check_bits(built(path, model.options))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_splitting_every_layer_that_can_be_split_changes_no_bit(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(ticks, "FEWEST_EARLY_PRODUCTS", 1)
    check_bits(built(tmp_path / "model.onnx", random_model(tmp_path / "model.onnx", 1000 + seed).options))
