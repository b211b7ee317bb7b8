"""A chain of layers on padded torch tensors, with a choice of kernel for each INT8 layer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegate.engines.cuda.chain import input_multiplier, padded, power_of_two, round_up, sum_scale
from sparsegate.engines.gpu.semi_structured import kernels
from sparsegate.engines.gpu.semi_structured.relu import fold_relu
from sparsegate.engines.graph import Activation, Linear

ROWS = 64  # every batch is padded to a multiple
WIDTH = 128  # cuSPARSELt needs multiples of 32, and its tiles and ours are 128 wide
NARROWEST_TILE = 16  # that tensor cores take
HALF_MAX = 65504.0
# A float layer's tile height, depth and warps. All fit the shared memory of every card, and the first suits any batch.
TILINGS = ((ROWS, 32, 4), (ROWS, 64, 4), (128, 32, 8))
HEAD_OUTPUTS, HEAD_VALUES = 8, 8192  # the most that a block of the head's kernel writes for a row, and reads in all


@dataclass(frozen=True)
class Kernel:
    """How one layer runs. cuSPARSELt's kinds are named for what they write."""

    kind: str  # "float", "half", "head", "int8 head", "dense", "sparse int32", "sparse fp16" or "sparse int8"
    algorithm: tuple[int, int, int] = (0, 1, -1)  # cuSPARSELt's id, split-k and split-k mode
    tiling: tuple[int, int, int] = TILINGS[0]
    note: str = ""


@dataclass(frozen=True)
class Values:
    """A layer's input. With a `scale`, `tensor` holds bare sums, which the next kernel finishes as it reads them.

    INT8 values may still be owed a ReLU, which costs a pass of its own unless a head reads them.
    """

    tensor: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None
    activation: Activation = Activation()  # noqa: RUF009

    def arguments(self) -> tuple[Any, ...]:
        return self.tensor, self.scale, self.bias, self.tensor.shape[1], self.activation.kind, self.activation.alpha

    def activated(self) -> Tensor:
        """Of values with no `scale`. torch does not offer cuSPARSELt's own ReLU."""
        return self.tensor.clamp_min_(0) if self.activation.kind == "relu" else self.tensor


