"""Orders of the judged rows in which those that one fault would strike lie together, and the windows over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import (
    Array,
    Derived,
    Indices,
    chunks,
    computed,
    row_maxima,
    run_edges,
    taken,
    thinned,
)
from sparsegate.parity.data.market import Floats, StoredMarket
from sparsegate.parity.data.sorting import Sorting
from sparsegate.parity.data.timeline import DAY, Timeline, between, local_seconds

SHORTEST = 16
SCALE_ROWS = 65_536
CACHED_VALUES = 1 << 17  # worked on at once, so that they stay in the processor's cache


@dataclass(frozen=True)
class Order:
    ordered: Callable[[Array], Array]  # puts an array with an entry for each judged row in this order
    name: Callable[[Indices], str]  # for the rows of one window, by their places among the judged rows
    groups: Indices | None = None  # the edges of windows to try besides the regular ones
    # Only windows near the start. A thin band of distances further in may hold nothing but near ties.
    outermost: bool = False

    def windows(self, rows: int) -> Iterator[tuple[Indices, Indices, int]]:
        """Starts and stops, a chunk at a time from the shortest windows, and how many windows have that length."""
        length = float(SHORTEST)
        while (width := round(length)) < rows:
            last, step = min(rows - width, width) if self.outermost else rows - width, max(width // 4, SHORTEST // 2)
            count = -(-last // step) + 1
            for chunk in chunks(count):
                starts = np.minimum(np.arange(chunk.start, chunk.stop) * step, last)
                yield starts, starts + width, count
            length *= 2 if width < 4 * SHORTEST else sqrt(2)
        yield np.array([0]), np.array([rows]), 1
        if self.groups is not None:
            yield self.groups[:-1], self.groups[1:], len(self.groups) - 1


def by_clock(market: StoredMarket, rows: Array, timeline: Timeline, second: Array) -> Iterator[Order]:
    """The rows' own order is the first. `second` is each one's time of day."""

    def dates(chosen: Indices) -> str:
        return f"{between(*market.time_range(rows[chosen]), market.zone)} {market.zone}"

    def hours(chosen: Indices) -> str:
        first, last = (f"{s // 3600:02}:{s // 60 % 60:02}:{s % 60:02}" for s in np.sort(second[chosen])[[0, -1]])
        return f"{first} to {last} {market.zone} on any day"

    symbol = taken(market.symbol, rows)
    edges = run_edges(symbol)
    first, last = local_seconds(np.array(timeline.time_range), market.zone) // DAY
    several_symbols, several_days = len(edges) > 2, last > first
    yield Order(lambda values: values, dates, edges if several_symbols else None)
    if several_symbols:
        yield Order(timeline.ordered, dates)
    if several_days:
        yield Order(Sorting(second).ordered, hours)
    if several_days and several_symbols:
        yield Order(Sorting(Derived(lambda code, at: code.astype(np.int64) * DAY + at, symbol, second)).ordered, hours)


def by_distance(features: Array, dense_outputs: Array) -> Iterator[Order]:
    of_features, of_outputs = z_scores(features), z_scores(dense_outputs)
    yield _outwards("the features' root mean square", of_features, 0)
    yield _outwards("the furthest feature", of_features, 1)
    yield _outwards("the furthest output", of_outputs, 1)


def z_scores(values: Array) -> Array:
    """The root mean square and the largest of each row's distances from the mean, in standard deviations."""
    sample = thinned(values, SCALE_ROWS)
    center, spread = sample.mean(0, np.float64).astype(np.float32), sample.std(0, np.float64)
    # A column that is constant in the sample is far out wherever it is not.
    scale = (1 / np.where(spread > 1e-30, spread, 1e-6)).astype(np.float32)

    def distances(part: Floats) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            scores = abs(part - center) * scale
            return np.stack([np.sqrt(np.einsum("ij,ij->i", scores, scores) / len(scale)), row_maxima(scores)], 1)

    return computed(distances, values, size=max(CACHED_VALUES // len(scale), 256))


def _outwards(measure: str, scores: Array, column: int) -> Order:
    def name(chosen: Indices) -> str:
        distance = scores[chosen][:, column]
        return f"with {measure} {distance.min():.1f} to {distance.max():.1f} standard deviations out"

    return Order(Sorting(Derived(lambda part: -part[:, column], scores)).ordered, name, outermost=True)
