"""A linear or convolutional layer in INT8, which exports as the Q/DQ graph that every engine reads."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.standard import Weighted


class Int8Layer(nn.Module):
    integers: Tensor  # the weights, in [-127, 127]
    weight_scale: Tensor  # for each unit
    input_scale: Tensor
    multiplier: Tensor | None  # for each input channel: it gives them all the same range
    bias: Tensor
    zero_point: Tensor
    weight_zero_point: Tensor

    def __init__(self, source: Weighted, integers: Tensor, weight_scale: Tensor, steps: Tensor, offset: Tensor) -> None:
        """`integers` times `weight_scale` weigh inputs that are counted in `steps`. `offset` joins the bias."""
        super().__init__()
        vars(self).update({name: value for name, value in vars(source).items() if name in source.__constants__})
        self.convolution = None if isinstance(source, nn.Linear) else _Convolution(source)
        self.channels_first = (-1, *[1] * (integers.dim() - 2))
        input_scale = steps.median()
        buffers = {
            "integers": integers.to(torch.int8),
            "weight_scale": weight_scale / input_scale,
            "input_scale": input_scale,
            "multiplier": (input_scale / steps).view(self.channels_first),
            "bias": (offset if source.bias is None else source.bias + offset).view(self.channels_first),
            "zero_point": torch.zeros((), dtype=torch.int8),
            "weight_zero_point": torch.zeros(len(integers), dtype=torch.int8),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.detach().clone())
        if (steps == input_scale).all():
            self.multiplier = None

    @property
    def weight(self) -> Tensor:
        return self.integers * self.weight_scale.view(-1, *[1] * (self.integers.dim() - 1))

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.multiplier is None else input * self.multiplier
        if self.convolution is not None:
            return self.convolution(*self._operands(self.convolution.padded(x))) + self.bias
        # Two axes make it a Gemm. With the bias inside the Gemm, ONNX Runtime would not fuse it.
        rows = nn.functional.linear(*self._operands(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))) + self.bias
        return rows if x.dim() == 2 else rows.reshape(*x.shape[:-1], rows.shape[1])

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_exporting():
            return (x / self.input_scale).round().clamp(-128, 127) * self.input_scale, self.weight
        scaling = self.input_scale, self.zero_point
        x = _onnx("DequantizeLinear", torch.float32, _onnx("QuantizeLinear", torch.int8, x, *scaling), *scaling)
        return x, _onnx(
            "DequantizeLinear", torch.float32, self.integers, self.weight_scale, self.weight_zero_point, axis=0
        )


def _onnx(operator: str, dtype: torch.dtype, x: Tensor, *inputs: Tensor, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(operator, (x, *inputs), dict(attributes), dtype=dtype, shape=x.shape)


class _Convolution:
    """A convolution's geometry without its weights."""

    def __init__(self, source: nn.Conv1d | nn.Conv2d) -> None:
        self.mode, self.edges = source.padding_mode, source._reversed_padding_repeated_twice
        self.options: tuple[Any, Any, Any] = (
            source.stride,
            source.padding if self.mode == "zeros" else 0,
            source.dilation,
        )

    def padded(self, x: Tensor) -> Tensor:
        return x if self.mode == "zeros" else nn.functional.pad(x, self.edges, self.mode)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return (torch.conv1d if weight.dim() == 3 else torch.conv2d)(x, weight, None, *self.options)
