from dataclasses import replace

import numpy as np
import pytest
import torch
import zoo
from calibration import relative_error, training_data
from torch import nn

from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.augmentation import Augmenter
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.parity.data.market import Samples

MLP = zoo.FAMILIES["mlp"]
ROWS = 30_000
RARE = slice(2_430, 2_580)  # early, half a percent of the rows, and within the first 1% that is held back


def with_regime(kind, window=1):
    market = training_data(MLP, ROWS).samples.market
    if kind == "far out":
        market.features[RARE] *= 6
    elif kind == "one feature":
        market.features[RARE, 3] += 12
    else:
        symbol = np.digitize(np.arange(ROWS), [RARE.start, RARE.stop]).astype(np.int32)
        market = replace(market, symbol=symbol, segment=symbol, symbols=("A", "THIN", "Z"))
    shape = (window, MLP.features) if window > 1 else MLP.input_shape
    return TrainingData(Samples(market, np.arange(window - 1, ROWS), window, shape))


def in_regime(rows):
    return (rows >= RARE.start) & (rows < RARE.stop)


def int8(dense, data):
    return stages.compress(dense, Recipe.parse("int8"), data, CompressSettings(min_share=1)).model


@pytest.mark.parametrize("window", [1, 20])
@pytest.mark.parametrize("kind", ["far out", "one feature", "thin symbol"])
def test_a_rare_regime_is_drawn_often_and_is_on_both_sides_of_the_hold_back(kind, window):
    data = with_regime(kind, window)
    rest, held = data.hold_back()
    assert in_regime(rest.samples.rows).sum() >= 120
    assert in_regime(held.samples.rows).sum() >= 5
    for recent in (True, False):
        drawn = rest.samples.rows[rest.regimes.mixed(20_000, np.random.default_rng(0), recent)]
        assert 0.008 < in_regime(drawn).mean() < 0.2


@pytest.mark.parametrize("kind", ["far out", "one feature"])
def test_int8_clips_no_row_of_a_rare_regime(kind):
    dense, data = MLP.make(), with_regime(kind)
    assert relative_error(int8(dense, data), dense, torch.from_numpy(data.samples[RARE])) < 0.05


@pytest.mark.parametrize(("rows", "spoiled", "size"), [(500, 1, 1e3), (ROWS, 1, 3e38), (ROWS, 1, 20), (ROWS, 100, 1e3)])
def test_a_corrupt_tick_leaves_the_other_rows_as_exact(rows, spoiled, size):
    dense, clean, corrupt = MLP.make(), training_data(MLP, rows), training_data(MLP, rows)
    corrupt.samples.market.features[-spoiled:, 2:8] = size  # a rolling feature spreads one tick over many rows
    new = training_data(MLP, seed=1).spread(1024)
    assert relative_error(int8(dense, corrupt), dense, new) < 1.2 * relative_error(int8(dense, clean), dense, new)


def test_no_window_with_a_corrupt_tick_is_drawn():
    data = with_regime("far out", window=20)
    data.samples.market.features[-100, 0] = -1e3
    assert set(data.samples.rows) - set(data.samples.rows[data.regimes.kept]) == set(range(ROWS - 100, ROWS - 80))
    random = np.random.default_rng(0)
    for inputs in (data.draw(4000, random).inputs, Augmenter(data).varied(4000, random), data.spread(4000)):
        assert inputs.abs().max() < 50


@pytest.mark.parametrize("window", [1, 50])
def test_heavy_tails_are_not_taken_for_corrupt_ticks(window):
    data = with_regime("thin symbol", window)
    data.samples.market.features[:] = np.random.default_rng(0).standard_t(3, (ROWS, MLP.features))
    assert len(data.regimes.kept) > 0.99 * len(data.samples)


@pytest.mark.parametrize("rows", [2, 3, 20])
def test_a_few_constant_rows_can_be_drawn(rows):
    rest, _ = training_data(MLP, rows, transform=np.ones_like).hold_back()
    assert (Augmenter(rest).varied(500, np.random.default_rng(0)) == 1).all()


def test_rows_outside_the_samples_have_no_influence():
    first, second = (training_data(MLP).subset(np.arange(1000)) for _ in range(2))
    second.samples.market.features[1001:] += 7
    assert torch.equal(*(Augmenter(data).varied(256, np.random.default_rng(0)) for data in (first, second)))


@pytest.mark.parametrize("features_first", [False, True])
def test_samples_scaled_outwards_keep_each_feature_in_its_range(features_first):
    offsets = 100 * np.arange(MLP.features)
    market = training_data(MLP, transform=lambda features: features + offsets).samples.market
    data = TrainingData(Samples(market, np.arange(4, 1500), 5, (5 * MLP.features,), features_first))
    samples = Augmenter(data).outward(500, np.random.default_rng(0)).numpy()
    rows = samples.reshape(500, -1, 5).transpose(0, 2, 1) if features_first else samples.reshape(500, 5, -1)
    assert ((rows >= market.features.min(axis=0)) & (rows <= market.features.max(axis=0))).all()
    assert 1.3 < (rows - offsets).std() < 2


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(MLP.features, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU())
        self.head = nn.Linear(48, 2)

    def forward(self, x):
        return self.head(self.body(x)) * x.new_tensor([1e3, 1e-3])


def test_a_small_output_beside_a_large_one_is_kept_as_well():
    dense, data, new = TwoHeads().eval(), training_data(MLP), training_data(MLP, seed=1).spread(1024)
    settings = CompressSettings(samples=16_384, int8=False, keep_dense=["head"], min_share=1)
    model = stages.compress(dense, Recipe.parse("2:4"), data, settings).model
    with torch.no_grad():
        large, small = (model(new) - dense(new)).square().mean(dim=0).sqrt() / dense(new).std(dim=0)
    assert small < 2 * large


def test_the_classic_loss_keeps_the_level_of_the_logits():
    dense, data = MLP.make(), training_data(MLP, labels=lambda x: np.zeros(len(x)))
    settings = CompressSettings(samples=30_000, loss="classic", alpha=1, distillation_rate=0.01)
    pruned = stages.prune(dense, Recipe.parse("2:4"), data, settings)
    pruned.float_model[-1].bias.data += 0.2
    inputs = data.spread(512)
    with torch.no_grad():
        assert abs((stages.recover(pruned, dense, data, settings).model(inputs) - dense(inputs)).mean()) < 0.02
