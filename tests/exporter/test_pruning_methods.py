"""Magnitude, lottery and movement pruning."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from torch.nn.utils import prune as torch_prune

from sparsegate.exporter.compress import lottery, movement, stages, training, unstructured
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.masks import sparsity
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.parity.data.market import Market, Samples
from sparsegate.parity.errors import BadInput

MLP = zoo.FAMILIES["mlp"]
WEIGHTS = {"0.weight", "4.weight", "8.weight", "12.weight"}


def quick(**keys):
    return CompressSettings(**{"batch_size": 32, "retrain_samples": 320, "samples": 0} | keys)


def data_for(family, rows=600):
    """The label is decided by the first feature alone."""
    features = np.random.default_rng(0).standard_normal((rows, family.features), dtype=np.float32)
    quotes, zeros = np.ones(rows), np.zeros(rows, np.int32)
    market = Market("book", np.arange(rows), quotes, quotes, features, (), zeros, zeros)
    ends = np.arange(family.window - 1, rows)
    samples = Samples(market, ends, family.window, family.input_shape, family.features_first)
    return TrainingData(samples, np.digitize(features[ends, 0], [-0.4, 0.4]).astype(float))


def same(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


@pytest.fixture
def runs(monkeypatch):
    """For each of a lottery's runs: its masks, and the network at its start and after every step."""
    seen = []

    def watched(model, data, loss, plan, masks, on_step, *rest):
        steps = [copy.deepcopy(model)]
        seen.append((masks, steps))

        def record(step):
            steps.append(copy.deepcopy(model).cpu())
            if on_step:
                on_step(step)

        return training.train(model, data, loss, plan, masks, record, *rest)

    monkeypatch.setattr(lottery, "train", watched)
    return seen


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.93])
def test_magnitude_pruning_ranks_all_layers_together_as_torch_does(fraction):
    dense, reference = MLP.make(), MLP.make()
    linear = {f"{name}.weight": layer for name, layer in reference.named_children() if isinstance(layer, nn.Linear)}
    targets = [(layer, "weight") for layer in linear.values()]
    torch_prune.global_unstructured(targets, torch_prune.L1Unstructured, amount=fraction)
    pruned = unstructured.prune(dense, fraction, data_for(MLP), quick())
    assert pruned.masks.keys() == WEIGHTS
    assert all(torch.equal(pruned.model.get_parameter(name), layer.weight) for name, layer in linear.items())
    assert same(dense, MLP.make())


def test_equal_scores_still_keep_the_exact_share():
    assert sparsity(unstructured.keep_highest({"a": torch.zeros(10, 6), "b": torch.zeros(40)}, 0.3)) == 0.7


def test_keep_dense_is_honoured():
    assert unstructured.prune(MLP.make(), 0.5, data_for(MLP), quick(keep_dense=("0", "12"))).masks.keys() == {
        "4.weight",
        "8.weight",
    }
    with pytest.raises(BadInput, match="keep_dense"):
        unstructured.prune(MLP.make(), 0.5, data_for(MLP), quick(keep_dense=("*",)))


def test_ten_rounds_leave_10_7_percent_and_masks_hold_through_every_step(runs):
    initial = MLP.make(seed=1)
    data = replace(data_for(MLP), initial=initial)
    ticket = lottery.prune(MLP.make(), 10, data, quick(retrain_samples=96))
    assert round(100 * (1 - sparsity(ticket.masks)), 1) == 10.7
    assert len(runs) == 10
    earlier = runs[0][0]
    for masks, (start, *steps) in runs:
        assert masks.keys() == WEIGHTS
        assert same(start, initial)
        assert len(steps) == 3
        assert not any((masks[name] & ~earlier[name]).any() for name in masks)
        assert not any(model.get_parameter(name)[~masks[name]].any() for model in steps for name in masks)
        earlier = masks
    assert all(value.all() for name, value in ticket.model.named_parameters() if name not in WEIGHTS)
    assert same(initial, MLP.make(seed=1))


@pytest.mark.parametrize("rewind", ["initial", "scratch"])
def test_rewinding_to_an_early_step(runs, rewind):
    data = replace(data_for(MLP), initial=MLP.make(seed=1))
    lottery.prune(MLP.make(), 2, data, quick(rewind=rewind, rewind_step=3))
    (_, dense_run), *rounds = runs
    assert same(dense_run[0], data.initial) == (rewind == "initial")
    assert not same(dense_run[3], dense_run[0])
    assert [same(steps[0], dense_run[3]) for _, steps in rounds] == [True, True]


def test_learning_rate_rewinding_carries_the_weights_on(runs):
    lottery.prune(MLP.make(), 2, data_for(MLP), quick(rewind="learning-rate"))
    (_, first), (_, second) = runs
    assert same(first[0], MLP.make())
    assert same(second[0], first[-1])


def test_pruning_idle_weights_is_not_mistaken_for_divergence():
    settings = quick(rewind="learning-rate", round_fraction=0.001, batch_size=256, retrain_samples=2560)
    history = lottery.prune(MLP.make(), 1, data_for(MLP), settings).history
    assert max(record.loss for record in history) > training.DIVERGENCE * history[0].loss


@pytest.mark.parametrize("method", [lottery, movement])
def test_the_rows_that_judge_recovery_are_not_trained_on(method):
    data, settings = data_for(MLP), quick(rewind="learning-rate")
    amount = 1 if method is lottery else 0.5
    before = method.prune(MLP.make(), amount, data, settings).model
    data.samples.market.features[data.hold_back()[1].samples.rows] += 1
    assert same(method.prune(MLP.make(), amount, data, settings).model, before)


