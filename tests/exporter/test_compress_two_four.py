import itertools

import numpy as np
import pytest
import torch
import zoo
from calibration import relative_error, training_data
from torch import nn

from sparsegate.exporter.compress import curvature, stages, two_four
from sparsegate.exporter.compress.losses import Logits
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.parity.errors import BadInput

MLP = zoo.FAMILIES["mlp"]


def pruned(dense, data, **settings):
    return stages.prune(dense, Recipe.parse("2:4"), data, CompressSettings(**settings))


def patterns(compressed):
    return {layer.name: layer.pattern for layer in compressed.layers}


@pytest.mark.parametrize("channels", [4, 6, 7, 9, 16])
def test_magnitude_keeps_the_two_largest_of_each_group_within_a_tap(channels):
    matrix = torch.randn(5, 3 * channels, generator=torch.Generator().manual_seed(channels)).round(decimals=1)
    mask = two_four.largest_two(matrix, channels)
    for weights, kept in zip(matrix.view(-1, channels), mask.view(-1, channels), strict=True):
        for group, keeps in zip(weights.abs().split(4), kept.split(4), strict=True):
            assert sorted(group[keeps].tolist()) == sorted(group.tolist())[-2:]


def test_reconstruction_is_near_the_optimum_found_by_trying_every_mask():
    ratios = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        weight, x, g = random.standard_normal((2, 4)), random.standard_normal((4, 8)), random.standard_normal((2, 4))
        whole = np.kron(g @ g.T, x @ x.T)

        def cost(candidate, weight=weight, whole=whole):
            return (candidate - weight).ravel() @ whole @ (candidate - weight).ravel()

        def refit(kept, weight=weight, whole=whole):
            best = np.zeros(8)
            best[kept] = np.linalg.solve(whole[np.ix_(kept, kept)], (whole @ weight.ravel())[kept])
            return best.reshape(2, 4)

        pairs = list(itertools.combinations(range(4), 2))
        optimum = min(cost(refit([a, b, 4 + c, 4 + d])) for (a, b), (c, d) in itertools.product(pairs, pairs))
        found, mask = two_four.reconstruct(torch.tensor(weight), 4, torch.tensor(x @ x.T), torch.tensor(g @ g.T), 60)
        assert mask.sum(dim=1).tolist() == [2, 2]
        assert not found[~mask].any()
        ratios.append(cost(found.numpy()) / optimum)
    assert min(ratios) > 0.999
    assert np.median(ratios) < 1.2


def test_second_order_beats_magnitude_on_new_rows():
    dense, data, new = MLP.make(), training_data(MLP), training_data(MLP, seed=1).spread(512)
    errors = {
        method: relative_error(pruned(dense, data, two_four=method, min_share=1).model, dense, new)
        for method in ("magnitude", "second-order")
    }
    assert errors["second-order"] < errors["magnitude"] / 3


def test_layers_too_wide_for_full_moments_are_still_compressed(monkeypatch):
    monkeypatch.setattr(curvature, "WIDEST", 20)
    dense, data = MLP.make(), training_data(MLP)
    settings = CompressSettings(samples=0)
    compressed = stages.compress(dense, Recipe.parse("2:4"), data, settings)
    magnitude = pruned(dense, data, two_four="magnitude", min_share=1)
    assert any(layer.pattern == "2:4" and layer.precision == "int8" for layer in compressed.layers)
    inputs = data.spread(256)
    assert relative_error(compressed.model, dense, inputs) < relative_error(magnitude.model, dense, inputs)


def test_a_sensitive_layer_stays_dense_and_the_settings_override_that():
    dense, data = MLP.make(), training_data(MLP)
    default = pruned(dense, data)
    assert patterns(default) == {"0": "dense", "4": "2:4", "8": "2:4", "12": "dense"}
    assert "prune_tolerance" in default.layers[3].note
    assert set(patterns(pruned(dense, data, prune_tolerance=10)).values()) == {"2:4"}
    assert list(patterns(pruned(dense, data, prune_tolerance=1e-6, min_share=0)).values()).count("2:4") == 1
    chosen = pruned(dense, data, keep_dense=["4"], force_sparse=["1?"])
    assert (patterns(chosen)["4"], patterns(chosen)["12"]) == ("dense", "2:4")
    assert torch.equal(chosen.model[4].weight, dense[4].weight)


def test_a_misspelt_layer_is_refused_with_the_real_names():
    with pytest.raises(BadInput, match=r"keep_float: 'head' matches no layer.*0, 4, 8, 12"):
        pruned(MLP.make(), training_data(MLP), keep_float=["head"])


def test_a_recipe_that_changes_nothing_is_an_error():
    family = zoo.Family(lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), (3,), 1, 3)
    dense, data = family.make(), training_data(family)
    with pytest.raises(BadInput, match=r"would change nothing.*at least 4 input channels"):
        pruned(dense, data)
    with pytest.raises(BadInput, match=r"would change nothing.*keep_float"):
        stages.compress(dense, Recipe.parse("int8"), data, CompressSettings(keep_float=["*"]))
    with pytest.raises(BadInput, match="would change nothing"):
        stages.compress(dense, Recipe.parse("int8"), data, CompressSettings(int8=False))


def test_probabilities_are_told_from_logits():
    logits = torch.randn(9, 3)
    assert Logits.of(logits.softmax(1)).probabilities
    assert not Logits.of(logits).probabilities
    assert not Logits.of(torch.ones(9, 1)).probabilities
