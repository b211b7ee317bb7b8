"""Where a recurrent layer may multiply in 16-bit fixed point.

A hidden state has no outliers, so 16 bits hold it with no calibration, at half of float's bytes and multiplications.
The errors that reach the outputs come mostly through the tanh candidate, and from the last rows of the window. In those
rows, the fine ones, the candidate stays in float. The rows before them are coarse.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines import reference
from sparsegate.engines.engine import Floats
from sparsegate.engines.errors import BadFeatures

# A group is the inputs that share a scale and a 32-bit sum. Fewer leave more bits for each, and take longer.
COARSE_GROUP, FINE_GROUP = 64, 16
FEWEST_UNITS = 32  # narrower layers gain nothing
FINE_ROWS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # tried in turn, and then the whole window

# The trial's features are standard normal. Those that persist, as prices do, bring out a long memory.
PERSISTENCES, SAMPLES_OF_EACH = (0, 0.9, 0.99), 128
USUAL_ERROR, LARGEST_ERROR = 5e-5, 1e-3  # of the outputs' spread: for 99% of them, and for all
MOST_SPREAD = 10  # times the outputs' own variation, or constant offsets between them would excuse any error
SATURATED = 4  # a gate whose sum is larger hardly responds to an error in it


def readers_of_states(graph: g.Graph) -> dict[g.Operation, g.Recurrent]:
    """The operations that multiply hidden states into gates, each with the layer whose gates those are."""
    found: dict[g.Operation, g.Recurrent] = {}
    for cell in graph.operations:
        if isinstance(cell, g.Recurrent) and cell.width >= FEWEST_UNITS:
            found[cell] = cell
            if _is_plain(cell.source) and _holds_states(cell.source.source):
                found[cell.source] = cell
    return found


def fewest_fine_rows(graph: g.Graph, run: Callable[[g.Graph, int | None, Floats], Floats]) -> int | None:
    """Try fixed point against float, on seeded inputs. None where there is nothing to gain, or too much to lose.

    No bound on one step bounds the outputs: a recurrence may forget an error, or amplify it.
    """
    rows = max((cell.rows for cell in readers_of_states(graph).values()), default=0)
    if not rows:
        return None
    x, smooth = _trial_inputs(graph), _without_int8(graph)
    with suppress(BadFeatures):  # the model overflows on such inputs
        expected = run(smooth, None, x).astype(np.float64)
        if _saturates(graph, x[::32]):
            return None
        spread = min(expected.std(), MOST_SPREAD * (expected - expected.mean(0)).std())
        for fine_rows in (*(count for count in FINE_ROWS if count < rows), rows):
            errors = np.quantile(abs(run(smooth, fine_rows, x) - expected), (0.99, 1))
            if (errors < np.multiply((USUAL_ERROR, LARGEST_ERROR), spread)).all():
                return fine_rows
    return None


def _saturates(graph: g.Graph, x: Floats) -> bool:
    """Whether `x` pins most gates of some layer, as it does in a model that scales raw prices or returns itself.

    The trial would then show nothing of what that layer does with an error on the features that it was made for.
    """
    for products in {cell.source for cell in readers_of_states(graph).values()}:
        before = graph.operations[: graph.operations.index(products) + 1]
        flat = g.Gather(products.name, (products,), 1, products.size, np.arange(products.size)[None])
        if np.median(abs(reference.run(replace(graph, operations=[*before, flat]), x))) > SATURATED:
            return True
    return False


def _without_int8(graph: g.Graph) -> g.Graph:
    """A quantizer turns any error, float's too, into a whole step now and then. That would hide the error's size."""
    copies: dict[g.Operation, g.Operation] = {}
    for op in graph.operations:
        copies[op] = own = replace(op, sources=tuple(copies[source] for source in op.sources))
        if isinstance(own, g.Dense) and (layer := own.layer).is_int8:
            own.layer = g.Linear(layer.name, layer.float_weight, None, layer.bias, activation=layer.activation)
    return replace(graph, operations=list(copies.values()))


def _trial_inputs(graph: g.Graph) -> Floats:
    sample, kept = graph.operations[0], np.repeat(PERSISTENCES, SAMPLES_OF_EACH)[:, None]
    x = np.random.default_rng(0).standard_normal((len(kept), sample.rows, sample.width), np.float32)
    for row in range(1, sample.rows):
        x[:, row] = kept * x[:, row - 1] + np.sqrt(1 - kept**2) * x[:, row]
    return (x.swapaxes(1, 2) if graph.features_first else x).reshape(len(x), *graph.input_shape)


def _is_plain(op: g.Operation) -> bool:
    """Whether it is a float product of each whole row, and no more."""
    if not isinstance(op, g.Dense) or op.layer.is_int8 or op.layer.activation != g.Activation():
        return False
    return (op.time, op.across, op.channels) == (g.Slide(op.source.rows), g.Slide(1), op.source.width)


def _holds_states(op: g.Operation) -> bool:
    copies = isinstance(op, g.Gather | g.Concat)
    return isinstance(op, g.Recurrent) or (copies and all(map(_holds_states, op.sources)))
