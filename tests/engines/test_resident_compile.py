"""The resident kernel through Triton and NVIDIA's assembler, for real cards, with no GPU."""

import math
import re
from dataclasses import replace

import pytest
from gpu_chains import REFERENCE_WORKLOAD, chain, write_residual

from sparsegate.engines.cuda import Gpu
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.gpu.operations import ACTIVATIONS
from sparsegate.engines.gpu.resident.plan import candidates
from sparsegate.engines.gpu.resident.program import program_of
from sparsegate.engines.graph import Activation
from sparsegate.engines.lowering import lower

compiler = pytest.importorskip("sparsegate.engines.gpu.resident.compiler", exc_type=ImportError)
slow = pytest.mark.slow

CARDS = {
    "A100": Gpu("A100", (8, 0), 108, 166_912),
    "A30": Gpu("A30", (8, 0), 56, 166_912),
    "A10": Gpu("A10", (8, 6), 72, 101_376),
    "L4": Gpu("L4", (8, 9), 58, 101_376),
    "H100": Gpu("H100", (9, 0), 132, 232_448),
}


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    return chain(tmp_path_factory.mktemp("workload"), **REFERENCE_WORKLOAD)


def assert_all_blocks_fit_together(compiled, card):
    plan = compiled.plan
    sharing = math.ceil(plan.blocks / card.multiprocessors)
    assert compiled.spilled == 0
    assert sharing * plan.threads * math.ceil(compiled.registers / 8) * 8 <= 65_536
    assert sharing * (compiled.shared_memory + 1024) <= card.shared_memory
    assert compiled.cubin.startswith(b"\x7fELF")


def assert_no_poll_is_replicated(compiled, card):
    """If two threads held the same element, one could pass the check while the other kept a stale word."""
    ir, plan = compiler.triton_kernel(compiled.plan, card.arch).asm["ttgir"], compiled.plan
    polls = re.findall(r"tt\.load .*isVolatile = true.* : tensor<(\d+)x!tt\.ptr<i64>, (#\w+)>", ir)
    followed = sum(bool(work.kinds) for work in plan.between[: len(plan.spread)]) * plan.front_follows
    assert len(polls) == ir.count("isVolatile = true") == 2 * (1 + len(plan.boxes) + followed)
    for size, layout in polls:
        per_thread = re.search(rf"^{layout} = #ttg\.blocked<{{sizePerThread = \[(\d+)\]", ir, re.MULTILINE)[1]
        assert int(per_thread) * plan.threads <= int(size)


@pytest.mark.parametrize(
    ("name", "packed"),
    [
        ("A100", False),
        *(pytest.param(name, name in ("A30", "L4"), marks=slow) for name in ("A30", "A10", "L4", "H100")),
    ],
)
def test_the_reference_workload_stays_in_registers(workload, name, packed):
    compiled = compiler.fit(workload, CARDS[name])
    assert compiled.plan.is_packed == packed
    assert compiled.registers * compiled.plan.threads * compiled.plan.blocks * 4 > 8e6 * (0.625 if packed else 1)
    assert_all_blocks_fit_together(compiled, CARDS[name])
    assert_no_poll_is_replicated(compiled, CARDS[name])


@slow
@pytest.mark.parametrize(
    ("name", "widths", "settings", "alone"),
    [
        ("A10", [100, 128, 128, 128, 3], {"int8": [0, 1, 1, 0], "last": "softmax"}, True),
        ("L4", [5, 3], {"int8": False}, True),
        ("H100", [40, 256, 256, 1], {"activation": "gelu"}, True),
        ("A100", [100, 512, 512, 512, 3], {"int8": [0, 1, 1, 0]}, False),
        ("A30", [333, 777, 21, 1100, 130], {"int8": [1, 0, 1, 0], "last": "log_softmax"}, False),
    ],
)
def test_other_shapes_fit_and_a_small_model_takes_one_block(tmp_path, name, widths, settings, alone):
    compiled = compiler.fit(chain(tmp_path, widths, **settings), CARDS[name])
    assert (compiled.plan.blocks == 1) == alone
    assert_all_blocks_fit_together(compiled, CARDS[name])
    assert_no_poll_is_replicated(compiled, CARDS[name])


@slow
@pytest.mark.parametrize(
    ("name", "style", "width", "hidden"),
    [("A100", "pre", 512, 1024), ("A10", "post", 256, 512), ("L4", "none", 64, 128), ("H100", "post", 1000, 1000)],
)
def test_residuals_and_layer_norm_stay_in_registers(tmp_path, name, style, width, hidden):
    graph = lower(write_residual(tmp_path / "model.onnx", style, 100, width, hidden), merged=False)
    compiled = compiler.fit(program_of(graph), CARDS[name])
    assert (compiled.plan.blocks == 1) == (width == 64)
    assert_all_blocks_fit_together(compiled, CARDS[name])
    assert_no_poll_is_replicated(compiled, CARDS[name])


@slow
def test_every_activation_compiles(tmp_path):
    layers = [chain(tmp_path, [32, 32], last=kind)[0] for kind in ACTIVATIONS]
    assert_all_blocks_fit_together(compiler.fit(layers, CARDS["A10"]), CARDS["A10"])


def test_a_kernel_that_does_not_compile_is_reported_by_its_cause(tmp_path):
    layers = [replace(layer, activation=Activation("novel")) for layer in chain(tmp_path, [32, 32])]
    with pytest.raises(HostLacks, match="this activation has no GPU code"):
        compiler.fit(layers, CARDS["A10"])


def test_a_model_that_cannot_fit_is_refused(workload):
    with pytest.raises(Unsupported, match=r"9\.2 MB .* 16 multiprocessors.* 'layer_1'"):
        compiler.fit(workload, Gpu("A2", (8, 6), 16, 101_376))


@pytest.mark.parametrize("multiprocessors", [1, 2, 10, 56, 108])
def test_no_plan_has_more_blocks_than_the_card_holds(tmp_path, multiprocessors):
    plans = candidates(chain(tmp_path, [50, 300, 100, 3]), multiprocessors)
    assert plans
    assert all(plan.blocks <= multiprocessors * plan.team.blocks for plan in plans)
