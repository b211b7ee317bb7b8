"""Checks on a ranking rule's baskets. Nearly every row is flat under both models, whatever they pick."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import log

import numpy as np

from sparsegate.parity.data.arrays import (
    Array,
    Derived,
    Indices,
    Range,
    allocate,
    computed,
    joined,
    largest,
    run_edges,
    sums_between,
    total,
)
from sparsegate.parity.data.market import Floats
from sparsegate.parity.data.timeline import Timeline, between, clock
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.bounds import Errors, Values
from sparsegate.parity.gate.checks import check
from sparsegate.parity.gate.local import FALSE_ALARMS, TIES_FLIPPED, LocalChecks, divergence, most_by_chance
from sparsegate.parity.gate.paired import PairedTrades, densest
from sparsegate.parity.gate.persistence import persistence
from sparsegate.parity.gate.positions import Decider
from sparsegate.parity.gate.results import BasketMatch, Check
from sparsegate.parity.limits import BLOCKS, ROWS, GateSettings
from sparsegate.parity.trading.book import CrossSections


class Baskets:
    """The dense model's: the symbols that it holds, at each time at which it treats some otherwise than the rest."""

    def __init__(self, decider: Decider, outputs: Array, positions: Array, margins: Callable[[], Array]) -> None:
        self.decider, self.outputs, self.positions, self._margins = decider, outputs, positions, margins
        self.rule, self.limits, self.market = decider.rules.decision, decider.rules.gate, decider.book.market
        self.held, times = allocate(len(positions), np.bool_), []
        for places, sections in decider.cross_sections():
            own = positions[places][sections.places]
            chooses = self.rule.differ(sections.reduce(np.maximum, own), sections.reduce(np.minimum, own))
            held = np.zeros(len(places), bool)
            held[sections.places] = self.rule.differ(own, 0) & chooses[sections.number]
            self.held[places] = held
            times.append(sections.times[sections.reduce(np.add, held[sections.places]) > 0])
        self.times = joined(times)
        self._places = computed(lambda places, held: places[held], Range(len(positions)), self.held)

    def evidence(self, limits: GateSettings) -> list[Check]:
        """It lies in the baskets alone."""
        independent = len(self._places) // self._persistence if len(self._places) else 0
        counts = (
            (checks.BASKETS, "min_rows", len(self.times), BLOCKS * min(limits.min_rows, ROWS) // ROWS),
            (checks.HOLDINGS, "min_stretches", independent, limits.stretches),
        )
        return [check(name, key, "count", n, "at least", limit, may_fail=False) for name, key, n, limit in counts]

    def against(self, paired: PairedTrades) -> "PairedBaskets":
        def by_time(places: Indices, sections: CrossSections) -> Values:
            held, wrong, own = (
                values[places][sections.places] for values in (self.held, paired.wrong, paired.candidate.positions)
            )
            size, matched = sections.reduce(np.add, held), sections.reduce(np.add, held & ~wrong)
            larger = np.maximum(size, sections.reduce(np.add, self.rule.differ(own, 0)))
            return np.column_stack([larger, larger - matched])[size > 0]

        counts = joined(by_time(*chunk) for chunk in self.decider.cross_sections())
        return PairedBaskets(self, paired, *(Derived(lambda part, n=n: part[..., n], counts) for n in range(2)))

    def among_held(self, values: Array) -> Array:
        return computed(values.__getitem__, self._places)

    @cached_property
    def local(self) -> LocalChecks:
        outputs, margins = self.among_held(self.outputs), self.among_held(self._margins())
        return LocalChecks(self.market, self._rows, self.timeline, outputs, margins, self.limits, self._persistence)

    @cached_property
    def near_ties(self) -> Array:
        """How many each basket has."""
        timeline = self.timeline
        return sums_between(timeline.ordered(self.local.near_tie), run_edges(timeline.times))

    def rank_correlations(self, outputs: Array) -> Array | None:
        """Spearman's, for each time at which the dense model's scores differ. None where no output is the score."""
        if (column := self.rule.score_output) is None and outputs.shape[1] > 1:
            return None

        def by_time(places: Indices, sections: CrossSections) -> Values:
            dense, own = (
                _centred_ranks(sections, values[places][sections.places, column or 0])
                for values in (self.outputs, outputs)
            )
            both, first, second = (sections.reduce(np.add, part) for part in (dense * own, dense**2, own**2))
            return np.compress(first > 0, both / np.sqrt(first * second).clip(min=1e-300))

        found = joined(by_time(*chunk) for chunk in self.decider.cross_sections())
        return found if len(found) else None

    @cached_property
    def _rows(self) -> Array:
        return self.among_held(self.decider.book.rows)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(computed(self.market.times.__getitem__, self._rows))

    @cached_property
    def _persistence(self) -> float:
        return persistence(self.market, self._rows, self.timeline, self.among_held(self.positions))


@dataclass(frozen=True)
class PairedBaskets:
    """For each basket: the symbols in the larger of the two models', and how many of those places differ."""

    dense: Baskets
    paired: PairedTrades
    sizes: Array
    missed: Array

    @cached_property
    def errors(self) -> Errors:
        blocks = min(BLOCKS, len(self.sizes))
        counts, sizes = (
            sums_between(values, np.arange(blocks + 1) * len(values) // blocks) for values in (self.missed, self.sizes)
        )
        return Errors.of(self.dense.among_held(self.paired.wrong), counts, sizes, self.paired.errors.look)

    def overlap(self, limits: GateSettings, may_fail: bool) -> Check:
        kept, least = self.errors.rate().complement(), limits.min_agreement
        return check(checks.OVERLAP, "min_agreement", "share", kept, "at least", least, may_fail=may_fail)

    def worst_stretch(self, limits: GateSettings, may_fail: bool) -> Check:
        """No window is shorter than it would be on the fewest rows that can pass."""
        timeline, zone = self.dense.timeline, self.dense.market.zone
        width = min(max(round(limits.stretch_share * max(len(timeline), ROWS)), 1), len(timeline))
        most, start = densest(timeline.ordered(self.dense.among_held(self.paired.wrong)), width)
        where = f"{between(int(timeline.times[start]), int(timeline.times[start + width - 1]), zone)} {zone}"
        kept, least, key = 1 - most / width, limits.min_stretch_agreement, "min_stretch_agreement"
        return check(checks.BASKET_STRETCH, key, "share", kept, "at least", least, detail=where, may_fail=may_fail)

    def local_checks(self) -> list[Check]:
        dense, own = map(self.dense.among_held, self.paired.decisions)
        return [self._worst_basket(), self.dense.local.agreement(checks.LOCAL_OVERLAP, dense, own, self.paired.levels)]

    def summary(self, outputs: Array) -> BasketMatch:
        count, correlations = len(self.sizes), self.dense.rank_correlations(outputs)
        return BasketMatch(
            baskets=count,
            size=float(total(self.sizes)) / count,
            overlap=1 - self.errors.rate().estimate,
            least_overlap=1 - largest(Derived(np.divide, self.missed, self.sizes))[0],
            differing=float(total(Derived(np.sign, self.missed))) / count,
            rank_correlation=None if correlations is None else float(total(correlations)) / len(correlations),
            least_rank_correlation=None if correlations is None else -largest(Derived(np.negative, correlations))[0],
        )

    def _worst_basket(self) -> Check:
        """The scan takes a run of like errors for one accident, and so would excuse a basket that is wholly wrong."""
        dense, by_chance = self.dense, log(len(self.sizes) / FALSE_ALARMS)
        allowed = 1 - dense.limits.local_agreement
        expected = Derived(
            lambda ties, size: np.maximum(allowed, TIES_FLIPPED * ties / size), dense.near_ties, self.sizes
        )

        def excess(missed: Values, size: Values, usual: Values) -> Values:
            return np.asarray(size * divergence(np.maximum(missed / size, usual), usual))

        _, at = largest(Derived(excess, self.missed, self.sizes, expected))
        size, zone = float(self.sizes[at]), dense.market.zone
        kept, limit = 1 - float(self.missed[at]) / size, 1 - most_by_chance(float(expected[at]), by_chance / size)
        detail = f"of {size:,.0f} symbols, at {clock(int(dense.times[at]), zone)} {zone}"
        return check(checks.WORST_BASKET, "min_local_agreement", "share", kept, "at least", limit, detail=detail)


def _centred_ranks(sections: CrossSections, scores: Floats) -> Values:
    """Equal scores share their mean rank."""
    return (sections.ranks(scores) - sections.ranks(-scores)) / 2