class DeviceLayer:
    def __init__(self, linear: Linear, following: Linear | None, device: str) -> None:
        def put(array: Any, *shape: int) -> Tensor:
            return torch.tensor(padded(array, *shape), device=device)

        self.linear, self.following = linear, following
        self.width, self.inputs = (round_up(size, WIDTH) for size in linear.weight.shape)
        self.written = self.width if following else len(linear.weight)  # the model's outputs are not padded
        self.weight = put(linear.weight, self.width, self.inputs)
        self.scale, self.bias = put(sum_scale(linear), self.width), put(linear.bias, self.width)
        self.multiplier = put(input_multiplier(linear), self.inputs)
        self.next_multiplier = put(input_multiplier(following), self.width) if following and following.is_int8 else None

    def kinds(self) -> list[str]:
        """The kernels that compute this layer. The first needs nothing of cuSPARSELt."""
        linear = self.linear
        is_head = not self.following and len(linear.weight) <= HEAD_OUTPUTS and self.inputs <= HEAD_VALUES
        if not linear.is_int8:
            return ["head"] if is_head else ["float", "half"]
        if is_head:
            return ["dense", "int8 head", *["sparse int32"] * linear.is_two_four]
        if not linear.is_two_four:
            return ["dense"]
        if self.next_multiplier is None:
            largest = 128 * np.abs(linear.weight.astype(np.int32)).sum(1) * np.abs(sum_scale(linear))
            # The model's outputs keep float32's precision, since ties between them decide trades.
            narrower = ["sparse fp16"] if self.following and largest.max() < HALF_MAX else []
        else:
            # Only these activations can wait until after the next layer's quantizer.
            commutes = linear.activation.kind in ("relu", "identity") and bool((self.next_multiplier >= 0).all())
            narrower = ["sparse int8"] if commutes else []
        return ["dense", "sparse int32", *narrower]

    @functools.cached_property
    def compressed(self) -> Tensor:
        return torch._cslt_compress(self.weight)

    @functools.cached_property
    def _halves(self) -> tuple[Tensor, Tensor]:
        high = self.weight.bfloat16()
        return high, (self.weight - high).bfloat16()

    @functools.cached_property
    def _half(self) -> Tensor:
        return self.weight.half()

    @functools.cached_property
    def _epilogues(self) -> dict[str, tuple[Tensor | None, Tensor | None, torch.dtype | None]]:
        """cuSPARSELt's bias, alpha and output type. A graph keeps their addresses, so they are made once."""
        choices = {"sparse int32": (None, None, torch.int32), "sparse fp16": (None, self.scale, torch.float16)}
        if self.next_multiplier is None:
            return dict(choices)
        return {**choices, "sparse int8": (self.bias * self.next_multiplier, self.scale * self.next_multiplier, None)}

    @functools.cached_property
    def _ones(self) -> Tensor:
        return torch.ones_like(self.scale)

    def sparse_arguments(self, kind: str, x: Tensor) -> tuple[Any, ...]:
        """cuSPARSELt multiplies weights by columns. Transposing both ends keeps a sample in a row, with no copy."""
        return self.compressed, x.t(), *self._epilogues[kind], True

    def quantized(self, values: Values) -> Values:
        if values.tensor.dtype == torch.int8:
            return values
        return Values(_launch(kernels.convert, values, self.inputs, self.multiplier))

    def __call__(self, values: Values, kernel: Kernel) -> Values:
        activation = self.linear.activation
        own = (self.bias, self.inputs, activation.kind, activation.alpha)
        ends = (values, self.written, self.next_multiplier)
        if kernel.kind in ("float", "half"):
            height, depth, warps = kernel.tiling
            weights = self._halves if kernel.kind == "float" else (self._half, None)
            return Values(_launch(kernels.float_layer, *ends, *weights, *own, depth, height=height, warps=warps))
        if kernel.kind in ("head", "int8 head"):
            depth, scale = power_of_two(self.inputs, WIDTH), self.scale if self.linear.is_int8 else None
            ends = (values if scale is None else self.quantized(values), *ends[1:])
            return Values(_launch(kernels.head, *ends, self.weight, scale, *own, depth, height=HEAD_VALUES // depth))
        x = self.quantized(values).activated()
        if kernel.kind == "dense":
            return Values(torch._int_mm(x, self.weight.t()), self.scale, self.bias, activation)
        arguments: list[Any] = [*self.sparse_arguments(kernel.kind, x), *kernel.algorithm]
        product = torch._cslt_sparse_mm(*arguments)
        if kernel.kind == "sparse int8":
            return Values(product, activation=activation)
        return Values(product, self._ones if kernel.kind == "sparse fp16" else self.scale, self.bias, activation)

    def finished(self, values: Values) -> Tensor:
        """This layer's result as plain values: the next layer's INT8, or float32."""
        if values.scale is None:
            return values.activated()
        return _launch(kernels.convert, values, self.written, self.next_multiplier)


class Network:
    def __init__(self, layers: Sequence[Linear], device: str, folded_relu: bool = False) -> None:
        layers = fold_relu(layers) if folded_relu else layers
        self.layers = [DeviceLayer(*pair, device) for pair in zip(layers, [*layers[1:], None], strict=True)]
        self.device, self.inputs = device, layers[0].weight.shape[1]

    def __call__(self, features: Tensor, chosen: Sequence[Kernel]) -> Tensor:
        """float32 (a multiple of ROWS, inputs) in, (rows, outputs) out."""
        values = Values(features)
        for layer, kernel in zip(self.layers, chosen, strict=True):
            values = layer(values, kernel)
        return self.layers[-1].finished(values)


def _launch(
    kernel: Any, values: Values, width: int, multiplier: Tensor | None, *more: Any, height: int = ROWS, warps: int = 4
) -> Tensor:
    rows = len(values.tensor)
    target = values.tensor.new_empty((rows, width), dtype=torch.float32 if multiplier is None else torch.int8)
    tile = min(WIDTH, power_of_two(width, NARROWEST_TILE))
    grid = (rows // height, round_up(width, tile) // tile)
    options = {"num_warps": warps, "num_stages": 2, "enable_fp_fusion": True}
    kernel[grid](*values.arguments(), target, multiplier, width, height, tile, *more, **options)
    return target
