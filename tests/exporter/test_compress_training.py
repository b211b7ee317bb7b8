import copy

import numpy as np
import pytest
import torch
import zoo
from calibration import relative_error, training_data
from scipy.special import log_softmax, rel_entr, softmax

from sparsegate.exporter.compress import losses, stages
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.soap import Soap
from sparsegate.exporter.compress.teacher import TeacherCache
from sparsegate.exporter.compress.training import Diverged, Plan, adam, train
from sparsegate.parity.errors import BadInput

MLP = zoo.FAMILIES["mlp"]


def labelled(dense):
    return training_data(MLP, labels=lambda x: dense(torch.from_numpy(x)).argmax(dim=1).double().numpy())


@pytest.mark.parametrize("optimizer", [adam, Soap])
def test_masks_hold_at_every_step_and_batch_norm_stays_put(optimizer):
    dense, model, data = MLP.make(), MLP.make(seed=1), training_data(MLP)
    buffers, mask = copy.deepcopy(dict(model.named_buffers())), torch.rand(32, 32) > 0.5
    leaks = []

    def on_step(step):
        assert not any(module.training for module in model.modules())
        leaks.append(float(model[4].weight.detach()[~mask].abs().sum()))

    loss = losses.distillation(dense, data.spread(8), CompressSettings())
    history = train(model, data, loss, Plan(40 * 64, 64, 0.01, optimizer=optimizer), {"4.weight": mask}, on_step)
    assert leaks == [0] * 40
    assert history[-1].loss < history[0].loss / 2
    assert history[-1].samples == 40 * 64
    torch.testing.assert_close(dict(model.named_buffers()), buffers, rtol=0, atol=0)


def test_the_recorded_gradient_norm_is_that_of_the_kept_weights():
    model, mask = torch.nn.Linear(4, 1, bias=False), torch.tensor([[True, False, True, False]])
    slopes = torch.tensor([3.0, 100, 4, 100])
    history = train(model, training_data(MLP), lambda m, _: (m.weight * slopes).sum(), Plan(8, 8), {"weight": mask})
    assert history[0].gradient_norm == pytest.approx(5)


@pytest.mark.parametrize(("bad", "symptom"), [(float("nan"), "not finite"), (1e4, "the loss rose")])
def test_divergence_stops_training_at_once(bad, symptom):
    model, values = torch.nn.Linear(1, 1), iter([1.0] * 5 + [bad] * 45)
    with pytest.raises(Diverged, match=f"after 1,536 samples.*{symptom}") as stop:
        train(model, training_data(MLP), lambda m, _: 0 * m.bias.sum() + next(values), Plan(50 * 256, 256))
    assert len(stop.value.history) >= 5


def test_the_classic_loss_matches_its_formula():
    ours, theirs = np.random.default_rng(0).standard_normal((2, 6, 3))
    labels = np.array([0, 2, np.nan, 1, 1, np.nan])
    known = np.flatnonzero(~np.isnan(labels))
    entropy = -log_softmax(ours, axis=1)[known, labels[known].astype(int)].mean()
    divergence = rel_entr(softmax(theirs / 3, axis=1), softmax(ours / 3, axis=1)).sum(axis=1).mean()
    found = losses.classic_loss(torch.tensor(ours), torch.tensor(theirs), torch.tensor(labels), 0.7, 3)
    assert float(found) == pytest.approx(0.3 * entropy + 0.7 * 9 * divergence)


@pytest.mark.parametrize("loss", ["logits", "classic"])
def test_recovery_brings_a_damaged_model_back(loss):
    dense, new = MLP.make(), training_data(MLP, seed=1).spread(512)
    data = labelled(dense)
    settings = CompressSettings(two_four="magnitude", min_share=1, samples=30_000, loss=loss, alpha=1)
    before = stages.prune(dense, Recipe.parse("2:4"), data, settings)
    after = stages.recover(before, dense, data, settings)
    assert relative_error(after.model, dense, new) < relative_error(before.model, dense, new)
    assert after.history[-1].loss < after.history[0].loss / 3
    assert all(not after.model.get_parameter(name)[~mask].any() for name, mask in before.masks.items())


