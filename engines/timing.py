"""The one timing harness. Every latency that sparsegate reports comes from here."""

import gc
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter_ns

import numpy as np

from sparsegate.engines.engine import Floats

Runner = Callable[[Floats], object]
Setup = Callable[[Floats], Floats]  # runs before each call and off the clock, and gives the call its argument

ROUNDS = 7
FEWEST_ROUNDS = 3  # for a runner so slow that one call outlasts its turn
MOST_BATCHES = 512
WARM_SHARE = 0.2  # of each turn: the runner before has just emptied the caches
LONG_CALL = 20e6  # nanoseconds. Refilling the caches is lost in a call this long


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call."""

    p50: float
    p95: float
    p99: float
    spread: float  # the interquartile range of the rounds' medians, as a share of p50: the timing noise
    best: float  # the median of the fastest round
    calls: int
    mean: float = math.nan


def batches_of(inputs: Floats, batch: int, most: int = MOST_BATCHES) -> list[Floats]:
    """Distinct consecutive batches. Rows repeat only where there are too few for one batch."""
    if len(inputs) < batch:
        inputs = np.resize(inputs, (batch, *inputs.shape[1:]))
    starts = range(0, len(inputs) - batch + 1, batch)[:most]
    return [np.array(inputs[start : start + batch], np.float32, order="C") for start in starts]


def measure(
    runners: Mapping[str, Runner], inputs: Floats, batch: int, seconds: float, setups: Mapping[str, Setup] | None = None
) -> dict[str, Timing]:
    """Time the runners for about `seconds` in all. They take turns, so that a change in the host's speed hits all."""
    batches = batches_of(inputs, batch)
    feeds: dict[str, Iterator[Floats]] = {name: itertools.cycle(batches) for name in runners}
    feeds |= {name: map(setup, feeds[name]) for name, setup in (setups or {}).items()}
    rounds: dict[str, list[list[int]]] = {name: [] for name in runners}
    turn = seconds * 1e9 / (ROUNDS * max(len(runners), 1))
    order = np.random.default_rng(0)
    with _no_collection():
        last = {name: _calls(run, feeds[name], 0)[0] for name, run in runners.items()}  # may compile or allocate
        for _ in range(ROUNDS):
            for name in order.permutation(list(runners)):
                if len(rounds[name]) >= FEWEST_ROUNDS and last[name] > max(turn, LONG_CALL):
                    continue
                if last[name] < LONG_CALL:
                    _calls(runners[name], feeds[name], turn * WARM_SHARE)
                rounds[name].append(_calls(runners[name], feeds[name], turn * (1 - WARM_SHARE)))
                last[name] = min(rounds[name][-1])
    return {name: summarize(times) for name, times in rounds.items()}


def replay(runners: Mapping[str, Runner], calls: Sequence[Floats], seconds: float) -> dict[str, list[list[int]]]:
    """Nanoseconds for the same calls in the same order, in each round. It is for engines whose work depends on the row.

    Each runner has about `seconds`. Where the slowest cannot get through the calls in them, the last are left out.
    """
    rounds: dict[str, list[list[int]]] = {name: [] for name in runners}
    with _no_collection():
        warm = [_calls(run, iter(calls), seconds * 1e9 * WARM_SHARE / FEWEST_ROUNDS) for run in runners.values()]
        slowest = max(float(np.median(times)) for times in warm)
        calls = calls[: math.ceil(seconds * 1e9 / FEWEST_ROUNDS / slowest)]
        for _ in range(int(np.clip(seconds * 1e9 / slowest / len(calls), FEWEST_ROUNDS, ROUNDS))):
            for name, run in runners.items():
                rounds[name].append(_calls(run, iter(calls), math.inf))
    return rounds


@contextmanager
def _no_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def summarize(rounds: list[list[int]]) -> Timing:
    """From each round's nanoseconds."""
    times = np.concatenate(rounds) / 1e3
    medians = [float(np.median(calls)) / 1e3 for calls in rounds]
    p50, p95, p99 = (float(value) for value in np.percentile(times, (50, 95, 99)))
    low, high = np.percentile(medians, (25, 75))
    return Timing(
        p50, p95, p99, float(high - low) / p50 if p50 else math.inf, min(medians), len(times), float(times.mean())
    )


def _calls(run: Runner, feed: Iterator[Floats], nanoseconds: float) -> list[int]:
    """At least one call."""
    times, deadline = [], perf_counter_ns() + nanoseconds
    for features in feed:
        start = perf_counter_ns()
        run(features)
        end = perf_counter_ns()
        times.append(end - start)
        if end >= deadline:
            break
    return times
