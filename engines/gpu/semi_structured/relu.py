"""Leave a ReLU to the quantizer after it, since torch does not offer cuSPARSELt's own and a pass for it is slow."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparsegate.engines.cuda.chain import input_multiplier, sum_scale
from sparsegate.engines.graph import Activation, Linear


def fold_relu(chain: Sequence[Linear]) -> list[Linear]:
    """The chain with no ReLU between a 2:4 INT8 layer and the next INT8 one.

    After a ReLU a quantizer uses only the steps from 0 to 127. With that same range spread from -128 to 127, its
    saturation is the ReLU, and the two layers' biases take up the offset. The steps are half as wide, so the outputs
    differ from the ONNX file's by its rounding.
    """
    layers = list(chain)
    for index in range(len(layers) - 1):
        first, second = layers[index : index + 2]
        if not (first.is_int8 and first.is_two_four and first.activation.kind == "relu"):
            continue
        if second.input_scale is None or (input_multiplier(second) <= 0).any():
            continue
        second = replace(second, input_scale=second.input_scale * 127 / 255)
        lowered = first.bias - 128 / input_multiplier(second).astype(np.float64)
        raised = second.bias + 128 * second.weight.sum(1, dtype=np.float64) * sum_scale(second)
        layers[index] = replace(first, bias=lowered.astype(np.float32), activation=Activation())
        layers[index + 1] = replace(second, bias=raised.astype(np.float32))
    return layers
