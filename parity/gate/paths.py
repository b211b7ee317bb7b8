"""Run an engine over rows, in each of the ways that it will be served."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparsegate.parity.data.market import Floats, Samples
from sparsegate.parity.data.timeline import clock
from sparsegate.parity.errors import BadInput, ParityError
from sparsegate.parity.gate.carried import Stream, run_carried
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import stretches

Model = Callable[[Floats], Floats]
OnProgress = Callable[[float], None]  # the share of the rows that is done

CHUNK_ROWS = 256
RECORDED_ROWS = 2048
# Of the outputs' spread. Half precision and rounding in a text file stay below it, and another model does not.
RECORDED_TOLERANCE = 0.05


class BadOutputs(ParityError, ValueError):
    """An engine did not give one row of outputs for each sample."""


def run_batched(engine: Model, samples: Samples, batch_size: int, on_progress: OnProgress | None = None) -> Floats:
    """The outputs for all samples, from calls of `batch_size` and one for the remainder.

    Samples too few for one whole batch are repeated to fill it, since an engine may run other code for a smaller one.
    """
    if samples.market.state:
        return run_carried(engine, samples, batch_size)
    if 0 < len(samples) < batch_size:
        return run_batched(engine, _repeated(samples, batch_size), batch_size, on_progress)[-len(samples) :]
    outputs = np.empty((len(samples), 0), np.float32)
    # Windows are cut for many small calls at once, which would otherwise cost more than the engine does.
    chunk = batch_size * max(CHUNK_ROWS // batch_size, 1)
    for first in range(0, len(samples), chunk):
        inputs = samples[first : first + chunk]
        for start in range(0, len(inputs), batch_size):
            batch = inputs[start : start + batch_size]
            answer = np.asarray(engine(batch))
            answer = answer[:, None] if answer.ndim == 1 else answer
            if first + start == 0 and answer.ndim == 2:
                outputs = np.empty((len(samples), answer.shape[1]), np.float32)
            if answer.shape != (len(batch), outputs.shape[1]):
                raise BadOutputs(f"a batch of {len(batch)} gave outputs of shape {answer.shape}")
            outputs[first + start : first + start + len(batch)] = answer
        if on_progress:
            on_progress((first + len(inputs)) / len(samples))
    return outputs


def _repeated(samples: Samples, count: int) -> Samples:
    """`count` samples that end with `samples`, whose outputs then come from the places that only this size has."""
    return replace(samples, rows=samples.rows[np.arange(-count, 0) % len(samples)])


def run_streamed(stream: Stream, samples: Samples, on_progress: OnProgress | None = None) -> Floats:
    """The outputs for all samples, pushing one row at a time and starting afresh after each gap."""
    features = samples.market.features
    starts = np.diff(stretches(samples.market, samples.rows)[:], prepend=-1) != 0
    outputs = np.empty((len(samples), 0), np.float32)
    for index, row in enumerate(samples.rows):
        if starts[index]:
            stream.reset()
            for earlier in features[row + 1 - samples.window : row]:
                if stream.push(earlier.copy()) is not None:
                    raise BadOutputs(f"the stream answered before it held a window of {samples.window} rows")
        answer = stream.push(features[row].copy())
        if answer is None:
            raise BadOutputs(f"the stream gave no answer for a full window of {samples.window} rows")
        if index == 0:
            outputs = np.empty((len(samples), answer.size), np.float32)
        if answer.size != outputs.shape[1]:
            raise BadOutputs(f"the stream gave {answer.size} outputs after giving {outputs.shape[1]}")
        outputs[index] = answer.ravel()
        if on_progress and (index % CHUNK_ROWS == 0 or index + 1 == len(samples)):
            on_progress((index + 1) / len(samples))
    return outputs


def check_recorded(dense: Model, samples: Samples, rules: Rules) -> str:
    """Hold the loaded model against outputs recorded from the user's own. Returns a note for the verdict."""
    market = samples.market
    if market.recorded is None:
        return "The dense model itself is unchecked: [data] recorded names no outputs of your own model."
    rows = samples.rows[np.isfinite(market.recorded.sum(1))[samples.rows]]
    if not len(rows):
        raise BadInput(f"{market.source}: the [data] recorded columns are empty on every row that could be checked")
    rows = rows[np.linspace(0, len(rows) - 1, min(RECORDED_ROWS, len(rows))).astype(np.int64)]
    recorded, outputs = market.recorded[rows], run_batched(dense, replace(samples, rows=rows), CHUNK_ROWS)
    if recorded.shape != outputs.shape:
        given, wanted = recorded.shape[1], outputs.shape[1]
        raise BadInput(f"{market.source}: [data] recorded names {given} columns, and the model has {wanted} outputs")
    # Users often record probabilities from a model that gives logits.
    forms = [form for form in (outputs, rules.probabilities(outputs)) if form is not None]
    errors = min((abs(form[:, -recorded.shape[1] :] - recorded).max(1) for form in forms), key=np.sum)
    allowed = RECORDED_TOLERANCE * recorded.std(0).max() + 1e-4 * abs(recorded).max()
    off = ~(errors <= allowed)
    if off.mean() > 0.01:
        worst = int(errors.argmax())
        raise BadInput(
            f"{market.source}: the loaded model differs from the recorded outputs on {off.sum():,} of {len(rows):,} "
            f"rows. At {clock(int(market.times[rows[worst]]))} UTC it gives {outputs[worst]}, and {recorded[worst]} "
            "was recorded. Check the model's class and arguments, the checkpoint, and the features' order and scaling"
        )
    return (
        f"The dense model matches your recorded outputs on {len(rows) - off.sum():,} of {len(rows):,} rows checked "
        f"(largest difference {errors.max():.2g})."
    )
