"""Which 2:4 layers can run sparse on Ampere, read from exported files."""

from collections import Counter
from pathlib import Path

import onnx_chains
import pytest
import torch
import zoo
from calibration import training_data
from torch import nn

from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.equalization import Feeder, feeders
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.export.ampere import dense_on_ampere, obstacles
from sparsegate.exporter.export.to_onnx import export_onnx

SPARSE, HEAD = "", "gives the outputs"
RECURRENT = {"is not INT8": 2, HEAD: 1}
# With every layer that can be 2:4 and INT8 made so.
TABLE = {
    "mlp": {SPARSE: 3, HEAD: 1},
    "mlp_activations": {SPARSE: 4, HEAD: 1},
    "mlp_layer_norm": {"feeds LayerNormalization": 3, HEAD: 1},
    "mlp_residual": {SPARSE: 2, "feeds an addition": 2, "feeds several operations": 1, HEAD: 1},
    "mlp_window": {SPARSE: 3, HEAD: 1},
    "deeplob": {SPARSE: 1, "feeds BatchNormalization": 4, "is not INT8": 1, HEAD: 1},
    "conv1d": {SPARSE: 3, HEAD: 1},
    **dict.fromkeys(("lstm", "lstm_score", "gru", "gru_score"), RECURRENT),
    "transformer": {SPARSE: 1, "feeds an addition": 3, "feeds Split": 1, HEAD: 1},
    "tabl": {"feeds Transpose": 2, "feeds an addition": 1, HEAD: 1},
}


@pytest.mark.parametrize(
    "name", [name if name == "mlp" else pytest.param(name, marks=pytest.mark.slow) for name in TABLE]
)
def test_the_table_of_families(tmp_path, name):
    family = zoo.FAMILIES[name]
    data = training_data(family, 600)
    settings = CompressSettings(samples=0, min_share=1, two_four="magnitude", effort=0.01)
    compressed = stages.compress(family.make(), Recipe.parse("2:4"), data, settings)
    export_onnx(compressed.model, data.spread(64).numpy(), tmp_path / "model.onnx")
    found = Counter(obstacles(tmp_path / "model.onnx").values())
    assert found == TABLE[name]


def test_the_manual_has_the_same_table():
    rows = (Path(__file__).parents[2] / "docs/gpu.md").read_text().splitlines()
    for name, counts in TABLE.items():
        (row,) = [row for row in rows if row.startswith("|") and f"`{name.removesuffix('_score')}`" in row]
        assert f"| {counts.get(SPARSE, 0)} of {sum(counts.values())} |" in row


def test_the_layer_after_a_two_four_one_is_quantized_where_that_costs_little():
    family = zoo.FAMILIES["mlp"]
    dense, data = family.make(), training_data(family)
    # By this tolerance alone, the head would stay float.
    settings = CompressSettings(samples=0, keep_dense=["12"], force_sparse=["8"], force_int8=["8"], int8_tolerance=1e-6)
    pruned, unpruned = (stages.prune(dense, Recipe.parse(recipe), data, settings) for recipe in ("2:4", "int8"))

    def head(compressed, dense=dense, **changes):
        return stages.quantize(compressed, dense, data, settings.model_copy(update=changes)).layers[-1].precision

    assert head(pruned) == "int8"
    assert head(pruned, keep_float=["12"]) == "fp32"
    assert head(pruned, keep_float=["8"], force_int8=[]) == "fp32"
    assert head(unpruned) == "fp32"
    assert head(pruned, dense=pruned.model) == "fp32"  # pruning cost nothing, so the head's error would show


def test_a_feeder_is_one_whose_units_nothing_else_reads():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(4, 4, 1)
            self.a, self.b, self.c, self.d, self.e = (nn.Linear(8, 8) for _ in range(5))

        def forward(self, x):
            x = self.conv(x).relu()
            x = self.d(self.c(self.b(self.a(x.view(len(x), -1)).relu_()).tanh())).relu()
            return self.e(x) + x

    expected = {"a": Feeder("conv", False), "b": Feeder("a", True), "c": Feeder("b", False), "d": Feeder("c", True)}
    assert feeders(Model(), torch.randn(2, 4, 2)) == expected


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"int8": [0, 1, 1]}, None),
        ({"int8": [0, 1, 1], "activation": "silu"}, None),
        ({"int8": [0, 1, 0]}, "layer_1 feeds a float layer"),
        ({"int8": [0, 1, 1], "equalized": True}, "layer_1 feeds a multiplier"),
        ({"int8": [0, 0, 1]}, "layer_1 is not INT8"),
    ],
)
def test_the_note_names_each_layer_that_will_run_dense(tmp_path, settings, note):
    model = onnx_chains.write_chain(tmp_path / "model.onnx", [8, 16, 16, 3], two_four=[0, 1, 0], **settings)
    assert [found.endswith(f": {note}.") for found in dense_on_ampere(model)] == [True] * bool(note)
