"""Vector activations, built from arithmetic alone so that every instruction set gives the same bits."""

import math
from collections.abc import Callable, Sequence

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, F64, I32, I64, Value, Variable
from sparsegate.engines.cpu.isa import ROUNDER, Isa
from sparsegate.engines.graph import Activation

LN2_HIGH = 355 / 512  # few enough bits that multiples of it are exact
EXP_RANGE = 80.0  # keeps every result and its reciprocal normal: subnormals are slow
SIDE_BY_SIDE = 4  # vectors. One alone is a long chain of steps that wait for each other
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def exp_parts(x: Value, halved: bool = False) -> tuple[Value, Value]:
    """exp(x) = power × (1 + rest), where power is a power of two. The caller keeps it within float's range."""
    shifted = x.fma(1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    r = whole.fma(LN2_HIGH - math.log(2), whole.fma(-LN2_HIGH, x))
    power = ((shifted.convert("bitcast", I32) + (127 - halved)) << 23).convert("bitcast", F32)
    return power, r * polynomial(r, [1 / math.factorial(n) for n in range(1, 8)])


def exp(x: Value) -> Value:
    power, rest = exp_parts(x.max(-EXP_RANGE).min(EXP_RANGE))
    return power.fma(rest, power)


def sigmoid(x: Value) -> Value:
    return x.like(1) / (exp(x * -1) + 1)


def tanh(x: Value) -> Value:
    """A ratio of polynomials, fitted to within 4e-7: half the work of going through exp."""
    x = x.max(-8).min(8)
    above = polynomial(x * x, [1, 0.134467946, 0.00357431246, 2.19391096e-05, 1.52924395e-08])
    return x * above / polynomial(x * x, [1, 0.467801239, 0.0261748005, 0.000341571718, 8.54768589e-07])


def _gated(x: Value, gate: Value) -> Value:
    """x × gate. The gates never quite reach zero, so a huge negative x is cut."""
    return x.max(-EXP_RANGE) * gate


def normal_tail(x: Value) -> Value:
    """Beyond |x|, to within 1e-7: Abramowitz and Stegun 7.1.26, halved."""
    t = x.like(1) / abs(x).fma(0.3275911 / math.sqrt(2), 1)
    series = [term / 2 for term in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)]
    return t * polynomial(t, series) * exp(x * x * -0.5)


def _gelu(x: Value) -> Value:
    tail = normal_tail(x)
    return _gated(x, (x < 0).select(tail, 1 - tail))


def _gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return _gated(x, sigmoid(x * (x * x).fma(0.044715 * slope, slope)))


def _softplus(x: Value) -> Value:
    small = exp(abs(x) * -1)
    s = small / (small + 2)  # log(1 + small) = 2 atanh(s), and s is at most 1/3
    return s.fma(polynomial(s * s, [2 / n for n in range(1, 15, 2)]), x.max(0))


def _mish(x: Value) -> Value:
    grown = exp(x.min(20))
    square = grown * (grown + 2)
    return _gated(x, square / (square + 2))


def _elu(x: Value, alpha: float) -> Value:
    power, rest = exp_parts(x.max(-EXP_RANGE).min(EXP_RANGE))
    return (x < 0).select(power.fma(rest, power - 1) * alpha, x)


ELEMENTWISE: dict[str, Callable[[Value, float], Value]] = {
    "identity": lambda x, alpha: x,
    "relu": lambda x, alpha: x.max(0),
    "relu6": lambda x, alpha: x.max(0).min(6),
    "leaky_relu": lambda x, alpha: (x < 0).select(x * alpha, x),
    "tanh": lambda x, alpha: tanh(x),
    "sigmoid": lambda x, alpha: sigmoid(x),
    "gelu": lambda x, alpha: _gelu(x),
    "gelu_tanh": lambda x, alpha: _gelu_tanh(x),
    "silu": lambda x, alpha: _gated(x, sigmoid(x)),
    "elu": _elu,
    "selu": lambda x, alpha: _elu(x, SELU_ALPHA) * SELU_SCALE,
    "softplus": lambda x, alpha: _softplus(x),
    "hardswish": lambda x, alpha: x * x.fma(1 / 6, 0.5).max(0).min(1),
    "mish": lambda x, alpha: _mish(x),
}
NON_NEGATIVE = frozenset({"relu", "relu6", "sigmoid", "softplus"})
OFTEN_ZERO = frozenset({"relu", "relu6"})


# Releases of format 1 were gated with the logarithm of the host's libm, whose last bit differs now and then.
LIBM_LOG_SOFTMAX = "log_softmax with libm"


@ir.kernel
def activate(isa: Isa, activation: Activation, width: int, stride: int, x: Value, out: Value, count: Value) -> None:
    """On `count` rows that lie `stride` floats apart, in place or not."""
    with ir.loop(count * (stride * 4), stride * 4) as row:
        if activation.kind in ELEMENTWISE:
            for index, values, valid in ir.vectors(x.at(row), width, isa.lanes, SIDE_BY_SIDE):
                out.at(row + index * 4).store_first(valid, ELEMENTWISE[activation.kind](values, activation.alpha))
        else:
            logarithms = {"softmax": None, "log_softmax": _log, LIBM_LOG_SOFTMAX: lambda x: ir.call("logf", F32, x)}
            _softmax(x.at(row), out.at(row), width * 4, logarithms[activation.kind])


def _log(x: Value) -> Value:
    """Of a float from 1 up. With x = m × 2^e, log m = 2 atanh((m - 1) / (m + 1))."""
    bits = x.convert("fpext", F64).convert("bitcast", I64)
    exponent = (bits >> 52) - 1023
    m = (bits - (exponent << 52)).convert("bitcast", F64)
    s, series = (m - 1) / (m + 1), m.like(0)
    for n in range(21, 0, -2):
        series = series * (s * s) + 2 / n
    return (s * series + exponent.convert("sitofp", F64) * math.log(2)).convert("fptrunc", F32) + (x - x)  # keeps a NaN


def _softmax(x: Value, out: Value, size: int, logarithm: Callable[[Value], Value] | None) -> None:
    """In scalars: a head has few outputs."""
    largest, total = Variable(x.load(F32)), Variable(ir.constant(F32, 0))
    with ir.loop(size, 4) as place:
        largest.value = largest.value.max(x.at(place).load(F32))
    with ir.loop(size, 4) as place:
        shifted = x.at(place).load(F32) - largest.value
        grown = exp(shifted)
        total.value += grown
        out.at(place).store(shifted if logarithm else grown)
    divisor = logarithm(total.value) if logarithm else total.value
    with ir.loop(size, 4) as place:
        value = out.at(place).load(F32)
        out.at(place).store(value - divisor if logarithm else value / divisor)
