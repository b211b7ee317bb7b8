"""Recognise activations, however an exporter has spelled them.

GELU alone has a dozen spellings. So each run of pointwise nodes with scalar constants is evaluated on a grid, and its
curve is compared with the curves of the known activations.
"""

from functools import cache

import numpy as np
import onnx

from sparsegate.engines import reference
from sparsegate.engines.graph import POINTWISE, Activation
from sparsegate.engines.lowering.node import Array, Node, Value, Values, View

# Fine where activations bend, to tell a ReLU from a dead zone, and wide enough to tell it from one clipped far out.
_NEAR, _FAR = np.geomspace(1e-20, 1 / 64, 200), np.geomspace(8, 1e12, 200)
GRID = np.concatenate([[-1], np.linspace(-8, 8, 1025), _NEAR, -_NEAR, _FAR, -_FAR]).astype(np.float32)
_ENDS = (GRID == 0) | (GRID.min() == GRID)
_STABLE = {"Softplus": "softplus", "Mish": "mish", "Sigmoid": "sigmoid"}  # ONNX's own versions overflow on the grid
_NODES = {
    *_STABLE, "Relu", "LeakyRelu", "PRelu", "Tanh", "Gelu", "Elu", "Selu", "Celu", "HardSwish", "HardSigmoid", "Swish",
    "Clip", "Erf", "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Max", "Min", "Where", "Greater", "Less",
}  # fmt: skip


class Curves:
    """For each value, its curve as a function of every earlier value that alone determines it."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._curves: dict[str, dict[str, Array]] = {}

    def match(self, proto: onnx.NodeProto, values: Values) -> tuple[str, Activation] | None:
        """Follow a node. If it completes an activation: the name of the value it is applied to, and which it is."""
        inputs = [values[name] for name in proto.input]
        constants = {place: value for place, value in enumerate(inputs) if isinstance(value, np.ndarray)}
        if proto.op_type not in _NODES or any(one.size != 1 or one.dtype != np.float32 for one in constants.values()):
            return None
        known = {
            place: {**self._curves.get(name, {}), name: GRID}
            for place, name in enumerate(proto.input)
            if name and place not in constants
        }
        roots = [root for root in next(iter(known.values())) if all(root in curves for curves in known.values())]
        curves = self._curves[proto.output[0]] = {}
        rank = max((value.ndim for value in constants.values()), default=0)
        for root in roots:
            view = values[root]
            if not isinstance(view, View) or view.dtype != np.float32 or view.index.ndim < rank:  # a constant adds axes
                continue
            operands = [known[place][root] if place in known else constants.get(place) for place in range(len(inputs))]
            curves[root] = self._evaluate(proto, operands)
        matches = ((root, _identify(curve)) for root, curve in curves.items())
        return next(((root, activation) for root, activation in matches if activation), None)

    def _evaluate(self, proto: onnx.NodeProto, operands: list[Array | None]) -> Array:
        scalars: list[Value] = [x.reshape(()) if x is not None and x.size == 1 else x for x in operands]
        node = Node(proto, scalars, self._opset)
        if node.kind in _STABLE:
            with np.errstate(all="ignore"):
                return reference.activate(Activation(_STABLE[node.kind]), node.constant(0))
        return node.evaluate()[0]


def _identify(curve: Array) -> Activation | None:
    if curve.dtype != np.float32 or not np.isfinite(curve).all():
        return None
    fixed = [Activation(kind) for kind in POINTWISE if kind not in ("identity", "leaky_relu", "elu")]
    fitted = [Activation("leaky_relu", float(-curve[0])), Activation("elu", float(-curve[-1]))]
    for activation in fixed + [guess for guess in fitted if guess.alpha and (guess.alpha != 1 or guess.kind == "elu")]:
        known = _curve(activation)
        rounding = 0 if activation.kind in ("relu", "leaky_relu") else 2e-6  # these serve features of any scale
        # An epsilon that keeps a divisor off zero is within the tolerance, and must not be lost.
        if np.allclose(curve, known, rtol=2e-6, atol=rounding) and not curve[_ENDS][known[_ENDS] == 0].any():
            return activation
    return None


@cache
def _curve(activation: Activation) -> Array:
    with np.errstate(all="ignore"):
        return reference.activate(activation, GRID)
