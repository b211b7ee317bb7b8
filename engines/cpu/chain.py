"""The `cpu` engine for a chain of linear layers."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sparsegate.engines.cpu.activations import NON_NEGATIVE, OFTEN_ZERO
from sparsegate.engines.cpu.compiler import routine
from sparsegate.engines.cpu.driver import PLAN, emit_chain
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.layer import PackedLayer, check
from sparsegate.engines.cpu.memory import Arena, odd_lines
from sparsegate.engines.cpu.native import NativeEngine
from sparsegate.engines.cpu.sequence.stream import NativeStream, whole_windows
from sparsegate.engines.cpu.stored import read_chain, write_chain
from sparsegate.engines.engine import LayerRun, Options
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Linear

BLOCK_ROWS = 64  # rows that pass through all the layers together


class Chain(NativeEngine):
    def __init__(
        self, layers: Sequence[Linear], input_shape: tuple[int, ...], options: Options, isa: Isa | None = None
    ) -> None:
        _check(layers, input_shape)
        super().__init__(input_shape, len(layers[-1].weight), options, isa)
        self._arena = arena = Arena(huge=True)
        before = ["identity", *(layer.activation.kind for layer in layers)]
        self._layers = packed = [
            PackedLayer(
                layer,
                before[index] in NON_NEGATIVE,
                often_zero=before[index] in OFTEN_ZERO,
                spill=index < len(layers) - 1,
                isa=self.isa,
                arena=arena,
            )
            for index, layer in enumerate(layers)
        ]
        stride = odd_lines(4 * max(layer.outputs for layer in packed))
        slots = self._reserve_slots(2 * BLOCK_ROWS * stride + max(layer.scratch_bytes(BLOCK_ROWS) for layer in packed))
        addresses = arena.place(np.array([layer.address for layer in packed]))
        plan = addresses, len(packed), packed[0].inputs, self.outputs, BLOCK_ROWS, stride, *slots
        multiplications = sum(layer.weight.size for layer in layers)
        self._serve(routine("chain", emit_chain), arena.place(np.array([plan], PLAN)), multiplications)

    def layers(self) -> list[LayerRun]:
        return [layer.description for layer in self._layers]

    def path_sizes(self) -> tuple[int, ...]:
        return self._sizes_with(BLOCK_ROWS + 15)  # a whole block, and then a tile of every height

    def stream(self) -> NativeStream:
        if self.options.window == 1:
            return whole_windows(self, "a sample is one row, so no work is repeated")
        return whole_windows(self, "the first layer has other weights for each row of the window, so no result recurs")


def build(layers: Sequence[Linear], input_shape: tuple[int, ...], folder: Path, options: Options) -> None:
    _check(layers, input_shape)
    write_chain(layers, input_shape, folder)


def load(folder: Path, options: Options) -> Chain:
    return Chain(*read_chain(folder), options)


def _check(layers: Sequence[Linear], input_shape: tuple[int, ...]) -> None:
    width = math.prod(input_shape)
    for layer in layers:
        if layer.weight.shape[1] != width or not layer.weight.size:
            raise Unsupported(f"layer {layer.name} has weights {layer.weight.shape}, and is given {width} inputs")
        if layer is not layers[-1] and layer.activation.kind.endswith("softmax"):
            raise Unsupported(f"layer {layer.name} has a {layer.activation.kind}, which only the last layer may")
        check(layer)
        width = len(layer.weight)
