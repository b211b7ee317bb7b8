"""A rule's positions on any number of rows, with its memory carried from one chunk to the next."""

from collections.abc import Iterator

import numpy as np

from sparsegate.parity.data.arrays import Array, chunks, joined, whole_runs
from sparsegate.parity.errors import BadInput
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import Positions

MOST_FUNCTION_VALUES = 1 << 28  # outputs in one call of the user's rule, which is 1 GB


def positions_of(rules: Rules, outputs: Array, stretch: Array) -> Array:
    """What `rules.decide` would give for all the rows at once."""
    return joined((_by_function if rules.decision.function else _by_built_in_rule)(rules, outputs, stretch))


def _by_built_in_rule(rules: Rules, outputs: Array, stretch: Array) -> Iterator[Positions]:
    last = 0.0
    for chunk in chunks(len(outputs)):
        lead = int(rules.decision.entry is not None and chunk.start > 0)
        rows = slice(chunk.start - lead, chunk.stop)
        scores = outputs[rows]
        if lead:  # thresholds remember only the last position, and an infinite score takes it up again
            scores = np.concatenate([np.full_like(scores[:1], last and last * np.inf), scores[1:]])
        positions = rules.decide(scores, stretch[rows])[lead:]
        last = float(positions[-1])
        yield positions


def _by_function(rules: Rules, outputs: Array, stretch: Array) -> Iterator[Positions]:
    """The user's function may remember anything, so it gets whole stretches."""
    most = MOST_FUNCTION_VALUES // outputs.shape[1]
    for chunk in whole_runs(stretch):
        if chunk.stop - chunk.start > most:
            raise BadInput(
                f"[decision] function {rules.decision.function} is called on whole stretches, and one of them is over "
                f"the limit of {most:,} rows. Use a built-in rule, or lower [data] gap_seconds so that pauses end them"
            )
        yield rules.decide(outputs[chunk], stretch[chunk])
