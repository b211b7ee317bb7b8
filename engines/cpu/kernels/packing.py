"""Lay weights out in the order in which each kernel reads them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels.float_tiles import HEAD_LANES
from sparsegate.engines.cpu.kernels.int8_runs import CHUNK
from sparsegate.engines.cpu.kernels.live_columns import STRIP_VECTORS, column_bytes

Array = NDArray[Any]


def padded(array: Array, *multiples: int) -> Array:
    """With zeros, to a multiple along each axis."""
    return np.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def without_subnormals(weight: Array) -> Array:
    """They are slow."""
    return np.where(abs(weight) < np.finfo(np.float32).tiny, np.float32(0), weight)


def float_panels(weight: Array, isa: Isa) -> Array:
    return _panels(padded(weight, isa.panel, 1), isa)


def float_rows(weight: Array) -> Array:
    return padded(weight, 1, HEAD_LANES)


def dense_panels(weight: Array, isa: Isa) -> Array:
    return _panels(np.ascontiguousarray(padded(weight, isa.panel, CHUNK)).view(np.int32), isa)


def two_four_panels(weight: Array, isa: Isa, magnitudes: bool) -> Array:
    """For each output and chunk: eight kept weights, then four bytes that hold their places among eight inputs.

    With `magnitudes`, each group of four inputs is followed by its complements, which the negative weights pick.
    """
    weight = np.ascontiguousarray(padded(weight, isa.panel, CHUNK))
    groups = weight.view("<u4")
    # A multiplication gathers the four flags of a group into its top byte.
    pattern = ((weight != 0).view("<u4") * np.uint32(0x01020408) >> 24).astype(np.uint8)
    kept = np.array([sorted(range(4), key=lambda place: not mask >> place & 1)[:2] for mask in range(16)], np.uint8)
    places = [kept[:, slot].take(pattern) for slot in range(2)]
    values = np.stack([(groups >> 8 * place).astype(np.uint8) for place in places], -1).reshape(len(weight), -1, 8)
    steps = np.stack(places, -1).reshape(len(weight), -1, 8).view("<u4")
    if magnitudes:
        steps |= values.view("<u4") >> 5 & 0x04040404
        values = abs(values.view(np.int8))
    second_group = 0x08080000 if magnitudes else 0x44440000
    words = np.concatenate([values.view("<u4"), steps[..., :1] | steps[..., 1:] << 4 | second_group], -1)
    return _panels(words.reshape(len(weight), -1), isa)


def columns(weight: Array, isa: Isa) -> Array:
    """Input by input."""
    strip = STRIP_VECTORS * isa.lanes
    weight = padded(weight, strip, 1)
    if weight.dtype == np.int8:
        # Interleaving works within each 16 bytes. Store the outputs so that their sums come out in order.
        weight = weight.reshape(-1, 4, isa.lanes // 4, 4, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    stored = np.zeros(
        (weight.shape[1], column_bytes(isa, len(weight), weight.itemsize) // weight.itemsize), weight.dtype
    )
    for first in range(0, len(weight), strip):  # a transpose in strips stays in cache
        stored[:, first : first + strip] = weight[first : first + strip].T
    return stored


def _panels(words: Array, isa: Isa) -> Array:
    """(output, word) to (panel, word, output)."""
    return words.reshape(-1, isa.panel, words.shape[1]).swapaxes(1, 2)
