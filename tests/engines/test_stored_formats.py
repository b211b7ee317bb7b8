"""Files of the `cpu` target that an earlier sparsegate wrote. They are never written again: a new format adds a folder.

`format_1` holds a seeded model with every kind of operation, and the outputs that its writer gave. That release format
had no library, and a `graph.json` of its own format 1 (float) or 2 (with 16-bit recurrences). `abi_1` holds a
library of two tiers for AVX2, compiled from `cpu_libraries.Built.of(folder, "stream")`.
"""

from pathlib import Path

import numpy as np
import pytest
from onnx_windows import windows_of

from sparsegate.engines import BadRelease, cpu
from sparsegate.engines.cpu import isa
from sparsegate.engines.cpu.engine import CpuEngine
from sparsegate.engines.cpu.library import Library
from sparsegate.engines.engine import Options

FORMAT_1, ABI_1 = (Path(__file__).with_name(name) for name in ("format_1", "abi_1"))


@pytest.mark.parametrize("name", ["float", "fixed_point"])
def test_a_folder_with_no_library_gives_the_bits_that_it_was_gated_with(name):
    engine = cpu.load(FORMAT_1 / "model.onnx", FORMAT_1 / name, Options(window=12))
    with np.load(FORMAT_1 / "outputs.npz") as recorded:
        np.testing.assert_array_equal(engine(recorded["inputs"]), recorded[name])
    assert ("int16" in {layer.precision for layer in engine.layers()}) == (name == "fixed_point")
    assert [path.name for path in (FORMAT_1 / name).iterdir()] == ["graph.json"]


@pytest.mark.skipif(isa.AVX2 not in isa.available(), reason="the library is for AVX2")
def test_a_library_of_abi_1_serves_every_call():
    engine, recorded = (
        CpuEngine(Library(ABI_1 / "libmodel.so"), Options(window=6), "avx2"),
        dict(np.load(ABI_1 / "outputs.npz")),
    )
    stream, x = engine.stream(), windows_of(recorded["rows"], engine.options, engine.input_shape)
    np.testing.assert_array_equal(engine(x), recorded["outputs"])
    engine.reset_tier_counts()
    stream.push(recorded["rows"][9])
    stream.prepare()
    stream.reset()
    np.testing.assert_array_equal([stream.push(row) for row in recorded["rows"]][5:], recorded["outputs"])
    assert engine.tier_counts() == dict(zip(("main", "dense"), recorded["counts"], strict=True))
    assert [layer.precision for layer in engine.layers()] == ["int8", "fp32", "fp32", "fp32"]


def test_a_folder_of_neither_format_is_refused(tmp_path):
    with pytest.raises(BadRelease, match=r"has no libmodel\.so"):
        cpu.load(FORMAT_1 / "model.onnx", tmp_path, Options(window=12))
