"""Compression on a real GPU: `make test-gpu`."""

import pytest
import torch
from calibration import relative_error, training_data
from zoo import FAMILIES

from sparsegate.exporter.compress import device, stages
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(on the CPU|contiguous chunk)")]

SETTINGS = CompressSettings(samples=8192, retrain_samples=4096, rewind="learning-rate")
CASES = [(name, "2:4") for name in ("mlp", "deeplob", "gru", "transformer", "tabl")]
CASES += [("lstm", "structured:0.5"), ("mlp", "lottery:2"), ("lstm", "movement:0.5"), ("conv1d", "unstructured:0.5")]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_a_gpu_compresses_as_well_as_the_cpu_and_the_same_each_time(monkeypatch, name, recipe):
    assert device.accelerator() == "cuda"
    monkeypatch.setattr("sparsegate.exporter.compress.soap.WIDEST", 24)  # so that these small models have both kinds
    monkeypatch.setattr("sparsegate.exporter.compress.soap.LEADING", 8)
    dense, data, new = FAMILIES[name].make(), training_data(FAMILIES[name]), training_data(FAMILIES[name], seed=1)
    first, again = (stages.compress(dense, Recipe.parse(recipe), data, SETTINGS) for _ in range(2))
    torch.testing.assert_close(first.model.state_dict(), again.model.state_dict(), rtol=0, atol=0)
    assert all(not first.float_model.get_parameter(weight)[~mask].any() for weight, mask in first.masks.items())
    assert all(tensor.is_cpu for tensor in (*first.masks.values(), *first.model.state_dict().values()))
    assert not torch.backends.cuda.matmul.allow_tf32

    monkeypatch.setattr(device, "accelerator", lambda: "cpu")
    on_cpu = stages.compress(dense, Recipe.parse(recipe), data, SETTINGS)
    gpu_error, cpu_error = (relative_error(result.model, dense, new.spread(512)) for result in (first, on_cpu))
    assert gpu_error < 1.5 * cpu_error
