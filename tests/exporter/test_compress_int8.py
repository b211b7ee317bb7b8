import numpy as np
import onnx
import pytest
import torch
import zoo
from calibration import relative_error, training_data
from torch import nn

from sparsegate.engines import reference
from sparsegate.engines.lowering import lower
from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.rounding import round_weights
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.export.pattern import check_two_four
from sparsegate.exporter.export.to_onnx import export_onnx

MLP = zoo.FAMILIES["mlp"]


def quantized(dense, data, **settings):
    return stages.compress(dense, Recipe.parse("int8"), data, CompressSettings(**settings))


@pytest.mark.parametrize("sparse", [False, True])
def test_rounding_with_feedback_beats_rounding_to_the_nearest(sparse):
    torch.manual_seed(0)
    inputs = torch.randn(2000, 8) @ torch.randn(8, 160) + 0.1 * torch.randn(2000, 160)
    matrix = torch.randn(30, 160) * (torch.rand(30, 160) > 0.5 * sparse)
    matrix[3] = 0
    integers, scale = round_weights(matrix, inputs.T @ inputs / 2000)
    assert torch.equal(integers, integers.round().clamp(-127, 127))
    assert not integers[matrix == 0].any()
    assert (scale > 0).all()
    ours, nearest = (
        (inputs @ (rounded * scale[:, None] - matrix).T).norm()
        for rounded in (integers, (matrix / scale[:, None]).round())
    )
    assert ours < 0.7 * nearest


def test_equalization_carries_features_of_very_different_sizes():
    sizes = np.logspace(-3, 3, 16, dtype=np.float32)
    dense, data = MLP.make(), training_data(MLP, transform=lambda features: features * sizes)
    dense[0].weight.data /= torch.from_numpy(sizes)
    compressed = quantized(dense, data, min_share=1)
    assert {layer.precision for layer in compressed.layers} == {"int8"}
    assert relative_error(compressed.model, dense, data.spread(512)) < 0.04


def test_a_layer_that_int8_would_ruin_stays_float():
    dense, data = MLP.make(), training_data(MLP, transform=lambda features: features + 500)
    dense[0].bias.data -= 500 * dense[0].weight.data.sum(dim=1)
    compressed = quantized(dense, data, int8_tolerance=0.1)
    assert [layer.precision for layer in compressed.layers] == ["fp32", "int8", "int8", "int8"]
    assert "int8_tolerance" in compressed.layers[0].note
    assert relative_error(compressed.model, dense, data.spread(512)) < 0.04


def test_quantizing_again_replaces_the_earlier_choice():
    dense, data = MLP.make(), training_data(MLP)
    again = stages.quantize(quantized(dense, data, min_share=1), dense, data, CompressSettings(keep_float=["4"]))
    assert again.layers[1].precision == "fp32"
    assert isinstance(again.model[4], nn.Linear)


def test_the_exported_graph_is_a_chain_that_computes_the_same(tmp_path):
    dense, data, path = MLP.make(), training_data(MLP), tmp_path / "model.onnx"
    settings = CompressSettings(samples=0, force_int8=["0", "4", "8"], keep_float=["12"])
    compressed = stages.compress(dense, Recipe.parse("2:4"), data, settings)
    inputs = data.spread(200)
    export_onnx(compressed.model, inputs.numpy(), path)
    check_two_four(path, compressed.layers)
    block = ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear", "Gemm", "Add", "Relu"]
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Mul", *block * 3, "Gemm"]
    graph = lower(path)
    assert [layer.is_two_four for layer in graph.chain()] == [layer.pattern == "2:4" for layer in compressed.layers]
    errors = np.abs(reference.run(graph, inputs.numpy()) - compressed.model(inputs).detach().numpy())
    assert np.quantile(errors, 0.9) < 1e-5
