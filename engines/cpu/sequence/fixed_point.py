"""Where a recurrent layer may multiply in 16-bit fixed point, and how its weights are rounded for that.

A hidden state lies in [-1, 1], so 16 bits hold it with no calibration, at half of float's bytes and multiplications.
The errors that reach the outputs come mostly through the tanh candidate, and from the last rows of the window. In those
rows, the fine ones, the candidate stays in float. The rows before them are coarse.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu.packing import Array, padded
from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import BadFeatures

ONE = 2**15 - 1  # the code of a state of 1
COARSE_SPAN, FINE_SPAN = 32, 16  # inputs that share a scale and a 32-bit sum. Fewer leave more bits for each weight
FEWEST_UNITS = 32  # narrower layers gain nothing
FEWEST_FINE_ROWS = 8
TRIAL_SAMPLES = 256
TYPICAL_ERROR, LARGEST_ERROR = 2e-5, 1e-4  # of the outputs' spread, in the trial


def rounded(weight: Array, span: int) -> tuple[Array, Array]:
    """Codes by (output, span, input), and for each span the finest scale at which its sum cannot overflow."""
    spans = padded(weight.astype(np.float64), 1, span).reshape(len(weight), -(-weight.shape[1] // span), span)
    # Rounding adds at most a half to each code, so a span's magnitudes total under 2^16. No state's passes 2^15.
    scales = np.maximum(abs(spans).max(2) / ONE, abs(spans).sum(2) / (2**16 - span))
    scales = np.maximum(scales, 1e-30)  # so that none is zero, or becomes subnormal
    return np.rint(spans / scales[..., None]).astype(np.int16), scales


def readers_of_states(graph: g.Graph) -> dict[g.Operation, g.Recurrent]:
    """The operations that multiply hidden states into gates, each with the layer whose gates those are."""
    found: dict[g.Operation, g.Recurrent] = {}
    for cell in graph.operations:
        if isinstance(cell, g.Recurrent) and cell.width >= FEWEST_UNITS:
            found[cell] = cell
            if _is_plain(cell.source) and _holds_states(cell.source.source):
                found[cell.source] = cell
    return found


def fewest_fine_rows(graph: g.Graph, engine_with: Callable[[int | None], Engine]) -> int | None:
    """Try fixed point against float, on seeded inputs. None where there is nothing to gain, or too much to lose.

    No bound on one step bounds the outputs: a recurrence may forget an error, or amplify it.
    """
    rows = max((cell.rows for cell in readers_of_states(graph).values()), default=0)
    if not rows:
        return None
    x = np.random.default_rng(0).standard_normal((TRIAL_SAMPLES, *graph.input_shape), np.float32)
    with suppress(BadFeatures):  # the model overflows on such inputs
        expected = engine_with(None)(x).astype(np.float64)
        spread = expected.std()
        for doublings in range(((rows - 1) // FEWEST_FINE_ROWS).bit_length() + 1):
            fine_rows = min(FEWEST_FINE_ROWS << doublings, rows)
            errors = abs(engine_with(fine_rows)(x) - expected)
            if np.sqrt(np.mean(errors**2)) < TYPICAL_ERROR * spread and errors.max() < LARGEST_ERROR * spread:
                return fine_rows
    return None


def _is_plain(op: g.Operation) -> bool:
    """Whether it is a float product of each whole row, and no more."""
    if not isinstance(op, g.Dense) or op.layer.is_int8 or op.layer.activation != g.Activation():
        return False
    return (op.time, op.across, op.channels) == (g.Slide(op.source.rows), g.Slide(1), op.source.width)


def _holds_states(op: g.Operation) -> bool:
    copies = isinstance(op, g.Gather | g.Concat)
    return isinstance(op, g.Recurrent) or (copies and all(map(_holds_states, op.sources)))
