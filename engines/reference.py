"""What a graph means, in plain NumPy. Kernels are tested against this."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines import graph as g
from sparsegate.engines.engine import Floats
from sparsegate.engines.expression import Apply, Constant, Read

Array = NDArray[Any]


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _log_softmax(x: Array) -> Array:
    return np.asarray(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


_ACTIVATIONS: dict[str, Callable[[Array, float], Array]] = {
    "identity": lambda x, _: x,
    "relu": lambda x, _: np.maximum(x, 0),
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, alpha * x),
    "tanh": lambda x, _: np.tanh(x),
    "sigmoid": lambda x, _: _sigmoid(x),
    "gelu": lambda x, _: x / 2 * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)),
    "gelu_tanh": lambda x, _: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x, _: x * _sigmoid(x),
    "elu": _elu,
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "softplus": lambda x, _: np.logaddexp(0, x),
    "hardswish": lambda x, _: x * np.clip(x / 6 + 0.5, 0, 1),
    "mish": lambda x, _: x * np.tanh(np.logaddexp(0, x)),
    "selu": lambda x, _: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "softmax": lambda x, _: np.exp(_log_softmax(x)),
    "log_softmax": lambda x, _: _log_softmax(x),
}
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "abs")},
    **{name: getattr(np, name) for name in ("less", "less_equal", "equal", "rint", "sqrt", "exp", "log", "sin", "cos")},
    "arctan": np.arctan,
    "erf": np.vectorize(math.erf, otypes="d"),
    "fma": lambda x, factor, addend: x.astype(np.float64) * factor + addend,
    "where": lambda condition, if_true, if_false: np.asarray(np.where(condition != 0, if_true, if_false)),
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "dot": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def activate(activation: g.Activation, x: Floats) -> Floats:
    return _ACTIVATIONS[activation.kind](x.astype(np.float64), activation.alpha).astype(np.float32)


def linear(layer: g.Linear, x: Floats) -> Floats:
    if layer.input_scale is None or layer.weight_scale is None:
        return activate(layer.activation, x @ layer.weight.T + layer.bias)
    if layer.input_multiplier is not None:
        x = x * layer.input_multiplier
    step = np.float32(layer.input_scale)
    sums = np.clip(np.rint(x / step), -128, 127).astype(np.float64) @ layer.weight.T  # exact in float64
    return activate(layer.activation, sums.astype(np.float32) * (step * layer.weight_scale) + layer.bias)


def run_chain(layers: Sequence[g.Linear], x: Floats) -> Floats:
    x = x.reshape(len(x), -1)
    for layer in layers:
        x = linear(layer, x)
    return x


def run(graph: g.Graph, x: Floats) -> Floats:
    """(batch, *input_shape) in, (batch, outputs) out."""
    first, *steps = graph.operations
    if graph.features_first:
        x = x.reshape(len(x), first.width, first.rows).swapaxes(1, 2)
    values = {first: x.astype(np.float32).reshape(len(x), first.rows, first.width)}
    for step in steps:
        result = _apply(step, *(values[source] for source in step.sources))
        values[step] = result.astype(np.float32).reshape(len(x), step.rows, step.width)
    return values[graph.operations[-1]][:, 0]


def _apply(step: g.Operation, x: Floats, *others: Floats) -> Array:
    match step:
        case g.Gather():
            return np.where(step.index < 0, 0, x.reshape(len(x), -1)[:, step.index])
        case g.Concat():
            return np.concatenate([x, *others], axis=2)
        case g.Reduce():
            terms = (_evaluate(step, [x, *others], term).astype(np.float64) for term in range(step.terms))
            return functools.reduce(_REDUCTIONS[step.kind], terms)
        case g.Map():
            return _evaluate(step, [x, *others], 0)
        case g.Lookup():
            inside = (x >= 0) & (x < len(step.table))
            return np.where(inside[..., None], step.table[np.where(inside, x, 0).astype(int)], np.nan)
        case g.Normalize(kind="layer_norm"):
            groups = x.reshape(-1, step.group).astype(np.float64)
            centred = groups - groups.mean(1, keepdims=True)
            return np.asarray(centred / np.sqrt(groups.var(1, keepdims=True) + step.epsilon))
        case g.Normalize():
            return activate(g.Activation(step.kind), x.reshape(-1, step.group))
        case g.Dense():
            return linear(step.layer, _patches(step, x, 0.0).reshape(-1, step.layer.weight.shape[1]))
        case g.Pool(kind="max"):
            return np.asarray(_patches(step, x, -np.inf).max((3, 4)))
        case g.Pool():
            return np.asarray(_patches(step, x, 0.0).sum((3, 4)))
        case g.Recurrent():
            return _recur(step, x[:, ::-1])[:, ::-1] if step.backwards else _recur(step, x)
    raise TypeError(f"{type(step).__name__} has no reference")


def _evaluate(step: g.Map, sources: list[Floats], term: int) -> Array:
    def leaf(node: Read | Constant) -> Array:
        if isinstance(node, Constant):
            return node.values[..., term % node.values.shape[2]]
        source = sources[node.source]
        return source.reshape(len(source), -1)[:, node.index + node.offsets[term % len(node.offsets)]]

    def combine(node: Apply, arguments: list[Array]) -> Array:
        if node.function in FUNCTIONS:
            return FUNCTIONS[node.function](*arguments).astype(np.float32)
        return activate(g.Activation(node.function, node.alpha), *arguments)

    with np.errstate(all="ignore"):
        return np.broadcast_to(step.expression.fold(leaf, combine), (len(sources[0]), step.rows, step.width))


def _patches(step: g.Patches, x: Floats, fill: float) -> Floats:
    """(batch, row, position, time tap, across tap, channel)"""
    x = x.reshape(len(x), x.shape[1], -1, step.channels)
    rows, columns = (
        np.where((slide.reads() >= 0) & (slide.reads() < limit), slide.reads(), -1)
        for slide, limit in zip((step.time, step.across), x.shape[1:3], strict=True)
    )
    padded = np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=fill)
    return padded[:, rows[:, None, :, None], columns[None, :, None, :]]


def _recur(step: g.Recurrent, products: Floats) -> Floats:
    states = np.empty((len(products), step.rows, step.width), np.float32)
    hidden, cell = (np.zeros_like(states[:, 0]) + start for start in ((0, 0) if step.start is None else step.start))
    for row in range(step.rows):
        recurrent = linear(step.layer, hidden)
        gates = np.split(products[:, row] + recurrent, products.shape[2] // step.width, axis=1)
        if step.kind == "lstm":
            input_gate, output_gate, forget_gate, candidate = gates
            cell = _sigmoid(forget_gate) * cell + _sigmoid(input_gate) * np.tanh(candidate)
            hidden = _sigmoid(output_gate) * np.tanh(cell)
        else:
            update, reset = _sigmoid(gates[0]), _sigmoid(gates[1])
            candidate = np.tanh(products[:, row, -step.width :] + reset * recurrent[:, -step.width :])
            hidden = (1 - update) * candidate + update * hidden
        states[:, row] = hidden
    return states
