"""Vector activations, built from arithmetic alone so that every instruction set gives the same bits."""

import math
from collections.abc import Callable, Sequence

from sparsegate.engines.cpu.records import Rows
from sparsegate.engines.cpu.vector import F32, I32, Value, Variable, call, each_vector, loop

ROUNDER = 1.5 * 2**23  # adding it rounds half to even, and leaves the integer in the low bits
LN2_HIGH = 355 / 512  # few enough bits that multiples of it are exact
EXP_RANGE = 80.0  # keeps every result and its reciprocal normal: subnormals are slow
SIDE_BY_SIDE = 4  # vectors. One alone is a long chain of steps that wait for each other
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """exp(x) = power × (1 + rest), where power is a power of two."""
    x = x.at_least(-EXP_RANGE).at_most(EXP_RANGE)
    shifted = x.times_plus(1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    r = whole.times_plus(LN2_HIGH - math.log(2), whole.times_plus(-LN2_HIGH, x))
    power = ((shifted.convert("bitcast", I32) + 127) << 23).convert("bitcast", F32)
    return power, r * _polynomial(r, [1 / math.factorial(n) for n in range(1, 8)])


def exp(x: Value) -> Value:
    power, rest = _exp_parts(x)
    return power.times_plus(rest, power)


def sigmoid(x: Value) -> Value:
    return x.like(1) / (exp(x * -1) + 1)


def tanh(x: Value) -> Value:
    """A ratio of polynomials, fitted to within 4e-7: half the work of going through exp."""
    x = x.at_least(-8).at_most(8)
    above = _polynomial(x * x, [1, 0.134467946, 0.00357431246, 2.19391096e-05, 1.52924395e-08])
    return x * above / _polynomial(x * x, [1, 0.467801239, 0.0261748005, 0.000341571718, 8.54768589e-07])


def _gated(x: Value, gate: Value) -> Value:
    """x × gate. The gates never quite reach zero, so a huge negative x is cut."""
    return x.at_least(-EXP_RANGE) * gate


def _gelu(x: Value) -> Value:
    # Abramowitz and Stegun 7.1.26, halved: the normal tail to within 1e-7.
    t = x.like(1) / abs(x).times_plus(0.3275911 / math.sqrt(2), 1)
    series = [term / 2 for term in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)]
    tail = t * _polynomial(t, series) * exp(x * x * -0.5)
    return _gated(x, (x < 0).choose(tail, x.like(1) - tail))


def _gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return _gated(x, sigmoid(x * (x * x).times_plus(0.044715 * slope, slope)))


def _softplus(x: Value) -> Value:
    small = exp(abs(x) * -1)
    s = small / (small + 2)  # log(1 + small) = 2 atanh(s), and s is at most 1/3
    return s.times_plus(_polynomial(s * s, [2 / n for n in range(1, 15, 2)]), x.at_least(0))


def _mish(x: Value) -> Value:
    grown = exp(x.at_most(20))
    square = grown * (grown + 2)
    return _gated(x, square / (square + 2))


def _elu(x: Value, alpha: Value) -> Value:
    power, rest = _exp_parts(x)
    return (x < 0).choose(power.times_plus(rest, power - 1) * alpha, x)


ELEMENTWISE: dict[str, Callable[[Value, Value], Value]] = {
    "identity": lambda x, alpha: x,
    "relu": lambda x, alpha: x.at_least(0),
    "relu6": lambda x, alpha: x.at_least(0).at_most(6),
    "leaky_relu": lambda x, alpha: (x < 0).choose(x * alpha, x),
    "tanh": lambda x, alpha: tanh(x),
    "sigmoid": lambda x, alpha: sigmoid(x),
    "gelu": lambda x, alpha: _gelu(x),
    "gelu_tanh": lambda x, alpha: _gelu_tanh(x),
    "silu": lambda x, alpha: _gated(x, sigmoid(x)),
    "elu": _elu,
    "selu": lambda x, alpha: _elu(x, x.like(SELU_ALPHA)) * SELU_SCALE,
    "softplus": lambda x, alpha: _softplus(x),
    "hardswish": lambda x, alpha: x * x.times_plus(1 / 6, 0.5).at_least(0).at_most(1),
    "mish": lambda x, alpha: _mish(x),
}
NON_NEGATIVE = frozenset({"relu", "relu6", "sigmoid", "softplus"})
OFTEN_ZERO = frozenset({"relu", "relu6"})


def activate(kind: str, lanes: int, rows: Rows) -> None:
    width = rows.layer["outputs"]
    with loop(rows.count) as row:
        x, out = rows.input(row), rows.output(row)

        def store(index: Value, values: Value) -> None:
            out.at(index * 4).store_first(width - index, ELEMENTWISE[kind](values, rows.layer["alpha"]))

        if kind in ELEMENTWISE:
            each_vector(x, width, lanes, store, SIDE_BY_SIDE)
        else:
            _softmax(x, out, width * 4, logarithm={"softmax": False, "log_softmax": True}[kind])


def _softmax(x: Value, out: Value, size: Value, logarithm: bool) -> None:
    """In scalars: a head has few outputs."""
    largest, total = Variable(x.load(F32)), Variable(x.constant(F32, 0))
    with loop(size, 4) as place:
        largest.value = largest.value.at_least(x.at(place).load(F32))
    with loop(size, 4) as place:
        shifted = x.at(place).load(F32) - largest.value
        grown = exp(shifted)
        total.value += grown
        out.at(place).store(shifted if logarithm else grown)
    divisor = call("llvm.log.f32", F32, total.value) if logarithm else total.value
    with loop(size, 4) as place:
        value = out.at(place).load(F32)
        out.at(place).store(value - divisor if logarithm else value / divisor)
