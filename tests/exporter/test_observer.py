import gc
import pickle
import weakref

import pytest
import torch
import zoo
from calibration import relative_error, training_data
from spellings import Forward
from torch import nn

from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.layers import survey
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.models.observer import observe
from sparsegate.exporter.models.stored import load_compressed, save_compressed


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True, "bias": False}])
def test_unrolling_computes_what_torch_does(cell, options, gradients):
    def everything(self, x):
        steps, state = self.rnn(x)
        parts = [steps, *(state if isinstance(state, tuple) else [state])]
        return torch.cat([part.reshape(len(x), -1) for part in parts], dim=1)

    model, x = Forward(everything, rnn=cell(5, 6, **options)), torch.randn(3, 3, 5)
    with torch.set_grad_enabled(gradients):
        seen = observe(model, x)
    torch.testing.assert_close(seen.outputs, model(x))
    assert {product.weight for product in seen.products} == {n for n, p in model.named_parameters() if p.dim() == 2}
    assert not seen.other_uses


@pytest.mark.parametrize("name", ["deeplob", "conv1d", "tabl", "gru"])
def test_input_rows_times_the_matrix_give_each_product(name):
    family = zoo.FAMILIES[name]
    model, x = family.make(), torch.from_numpy(family.inputs(3))
    layers = {layer.weight: layer for layer in survey(model, x)}
    for product in observe(model, x).products:
        layer, weight = layers[product.weight], model.get_parameter(product.weight)
        bias = model.get_parameter(product.bias) if product.bias else 0
        expected = layer.input_rows(product) @ layer.to_matrix(weight).T + bias
        torch.testing.assert_close(product.rows(product.result), expected, atol=1e-5, rtol=1e-4)
        assert torch.equal(layer.from_matrix(layer.to_matrix(weight)), weight)


def test_a_pass_can_keep_one_weight_and_stop_there():
    model = Forward(lambda self, x: self.b(self.a(x).relu_()) / 0 + self.missing, a=nn.Linear(4, 5), b=nn.Linear(5, 2))
    x = torch.randn(3, 4)
    seen = observe(model, x, ["b.weight"], stop_after=1)
    assert [product.weight for product in seen.products] == ["b.weight"]
    torch.testing.assert_close(seen.inputs_of("b.weight"), model.a(x).relu())


class Restless(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.layer, self.fails = nn.Linear(4, 4), fails
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.layer.weight.data *= 2
        self.last = self.layer(x.mul_(2))
        return self.layer(x[:, :3]) if self.fails else self.last


@pytest.mark.parametrize("inspect", [observe, survey])
def test_inspection_changes_nothing_whatever_the_forward_does(inspect):
    model, broken, x = Restless(fails=False), Restless(fails=True), torch.randn(3, 4)

    def state():
        tensors = [x, *model.state_dict().values(), *broken.state_dict().values()]
        layers = [*model.modules(), *broken.modules()]
        hooks = [len(layer._forward_hooks) + len(layer._forward_pre_hooks) for layer in layers]
        return pickle.dumps(([tensor.tolist() for tensor in tensors], [list(vars(layer)) for layer in layers], hooks))

    before = state()
    inspect(model, x)
    with pytest.raises(RuntimeError):
        inspect(broken, x)
    assert state() == before


class NamedTwice(nn.Module):
    """As in the usual TCN block. The head runs under its first name, and the others under their second."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 32)
        self.net = nn.Sequential(self.first, self.norm, nn.ReLU(), self.second, nn.ReLU())
        self.head = self.alias = nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.net(x))


@pytest.mark.parametrize("recipe", ["int8", "2:4", "structured:0.25", "movement:0.2"])
def test_a_layer_under_two_names_is_one_layer(recipe, tmp_path):
    family = zoo.Family(NamedTwice, (16,), 1, 16)
    dense, data = family.make(), training_data(family, rows=600)
    settings = CompressSettings(samples=1024, retrain_samples=2560, distillation_rate=0.002, effort=0.1, min_share=1)
    compressed = stages.compress(dense, Recipe.parse(recipe), data, settings)
    torch.testing.assert_close(dense.state_dict(), family.make().state_dict(), rtol=0, atol=0)
    assert [(layer.name, layer.precision) for layer in compressed.layers] == [
        (name, "int8") for name in ("first", "second", "head")
    ]
    inputs = data.spread(256)
    assert relative_error(compressed.float_model, dense, inputs) < 0.5
    assert relative_error(compressed.model, compressed.float_model, inputs) < 0.05
    save_compressed(compressed.float_model, compressed.masks, tmp_path / "model")
    assert torch.equal(load_compressed(tmp_path / "model", dense)[0](inputs), compressed.float_model(inputs))


@pytest.mark.parametrize("stop_after", [None, 1])
def test_a_pass_is_freed_without_the_garbage_collector(stop_after):
    gc.disable()
    try:
        seen = observe(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.ones(3, 4), stop_after=stop_after)
        source = weakref.ref(seen.products[0].source)
        del seen
        assert source() is None
    finally:
        gc.enable()
