"""Models as people write them are compressed and exported without an edit."""

import copy

import numpy as np
import onnx
import pytest
import research_code
import torch
import zoo
from calibration import relative_error, training_data
from research_code import FORWARDS, SHAPE, model_of
from torch import nn
from torch.nn.utils import prune

from sparsegate.engines import reference
from sparsegate.engines.gpu import tensorrt
from sparsegate.engines.lowering import lower
from sparsegate.engines.onnx_runtime import library
from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.models.baking import copy_of
from sparsegate.exporter.models.outputs import standardise
from sparsegate.exporter.models.stored import load_compressed, save_compressed

DATA = training_data(zoo.Family(nn.Identity, SHAPE, 1, 8), rows=600)
X = DATA.samples.spread(40)
QUICK = CompressSettings(samples=512, retrain_samples=2560, distillation_rate=0.002, effort=0.1, min_share=1)
COMPARES = (research_code.writes_through_a_mask, research_code.rewrites_what_a_mask_selects)  # not lowered


@pytest.mark.parametrize("forward", FORWARDS)
def test_the_export_computes_the_forward_with_operations_that_every_target_takes(forward, tmp_path):
    model, path = standardise(model_of(forward), SHAPE), tmp_path / "model.onnx"
    before = copy.deepcopy(model.state_dict())
    export_onnx(model, X, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not [node for node in onnx.load(path).graph.node if node.op_type.startswith(("Scatter", "NonZero", "If"))]
    new, dtype = 2 * X[::-1], torch.float64 if forward is research_code.casts_to_double else torch.float32
    expected = model_of(forward).to(dtype)(torch.tensor(new)).detach()
    found = library().InferenceSession(path).run(None, {"features": new})[0]
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5)
    if forward not in COMPARES:
        np.testing.assert_allclose(reference.run(lower(path), new), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("forward", FORWARDS)
def test_nvidias_builder_accepts_the_int8_export(forward, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    compressed = stages.compress(standardise(model_of(forward), SHAPE), Recipe(), DATA, QUICK)
    export_onnx(compressed.model, X, tmp_path / "model.onnx")
    assert "has not run" in tensorrt.build_check(tmp_path / "model.onnx")


@pytest.mark.parametrize("recipe", ["2:4", "structured:0.25", "movement:0.2"])
@pytest.mark.parametrize("forward", FORWARDS)
def test_a_recipe_applies_or_says_why_not(forward, recipe):
    dense = standardise(model_of(forward), SHAPE)
    before, refusal = copy.deepcopy(dense.state_dict()), None
    try:
        compressed = stages.compress(dense, Recipe.parse(recipe), DATA, QUICK)
        assert relative_error(copy.deepcopy(compressed.model), copy.deepcopy(dense), DATA.spread(256)) < 0.6
    except NoEffect as error:
        refusal = error
    assert refusal is None or recipe != "2:4"
    torch.testing.assert_close(dense.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["2:4", "structured:0.5"])
@pytest.mark.parametrize(
    "frozen", [research_code.freezes_its_body, research_code.detaches_its_body, research_code.has_no_gradient]
)
def test_a_frozen_layer_is_pruned_as_well_as_any(frozen, recipe):
    found, expected = (
        stages.prune(model_of(forward), Recipe.parse(recipe), DATA, QUICK).model.state_dict()
        for forward in (frozen, lambda self, x: self.head(self.first(x).relu()))
    )
    torch.testing.assert_close(found, expected)


def test_a_weight_that_multiplies_a_constant_stays_in_float():
    dense = model_of(lambda self, x: self.head(self.first(x) * (torch.ones(1, 16) @ self.w.T)))
    layers = stages.compress(dense, Recipe(), DATA, QUICK).layers
    assert {layer.name: layer.precision for layer in layers} == {"w": "fp32", "first": "int8", "head": "int8"}
    assert "multiplies a constant" in layers[0].note


def test_a_method_that_trains_says_that_it_cannot():
    with pytest.raises(NoEffect, match=r"lottery:2 trains the model.*no gradient"):
        stages.prune(model_of(research_code.has_no_gradient), Recipe.parse("lottery:2"), DATA, QUICK)


@pytest.mark.parametrize("recipe", ["2:4", "structured:0.5"])
def test_a_recurrent_layer_may_see_one_step(recipe):
    dense = model_of(lambda self, x: self.head(self.lstm(x[:, None])[0][:, -1]))
    dense.lstm = nn.LSTM(8, 16, batch_first=True).eval()
    compressed = stages.compress(dense, Recipe.parse(recipe), DATA, QUICK)
    assert relative_error(compressed.model, dense, DATA.spread(256)) < 0.5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "hook",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_live_module_with_a_computed_weight_is_copied_and_stored(hook, tmp_path):
    live, x = model_of(research_code.keeps_its_attention), torch.from_numpy(X)
    hook(live.first)
    expected, names = live.eval()(x), list(live.state_dict())
    dense = standardise(copy_of(live), SHAPE)
    save_compressed(dense, {}, tmp_path / "model")
    for instance in (dense, live):
        torch.testing.assert_close(load_compressed(tmp_path / "model", instance)[0](x), expected)
    assert list(live.state_dict()) == names


def test_a_distribution_is_exported_by_its_probabilities(tmp_path):
    policy = model_of(lambda self, x: torch.distributions.Categorical(logits=self.head(self.first(x))))
    expected = policy(torch.from_numpy(X)).probs.detach()
    export_onnx(standardise(policy, SHAPE, "probs"), X, tmp_path / "model.onnx")
    np.testing.assert_allclose(reference.run(lower(tmp_path / "model.onnx"), X), expected, atol=1e-5)
