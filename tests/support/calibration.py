"""Calibration rows for a model of the zoo: correlated features that move slowly, as a book's do."""

import numpy as np
import torch

from sparsegate.exporter.compress.data import TrainingData
from sparsegate.parity.data.market import Market, Samples


def training_data(family, rows=1500, seed=0, labels=None, transform=lambda features: features):
    random, width = np.random.default_rng(seed), family.features
    noise = random.standard_normal((rows + 3, width))
    mixing = np.random.default_rng(0).standard_normal((width, width)) * 0.75 ** np.arange(width)[:, None]
    features = sum(noise[lag : lag + rows] for lag in range(4)) @ mixing
    features = transform(features / np.linalg.norm(2 * mixing, axis=0)).astype(np.float32)
    zeros, names = np.zeros(rows, np.int32), tuple(map(str, range(width)))
    market = Market("test", np.arange(rows), np.ones(rows), np.ones(rows) + 0.01, features, names, zeros, zeros)
    samples = Samples(market, np.arange(family.window, rows), family.window, family.input_shape, family.features_first)
    return TrainingData(samples, None if labels is None else labels(samples[:]))


@torch.no_grad()
def relative_error(model, dense, inputs):
    """The mean distance from the dense outputs, over their mean distance from their own mean."""
    expected = dense(inputs.clone())
    return float(
        (model(inputs.clone()) - expected).norm(dim=1).sum() / (expected - expected.mean(dim=0)).norm(dim=1).sum()
    )
