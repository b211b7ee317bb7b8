"""Pointwise nodes. Scales, shifts and activations are kept apart at first, since linear layers may absorb them."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from sparsegate.engines.engine import Floats
from sparsegate.engines.expression import Expression, apply
from sparsegate.engines.graph import Activation, Operation
from sparsegate.engines.lowering.compute import Formula, broadcast_shape, pointwise
from sparsegate.engines.lowering.layout import compact, in_order_of, per_sample
from sparsegate.engines.lowering.node import Array, Node, Value, View

LARGEST_PRODUCT_POWER = 16


@dataclass(eq=False)
class Affine(Operation):
    scale: Floats  # (1, width) when it is the same for every row, or else (rows, width)
    shift: Floats  # shaped like the scale


@dataclass(eq=False)
class Activate(Operation):
    activation: Activation


def activate(node: Node, view: View, activation: Activation) -> View:
    view = compact(node, view)
    return replace(view, of=Activate(node.name, (view.of,), view.of.rows, view.of.width, activation))


def affine(node: Node, view: View, scale: Array | float, shift: Array | float) -> View:
    terms = [np.asarray(term, np.float32) for term in (scale, shift)]
    if not all(np.isfinite(term).all() for term in terms):  # as an attention mask is not
        return pointwise(node, lambda x, scale, shift: x * scale + shift, view, *terms)
    shape = broadcast_shape(node, view.index.shape, *(term.shape for term in terms))
    view = compact(node, replace(view, index=np.broadcast_to(view.index, shape)))
    both = np.stack([per_sample(node, in_order_of(view, term)) for term in terms])
    if (both == both[:, :1]).all():
        both = both[:, :1]
    operation = Affine(node.name, (view.of,), view.of.rows, view.of.width, both[0], both[1])
    return View(operation, view.index, view.batch)


def arithmetic(node: Node) -> list[Value]:
    """Add, Sub, Mul and Div."""
    left, right = node.operands()
    if (
        node.exact
        or node.dtype.kind != "f"
        or (isinstance(right, View) and (isinstance(left, View) or node.kind == "Div"))
    ):
        return by_formula(node)
    view, constant = (left, node.constant(1)) if isinstance(left, View) else (node.view(1), node.constant(0))
    if node.kind == "Add":
        return [affine(node, view, 1.0, constant)]
    if node.kind == "Mul":
        return [affine(node, view, constant, 0.0)]
    if node.kind == "Sub":
        return [affine(node, view, 1.0, -constant) if view is left else affine(node, view, -1.0, constant)]
    with np.errstate(all="ignore"):
        return [affine(node, view, 1 / constant, 0.0)]


def negate(node: Node) -> list[Value]:
    return [replace(affine(node, node.view(), -1.0, 0.0), dtype=node.dtype)]


def prelu(node: Node) -> list[Value]:
    """With a slope for each channel. A single slope is a leaky ReLU."""
    view, slope = node.view(), node.constant(1)
    above = affine(node, activate(node, view, Activation("relu")), 1 - slope, 0.0)
    return [pointwise(node, operator.add, above, affine(node, view, slope, 0.0))]


def clip(node: Node) -> list[Value]:
    low, high = (node.operand(place) if node.has(place) else end for place, end in ((1, -math.inf), (2, math.inf)))
    return [pointwise(node, lambda x, low, high: x.max(low).min(high), node.operand(0), low, high, dtype=node.dtype)]


def power(node: Node) -> list[Value]:
    base, exponent = node.operands()
    if not isinstance(exponent, View) and np.size(exponent) == 1:
        number = float(np.ravel(exponent)[0])
        if number and 2 * number == round(2 * number) and abs(number) <= LARGEST_PRODUCT_POWER:
            return [pointwise(node, lambda x, _: _by_products(x, number), base, exponent, dtype=node.dtype)]
    formula = _power if node.dtype.kind == "f" else lambda x, y: apply("rint", _power(x, y))
    return [pointwise(node, formula, base, exponent, dtype=node.dtype)]


def cast(node: Node) -> list[Value]:
    """Every type is held as float32, which is exact for integers up to 2^24."""
    view = node.view()
    to = node.type_of(1) if node.kind == "CastLike" else onnx.helper.tensor_dtype_to_np_dtype(node.attributes["to"])
    if to.name not in ("bool", "int32", "int64", "float32", "float64") and view.dtype.kind != "b":
        raise node.refuse(f"converts to {to}, which the native engines do not compute in")
    if to.kind == "b":
        view = pointwise(node, lambda x: _not(x.equals(0)), view)
    elif to.kind == "i" and view.dtype.kind == "f":
        view = pointwise(node, _truncate, view)
    return [replace(view, dtype=to)]


def triangle(node: Node) -> list[Value]:
    view = node.view()
    kept = node.evaluate({0: np.ones(view.index.shape[-2:], np.float32)})[0]
    return [pointwise(node, lambda x, kept: kept.where(x, 0), view, kept, dtype=view.dtype)]


def by_formula(node: Node) -> list[Value]:
    if node.kind in _CONDITIONS:
        return [pointwise(node, _CONDITIONS[node.kind], *node.operands(), dtype=bool)]
    formula = _FORMULAS.get(node.kind) or functools.partial(_WITH_ATTRIBUTES[node.kind], **node.attributes)
    if node.kind == "Div" and node.dtype.kind != "f":
        formula = lambda x, y: _truncate(x / y)  # noqa: E731
    return [pointwise(node, formula, *node.operands(), dtype=node.type_of(-1))]


def _function(name: str) -> Formula:
    return functools.partial(apply, name)


def _over_all(join: Formula) -> Formula:
    return lambda *operands: functools.reduce(join, operands)


def _not(x: Expression) -> Expression:
    return x.equals(0)


def _floor(x: Expression) -> Expression:
    nearest = apply("rint", x)
    return nearest - (nearest > x)


def _truncate(x: Expression) -> Expression:
    whole = _floor(abs(x))
    return (x < 0).where(0 - whole, whole)


def _modulo(x: Expression, y: Expression, fmod: int = 0) -> Expression:
    """Exact while the quotient is under 2^24. Rounding can only make it one too large."""
    rest = apply("fma", _floor(abs(x) / abs(y)) * -1, abs(y), abs(x))
    rest = (x < 0).where(-1, 1) * (rest < 0).where(rest + abs(y), rest)
    return rest if fmod else (rest * y < 0).where(rest + y, rest)


def _by_products(x: Expression, exponent: float) -> Expression:
    whole, half = divmod(abs(exponent), 1)
    result = functools.reduce(operator.mul, [x] * int(whole) + ([apply("sqrt", x)] if half else []))
    return 1 / result if exponent < 0 else result


def _power(x: Expression, y: Expression) -> Expression:
    size, half = apply("exp", y * apply("log", abs(x))), y * 0.5
    sign = apply("rint", half).equals(half).where(1, apply("rint", y).equals(y).where(-1, math.nan))
    return y.equals(0).where(1, (x < 0).where(size * sign, size))


def _sinh(x: Expression) -> Expression:
    return apply("tanh", x) * _cosh(x)


def _cosh(x: Expression) -> Expression:
    grown = apply("exp", abs(x))
    return (grown + 1 / grown) * 0.5


def _log1p(x: Expression) -> Expression:
    """Goldberg's correction for the rounding of 1 + x."""
    rounded = x + 1
    return rounded.equals(1).where(x, apply("log", rounded) * (x / (rounded - 1)))


