"""Pieces of a chain of linear layers, in the form that GPU kernels take them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.engine import Floats
from sparsegate.engines.graph import Linear


def sum_scale(layer: Linear) -> Floats:
    """What turns each row's sum of products into a real value."""
    if layer.weight_scale is None or layer.input_scale is None:
        return np.ones(len(layer.weight), np.float32)
    return np.float32(layer.input_scale) * layer.weight_scale


def input_multiplier(layer: Linear) -> Floats:
    """What turns each input into INT8 steps. The division by the scale is folded in, at a cost of one rounding."""
    equalizer = np.ones(layer.weight.shape[1]) if layer.input_multiplier is None else layer.input_multiplier
    return (equalizer.astype(np.float64) / (layer.input_scale or 1.0)).astype(np.float32)


def padded(array: NDArray[Any], *shape: int) -> NDArray[Any]:
    return np.pad(array, [(0, size - held) for size, held in zip(shape, array.shape, strict=True)])


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())
