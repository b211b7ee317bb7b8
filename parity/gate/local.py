"""Checks that no group of rows is wrong, however small a share of all the rows it is.

The rows are put in several orders, so that those that one fault would strike lie together, and each order is scanned
with windows of every length. A window blocks a pass only if neither chance nor the size of the search explains it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import log2, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.gate.bounds import Values
from sparsegate.parity.gate.checks import LOCAL_AGREEMENT, LOCAL_OUTPUTS, check
from sparsegate.parity.gate.results import Check, TimeOfDay
from sparsegate.parity.gate.timeline import DAY, between, local_seconds
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import Positions

FALSE_ALARMS = 0.01  # for the whole search, if every group lay exactly at the limit
SHORTEST = 16
# Noise that just meets a 95% limit flips about a third of the decisions on the tenth of rows nearest to a tie.
NEAR_TIES, TIES_FLIPPED = 0.1, 1 / 3
LONGEST_RUN = 4  # independent stretches. A longer run of errors is not one accident
FEWEST_BLOCKS = 20  # to estimate a variance from
# A group's mean output error may be LOCAL_ERROR × (1 + FEW_ROWS / √rows) times the limit on the average.
LOCAL_ERROR, FEW_ROWS = 1.5, 5.0
TIME_OF_DAY_SECONDS = 300
CHUNK_ROWS = 65_536

Indices = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class _Order:
    indices: Indices  # into the judged rows
    name: Callable[[Indices], str]  # for the rows of one window
    groups: Indices | None = None  # the edges of windows to try besides the regular ones
    # Only windows near the start. A thin band of distances further in may hold nothing but near ties.
    outermost: bool = False

    def windows(self) -> Iterator[tuple[Indices, Indices]]:
        """The starts and stops of the windows of each length, from the shortest."""
        rows, length = len(self.indices), float(SHORTEST)
        while (width := round(length)) < rows:
            last = min(rows - width, width) if self.outermost else rows - width
            starts = np.append(np.arange(0, last, max(width // 4, SHORTEST // 2)), last)
            yield starts, starts + width
            length *= 2 if width < 4 * SHORTEST else sqrt(2)
        yield np.array([0]), np.array([rows])
        if self.groups is not None:
            yield self.groups[:-1], self.groups[1:]

    def totals(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sum of `values` before each place in this order."""
        before = np.zeros(len(values) + 1, np.int32 if values.dtype == bool else np.float64)
        np.cumsum(values[self.indices], dtype=before.dtype, out=before[1:])
        return before


