"""Checks that no group of rows is wrong, however small a share of all the rows it is.

The rows are put in several orders, so that those that one fault would strike lie together, and each order is scanned
with windows of every length. A window blocks a pass only if neither chance nor the size of the search explains it.
"""

from collections import Counter
from math import log2
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from sparsegate.parity.data.arrays import (
    Array,
    Derived,
    Indices,
    Range,
    chunks,
    computed,
    cumulative,
    joined,
    largest,
    taken,
    thinned,
    total,
)
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.data.timeline import DAY, Timeline, local_seconds
from sparsegate.parity.gate.bounds import Values
from sparsegate.parity.gate.checks import LOCAL_OUTPUTS, check
from sparsegate.parity.gate.orders import SHORTEST, Order, by_clock, by_distance
from sparsegate.parity.gate.results import Check, TimeOfDay
from sparsegate.parity.limits import GateSettings

FALSE_ALARMS = 0.01  # for the whole search, if every group lay exactly at the limit
# Noise that just meets a 95% limit flips about a third of the decisions on the tenth of rows nearest to a tie.
NEAR_TIES, TIES_FLIPPED = 0.1, 1 / 3
LONGEST_RUN = 4  # independent stretches. A longer run of errors is not one accident
FEWEST_BLOCKS = 20  # to estimate a variance from
# A group's mean output error may be LOCAL_ERROR × (1 + FEW_ROWS / √rows) times the limit on the average.
LOCAL_ERROR, FEW_ROWS = 1.5, 5.0
TIME_OF_DAY_SECONDS = 300
SAMPLED_ROWS = 1 << 17  # that set what a near tie is, and that describe a window
COUNTED_RUN = 1 << 17  # rows. A longer run of errors excuses no more than one of this length


