"""Arrange a chain's weights as a plan's kernel loads them: one array of 32-bit words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.cuda.chain import input_multiplier, padded, sum_scale
from sparsegate.engines.gpu.resident.plan import GROUP, KernelPlan, Stage
from sparsegate.engines.gpu.resident.program import Program, split
from sparsegate.engines.graph import Linear

Words = NDArray[np.int32]

# Where each of a group's 16 two-bit positions goes in its word. Masking the word with 0x33333333 leaves the `prmt`
# selectors of the first two weight words, and shifting it by two before the mask leaves those of the other two.
POSITION_SHIFTS = (np.array([0, 16, 2, 18])[:, None] + 4 * np.arange(4)).ravel()


def arrange(program: Program, plan: KernelPlan) -> Words:
    layers, between, _ = split(program)
    multipliers = [*map(input_multiplier, layers), np.ones(0, np.float32)]
    parts = [_words(padded(multipliers[0], plan.inbox.size))]
    for layer, stage, multiplier in zip(layers, plan.spread + plan.local, multipliers[1:], strict=True):
        rows = stage.blocks * stage.rows
        tiles = [
            tile.reshape(stage.blocks, stage.rows, stage.chunks, stage.span).swapaxes(1, 2)
            for tile in _tiles(layer, stage)
        ]
        vectors = [_words(padded(vector, rows)) for vector in (sum_scale(layer), layer.bias, multiplier)]
        parts.append(np.hstack([part.reshape(stage.blocks, -1) for part in tiles + vectors]).ravel())
    unused = (np.zeros(0, np.float32),) * 2
    for steps, work, multiplier in zip(between, plan.between, multipliers, strict=True):
        terms = [multiplier, *(vector for step in steps for vector in step.vectors or unused)] if steps else []
        parts += [_words(padded(term.astype(np.float32), work.size)) for term in terms]
    return np.concatenate(parts)


def _tiles(layer: Linear, stage: Stage) -> list[Words]:
    rows, columns = stage.blocks * stage.rows, stage.chunks * stage.span
    if stage.tiles == 1:
        return [_words(padded(layer.weight, rows, columns * 4 // layer.weight.itemsize))]
    fours = padded(layer.weight, rows, columns * GROUP).reshape(rows, -1, 4)
    positions = np.argsort(fours == 0, axis=2, kind="stable")[:, :, :2]
    kept = _words(np.take_along_axis(fours, positions, axis=2).reshape(rows, -1)).reshape(rows, columns, 4)
    selectors = (positions.reshape(rows, columns, -1) << POSITION_SHIFTS).sum(axis=2).astype(np.uint32)
    return [*np.moveaxis(kept, 2, 0), _words(selectors)]


def _words(array: NDArray[Any]) -> Words:
    return np.ascontiguousarray(array).view(np.int32)