def test_movement_with_only_logits_to_match_does_not_begin_by_chance():
    dense = MLP.make()
    masks = movement.prune(dense, 0.1, data_for(MLP), quick()).masks
    dropped, whole = (
        torch.cat([dense.get_parameter(name)[~mask | every] for name, mask in masks.items()]) for every in (False, True)
    )
    assert dropped.abs().mean() < 0.25 * whole.abs().mean()


@pytest.mark.parametrize(
    ("recipe", "keys", "changes", "words"),
    [
        ("lottery:2", {}, {}, r'initial_weights.*"scratch".*"learning-rate"'),
        ("lottery:2", {}, {"initial": MLP.make()}, "holds the trained weights"),
        ("lottery:2", {"rewind": "scratch", "rewind_step": 10}, {}, "rewind_step = 10"),
        ("movement:0.5", {"retrain_samples": 64}, {}, "retrain_samples to 320"),
        ("unstructured:0.5", {"distill": False}, {"labels": None}, "needs labels"),
        ("unstructured:0.5", {"distill": False, "retrain_rate": 1e6}, {}, "diverged.*retrain_rate"),
    ],
)
def test_what_a_method_lacks_is_named(recipe, keys, changes, words):
    with pytest.raises(BadInput, match=words):
        stages.prune(MLP.make(), Recipe.parse(recipe), replace(data_for(MLP), **changes), quick(**keys))


@pytest.mark.parametrize("name", ["mlp", "transformer", "tabl"])
def test_new_random_weights_share_nothing_with_the_trained_ones(name):
    trained = zoo.FAMILIES[name].make()
    first, again, other = (lottery.reinitialised(trained, seed) for seed in (5, 5, 6))
    assert same(first, again)
    assert not same(first, other)
    for fresh, learned in zip(first.parameters(), trained.parameters(), strict=True):
        assert learned.unique().numel() == 1 or (fresh == learned).float().mean() < 0.05


def test_a_random_mask_keeps_each_layers_count():
    masks = unstructured.prune(MLP.make(), 0.6, data_for(MLP), quick()).masks
    for name, mask in lottery.shuffled(masks, 0).items():
        assert mask.sum() == masks[name].sum()
        assert not torch.equal(mask, masks[name])


def test_the_scores_gradient_is_straight_through():
    layer, inputs, mask = nn.Linear(4, 3, bias=False), torch.randn(5, 4), torch.arange(12).view(3, 4) % 2 == 0
    scored = movement.Scored(layer, {"weight": mask})
    outputs = scored(inputs)
    outputs.square().sum().backward()
    torch.testing.assert_close(outputs, inputs @ (layer.weight * mask).T)
    upstream = 2 * outputs.T @ inputs
    torch.testing.assert_close(scored.scores[0].grad, upstream * layer.weight)
    torch.testing.assert_close(layer.weight.grad, upstream * mask)


def test_movement_keeps_the_small_weights_that_new_data_needs_and_magnitude_does_not():
    stale = nn.Sequential(nn.Linear(16, 3))
    with torch.no_grad():
        stale[0].weight.copy_(0.3 * torch.randn(3, 16, generator=torch.Generator().manual_seed(0)).sign())
        stale[0].weight[:, 0] = torch.tensor([-0.01, 0, 0.01])
    settings = quick(distill=False, retrain_samples=3200, retrain_rate=0.01)
    moved, largest = (
        m.prune(stale, 0.875, data_for(MLP), settings).masks["0.weight"] for m in (movement, unstructured)
    )
    assert moved.sum() == largest.sum() == 6
    assert moved[[0, 2], 0].all()
    assert not largest[:, 0].any()


@pytest.mark.parametrize("distill", [True, False])
@pytest.mark.parametrize("recipe", ["unstructured:0.36", "lottery:2", "movement:0.36"])
def test_each_method_composes_with_int8_with_or_without_distillation(recipe, distill):
    data = replace(data_for(MLP), labels=None) if distill else data_for(MLP)
    settings = quick(distill=distill, rewind="learning-rate", samples=64, distillation_rate=0.01, effort=0.01)
    compressed = stages.compress(MLP.make(), Recipe.parse(recipe), data, settings)
    assert sparsity(compressed.masks) == pytest.approx(0.36, abs=1e-3)
    assert {layer.pattern for layer in compressed.layers} == {"unstructured"}
    stored = {
        name.rpartition(".")[0]: w
        for name, w in compressed.model.state_dict().items()
        if w.dtype == torch.int8 and w.dim() == 2
    }
    assert stored
    assert not any(weight[~compressed.masks[f"{name}.weight"]].any() for name, weight in stored.items())
    assert not any(compressed.float_model.get_parameter(name)[~mask].any() for name, mask in compressed.masks.items())


@pytest.mark.parametrize("name", ["deeplob", "lstm_score", "gru", "transformer", "tabl"])
@pytest.mark.parametrize("recipe", ["lottery:1", "movement:0.2"])
def test_the_methods_train_every_family(name, recipe):
    family = zoo.FAMILIES[name]
    settings = quick(rewind="scratch", batch_size=4, retrain_samples=40)
    compressed = stages.prune(family.make(), Recipe.parse(recipe), data_for(family, 60), settings)
    assert sparsity(compressed.masks) == pytest.approx(0.2, abs=0.005)
    model = copy.deepcopy(compressed.model)
    assert not any(model.get_parameter(weight)[~mask].any() for weight, mask in compressed.masks.items())
    assert model(torch.from_numpy(family.inputs(3))).isfinite().all()
