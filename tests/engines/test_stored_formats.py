"""Files of the `cpu` target that an earlier sparsegate wrote. They are never written again: a new format adds a folder.

`format_1` holds a seeded model with every kind of operation, and the outputs that its writer gave. That release format
had no library, and a `graph.json` of its own format 1 (float) or 2 (with 16-bit recurrences).
"""

from pathlib import Path

import numpy as np
import pytest

from sparsegate.engines import BadRelease, cpu
from sparsegate.engines.engine import Options

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("name", ["float", "fixed_point"])
def test_a_folder_with_no_library_gives_the_bits_that_it_was_gated_with(name):
    engine = cpu.load(FORMAT_1 / "model.onnx", FORMAT_1 / name, Options(window=12))
    with np.load(FORMAT_1 / "outputs.npz") as recorded:
        np.testing.assert_array_equal(engine(recorded["inputs"]), recorded[name])
    assert ("int16" in {layer.precision for layer in engine.layers()}) == (name == "fixed_point")
    assert [path.name for path in (FORMAT_1 / name).iterdir()] == ["graph.json"]


def test_a_folder_of_neither_format_is_refused(tmp_path):
    with pytest.raises(BadRelease, match=r"has no libmodel\.so"):
        cpu.load(FORMAT_1 / "model.onnx", tmp_path, Options(window=12))