def _asinh(x: Expression) -> Expression:
    size = (abs(x) > 1e9).where(
        apply("log", abs(x)) + math.log(2), _log1p(abs(x) + x * x / (1 + apply("sqrt", x * x + 1)))
    )
    return (x < 0).where(0 - size, size)


_CONDITIONS: dict[str, Formula] = {
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": Expression.equals,
    "Not": _not,
    "And": lambda x, y: x.where(y, 0),
    "Or": lambda x, y: x.where(1, y),
    "Xor": lambda x, y: _not(x.equals(y)),
    "IsNaN": lambda x: _not(x.equals(x)),
}
_FORMULAS: dict[str, Formula] = {
    **{kind: _function(kind.lower()) for kind in ("Abs", "Sqrt", "Exp", "Log", "Sin", "Cos", "Erf")},
    **{kind: _function(kind.lower()) for kind in ("Relu", "Tanh", "Sigmoid", "Softplus", "HardSwish", "Mish")},
    **dict.fromkeys(("Add", "Sum"), _over_all(operator.add)),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": _over_all(Expression.max),
    "Min": _over_all(Expression.min),
    "Mean": lambda *operands: _over_all(operator.add)(*operands) / len(operands),
    "Where": Expression.where,
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
    "Round": _function("rint"),
    "Floor": _floor,
    "Ceil": lambda x: 0 - _floor(0 - x),
    "Softsign": lambda x: x / (abs(x) + 1),
    "Tan": lambda x: apply("sin", x) / apply("cos", x),
    "Atan": _function("arctan"),
    "Asin": lambda x: apply("arctan", x / apply("sqrt", (1 - x) * (1 + x))),
    "Acos": lambda x: 2 * apply("arctan", apply("sqrt", (1 - x) / (1 + x))),
    "Sinh": _sinh,
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": lambda x: apply("log", x + apply("sqrt", x - 1) * apply("sqrt", x + 1)),
    "Atanh": lambda x: abs(x).equals(1).where(x * math.inf, (_log1p(x) - _log1p(0 - x)) * 0.5),
}
_WITH_ATTRIBUTES: dict[str, Callable[..., Expression]] = {
    "Mod": _modulo,
    "LeakyRelu": lambda x, alpha=0.01: apply("leaky_relu", x, alpha=alpha),
    "Elu": lambda x, alpha=1.0: apply("elu", x, alpha=alpha),
    "Celu": lambda x, alpha=1.0: apply("elu", x / alpha, alpha=1) * alpha,
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: apply("elu", x, alpha=alpha) * gamma,
    "Gelu": lambda x, approximate="none": apply("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "Swish": lambda x, alpha=1.0: x * apply("sigmoid", x * alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).max(0).min(1),
    "ThresholdedRelu": lambda x, alpha=1.0: (x > alpha).where(x, 0),
    "Shrink": lambda x, bias=0.0, lambd=0.5: (x < -lambd).where(x + bias, (x > lambd).where(x - bias, 0)),
}
FORMULA_NODES = (*_CONDITIONS, *_FORMULAS, *_WITH_ATTRIBUTES)


def is_infinite(node: Node) -> list[Value]:
    above, below = (node.attributes.get(f"detect_{sign}", 1) for sign in ("positive", "negative"))
    return [
        pointwise(node, lambda x: x.equals(math.inf) * above + x.equals(-math.inf) * below, node.view(), dtype=bool)
    ]
