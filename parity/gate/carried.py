"""Run a model with a state over rows in order. Each answer ends with the state that ends the next sample."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, DiskArray, chunk_rows, chunks, joined, run_edges
from sparsegate.parity.data.market import Floats, Market, Rows, Samples, StoredMarket
from sparsegate.parity.data.timeline import clock
from sparsegate.parity.errors import BadInput
from sparsegate.parity.trading.backtest import stretches

Step = Callable[[Floats], Floats]

SHORTEST_RUN = 32  # rows that each place in a batch runs in order, however large the batch


class Stream(Protocol):
    def push(self, row: Floats) -> Floats | None: ...

    def reset(self) -> None: ...


def with_states(market: StoredMarket, step: Step, state: int) -> StoredMarket:
    """Each row followed by the state in which it finds the model: zeros after a gap, and on a new symbol."""

    def parts() -> Iterator[Floats]:
        last, segment = np.zeros(state, np.float32), None
        for chunk in chunks(len(market), chunk_rows(len(market.feature_names) + state)):
            samples, segments = np.pad(market.features[chunk], ((0, 0), (0, state))), market.segment[chunk]
            samples[0, -state:] = last if segments[0] == segment else 0
            answers = in_order(step, samples, np.flatnonzero(np.r_[True, np.diff(segments) != 0]), state)
            if not (finite := np.isfinite(answers).all(1)).all():
                when = clock(int(market.times[chunk.start + int(finite.argmin())]))
                raise BadInput(f"{market.source}: the model's outputs or state are not finite from {when} UTC on")
            last, segment = answers[-1, -state:], segments[-1]
            yield samples[:, -state:]

    states = DiskArray(np.float32, (state,))
    for part in parts():
        states.append(part)
    both = Derived(lambda *own: np.concatenate(own, -1), market.features, states)
    names = (*market.feature_names, *(f"state[{place}]" for place in range(state)))
    return replace(market.with_features(both), feature_names=names, state=state)


def without_states(market: Market) -> Market:
    width = len(market.feature_names) - market.state
    features, categories = (
        np.ascontiguousarray(market.features[:, :width]),
        [own for own in market.categories if own < width],
    )
    return replace(
        market, features=features, feature_names=market.feature_names[:width], categories=(*categories,), state=0
    )


def run_carried(step: Step, samples: Samples, batch_size: int) -> Floats:
    """The outputs, where each place in a batch runs consecutive rows from the state that the first of them holds.

    At batch 1 those are whole stretches.
    """
    state, count = samples.market.state, len(samples)
    edges = run_edges(stretches(samples.market, samples.rows))
    since_start = np.arange(count) - edges[:-1].repeat(np.diff(edges))
    starts = since_start % max(-(-count // batch_size), SHORTEST_RUN) == 0

    def in_whole_batches(some: Floats) -> Floats:
        if len(some) == batch_size:
            return step(some)
        filled = np.resize(some, (-(-len(some) // batch_size), batch_size, some.shape[1]))
        return np.concatenate([np.array(step(batch)) for batch in filled])[: len(some)]

    return in_order(in_whole_batches, samples[:], np.flatnonzero(starts), state)[:, :-state]


def stream_carried(stream: Stream, market: StoredMarket, rows: Array, on_progress: Callable[[float], None]) -> Array:
    """The outputs at `rows`, from a stream that was pushed every row since the last gap, as it will be when served."""
    edges, width = run_edges(market.segment), len(market.feature_names) - market.state

    def parts() -> Iterator[Floats]:
        pushed = 0
        for chunk in chunks(len(rows)):
            wanted, outputs = rows[chunk], []
            for run in np.split(wanted, np.flatnonzero(np.diff(market.segment[wanted])) + 1):
                if not (first := int(edges[edges.searchsorted(run[0], "right") - 1])) < pushed:
                    stream.reset()
                    pushed = first
                for part in chunks(int(run[-1]) + 1 - pushed, chunk_rows(len(market.feature_names))):
                    start, stop = pushed + part.start, pushed + part.stop
                    answers = np.array([stream.push(row.copy()) for row in market.features[start:stop][:, :width]])
                    outputs.append(answers[run[(run >= start) & (run < stop)] - start])
                pushed = int(run[-1]) + 1
            on_progress(chunk.stop / len(rows))
            yield np.concatenate(outputs)

    return joined(parts())


def in_order(step: Step, samples: Floats, starts: Rows, state: int) -> Floats:
    """All the runs that begin at `starts` go side by side. Every later sample is given the state before it."""
    lengths = np.diff(starts, append=len(samples))
    order = np.argsort(-lengths, kind="stable")
    rows, answers = starts[order], np.empty((len(samples), state), np.float32)
    running = np.searchsorted(-lengths[order], -np.arange(lengths.max(initial=0)))
    for time, count in enumerate(running):
        now = rows[:count] + time
        if time:
            samples[now, -state:] = answers[now - 1, -state:]
        answer = step(samples[now])
        if not time:
            answers = np.empty((len(samples), answer.shape[1]), np.float32)
        answers[now] = answer
    return answers
