# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The work around the INT8 products. Most is bound by memory, so a kernel reads its input once and writes it once.

Every matrix is contiguous, and a whole number of tiles high. It is a whole number of tiles wide too, unless it holds
the features or the outputs. A tile is `height` by `tile`, and `depth` along the reduction axis.
"""

import triton
import triton.language as tl

from sparsegate.engines.cuda.arithmetic import activate, quantize


@triton.jit
def _read(source, scale, bias, rows, columns, width: tl.constexpr, kind: tl.constexpr, alpha: tl.constexpr):
    """A tile of real values. With a `scale`, the source holds an INT8 layer's bare sums."""
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    inside = columns < width
    x = tl.load(source + places, mask=inside[None, :], other=0).to(tl.float32)
    if scale is not None:
        scales, biases = tl.load(scale + columns, mask=inside, other=0), tl.load(bias + columns, mask=inside, other=0)
        x = activate(x * scales[None, :] + biases[None, :], kind, alpha)
    return x


@triton.jit
def _write(target, multiplier, y, rows, columns, width: tl.constexpr):
    """With a `multiplier`, the target takes INT8."""
    if multiplier is not None:
        y = quantize(y * tl.load(multiplier + columns)[None, :]).to(tl.int8)
    tl.store(target + rows.to(tl.int64)[:, None] * width + columns[None, :], y, mask=columns[None, :] < width)


@triton.jit
def convert(
    source, scale, bias, source_width: tl.constexpr, kind: tl.constexpr, alpha: tl.constexpr,
    target, multiplier, width: tl.constexpr, height: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * height + tl.arange(0, height), tl.program_id(1) * tile + tl.arange(0, tile)
    _write(
        target, multiplier, _read(source, scale, bias, rows, columns, source_width, kind, alpha), rows, columns, width
    )


@triton.jit
def float_layer(
    source, scale, bias, source_width: tl.constexpr, kind: tl.constexpr, alpha: tl.constexpr,
    target, multiplier, width: tl.constexpr, height: tl.constexpr, tile: tl.constexpr,
    high, low, own_bias, weight_width: tl.constexpr, own_kind: tl.constexpr, own_alpha: tl.constexpr,
    depth: tl.constexpr,
):  # fmt: skip
    """On tensor cores, with each factor split into two bfloat16. That keeps 16 bits, where TF32 would keep 11.

    The weights come split, as `high` and `low`, so that they go straight to shared memory. With no `low`,
    they are fp16, and one product does.
    """
    rows, columns = tl.program_id(0) * height + tl.arange(0, height), tl.program_id(1) * tile + tl.arange(0, tile)
    sums = tl.zeros((height, tile), tl.float32)
    for start in range(0, source_width, depth):
        inputs = start + tl.arange(0, depth)
        x = _read(source, scale, bias, rows, inputs, source_width, kind, alpha)
        places = columns[None, :] * weight_width + inputs[:, None]
        if low is None:
            sums = tl.dot(x.to(tl.float16), tl.load(high + places), sums)
        else:
            x_high = x.to(tl.bfloat16)
            x_low = (x - x_high.to(tl.float32)).to(tl.bfloat16)
            weights_high, weights_low = tl.load(high + places), tl.load(low + places)
            sums = tl.dot(x_high, weights_high, tl.dot(x_high, weights_low, tl.dot(x_low, weights_high, sums)))
    y = activate(sums + tl.load(own_bias + columns)[None, :], own_kind, own_alpha)
    _write(target, multiplier, y, rows, columns, width)


@triton.jit
def head(
    source, scale, bias, source_width: tl.constexpr, kind: tl.constexpr, alpha: tl.constexpr,
    target, multiplier, width: tl.constexpr, height: tl.constexpr, tile: tl.constexpr,
    weight, own_scale, own_bias, weight_width: tl.constexpr, own_kind: tl.constexpr, own_alpha: tl.constexpr,
    depth: tl.constexpr,
):  # fmt: skip
    """A few outputs would leave tensor cores idle. This loads whole rows at once, and sums them in float32.

    With an `own_scale`, the source and the weights are INT8, and the sums are exact.
    """
    rows, columns, inputs = tl.program_id(0) * height + tl.arange(0, height), tl.arange(0, tile), tl.arange(0, depth)
    if own_scale is None:
        x = _read(source, scale, bias, rows, inputs, source_width, kind, alpha)
    else:
        places = rows.to(tl.int64)[:, None] * source_width + inputs[None, :]
        x = tl.load(source + places, mask=inputs[None, :] < source_width, other=0).to(tl.int32)
        if kind == "relu":
            x = tl.maximum(x, 0)
    sums = tl.zeros((height, tile), tl.float32)
    for output in tl.static_range(width):
        weights = tl.load(weight + output * weight_width + inputs, mask=inputs < source_width, other=0)
        sums = tl.where(columns[None, :] == output, tl.sum(x * weights[None, :], 1).to(tl.float32)[:, None], sums)
    if own_scale is not None:
        sums *= tl.load(own_scale + columns)[None, :]
    y = activate(sums + tl.load(own_bias + columns)[None, :], own_kind, own_alpha)
    _write(target, multiplier, y, rows, columns, width)