class LocalChecks:
    """For any candidate on these rows, which need not be consecutive.

    `positions` are the dense model's, and `persistence` is the rows in one independent stretch.
    """

    def __init__(
        self, market: Market, rows: Rows, dense_outputs: Floats, positions: Positions, rules: Rules, persistence: float
    ) -> None:
        self.market, self.rows, self.positions, self.limits = market, rows, positions, rules.gate
        self._longest_run = round(LONGEST_RUN * persistence)
        self._second = (local_seconds(market.times[rows], market.zone) % DAY).astype(np.int32)
        first, last = local_seconds(np.array(market.time_range(rows)), market.zone) // DAY
        self._orders = [*self._by_clock(several_days=last > first), *_by_distance(market.features, rows, dense_outputs)]
        margin = rules.margin(dense_outputs)
        self._near_tie = margin < np.quantile(margin, NEAR_TIES)

    def checks(self, positions: Positions, output_errors: Floats) -> list[Check]:
        """For a candidate's positions, and the errors that `OutputError` gives for its outputs."""
        return [self._agreement(positions), self._outputs(output_errors)]

    def by_time_of_day(self, positions: Positions) -> TimeOfDay:
        part = self._second // TIME_OF_DAY_SECONDS
        rows = np.bincount(part)
        wrong = np.bincount(part[positions != self.positions], minlength=len(rows))
        used = np.flatnonzero(rows)
        minute = used * (TIME_OF_DAY_SECONDS // 60)
        return TimeOfDay(minute=minute.tolist(), rows=rows[used].tolist(), wrong=wrong[used].tolist())

    def _agreement(self, positions: Positions) -> Check:
        allowed, wrong = 1 - self.limits.local_agreement, positions != self.positions
        kinds = np.zeros(len(wrong), np.int16)
        kinds[wrong] = 1 + np.unique(self.positions[wrong] + 1j * positions[wrong], return_inverse=True)[1]
        in_time = _run_lengths(kinds).clip(max=self._longest_run)
        searches = len(self._orders) * max(log2(len(wrong) / SHORTEST), 1)
        # How far beyond chance, the share that is wrong, the share expected, the evidence allowed, and the rows.
        worst = 0.0, float(wrong.mean()), allowed, 0.0, self._orders[0], slice(None)
        for order in self._orders if wrong.any() else ():
            errors, ties = order.totals(wrong), order.totals(self._near_tie)
            lengths = in_time[order.indices]
            if order is not self._orders[0]:  # symbols or days that repeat each other repeat their accidents too
                np.maximum(lengths, _run_lengths(kinds[order.indices]), out=lengths)
            runs = np.append(0, lengths[lengths > 0].cumsum())  # before each error
            dispersion = _Dispersion(errors)
            for starts, stops in order.windows():
                over = errors[stops] - errors[starts] > allowed * (stops - starts)
                if not over.any():
                    continue
                starts, stops = starts[over], stops[over]
                rows, count = stops - starts, errors[stops] - errors[starts]
                expected = np.maximum(allowed, TIES_FLIPPED * (ties[stops] - ties[starts]) / rows)
                burst = np.maximum((runs[errors[stops]] - runs[errors[starts]]) / count, dispersion.at(rows))
                windows = np.minimum(len(wrong) / rows, len(over))
                by_chance = np.log(searches * windows / FALSE_ALARMS) * burst / rows
                excess = _divergence(np.maximum(count / rows, expected), expected) / by_chance
                if excess[at := excess.argmax()] > worst[0]:
                    where = slice(starts[at], stops[at])
                    worst = excess[at], count[at] / rows[at], expected[at], by_chance[at], order, where
        _, share, usual, evidence, order, where = worst
        limit, detail = 1 - most_by_chance(usual, evidence), self._describe(order, where)
        return check(LOCAL_AGREEMENT, "min_local_agreement", "share", 1 - share, "at least", limit, detail=detail)

    def _outputs(self, errors: Floats) -> Check:
        by_row = errors.max(1)
        row = int(by_row.argmax())
        # The error as a multiple of what that many rows are allowed, the error, and the rows.
        worst = by_row[row] / allowance(1), float(by_row[row]), self._orders[0], slice(row, row + 1)
        for order in self._orders:
            before = order.totals(by_row)
            for starts, stops in order.windows():
                mean = (before[stops] - before[starts]) / (stops - starts)
                excess = mean / allowance(stops - starts)
                if excess[at := excess.argmax()] > worst[0]:
                    worst = excess[at], mean[at], order, slice(starts[at], stops[at])
        _, error, order, where = worst
        chosen = order.indices[where]
        detail = f"output {errors[chosen].mean(0).argmax()}, {self._describe(order, where)}"
        limit = self.limits.output_error * float(allowance(len(chosen)))
        return check(LOCAL_OUTPUTS, "max_output_error", "error", error, "at most", limit, detail=detail)

    def _describe(self, order: _Order, where: slice) -> str:
        chosen = order.indices[where]
        symbols = np.unique(self.market.symbol[self.rows[chosen]])
        named = f" of {self.market.symbols[symbols[0]]}" if len(symbols) == 1 < len(self.market.symbols) else ""
        return f"on {len(chosen):,} row{'s' * (len(chosen) > 1)}{named}, {order.name(chosen)}"

    def _by_clock(self, several_days: bool) -> Iterator[_Order]:
        market, rows, second = self.market, self.rows, self._second

        def dates(chosen: Indices) -> str:
            return f"{between(*market.time_range(rows[chosen]), market.zone)} {market.zone}"

        def hours(chosen: Indices) -> str:
            first, last = (f"{s // 3600:02}:{s // 60 % 60:02}:{s % 60:02}" for s in np.sort(second[chosen])[[0, -1]])
            return f"{first} to {last} {market.zone} on any day"

        symbol = market.symbol[rows]
        edges = np.concatenate([[0], np.flatnonzero(np.diff(symbol)) + 1, [len(rows)]])
        several_symbols = len(edges) > 2
        yield _Order(np.arange(len(rows), dtype=np.int32), dates, edges if several_symbols else None)
        if several_symbols:
            yield _Order(_sorting(market.times[rows]), dates)
        if several_days:
            yield _Order(_sorting(second), hours)
        if several_days and several_symbols:
            yield _Order(_sorting(symbol.astype(np.int64) * DAY + second), hours)


def _by_distance(features: Floats, rows: Rows, dense_outputs: Floats) -> Iterator[_Order]:
    root_mean_square, largest = _z_scores(features, rows)
    yield _outwards("the features' root mean square", root_mean_square)
    yield _outwards("the furthest feature", largest)
    yield _outwards("the furthest output", _z_scores(dense_outputs, np.arange(len(rows)))[1].copy())


def _z_scores(values: Floats, rows: Rows) -> Floats:
    """The root mean square and the largest of each row's distances from the mean, in standard deviations."""
    sample = values[rows[:: -(-len(rows) // CHUNK_ROWS)]]
    center, spread = sample.mean(0, np.float64).astype(np.float32), sample.std(0, np.float64)
    # A column that is constant in the sample is far out wherever it is not.
    scale = (1 / np.where(spread > 1e-30, spread, 1e-6)).astype(np.float32)
    found = np.empty((2, len(rows)), np.float32)
    with np.errstate(over="ignore"):
        for start in range(0, len(rows), CHUNK_ROWS):
            scores = abs(values[rows[start : start + CHUNK_ROWS]] - center) * scale
            found[:, start : start + CHUNK_ROWS] = np.sqrt(np.square(scores).mean(1)), scores.max(1)
    return found


def _outwards(measure: str, distance: Floats) -> _Order:
    def name(chosen: Indices) -> str:
        return f"with {measure} {distance[chosen].min():.1f} to {distance[chosen].max():.1f} standard deviations out"

    return _Order(_sorting(-distance), name, outermost=True)


class _Dispersion:
    """How many times more the count of errors varies between blocks of one order than it would for independent rows."""

    def __init__(self, errors: Indices) -> None:
        found, width = [1.0], SHORTEST
        while len(counts := np.diff(errors[::width])) >= FEWEST_BLOCKS:
            # Without the worst blocks, or a fault would be its own excuse.
            kept = len(counts) - 3 - len(counts) // 100
            usual = np.partition(counts, kept)[:kept]
            found.append(usual.var() / max(usual.mean(), 1e-9))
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
    if _divergence(1.0, expected) <= evidence:
        return 1.0
    return float(optimize.brentq(lambda share: _divergence(share, expected) - evidence, expected, 1.0))


def _divergence(share: Any, expected: Any) -> Any:
    """Kullback and Leibler's, for one row."""
    return special.rel_entr(share, expected) + special.rel_entr(1 - share, 1 - expected)


def allowance(rows: Any) -> Any:
    return LOCAL_ERROR * (1 + FEW_ROWS / np.sqrt(rows))


def _run_lengths(kinds: NDArray[np.int16]) -> NDArray[np.int32]:
    """For each wrong row, how many in a row are wrong in the same way. One near tie can cause them all."""
    wrong, lengths = np.flatnonzero(kinds), np.zeros(len(kinds), np.int32)
    run = np.cumsum((np.diff(wrong, prepend=-2) > 1) | (np.diff(kinds[wrong], prepend=0) != 0))
    lengths[wrong] = np.bincount(run)[run]
    return lengths


def _sorting(keys: NDArray[Any]) -> Indices:
    return np.argsort(keys, kind="stable").astype(np.int32)
