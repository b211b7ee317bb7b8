"""The arithmetic of an LSTM's or a GRU's gates, which come in ONNX's order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from sparsegate.engines.cpu.ir import Value
from sparsegate.engines.cpu.kernels import activations

COUNTS = {"lstm": 4, "gru": 3}

# tanh(x) = x × above(x²) / below(x²) to within 2e-5, up to the limit. Highest power first.
ABOVE, BELOW, LIMIT = (0.0014535544, 0.113869024, 0.99998775), (5.24532447e-05, 0.0172490589, 0.447123271, 1), 6.5


@dataclass(frozen=True)
class Gates:
    """`of_input` holds each gate's product with the layer's input, and `of_state` that with its state."""

    sigmoid: Callable[[Value], Value]
    tanh: Callable[[Value], Value]

    def lstm_cell(self, of_input: list[Value], of_state: list[Value], cell: Value) -> Value:
        input_gate, forget_gate = (self.sigmoid(of_input[gate] + of_state[gate]) for gate in (0, 2))
        return forget_gate.fma(cell, input_gate * self.tanh(of_input[3] + of_state[3]))

    def lstm_state(self, of_input: list[Value], of_state: list[Value], new_cell: Value) -> Value:
        output_gate = self.sigmoid(of_input[1] + of_state[1])
        return output_gate * self.tanh(new_cell)

    def gru_state(self, of_input: list[Value], of_state: list[Value], state: Value) -> Value:
        update_gate, reset_gate = (self.sigmoid(of_input[gate] + of_state[gate]) for gate in range(2))
        candidate = self.tanh(reset_gate.fma(of_state[2], of_input[2]))
        return update_gate.fma(state - candidate, candidate)


def _coarse_tanh(x: Value, scale: float = 1) -> Value:
    """scale × tanh(scale × x), with both factors folded into the coefficients."""
    x = x.max(-LIMIT / scale).min(LIMIT / scale)

    def polynomial(coefficients: tuple[float, ...], factor: float) -> Value:
        top, *rest = (factor * c * scale ** (2 * (len(coefficients) - 1 - n)) for n, c in enumerate(coefficients))
        return reduce(lambda total, c: total.fma(x * x, c), rest, x.like(top))

    leading = BELOW[0] * scale**6  # dividing by it turns one multiplication into an addition, which has its own unit
    return x * polynomial(ABOVE, scale**2 / leading) / polynomial(BELOW, 1 / leading)


# A gate needs only absolute accuracy, and a tanh is shorter than an exponential.
FINE = Gates(lambda x: activations.tanh(x * 0.5).fma(0.5, 0.5), activations.tanh)
COARSE = Gates(lambda x: _coarse_tanh(x, 0.5) + 0.5, _coarse_tanh)
