"""Files of the `cpu` target that an earlier sparsegate wrote. They are never written again: a new format adds a folder.

`format_1` holds two seeded models, with the outputs that their writer gave. The graph has every kind of operation.
"""

import json
import shutil
from pathlib import Path

import pytest

from sparsegate.engines import BadRelease, cpu
from sparsegate.engines.engine import Options
from sparsegate.engines.release import probe

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(("name", "window"), [("chain", 1), ("graph", 8)])
def test_format_1_gives_the_outputs_that_it_was_gated_with(name, window):
    folder = FORMAT_1 / name
    engine = cpu.load(folder / "unused.onnx", folder, Options(window=window))
    assert probe.check(engine, folder / "probe.npz") is None
    assert {layer.precision for layer in engine.layers()} == {"fp32", "int8"}  # its LSTM is wide enough for 16 bits


def test_a_newer_graph_is_refused(tmp_path):
    path = shutil.copytree(FORMAT_1 / "graph", tmp_path / "cpu") / "graph.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(BadRelease, match=r"format 3.*upgrade"):
        cpu.load(tmp_path / "unused.onnx", path.parent, Options(window=8))