def test_recovery_never_makes_a_model_worse():
    dense, data = MLP.make(), training_data(MLP)
    settings = CompressSettings(samples=2048, distillation_rate=0.1)
    before = stages.prune(dense, Recipe.parse("2:4"), data, settings)
    after = stages.recover(before, dense, data, settings)
    assert after.history
    torch.testing.assert_close(after.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)


def test_recovery_goes_on_from_where_it_stopped():
    dense, data = MLP.make(), training_data(MLP)
    settings = CompressSettings(samples=8192, distillation_rate=0.02)
    half = stages.recover(
        stages.prune(dense, Recipe.parse("structured:0.5"), data, settings), dense, data, settings, share=0.5
    )
    whole = stages.recover(half, dense, data, settings, share=0.5)
    assert (half.history[-1].samples, whole.history[-1].samples) == (4096, 8192)


def test_the_classic_loss_needs_labels():
    with pytest.raises(BadInput, match="needs labels"):
        stages.compress(MLP.make(), Recipe.parse("2:4"), training_data(MLP), CompressSettings(loss="classic"))


def test_held_back_rows_are_apart_from_the_training_rows():
    data = training_data(MLP)
    rest, held = (set(part.samples.rows) for part in data.hold_back())
    assert not rest & held
    assert rest | held == set(data.samples.rows)
    assert len(held) == pytest.approx(0.1 * len(data.samples), abs=10)


@pytest.mark.parametrize("room", [0, 1, 3])
def test_repeated_batches_keep_their_own_targets_and_the_range_of_the_features(monkeypatch, room):
    monkeypatch.setattr("sparsegate.exporter.compress.teacher.KEPT_FLOATS", room * 64 * 3)
    dense, data = MLP.make(), training_data(MLP, transform=np.abs)
    cache, random = TeacherCache(Augmenter(data), dense, batches=3, seed=0), np.random.default_rng(0)
    for _ in range(7):
        batch = cache.draw(64, random)
        torch.testing.assert_close(batch.targets, dense(batch.inputs))
        assert batch.inputs.min() >= 0


@pytest.mark.parametrize("transposed", [False, True])
def test_a_wide_layer_is_fitted_although_a_few_directions_dwarf_the_rest(monkeypatch, transposed):
    monkeypatch.setattr("sparsegate.exporter.compress.soap.WIDEST", 8)
    monkeypatch.setattr("sparsegate.exporter.compress.soap.LEADING", 6)
    torch.manual_seed(0)
    mixing, truth = 30 * torch.randn(3, 96), torch.randn(96, 24)
    start = truth + 0.1 * torch.randn(96, 24)

    def distance_after(optimizer):
        model = torch.nn.ParameterList([(start.T if transposed else start).contiguous().clone()])

        def loss(model, _):
            x = torch.randn(256, 96) + torch.randn(256, 3) @ mixing
            return (x @ ((model[0].T if transposed else model[0]) - truth)).square().mean()

        train(model, training_data(MLP), loss, Plan(150, 1, 0.02, optimizer=optimizer))
        return float(((model[0].T if transposed else model[0]).detach() - truth).norm())

    assert distance_after(Soap) < distance_after(adam) / 2


def test_a_narrowed_model_gains_from_a_short_recovery():
    dense, data, new = MLP.make(), training_data(MLP), training_data(MLP, seed=1).spread(512)
    settings = CompressSettings(samples=40_000)
    before = stages.prune(dense, Recipe.parse("structured:0.25"), data, settings)
    after = stages.recover(before, dense, data, settings)
    assert relative_error(after.model, dense, new) < 0.95 * relative_error(before.model, dense, new)
