"""The resident kernel's source, interpreted on the CPU with a thread for each block, behind the real host code."""

import interpreted
import pytest
from gpu_chains import assert_matches, chain, features

from sparsegate.engines.gpu.resident.plan import TEAMS, lay_out
from sparsegate.engines.graph import POINTWISE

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
@pytest.mark.parametrize("activation", POINTWISE)
def test_every_activation_matches_the_reference(process, tmp_path, activation):
    layers, x = chain(tmp_path, [8, 32], int8=False, last=activation), features(3, 8)
    x[0] *= 100
    outputs, _ = serve(process, tmp_path, layers, x, spread=0)
    for row in range(3):
        assert_matches(outputs[[row]], layers, x[[row]], rounding=1e-5)


def test_every_block_leaves_when_idle_and_the_next_call_launches_again(process, tmp_path):
    # The first layer is narrow, so that some workers wait only on other workers.
    layers, x = chain(tmp_path, [8, 4, 12, 2]), features(2, 8)
    outputs, launches = serve(process, tmp_path, layers, x, spread=2, idle_polls=100)
    assert_matches(outputs, layers, x, rounding=1e-5)
    assert launches >= 2
