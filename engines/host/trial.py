"""Build a small 2:4 INT8 model and run it. Its values are all whole numbers, so the right outputs are known exactly."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx.numpy_helper import from_array

from sparsegate.engines import targets
from sparsegate.engines.engine import Floats, Options
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.spec import EngineSpec

WIDTH, OUTPUTS, BATCH = 512, 16, 256  # a sparse kernel wins only at about 256 channels or more

# The hidden layer's result is quantized, because Ampere's sparse INT8 kernels write only INT8.
GRAPH = f"""
<ir_version: 10, opset_import: ["" : 20]>
trial (float[batch, {WIDTH}] features) => (float[batch, {OUTPUTS}] outputs) <float one = {{1}}, int8 zero = {{0}}> {{
    features_int8 = QuantizeLinear(features, one, zero)
    x = DequantizeLinear(features_int8, one, zero)
    hidden_weight = DequantizeLinear<axis = 0>(hidden_int8, hidden_scale)
    [hidden] sums = Gemm<transB = 1>(x, hidden_weight)
    active = Relu(sums)
    active_int8 = QuantizeLinear(active, one, zero)
    y = DequantizeLinear(active_int8, one, zero)
    head_weight = DequantizeLinear<axis = 0>(head_int8, head_scale)
    [head] outputs = Gemm<transB = 1>(y, head_weight)
}}
"""


def write_model(path: Path) -> tuple[Floats, Floats]:
    """Returns features, and the outputs that they must give."""
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(GRAPH)
    hidden, head = (rng.choice([-1, 1], (rows, WIDTH)) for rows in (WIDTH, OUTPUTS))
    hidden *= rng.permuted(np.tile([0, 0, 1, 1], (hidden.size // 4, 1)), axis=1).reshape(hidden.shape)
    for name, weight in (("hidden", hidden), ("head", head)):
        model.graph.initializer.append(from_array(weight.astype(np.int8), f"{name}_int8"))
        model.graph.initializer.append(from_array(np.ones(len(weight), np.float32), f"{name}_scale"))
    onnx.save(model, path)
    features = rng.integers(-2, 3, (BATCH, WIDTH))
    return features.astype(np.float32), (np.clip(features @ hidden.T, 0, 127) @ head.T).astype(np.float32)


def run(target: str) -> str:
    """Returns what ran, or raises HostLacks."""
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = Path(scratch) / "trial.onnx", Path(scratch) / target
        features, expected = write_model(model)
        spec = EngineSpec.of(model, Options(batch_sizes=(BATCH,)))
        folder.mkdir()
        try:
            targets.build(target, spec, folder)
        except Unsupported as error:
            raise HostLacks(f"a model that it should take was refused: {error}") from error
        with targets.load(target, spec, folder) as engine:
            error_size = max(np.abs(engine(features[:size]) - expected[:size]).max() for size in (1, BATCH))
            layers = engine.layers()
    if error_size >= 0.5:
        raise HostLacks(f"its outputs are wrong by up to {error_size:g}. Try another driver, or another {target}")
    sparse = ", ".join(layer.name for layer in layers if layer.sparse == "yes")
    return "right outputs, " + (f"with a sparse kernel for {sparse}" if sparse else "with no sign of a sparse kernel")
