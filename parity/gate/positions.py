"""A rule's positions on any number of rows, with its memory carried from one chunk to the next."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from sparsegate.parity.data.arrays import (
    Array,
    Derived,
    Indices,
    allocate,
    chunk_rows,
    chunks,
    computed,
    joined,
    thinned,
    whole_runs,
)
from sparsegate.parity.data.market import Floats, StoredMarket
from sparsegate.parity.data.timeline import Timeline
from sparsegate.parity.errors import BadInput
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import stretches
from sparsegate.parity.trading.book import Book, CrossSections
from sparsegate.parity.trading.decisions import Positions
from sparsegate.parity.trading.user_rule import Holdings

MOST_FUNCTION_VALUES = 1 << 28  # outputs and features in one call of the user's rule, which is 1 GB
NUDGES = (1 / 8, 1 / 16, 1 / 32, 1 / 128)  # in standard deviations of the outputs
FINEST = NUDGES[-1:]  # enough to find the nearest ties
NUDGE_PERIOD, SCALE_ROWS = 4099, 65_536


class Decider:
    """The rule on one set of rows, which are in order. Its memory ends with each `stretch`, by default at any hole."""

    def __init__(self, market: StoredMarket, rows: Array, rules: Rules, stretch: Array | None = None) -> None:
        self.book, self.rules = Book(market, rows), rules
        self.stretch = computed(np.asarray, stretches(market, rows) if stretch is None else stretch)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(computed(self.book.market.times.__getitem__, self.book.rows))

    def positions(self, outputs: Array) -> Array:
        """What `rules.decide` would give for all the rows at once."""
        if self.rules.decision.ranks:
            return self._by_time(outputs)
        return joined((self._by_function if self.rules.decision.function else self._by_built_in_rule)(outputs))

    def margins(self, outputs: Array, nudges: Sequence[float] = NUDGES) -> Array:
        """How far each row is from another decision.

        Where more than its own outputs settle that, it is the least nudge to all outputs that changes the decision.
        """
        rule = self.rules.decision
        if not (rule.tolerance or self.rules.is_relative):
            return computed(self.rules.margin, outputs)
        usual, positions = thinned(outputs, SCALE_ROWS), self.positions(outputs)
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (NUDGE_PERIOD, usual.shape[1]))
        low, high, steps = usual.min(0), usual.max(0), signs * usual.std(0)

        def nudged(size: float) -> Array:
            def move(part: Floats, rows: Indices) -> Floats:
                moved: Floats = part + size * steps[rows % NUDGE_PERIOD]
                return moved.clip(np.minimum(low, part), np.maximum(high, part))  # a probability stays one

            return Derived(move, outputs, self.book.rows)

        def least(margins: Array, size: float) -> Array:
            changed = Derived(rule.differ, positions, self.positions(nudged(size)))
            return computed(lambda own, flips: np.where(flips, np.minimum(own, abs(size)), own), margins, changed)

        margins = computed(lambda part: np.full(len(part), 2 * max(nudges), np.float32), positions)
        for size in (side * nudge for nudge in nudges for side in (1, -1)):
            with suppress(BadInput):  # a rule that refuses made-up outputs is excused no near tie
                margins = least(margins, size)
        return margins

    def cross_sections(self) -> Iterator[tuple[Indices, CrossSections]]:
        """Each chunk of whole times, as places among the rows."""
        return ((places, CrossSections(self.book[places])) for places in self.timeline.chunks())

    def mostly(self, chosen: Array) -> Array:
        """The rows of each time at which most symbols are `chosen`."""
        found = allocate(len(chosen), np.bool_)
        for places, sections in self.cross_sections():
            most = 2 * sections.reduce(np.add, chosen[places][sections.places]) >= sections.sizes
            found[places] = sections.for_rows(most[sections.number])
        return found

    @property
    def _features(self) -> int:
        return len(self.book.market.feature_names) * self.rules.reads_book

    def _by_built_in_rule(self, outputs: Array) -> Iterator[Positions]:
        last = 0.0
        for chunk in chunks(len(outputs)):
            lead = int(self.rules.decision.entry is not None and chunk.start > 0)
            rows = slice(chunk.start - lead, chunk.stop)
            scores = outputs[rows]
            if lead:  # thresholds remember only the last position, and an infinite score takes it up again
                scores = np.concatenate([np.full_like(scores[:1], last and last * np.inf), scores[1:]])
            positions = self.rules.decide(scores, self.stretch[rows])[lead:]
            last = float(positions[-1])
            yield positions

    def _by_function(self, outputs: Array) -> Iterator[Positions]:
        """The user's function may remember anything, so it gets whole stretches."""
        most = MOST_FUNCTION_VALUES // (outputs.shape[1] + self._features)
        for chunk in whole_runs(self.stretch, chunk_rows(self._features + 1)):
            if chunk.stop - chunk.start > most:
                raise BadInput(
                    f"{self.rules.function.name} is called on whole stretches, and one of them is over the limit of "
                    f"{most:,} rows. Use a built-in rule, or lower [data] gap_seconds so that pauses end them"
                )
            yield self.rules.decide(outputs[chunk], self.stretch[chunk], self.book[chunk])

    def _by_time(self, outputs: Array) -> Array:
        positions, holdings = allocate(len(outputs), np.float64), Holdings(self.book.market)
        for places in self.timeline.chunks(chunk_rows(self._features + 1)):
            positions[places] = self.rules.decide(outputs[places], self.stretch[places], self.book[places], holdings)
        return positions
