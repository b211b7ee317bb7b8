"""The resident kernel's source, interpreted on the CPU with a thread for each block, behind the real host code."""

import interpreted
import numpy as np
import pytest
from gpu_chains import assert_matches, chain, features, write_residual
from onnx_chains import Writer

from sparsegate.engines.errors import Unsupported
from sparsegate.engines.gpu.operations import ACTIVATIONS
from sparsegate.engines.gpu.resident.plan import TEAMS, lay_out
from sparsegate.engines.gpu.resident.program import program_of
from sparsegate.engines.lowering import lower

pytest.importorskip("triton")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def process():
    with interpreted.process() as pool:
        yield pool


def serve(process, folder, layers, x, spread, pack=False, idle_polls=None):
    plan = lay_out(layers, multiprocessors=4, team=TEAMS[0], fewest=4, pack=pack, spread=spread)
    assert plan.is_packed == pack
    return process.submit(interpreted.resident, folder / "engine", layers, plan, x, idle_polls).result()


@pytest.mark.parametrize(
    ("widths", "settings", "spread", "pack"),
    [
        ([10, 44, 3], {"int8": True, "last": "softmax"}, 0, False),
        ([10, 72, 12, 40, 3], {"int8": [0, 1, 1, 0], "two_four": True}, 3, True),
        pytest.param([37, 45, 5, 33], {"int8": [1, 0, 1], "last": "log_softmax"}, 3, False, marks=slow),
        pytest.param([260, 132, 2], {"two_four": True, "activation": "sigmoid"}, 0, True, marks=slow),
        pytest.param([1, 1], {"int8": False}, 1, False, marks=slow),
        pytest.param([7, 130, 9, 70, 1], {"int8": [0, 1, 0, 1]}, 2, False, marks=slow),
    ],
)
def test_answers_match_the_reference_though_words_arrive_torn(process, tmp_path, widths, settings, spread, pack):
    layers, x = chain(tmp_path, widths, **settings), features(5, widths[0])
    x[0] *= 10  # saturates
    outputs, launches = serve(process, tmp_path, layers, x, spread, pack)
    assert_matches(outputs, layers, x, rounding=1e-5)
    assert launches == 1


@slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_matches_the_reference(process, tmp_path, activation):
    layers, x = chain(tmp_path, [8, 32], int8=False, last=activation), features(3, 8)
    x[0] *= 100
    outputs, _ = serve(process, tmp_path, layers, x, spread=0)
    for row in range(3):
        assert_matches(outputs[[row]], layers, x[[row]], rounding=1e-5)


@pytest.mark.parametrize(
    ("style", "settings", "spread", "pack"),
    [
        ("pre", {"blocks": 1}, 2, False),
        pytest.param("pre", {}, 0, True, marks=slow),
        pytest.param("post", {"width": 5, "hidden": 44}, 6, False, marks=slow),
        pytest.param("post", {"width": 40, "hidden": 4}, 3, True, marks=slow),
        pytest.param("none", {"int8": False}, 4, False, marks=slow),
    ],
)
def test_residuals_and_layer_norm_match_the_reference(process, tmp_path, style, settings, spread, pack):
    graph, x = lower(write_residual(tmp_path / "model.onnx", style, **settings), merged=False), features(3, 10)
    outputs, launches = serve(process, tmp_path, program_of(graph), x, spread, pack)
    assert_matches(outputs, graph, x, rounding=1e-5)
    assert launches == 1


def write_skips(path, ends):
    """Three layers of five units. `ends` maps a layer to the vector that joins its result, where 0 is the features."""
    random, writer, vectors = np.random.default_rng(0), Writer(), ["features"]
    for layer in (1, 2, 3):
        x = writer.activate(writer.node("Gemm", vectors[-1], random.normal(0, 0.5, (5, 5)), transB=1), "tanh")
        vectors.append(writer.node("Add", x, vectors[ends[layer]]) if layer in ends else x)
    writer.node("LayerNormalization", vectors[-1], random.uniform(1, 2, 5), random.normal(0, 1, 5))
    return lower(writer.save(path, [5], 5), merged=False)


@slow
@pytest.mark.parametrize(("spread", "idle_polls"), [(0, None), (3, 100)])
def test_a_skip_connection_may_run_from_the_features_to_the_outputs(process, tmp_path, spread, idle_polls):
    graph, x = write_skips(tmp_path / "model.onnx", {1: 0, 3: 0}), features(2, 5)
    outputs, _ = serve(process, tmp_path, program_of(graph), x, spread, idle_polls=idle_polls)
    assert_matches(outputs, graph, x, rounding=1e-5)


@pytest.mark.parametrize("ends", [{2: 0, 3: 1}, {2: 1, 3: 0}])
def test_overlapping_skip_connections_are_refused(tmp_path, ends):
    with pytest.raises(Unsupported, match="overlaps another"):
        program_of(write_skips(tmp_path / "model.onnx", ends))


def test_every_block_leaves_when_idle_and_the_next_call_launches_again(process, tmp_path):
    # The first layer is narrow, so that some workers wait only on other workers.
    layers, x = chain(tmp_path, [8, 4, 12, 2]), features(2, 8)
    outputs, launches = serve(process, tmp_path, layers, x, spread=2, idle_polls=100)
    assert_matches(outputs, layers, x, rounding=1e-5)
    assert launches >= 2