class LocalChecks:
    """For any candidate on these rows, which need not be consecutive.

    `margins` are the dense model's distances from a tie, and `persistence` is the rows in one independent stretch.
    """

    def __init__(
        self,
        market: StoredMarket,
        rows: Array,
        timeline: Timeline,
        dense_outputs: Array,
        margins: Array,
        limits: GateSettings,
        persistence: float,
    ) -> None:
        self.market, self.rows, self.limits = market, rows, limits
        self._longest_run = round(LONGEST_RUN * persistence)
        times = taken(market.times, rows)
        self._second = computed(lambda part: (local_seconds(part, market.zone) % DAY).astype(np.int32), times)
        self._orders = [
            *by_clock(market, rows, timeline, self._second),
            *by_distance(taken(market.features, rows), dense_outputs),
        ]
        near = np.quantile(thinned(margins, SAMPLED_ROWS), NEAR_TIES)
        self.near_tie = computed(lambda part: part < near, margins)

    def by_time_of_day(self, wrong: Array) -> TimeOfDay:
        rows, errors = np.zeros((2, DAY // TIME_OF_DAY_SECONDS), np.int64)
        for chunk in chunks(len(wrong)):
            part = self._second[chunk] // TIME_OF_DAY_SECONDS
            rows += np.bincount(part, minlength=len(rows))
            errors += np.bincount(part[wrong[chunk]], minlength=len(rows))
        used = np.flatnonzero(rows)
        minute = used * (TIME_OF_DAY_SECONDS // 60)
        return TimeOfDay(minute=minute.tolist(), rows=rows[used].tolist(), wrong=errors[used].tolist())

    def agreement(self, name: str, dense: Array, candidate: Array, levels: Values) -> Check:
        """For both models' decisions, which are among `levels`."""
        allowed, judged = 1 - self.limits.local_agreement, len(dense)
        kinds = computed(lambda first, second: _kinds(first, second, levels), dense, candidate)
        in_time = computed(lambda part: part.clip(max=min(self._longest_run, COUNTED_RUN)), _run_lengths(kinds))
        searches, overall = len(self._orders) * max(log2(judged / SHORTEST), 1), total(Derived(np.sign, kinds)) / judged
        # How far beyond chance, the share that is wrong, the share expected, the evidence allowed, and the rows.
        worst = 0.0, float(overall), allowed, 0.0, self._orders[0], slice(0, judged)
        for order in self._orders if overall else ():
            own_kinds, lengths = order.ordered(kinds), order.ordered(in_time)
            if order is not self._orders[0]:  # symbols or days that repeat each other repeat their accidents too
                lengths = Derived(np.maximum, lengths, _run_lengths(own_kinds))
            summed = Derived(np.sign, own_kinds), order.ordered(self.near_tie), lengths
            errors, ties, runs = (cumulative(values, np.int64) for values in summed)
            dispersion = _Dispersion(errors)
            for starts, stops, tried in order.windows(judged):
                count = errors[stops] - errors[starts]
                if not (over := count > allowed * (stops - starts)).any():
                    continue
                starts, stops, count = starts[over], stops[over], count[over]
                rows = stops - starts
                expected = np.maximum(allowed, TIES_FLIPPED * (ties[stops] - ties[starts]) / rows)
                burst = np.maximum((runs[stops] - runs[starts]) / count, dispersion.at(rows))
                by_chance = np.log(searches * np.minimum(judged / rows, tried) / FALSE_ALARMS) * burst / rows
                excess = divergence(np.maximum(count / rows, expected), expected) / by_chance
                if excess[at := excess.argmax()] > worst[0]:
                    where = slice(starts[at], stops[at])
                    worst = excess[at], count[at] / rows[at], expected[at], by_chance[at], order, where
        _, share, usual, evidence, order, where = worst
        limit, detail = 1 - most_by_chance(usual, evidence), self._describe(order, where)[0]
        return check(name, "min_local_agreement", "share", 1 - share, "at least", limit, detail=detail)

    def outputs(self, errors: Array, by_row: Array) -> Check:
        """For the errors that `ServedOutputError` gives, and each row's largest."""
        most, row = largest(by_row)
        # The error as a multiple of what that many rows are allowed, the error, and the rows.
        worst = most / allowance(1), most, self._orders[0], slice(row, row + 1)
        for order in self._orders:
            before = cumulative(order.ordered(by_row), np.float64)
            for starts, stops, _ in order.windows(len(by_row)):
                mean = (before[stops] - before[starts]) / (stops - starts)
                excess = mean / allowance(stops - starts)
                if excess[at := excess.argmax()] > worst[0]:
                    worst = excess[at], mean[at], order, slice(starts[at], stops[at])
        _, error, order, where = worst
        described, chosen = self._describe(order, where)
        detail = f"output {errors[chosen].mean(0).argmax()}, {described}"
        limit = self.limits.output_error * float(allowance(where.stop - where.start))
        return check(LOCAL_OUTPUTS, "max_output_error", "error", error, "at most", limit, detail=detail)

    def _describe(self, order: Order, where: slice) -> tuple[str, Indices]:
        """A window in words, and the places of the rows that stand for it."""
        count = int(where.stop - where.start)
        spaced = np.linspace(where.start, where.stop - 1, min(count, SAMPLED_ROWS)).round().astype(np.int64)
        chosen = np.sort(order.ordered(Range(len(self.rows)))[spaced])
        symbols = np.unique(self.market.symbol[self.rows[chosen]])
        named = f" of {self.market.symbols[symbols[0]]}" if len(symbols) == 1 < len(self.market.symbols) else ""
        return f"on {count:,} row{'s' * (count > 1)}{named}, {order.name(chosen)}", chosen


class _Dispersion:
    """How many times more the count of errors varies between blocks of one order than it would for independent rows."""

    def __init__(self, errors: Array) -> None:
        found, width = [1.0], SHORTEST
        while (blocks := (len(errors) - 1) // width) >= FEWEST_BLOCKS:
            seen = Counter[int]()
            for chunk in chunks(blocks):
                counts = np.diff(errors[chunk.start * width : chunk.stop * width + 1 : width])
                seen.update(dict(zip(*(part.tolist() for part in np.unique(counts, return_counts=True)), strict=True)))
            counts, often = np.array(sorted(seen.items())).T
            # Without the worst blocks, or a fault would be its own excuse.
            usual = np.diff(often.cumsum().clip(max=blocks - 3 - blocks // 100), prepend=0)
            mean = counts @ usual / usual.sum()
            found.append(np.square(counts - mean) @ usual / usual.sum() / max(mean, 1e-9))
            width *= 2
        self._by_octave = np.maximum.accumulate(found)

    def at(self, rows: Indices) -> Values:
        octave = np.log2(2 * rows / SHORTEST).astype(np.int64)
        found: Values = self._by_octave[octave.clip(0, len(self._by_octave) - 1)]
        return found


def most_by_chance(expected: float, evidence: float) -> float:
    """The highest share of errors that is within `evidence` of the share expected, by Chernoff's bound."""
    if not evidence or not expected:
        return expected
    if divergence(1.0, expected) <= evidence:
        return 1.0
    return float(optimize.brentq(lambda share: divergence(share, expected) - evidence, expected, 1.0))


def divergence(share: Any, expected: Any) -> Any:
    """Kullback and Leibler's, for one row."""
    return special.rel_entr(share, expected) + special.rel_entr(1 - share, 1 - expected)


def allowance(rows: Any) -> Any:
    return LOCAL_ERROR * (1 + FEW_ROWS / np.sqrt(rows))


def _kinds(dense: Values, candidate: Values, levels: Values) -> NDArray[np.int32]:
    """Zero where the two agree, and otherwise a number for the pair of positions."""
    kinds, wrong = np.zeros(len(dense), np.int32), dense != candidate
    kinds[wrong] = levels.searchsorted(dense[wrong]) * len(levels) + levels.searchsorted(candidate[wrong])
    return kinds


def _run_lengths(kinds: Array) -> Array:
    """For each wrong row, how many in a row are wrong in the same way. One near tie can cause them all."""

    def lengths_in(chunk: slice) -> NDArray[np.int32]:
        start = max(chunk.start - COUNTED_RUN, 0)
        part = kinds[start : chunk.stop + COUNTED_RUN]
        wrong, lengths = np.flatnonzero(part), np.zeros(len(part), np.int32)
        run = np.cumsum((np.diff(wrong, prepend=-2) > 1) | (np.diff(part[wrong], prepend=0) != 0))
        lengths[wrong] = np.bincount(run).clip(max=COUNTED_RUN)[run]
        return lengths[chunk.start - start : chunk.stop - start]

    return joined(map(lengths_in, chunks(len(kinds))))
