"""Chains for the GPU back ends' tests, and one way to compare their answers with the NumPy reference."""

import numpy as np
import onnx_chains
from onnx_windows import WindowModel

from sparsegate.engines import reference
from sparsegate.engines.graph import Graph
from sparsegate.engines.lowering import lower

REFERENCE_WORKLOAD = {"widths": [100, 2048, 2048, 2048, 3], "int8": [0, 1, 1, 0], "two_four": [0, 1, 1, 0]}


def chain(folder, widths, **settings):
    return lower(onnx_chains.write_chain(folder / "model.onnx", widths, equalized=True, **settings)).chain()


def write_residual(path, style, inputs=10, width=20, hidden=28, blocks=2, int8=True):
    """A stem, blocks of two 2:4 layers, and a head. `style` says where LayerNorm goes: "pre", "post" or "none"."""
    random, writer = np.random.default_rng(0), onnx_chains.Writer()

    def linear(x, inputs, outputs, compressed):
        weight = random.standard_normal((outputs, inputs)) / np.sqrt(inputs)
        if compressed:
            weight *= np.resize([1, 0, 0, 1], inputs)
        if compressed and int8:
            x = writer.quantized(writer.node("Mul", x, random.uniform(0.5, 1.5, inputs)), 1 / 24)
            weight = writer.quantized_weight(weight)
        return writer.node("Add", writer.node("Gemm", x, weight, transB=1), random.normal(0, 0.3, outputs))

    def norm(x):
        return writer.node("LayerNormalization", x, random.uniform(0.5, 1.5, width), random.normal(0, 0.3, width))

    x = linear("features", inputs, width, False)
    for _ in range(blocks):
        inner = writer.activate(linear(norm(x) if style == "pre" else x, width, hidden, True), "relu")
        x = writer.node("Add", x, linear(inner, hidden, width, True))
        x = norm(x) if style == "post" else writer.activate(x, "tanh") if style == "none" else x
    writer.activate(linear(x, width, 3, False), "softmax")
    return writer.save(path, [inputs], 3)


def write_window_model(path):
    """A float convolution, a 2:4 INT8 one, a GRU and a head."""

    class Sparse(WindowModel):
        def quantized_weight(self, weight):
            return super().quantized_weight(weight * np.resize([1, 0, 0, 1], weight.shape[1])[:, None, None])

    model = Sparse(0, 4, 4)
    model.conv(8, kernel=(1, 1))
    model.conv(8, int8=True, kernel=(2, 1))
    model.recurrent("GRU", 5, "forward")
    return model.head(path, "last")


def features(rows, width, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def assert_matches(outputs, layers, x, rounding=2e-4):
    """Most rows agree to float rounding. In the others that rounding moved an activation by one INT8 step."""
    expected = reference.run(layers, x) if isinstance(layers, Graph) else reference.run_chain(layers, x)
    error = np.abs(outputs - expected).max(1) / np.abs(expected).max()
    assert np.median(error) <= rounding
    assert error.max() <= 0.02
