"""Real exports of each model family, through both CPU targets, against torch."""

import numpy as np
import pytest
import torch
import zoo
from calibration import training_data
from onnx_windows import windows_of

from sparsegate.engines import cpu, cuda, onnx_runtime
from sparsegate.engines.engine import Options
from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.export.to_onnx import export_onnx

CACHING = ("deeplob", "conv1d", "lstm", "lstm_score", "gru", "gru_score", "tabl", "transformer")
CASES = [
    pytest.param(name, recipe, marks=() if (name, recipe) == ("deeplob", "2:4") else pytest.mark.slow)
    for name in zoo.FAMILIES
    for recipe in ("float", "2:4")
]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_engines_compute_what_torch_does(tmp_path, monkeypatch, name, recipe):
    monkeypatch.setattr(cuda, "gpu", lambda: None)
    family, path = zoo.FAMILIES[name], tmp_path / "model.onnx"
    model, data, int8_layers = family.make(), training_data(family, rows=400), 0
    if recipe != "float":
        settings = CompressSettings(samples=0, effort=0.05, int8_tolerance=1.0, prune_tolerance=10.0)
        compressed = stages.compress(model, Recipe.parse(recipe), data, settings)
        model, int8_layers = compressed.model, sum(layer.precision == "int8" for layer in compressed.layers)
    options, rows = Options(window=family.window, features_first=family.features_first), data.samples.market.features
    x = windows_of(rows, options, family.input_shape)
    export_onnx(model, x[:50], path)
    with torch.no_grad():
        expected = model(torch.from_numpy(x)).numpy()

    for backend in (onnx_runtime, cpu):
        (folder := tmp_path / backend.__name__).mkdir()
        backend.build(path, folder, options)
        engine = backend.load(path, folder, options)
        errors = np.abs(engine(x) - expected) / np.abs(expected).max()
        assert np.median(errors) < 1e-5
        assert errors.max() < (0.05 if int8_layers else 1e-5)  # float noise can round an activation the other way
        if backend is cpu or name.startswith("mlp"):
            assert sum(layer.precision == "int8" for layer in engine.layers()) == int8_layers

    stream = engine.stream()
    assert (stream.reason is None) == (name in CACHING)
    np.testing.assert_array_equal([stream.push(row) for row in rows][family.window - 1 :], engine(x))


class Winsorized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = torch.nn.Conv1d(5, 7, 2), torch.nn.Linear(7, 3)
        self.register_buffer("limit", torch.linspace(0.2, 1, 5))

    def forward(self, x):
        x = x.clamp(-self.limit, self.limit).transpose(1, 2)
        return self.head(torch.nn.functional.hardtanh(self.first(x), -0.3, 0.1).mean(2))


@pytest.mark.slow
def test_clamped_values_are_served_and_cached(tmp_path):
    model, path, options = Winsorized().eval(), tmp_path / "model.onnx", Options(window=6)
    rows = np.random.default_rng(0).standard_normal((90, 5), dtype=np.float32)
    x = windows_of(rows, options, (6, 5))
    export_onnx(model, x, path)
    cpu.build(path, tmp_path, options)
    engine = cpu.load(path, tmp_path, options)
    np.testing.assert_allclose(engine(x), model(torch.from_numpy(x)).detach(), atol=1e-6)
    stream = engine.stream()
    assert stream.reason is None
    np.testing.assert_array_equal([stream.push(row) for row in rows][5:], engine(x))
