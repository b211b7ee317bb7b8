"""The functions of an expression, on vectors. Arithmetic alone gives the same bits on every instruction set."""

import math
import operator
from collections.abc import Callable

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, F64, I32, I64, Value
from sparsegate.engines.cpu.kernels.activations import ELEMENTWISE, LN2_HIGH, exp_parts, normal_tail, polynomial
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.expression import Apply

LEAST_EXPONENT = -86.5  # under it, exp gives zero and not a subnormal, which would slow all that follows
LARGEST_ANGLE = 2.0**40  # beyond it, a float64 no longer holds the fraction of a turn


def _with_sign(size: Value, x: Value) -> Value:
    return ir.call(f"llvm.copysign.{ir.suffix(x.type)}", x.type, size, x)


def _rint(x: Value) -> Value:
    whole = 2.0**23  # floats from here on have no fraction
    return _with_sign((abs(x) < whole).select(abs(x) + whole - whole, x), x)


def _exp(x: Value) -> Value:
    half_power, rest = exp_parts(x.max(LEAST_EXPONENT).min(89), halved=True)
    return (x < LEAST_EXPONENT).select(0, rest.fma(2, 2) * half_power)


def _log(x: Value) -> Value:
    """With x = m × 2^e and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**24, x).convert("bitcast", I32)
    exponent = (bits - 0x3F3504F3) >> 23  # those are the bits of √½
    m = (bits - (exponent << 23)).convert("bitcast", F32)
    s, e = (m - 1) / (m + 1), exponent.convert("sitofp", F32) - subnormal.select(x.like(24), 0)
    result = e.fma(LN2_HIGH, e.fma(math.log(2) - LN2_HIGH, s * polynomial(s * s, [2 / n for n in range(1, 11, 2)])))
    return ((x > 0) & (x < math.inf)).select(result, x.equals(0).select(-math.inf, (x < 0).select(math.nan, x)))


def _sin(x: Value, half_turns: float) -> Value:
    """Of x + half_turns × π."""
    turns, rounder = x.convert("fpext", F64) * (1 / math.pi) + half_turns, 1.5 * 2**52
    shifted = turns + rounder
    r = ((turns - (shifted - rounder)) * math.pi).convert("fptrunc", F32)
    result = r * polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    odd = shifted.convert("bitcast", I64).convert("trunc", I32) << 31
    return (abs(x) < LARGEST_ANGLE).select((result.convert("bitcast", I32) ^ odd).convert("bitcast", F32), math.nan)


def _arctan(x: Value) -> Value:
    size, limit = abs(x), math.tan(math.pi / 8)
    large, middling = size > 1 / limit, size > limit
    r = large.select(-1, middling.select(size - 1, size)) / large.select(size, middling.select(size + 1, 1))
    start = large.select(math.pi / 2, middling.select(x.like(math.pi / 4), 0))
    return _with_sign(r.fma(polynomial(r * r, [(-1) ** n / (2 * n + 1) for n in range(9)]), start), x)


def _erf(x: Value) -> Value:
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    far = _with_sign(normal_tail(x * math.sqrt(2)).fma(-2, 1), x)
    return (abs(x) < 0.5).select(x * polynomial(x * x, series), far)


def _flag(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: compare(x, y).select(x.like(1), 0)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "fma": Value.fma,
    "maximum": lambda x, y: y.is_nan().select(y, x.max(y)),
    "minimum": lambda x, y: y.is_nan().select(y, x.min(y)),
    "abs": abs,
    "less": _flag(operator.lt),
    "less_equal": _flag(operator.le),
    "equal": _flag(Value.equals),
    "where": lambda condition, if_true, if_false: condition.equals(0).select(if_false, if_true),
    "rint": _rint,
    "sqrt": lambda x: ir.call(f"llvm.sqrt.{ir.suffix(x.type)}", x.type, x),
    "exp": _exp,
    "log": _log,
    "sin": lambda x: _sin(x, 0),
    "cos": lambda x: _sin(x, 0.5),
    "arctan": _arctan,
    "erf": _erf,
}


def evaluate(node: Apply, arguments: list[Value]) -> Value:
    if node.function in FUNCTIONS:
        return FUNCTIONS[node.function](*arguments)
    if node.function in ELEMENTWISE:
        return ELEMENTWISE[node.function](arguments[0], node.alpha)
    raise Unsupported(f"the cpu compiler does not know the function '{node.function}'")
