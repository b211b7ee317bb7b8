"""LSTM, GRU and RNN nodes: a linear layer on every row, and then the recurrence."""

import operator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sparsegate.engines.expression import Expression, apply
from sparsegate.engines.graph import Concat, Linear, Operation, Recurrent
from sparsegate.engines.lowering.compute import moved, pointwise, shape_of
from sparsegate.engines.lowering.layers import linear, on_rows
from sparsegate.engines.lowering.layout import Lanes, arranged
from sparsegate.engines.lowering.node import Array, Node, Value, View
from sparsegate.engines.lowering.shapes import joined

ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "RNN": [b"Tanh"]}


@dataclass(frozen=True)
class _Pass:
    """One direction."""

    name: str
    backwards: bool
    inward: Linear
    around: Linear
    start: list[View | Array]  # the hidden and the cell state, each (batch, units)


def recurrent(node: Node) -> list[Value]:
    """The states at every time step, the last hidden state, and the last cell state."""
    passes, x = _passes(node), node.operand(0)
    starts = [start for one in passes for start in one.start]
    learned = all(not isinstance(start, View) and (start == start[0]).all() for start in starts)
    if learned and node.kind != "RNN" and not any(node.used[2:]):
        lanes = Lanes.of(node, node.view(), [0, 2])
        if len(lanes.index) == 1:
            return _fused(node, lanes, passes)
    steps = [_unrolled(node, x, one) for one in passes]
    hidden = [state for states, _ in steps for state in states]
    every = joined(node, hidden, lambda parts: np.stack(np.split(np.stack(parts), len(passes)), 1))
    last = [states[0 if one.backwards else -1] for one, (states, _) in zip(passes, steps, strict=True)]
    return [every, joined(node, last, np.stack), joined(node, [cell for _, cell in steps], np.stack)]


def _passes(node: Node) -> list[_Pass]:
    direction = node.attributes.get("direction", "forward")
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    steps, batch, _ = shape_of(node.operand(0))
    _check(node, len(directions), steps)
    inward, around = (node.constant(place).astype(np.float32) for place in (1, 2))
    biases = node.constant(3, np.zeros((len(directions), 2 * inward.shape[1]))).astype(np.float32)
    zeros = np.zeros((len(directions), batch, around.shape[2]), np.float32)
    starts = [node.operand(place) if node.has(place) else zeros for place in (5, 6)]
    passes = []
    for number, backwards in enumerate(directions):
        name = f"{node.name} backwards" if backwards else node.name
        inward_bias, around_bias = np.split(biases[number], 2)
        layers = (
            Linear(f"{name} input", inward[number], None, inward_bias),
            Linear(f"{name} hidden", around[number], None, around_bias),
        )
        passes.append(_Pass(name, backwards, *layers, [moved(start, operator.itemgetter(number)) for start in starts]))
    return passes


def _check(node: Node, directions: int, steps: int) -> None:
    rectified = node.kind == "RNN" and set(node.attributes.get("activations", ())) == {b"Relu"}
    node.require(layout=0, clip=None, input_forget=0)
    node.require(activations=([b"Relu"] if rectified else ACTIVATIONS[node.kind]) * directions)
    if node.kind == "GRU" and not node.attributes.get("linear_before_reset"):
        raise node.refuse("resets before its linear layer, unlike torch's GRU")
    if (node.constant(4, steps) != steps).any():
        raise node.refuse("has sequences of several lengths")
    if node.constant(7, 0).any():
        raise node.refuse("has peepholes")


def _fused(node: Node, lanes: Lanes, passes: list[_Pass]) -> list[Value]:
    kind: Literal["lstm", "gru"] = "lstm" if node.kind == "LSTM" else "gru"
    source, units = arranged(node.name, lanes.view.of, lanes.index[0]), passes[0].around.weight.shape[1]
    cells: list[Operation] = []
    for one in passes:
        start = np.array([np.asarray(state)[0] for state in one.start], np.float32)
        products, given = (on_rows(source, one.inward),), start if start.any() else None
        cells.append(Recurrent(one.name, products, source.rows, units, kind, one.around, one.backwards, given))
    operation = cells[0] if len(cells) == 1 else Concat(node.name, tuple(cells), source.rows, 2 * units)
    states = lanes.result(operation, [source.rows, len(passes), units], [0, 1, 3])
    last = np.stack([states.index[0 if one.backwards else -1, number] for number, one in enumerate(passes)])
    return [states, replace(states, index=last)]


def _unrolled(node: Node, x: View | Array, one: _Pass) -> tuple[list[View], View]:
    """Step by step, from any state: the hidden state at each row, and the last cell state."""

    def product(values: View | Array, layer: Linear) -> View | Array:
        if isinstance(values, View):
            return linear(replace(node, label=layer.name), values, layer.weight, None, layer.bias)
        return np.asarray(values @ layer.weight.T + layer.bias)

    def gates(products: View | Array) -> list[View | Array]:
        starts = range(0, len(one.around.weight), units := one.around.weight.shape[1])
        return [moved(products, operator.itemgetter((..., slice(start, start + units)))) for start in starts]

    products, (hidden, cell), states = product(x, one.inward), one.start, {}
    for row in range(shape_of(x)[0])[:: -1 if one.backwards else 1]:
        ours, theirs = gates(moved(products, operator.itemgetter(row))), gates(product(hidden, one.around))
        if node.kind == "LSTM":
            cell = pointwise(node, _lstm_cell, *(parts[gate] for gate in (0, 2, 3) for parts in (ours, theirs)), cell)
            hidden = pointwise(
                node, lambda x, h, c: apply("sigmoid", x + h) * apply("tanh", c), ours[1], theirs[1], cell
            )
        elif node.kind == "GRU":
            cell = hidden = pointwise(node, _gru_state, *ours, *theirs, hidden)
        else:
            function = node.attributes.get("activations", [b"Tanh"])[0].decode().lower()
            cell = hidden = pointwise(node, lambda x, h: apply(function, x + h), *ours, *theirs)  # noqa: B023
        states[row] = hidden
    assert isinstance(cell, View)
    return [states[row] for row in sorted(states)], cell


def _lstm_cell(*values: Expression) -> Expression:
    input_gate, forget_gate, candidate = (values[gate] + values[gate + 1] for gate in (0, 2, 4))
    return apply("sigmoid", forget_gate) * values[6] + apply("sigmoid", input_gate) * apply("tanh", candidate)


def _gru_state(*values: Expression) -> Expression:
    update_gate, reset_gate = (apply("sigmoid", values[gate] + values[gate + 3]) for gate in range(2))
    candidate = apply("tanh", values[2] + reset_gate * values[5])
    return candidate + update_gate * (values[6] - candidate)
