"""Take each model family through each recipe to each target. The results are a table in docs/models.md."""

from pathlib import Path

import numpy as np
import torch

from sparsegate.engines.engine import Options
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.gpu.tensorrt import build_check
from sparsegate.engines.targets import backend
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.stages import compress
from sparsegate.exporter.export.pattern import check_two_four
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.parity.data.market import Market, Samples
from sparsegate.parity.errors import BadInput

RECIPES = ("int8", "2:4", "structured:0.5", "structured:0.5+2:4")
ROWS = 600
# Every eligible layer is compressed, whatever it costs in fidelity, so that each kind of graph reaches each target.
SETTINGS = CompressSettings(samples=512, force_sparse=("*",), force_int8=("*",))


def samples_for(family):
    features = np.random.default_rng(0).standard_normal((ROWS, family.features), dtype=np.float32)
    names, price, zeros = tuple(map(str, range(family.features))), np.ones(ROWS), np.zeros(ROWS, np.int32)
    market = Market("noise", np.arange(ROWS), price, price + 0.01, features, names, zeros, zeros)
    return Samples(market, np.arange(family.window - 1, ROWS), family.window, family.input_shape, family.features_first)


def cell(family, recipe, folder):
    """The targets that take the family under the recipe. An engine that gives other outputs than torch raises."""
    samples, path = samples_for(family), folder / "model.onnx"
    try:
        compressed = compress(family.make(), Recipe.parse(recipe), TrainingData(samples), SETTINGS)
    except BadInput as error:
        if "nothing" not in str(error):
            raise
        return "nothing to change"
    features = samples.spread(64)
    export_onnx(compressed.model, features, path)
    check_two_four(path, compressed.layers)
    assert any(layer.pattern == "2:4" for layer in compressed.layers) == ("2:4" in recipe)

    expected = compressed.model(torch.from_numpy(features)).detach().numpy()
    options, targets = Options((1, 16), family.window, family.features_first), []
    for target in ("cpu", "onnxruntime"):
        (folder / target).mkdir()
        try:
            backend(target).build(path, folder / target, options)
        except Unsupported:
            if target != "cpu":
                raise
            continue
        with backend(target).load(path, folder / target, options) as engine:
            for found in (engine(features), np.concatenate([engine(row[None]) for row in features])):
                # A few rows may differ by an INT8 rounding step.
                errors = np.abs(found - expected).max(axis=1) / expected.std(axis=0).max()
                assert np.median(errors) < 1e-3, (target, errors)
                assert errors.max() < 0.2, (target, errors)
        targets.append(target)
    build_check(path, options)
    return ", ".join([*targets, "TensorRT"])


def documented(name, recipe):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    (row,) = [line for line in page.splitlines() if line.startswith("| `") and f"`{name}`" in line.split(" | ")[0]]
    return row.strip("| ").split(" | ")[2 if recipe.startswith("structured") else 1]
