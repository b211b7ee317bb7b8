"""The kernels' arithmetic on every instruction set, against NumPy."""

import itertools
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from cpu_paths import PATHS, before_a_guard_page, engine_of, graph_of, layer, passing, row_by_row, two_of_four

from sparsegate.engines import reference
from sparsegate.engines.cpu import isa, machine_code
from sparsegate.engines.cpu.codegen import Model
from sparsegate.engines.cpu.compiler import Compiled
from sparsegate.engines.cpu.data import Data
from sparsegate.engines.cpu.ir import F32, I64, POINTER, define, loop
from sparsegate.engines.cpu.kernels.linear import PackedLayer
from sparsegate.engines.engine import Options
from sparsegate.engines.graph import POINTWISE, Activation, Linear

every_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
AWKWARD = (1, 3, 4, 15, 16, 17, 32, 33, 48, 100, 129, 192, 200, 260, 333)
ROWS = 79


def counting(weight):
    """A layer whose outputs are its integer sums, when its inputs are integers."""
    ones = np.ones(len(weight), np.float32)
    return Linear("counting", weight.astype(np.int8), ones, 0 * ones, input_scale=1.0)


@every_path
@pytest.mark.parametrize("kind", ["int8", "2:4"])
@pytest.mark.parametrize("models", [2, pytest.param(14, marks=pytest.mark.slow)])
def test_int8_chains_equal_numpy_to_the_bit(path, kind, models):
    rng = np.random.default_rng([models, kind == "int8"])
    for _ in range(models):
        widths = rng.choice(AWKWARD, rng.integers(2, 6))
        activations = rng.choice(["relu", "relu", "identity", "leaky_relu"], len(widths) - 1)
        layers = [layer(rng, *widths[at : at + 2], kind, str(after)) for at, after in enumerate(activations)]
        x = (rng.standard_normal((ROWS, widths[0])) * rng.choice([0.1, 1, 5], (ROWS, 1))).astype(np.float32)
        engine, expected = engine_of(layers, path), reference.run_chain(layers, x)
        np.testing.assert_array_equal(engine(x), expected, str(widths))
        np.testing.assert_array_equal(row_by_row(engine, x), expected, str(widths))


