"""LSTM and GRU nodes: a linear layer on every row, and then the recurrence."""

from typing import Literal

import numpy as np

from sparsegate.engines.graph import Concat, Linear, Operation, Recurrent
from sparsegate.engines.lowering.layers import on_rows
from sparsegate.engines.lowering.layout import Lanes, arranged
from sparsegate.engines.lowering.node import Node, Value, View


def recurrent(node: Node) -> list[Value]:
    """The states at every time step, and the last state. The cell state is not kept."""
    kind: Literal["lstm", "gru"] = "lstm" if node.kind == "LSTM" else "gru"
    view = node.view()
    direction = node.attributes.get("direction", "forward")
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    _check(node, len(directions), len(view.index))
    lanes = Lanes.of(node, view, [0, 2])
    if len(lanes.index) != 1:
        raise node.refuse("has another axis folded into its batch")
    source = arranged(node.name, view.of, lanes.index[0])
    inward, around = (node.constant(place).astype(np.float32) for place in (1, 2))
    biases = node.constant(3, np.zeros((len(directions), 2 * inward.shape[1]))).astype(np.float32)
    units = around.shape[2]
    passes: list[Operation] = []
    for number, backwards in enumerate(directions):
        name = f"{node.name} backwards" if backwards else node.name
        inward_bias, around_bias = np.split(biases[number], 2)
        products = on_rows(source, Linear(f"{name} input", inward[number], None, inward_bias))
        layer = Linear(f"{name} hidden", around[number], None, around_bias)
        passes.append(Recurrent(name, (products,), source.rows, units, kind, layer, backwards))
    operation = passes[0] if len(passes) == 1 else Concat(node.name, tuple(passes), source.rows, 2 * units)
    states = lanes.result(operation, [source.rows, len(directions), units], [0, 1, 3])
    last = np.stack([states.index[0 if backwards else -1, number] for number, backwards in enumerate(directions)])
    return [states, View(operation, last, view.batch)]


def _check(node: Node, directions: int, steps: int) -> None:
    usual = [b"Sigmoid", b"Tanh", b"Tanh"] if node.kind == "LSTM" else [b"Sigmoid", b"Tanh"]
    node.require(layout=0, clip=None, input_forget=0, activations=usual * directions)
    if node.kind == "GRU" and not node.attributes.get("linear_before_reset"):
        raise node.refuse("resets before its linear layer, unlike torch's GRU")
    if (node.constant(4, steps) != steps).any():
        raise node.refuse("has sequences of several lengths")
    if any(node.constant(place, 0).any() for place in (5, 6, 7)):
        raise node.refuse("has peepholes, or an initial state other than zero")
