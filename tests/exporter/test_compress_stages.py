import copy

import pytest
import torch
import zoo
from calibration import relative_error, training_data
from torch import nn

from sparsegate.exporter.compress import device, stages
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.export.pattern import check_two_four
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.parity.errors import BadInput

QUICK = CompressSettings(samples=1024, distillation_rate=0.002, effort=0.1)
EVERYTHING = QUICK.model_copy(update={"min_share": 1})


class Awkward(nn.Module):
    """Odd widths, tied and reused layers, dead units, bare weights, in-place arithmetic, and probabilities out."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.tied = nn.Linear(13, 30), nn.Linear(30, 30, bias=False), nn.Linear(30, 30)
        self.tied.weight = self.twice.weight
        self.first.bias.data[:5] = -100
        self.bare, self.summed = nn.Parameter(torch.randn(22, 30) / 4), nn.Parameter(torch.randn(22, 22) / 20)
        self.unused, self.head, self.aside = nn.Linear(8, 8), nn.Linear(22, 3), nn.Linear(22, 2)

    def forward(self, x):
        x *= 2
        x = self.first(x.to(self.first.weight.dtype)).relu_()
        x = x + self.tied(self.twice(self.twice(x).relu()).relu())
        x = x @ self.bare.T
        self.aside(x)
        return self.head(x + torch.einsum("bi,ij->bj", x, self.summed)).softmax(dim=1)


def odd_convolutions():
    return nn.Sequential(
        *(nn.Conv1d(8, 10, 3, padding=1, padding_mode="replicate"), nn.ReLU(inplace=True)),
        *(nn.Conv1d(10, 12, 2, stride=2, padding=1, bias=False), nn.LeakyReLU()),
        *(nn.Conv1d(12, 12, 3, groups=12), nn.Flatten(), nn.Linear(60, 3)),
    )


ODD = {
    "awkward": zoo.Family(Awkward, (13,), 1, 13),
    "odd_convolutions": zoo.Family(odd_convolutions, (8, 12), features_first=True),
    "one_layer": zoo.Family(lambda: nn.Linear(32, 3), (32,), 1, 32),
}
FAMILIES = zoo.FAMILIES | ODD


def compressed_of(name, recipe="2:4", settings=EVERYTHING):
    dense, data = FAMILIES[name].make(), training_data(FAMILIES[name], rows=600)
    return dense, data, stages.compress(dense, Recipe.parse(recipe), data, settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_eligible_layer_is_compressed_and_every_other_has_a_reason(name):
    dense, data, compressed = compressed_of(name)
    torch.testing.assert_close(dense.state_dict(), FAMILIES[name].make().state_dict(), rtol=0, atol=0)
    assert type(compressed.float_model) is type(dense)
    assert sum(layer.weights for layer in compressed.layers) == sum(
        p.numel() for p in dense.parameters() if p.dim() > 1
    )
    for layer in compressed.layers:
        assert (layer.pattern == "2:4") != ("not 2:4" in layer.note)
        assert (layer.precision == "int8") != ("not INT8" in layer.note)
        assert "tolerance" not in layer.note
        assert layer.pattern == "2:4" or layer.kind == "other" or layer.shape[1] < 4 or layer.name == "aside"
    for weight, mask in compressed.masks.items():
        assert not compressed.float_model.get_parameter(weight)[~mask].any()
    inputs = data.spread(256)
    assert relative_error(compressed.model, dense, inputs) < 0.5
    assert relative_error(compressed.model, compressed.float_model, inputs) < 0.1


def test_the_reasons_name_the_cause():
    notes = {layer.name: layer.note for name in ODD for layer in compressed_of(name)[2].layers}
    assert notes["first"] == notes["twice"] == ""
    assert "einsum" in notes["summed"]
    assert "does not use it" in notes["unused"]
    assert notes["bare"] == ""
    assert "does not depend on it" in notes["aside"]
    assert "grouped convolution" in notes["4"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ODD, "deeplob", "transformer", "tabl"])
def test_a_fully_compressed_model_exports_with_its_pattern(name, tmp_path):
    _, data, compressed = compressed_of(name)
    export_onnx(compressed.model, data.samples.spread(64), tmp_path / "model.onnx")
    check_two_four(tmp_path / "model.onnx", compressed.layers)


def test_structured_then_two_four_is_recorded_against_the_dense_model():
    settings = EVERYTHING.model_copy(update={"widths": {"4": 24}})
    layers = compressed_of("mlp", "structured:0.5+2:4", settings)[2].layers
    assert [layer.shape for layer in layers] == [(16, 16), (24, 16), (16, 24), (3, 16)]
    assert layers[1].pruned == 1 - 24 * 16 / 2 / 32**2


def test_a_rerun_gives_the_same_weights_and_another_seed_does_not():
    first, again, other = (
        compressed_of("mlp", settings=QUICK.model_copy(update={"seed": seed}))[2].model.state_dict()
        for seed in (0, 0, 1)
    )
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["4.integers"], other["4.integers"])


def test_no_stage_changes_the_one_before():
    dense, data = FAMILIES["mlp"].make(), training_data(FAMILIES["mlp"])
    pruned = stages.prune(dense, Recipe.parse("2:4"), data, QUICK)
    weights, layers = copy.deepcopy((pruned.model.state_dict(), pruned.layers))
    stages.recover(pruned, dense, data, QUICK)
    stages.quantize(pruned, dense, data, QUICK)
    torch.testing.assert_close(pruned.model.state_dict(), weights, rtol=0, atol=0)
    assert (pruned.layers, pruned.history) == (layers, [])


class LogSpread(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = zoo.mlp(17)

    def forward(self, x):
        return self.body(torch.cat([x, (x[:, :1] - x[:, 1:2]).log()], dim=1))


@pytest.mark.parametrize("recipe", ["2:4", "structured:0.5"])
def test_jitter_that_crosses_the_book_does_no_harm(recipe):
    def quoted(features):
        features[:, 0] = features[:, 1] + 1
        return features

    torch.manual_seed(0)
    dense, data = LogSpread().eval(), training_data(FAMILIES["mlp"], transform=quoted)
    compressed = stages.compress(dense, Recipe.parse(recipe), data, QUICK)
    assert compressed.history[-1].samples == QUICK.samples
    assert relative_error(compressed.model, dense, data.spread(256)) < 0.5


def test_a_forward_without_gradients_gets_a_message():
    class Frozen(nn.Linear):
        @torch.inference_mode()
        def forward(self, x):
            return super().forward(x)

    with pytest.raises(BadInput, match="Frozen gives outputs with no gradient"):
        stages.compress(Frozen(16, 3), Recipe.parse("2:4"), training_data(FAMILIES["mlp"]), QUICK)


def test_a_model_that_cannot_leave_the_cpu_is_compressed_there(monkeypatch):
    class Pinned(nn.Sequential):
        mean = torch.ones(16)  # not a buffer, so it does not move with the model

        def forward(self, x):
            return super().forward(x - self.mean)

    monkeypatch.setattr(device, "accelerator", lambda: "meta")
    with pytest.warns(UserWarning, match="Pinned is compressed on the CPU"):
        compressed = stages.compress(
            Pinned(*zoo.mlp()).eval(), Recipe.parse("2:4"), training_data(FAMILIES["mlp"]), QUICK
        )
    assert any(layer.pattern == "2:4" for layer in compressed.layers)


def test_a_share_too_small_to_remove_a_weight_is_an_error():
    with pytest.raises(BadInput, match="would remove no weight"):
        stages.prune(
            FAMILIES["mlp"].make(), Recipe.parse("unstructured:0.0000001"), training_data(FAMILIES["mlp"]), QUICK
        )


def test_int8_can_be_left_out():
    compressed = compressed_of("mlp", settings=QUICK.model_copy(update={"int8": False}))[2]
    assert {layer.precision for layer in compressed.layers} == {"fp32"}


@pytest.mark.parametrize("text", ["2:4", "int8", "structured:0.75", "structured:0.5+2:4"])
def test_a_recipe_reads_back(text):
    assert str(Recipe.parse(f" {text.upper()}")) == text


@pytest.mark.parametrize(
    "text", ["", "4:8", "structured", "structured:1", "structured:nan", "int8+2:4", "structured:-.1"]
)
def test_a_bad_recipe_is_refused(text):
    with pytest.raises(BadInput, match="recipe"):
        Recipe.parse(text)