@every_path
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("inputs", ["unsigned", "signed", "too wide to lift"])
def test_sums_are_exact_where_16_bits_would_overflow(path, sparse, inputs):
    """Inputs in line with the weights meet the bound that lets AVX2 add in 16 bits, and each level crosses it."""
    rng, signed = np.random.default_rng(1), inputs != "unsigned"
    levels = np.arange(-130 if signed else 0, 131).repeat(4)[:, None]
    bunched = [1 * (np.arange(80) // width == place) for width, place in ((8, 1), (8, 2), (8, 7), (16, 1), (16, 2))]
    for size in (127, 90, 64, 20):
        for pattern in (np.ones(80), rng.choice([-1, 1], 80), np.resize([1, 1, 0, 0], 80), *bunched):
            weight = size * pattern * rng.choice([-1, 1], (200, 1))
            weight = two_of_four(weight, rng) if sparse else weight
            x = (levels * (pattern if signed else pattern > 0)).astype(np.float32)
            if inputs == "too wide to lift":
                x[:, -4:] = 127, 127, -127, 0
            engine = engine_of([passing(80, "identity" if signed else "relu"), counting(weight)], path)
            expected = np.clip(x, -128, 127).astype(np.int64) @ weight.astype(np.int64).T
            np.testing.assert_array_equal(engine(x), expected)
            np.testing.assert_array_equal(row_by_row(engine, x[::4]), expected[::4])


@every_path
@pytest.mark.parametrize("sparse", [False, True])
def test_sums_are_exact_where_lifting_signed_inputs_would_saturate(path, sparse):
    """Two large inputs meet two large weights, at every distance within a group, beside one negative input."""
    for partner in (1, 2, 3):
        weight = np.zeros((16, 40))
        weight[:, 0::4] = weight[:, partner::4] = np.resize([127, -127], (16, 1))
        if not sparse:
            weight[weight == 0] = 1
        cases = [(low, high) for low in (0, 1, 2, 3, 9, 64, 128) for high in (0, 1, 2, 65, 66, 120, 121, 126, 127)]
        x = np.zeros((len(cases), 8, 40), np.float32)
        for rows, (low, high) in zip(x, cases, strict=True):
            rows[1, 39], rows[2, [4, 4 + partner]] = -low, high
        x = x.reshape(-1, 40)
        np.testing.assert_array_equal(engine_of([counting(weight)], path)(x), x @ weight.T)


@every_path
@pytest.mark.parametrize("sparse", [False, True])
def test_sums_are_exact_at_the_extremes_of_both_signs(path, sparse):
    """Groups of rows that can be lifted lie among groups that cannot, and every size of batch ends in another tile."""
    rng = np.random.default_rng(5)
    for inputs, outputs in ((4, 1), (36, 17), (52, 48), (100, 65), (1028, 33)):
        weight = rng.choice([-127, 127], (outputs, inputs))
        weight[:2] = np.array([[-127], [127]])[:outputs]
        weight = two_of_four(weight, rng) if sparse else weight
        kinds = [(-128, 127), (-128, -128), (-3, 126), (-128, 1), (-9, 12), (-1, 0), (-2, 127)]
        x = np.concatenate([rng.choice(kinds[kind], (4, inputs)) for kind in rng.permutation(14) % 7])
        x[0] = np.where(weight[-1] < 0, 127, -128)
        engine, expected = engine_of([counting(weight)], path), x @ weight.T
        for rows in range(1, len(x) + 1):
            np.testing.assert_array_equal(engine(x[:rows].astype(np.float32)), expected[:rows], f"{inputs} {rows}")


@every_path
def test_quantizing_rounds_half_to_even_and_saturates(path):
    x = np.array([[0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 127.5, -128.5, 3e38, -3e38]], np.float32)
    engine = engine_of([counting(np.eye(10))], path)
    assert engine(x).tolist() == [[0, 2, 2, 0, -2, 126, 127, -128, 127, -128]]
    x = np.append(np.arange(-262, 263) / 2, np.outer([-1, 1], [32768, 65536.5, 2**31, 2**32])).astype(np.float32)[None]
    identity = counting(np.eye(x.size))
    for before, lowest in (("identity", -128), ("relu", 0)):
        engine = engine_of([passing(x.size, before), identity], path)
        np.testing.assert_array_equal(engine(x.repeat(2, 0)), np.clip(np.rint(x), lowest, 127).repeat(2, 0))


@pytest.mark.parametrize("heads", [(3, 9), pytest.param((1, 3, 7, 40), marks=pytest.mark.slow)])
def test_mixed_chains_give_the_same_bits_on_every_path_and_at_every_batch_size(heads):
    rng = np.random.default_rng(2)
    for head in heads:
        widths = [*rng.choice(AWKWARD[5:], 4), head]
        kinds = ["float", rng.choice(["float", "2:4"]), rng.choice(["float", "int8"]), "float"]
        after = ["relu", "relu", "leaky_relu", "identity"]
        layers = [layer(rng, *widths[at : at + 2], kinds[at], after[at]) for at in range(4)]
        x = rng.standard_normal((ROWS, widths[0]), np.float32)
        first = engine_of(layers, PATHS[0])(x)
        # Another order of float sums can move an input across a rounding step, in a few rows.
        assert np.isclose(first, reference.run_chain(layers, x), atol=2e-5).all(1).mean() > 0.9
        for engine in (engine_of(layers, path) for path in PATHS):
            np.testing.assert_array_equal(row_by_row(engine, x), first)
            for rows in (2, 3, 5, 8, 13, 64, 65, ROWS):
                np.testing.assert_array_equal(engine(x[-rows:]), first[-rows:])


@pytest.mark.parametrize("kind", [*POINTWISE, "softmax", "log_softmax"])
@pytest.mark.parametrize("paths", [PATHS[:1], pytest.param(PATHS, marks=pytest.mark.slow)], ids=["fastest", "all"])
def test_activations(kind, paths):
    sizes = np.geomspace(1e-20, 1e30, 370)
    x = np.concatenate([np.linspace(-12, 12, 3700), sizes, -sizes]).astype(np.float32).reshape(-1, 37)
    for alpha in (0.1, 1.5, -0.5) if kind in ("leaky_relu", "elu") else (0,):
        first, *others = (engine_of([passing(37, kind, alpha)], path)(x) for path in paths)
        expected = reference.activate(Activation(kind, alpha), x)
        usual = abs(x).max(1) < 100 if "softmax" in kind else slice(None)  # beyond that the reference loses digits
        np.testing.assert_allclose(first[usual], expected[usual], rtol=2e-6, atol=1e-6)
        for other in others:
            np.testing.assert_array_equal(other, first)


@every_path
@pytest.mark.parametrize("kind", ["float", "int8", "2:4"])
@pytest.mark.parametrize(
    "shapes",
    [[(33, 7), (36, 201)], pytest.param([(1, 1), (3, 200), (17, 3), (100, 17), (260, 260)], marks=pytest.mark.slow)],
    ids=["some", "more"],
)
def test_a_layer_stays_inside_its_input_its_output_and_its_scratch_space(path, kind, shapes):
    rng = np.random.default_rng(3)
    for (inputs, outputs), after_relu in itertools.product(shapes, (False, True)):
        linear, data = layer(rng, inputs, outputs, kind), Data()
        packed = PackedLayer(linear, path, data.place, after_relu, after_relu)

        def apply(x, out, scratch, rows, packed=packed):
            return packed.apply(x, packed.inputs, out, packed.outputs, scratch, rows, single=True)

        library = machine_code.loaded(define(path, apply, [POINTER] * 3 + [I64], "apply"), data=data)
        for rows in (1, 4, 15):
            x = before_a_guard_page(rng.uniform(0.1, 3, (rows, inputs)).astype(np.float32))
            out = before_a_guard_page(np.full((rows, outputs), np.nan, np.float32))
            scratch = before_a_guard_page(np.full(packed.scratch_bytes(rows), 0xFF, np.uint8))
            assert library.call("apply", x.ctypes.data, out.ctypes.data, scratch.ctypes.data, rows) == 0
            np.testing.assert_allclose(out, reference.linear(linear, x), atol=1e-5)


@pytest.mark.skipif(isa.AVX2 not in PATHS, reason="compares with the FMA of x86")
def test_fma_in_software_rounds_as_the_instruction_does():
    """The first products lie just beside a tie between two floats, where rounding twice goes the wrong way."""
    rng = np.random.default_rng(0)
    small = rng.integers(1, 200, 5000) * 2.0**-23
    near_ties = [1 + small, (1 - small) * rng.choice([-1, 1], 5000), 2.0**24 + 2 * rng.integers(1, 999, 5000)]
    special = np.array(list(itertools.product([0, -0.0, 1e-45, 1e-30, -1, 3e38, np.inf, np.nan], repeat=3))).T
    anything = rng.standard_normal((3, 50_000)) * 10.0 ** rng.integers(-22, 22, (3, 50_000))
    operands = np.ascontiguousarray(np.hstack([near_ties, special, anything]).T, np.float32)

    def emit(x, out, count):
        with loop(count) as n:
            left, right, addend = (x.at(n * 12 + 4 * place).load(F32) for place in range(3))
            out.at(n * 4).store(left.fma(right, addend))

    found = np.empty((2, len(operands)), np.float32)
    for path, out in zip((isa.PORTABLE, isa.AVX2), found, strict=True):
        library = machine_code.loaded(define(path, emit, [POINTER, POINTER, I64], "emit"))
        library.call("emit", operands.ctypes.data, out.ctypes.data, len(out))
    np.testing.assert_array_equal(*found)
    left, right, addend = operands[:5000].T.astype(np.float64)
    assert (np.float32(left * right + addend) != found[1, :5000]).any()


@every_path
@pytest.mark.parametrize("kind", ["float", "int8"])
def test_a_row_of_zeros_gives_the_bias(path, kind):
    wide = replace(layer(np.random.default_rng(4), 40, 256, kind), activation=Activation())
    engine = engine_of([passing(40, "relu"), wide], path)
    assert "live columns" in engine.layers()[1].kernel
    np.testing.assert_array_equal(engine(-np.ones((1, 40), np.float32))[0], wide.bias)


@pytest.mark.skipif(isa.AVX2 not in PATHS or not shutil.which("objdump"), reason="needs x86 and objdump")
@pytest.mark.parametrize(("path", "mark"), [(isa.AVX512_VNNI, "zmm"), (isa.AVX_VNNI, "{vex}")], ids=["512", "256"])
def test_a_vnni_path_compiles_to_vpdpbusd_on_any_host(path, mark, tmp_path):
    rng = np.random.default_rng(0)
    model = Model(graph_of([layer(rng, 64, 64), layer(rng, 64, 256, "2:4")]))
    (tmp_path / "library").write_bytes(Compiled([model], Options(), [path]).link())
    listing = subprocess.check_output(["objdump", "-d", tmp_path / "library"], text=True)
    products = [line for line in listing.splitlines() if "vpdpbusd" in line]
    assert len(products) >= 32
    assert all(mark in line for line in products)
