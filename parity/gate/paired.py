"""A candidate's trades beside the dense model's, and the checks on their totals."""

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, Derived, chunks, computed, cumulative, thinned, total
from sparsegate.parity.data.timeline import Timeline, between
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.bounds import Errors, Interval, Values, percentiles, resample, standard_error
from sparsegate.parity.gate.checks import check
from sparsegate.parity.gate.continuous import ContinuousPositions
from sparsegate.parity.gate.results import Check, figure
from sparsegate.parity.limits import BLOCKS, GateSettings
from sparsegate.parity.trading.backtest import Trades
from sparsegate.parity.trading.decisions import Positions

# No row counts for more towards a margin than this many times the 99th percentile, or the fifth largest row.
LARGEST_ROW, OUTLYING_ROWS = 5, 5
PERCENTILE_ROWS = 1 << 19  # evenly spaced, from which that percentile is taken
BOUND_OVER_LOSS = 2  # the bound on a loss of profit may be this many times the loss allowed on the rows themselves


def kappa(disagreement: Values, first: Values, second: Values) -> Values:
    """From the share of rows that differ, and how often each model takes each decision (on the last axis)."""
    by_chance: Values = 1 - (first * second).sum(-1) / first.sum(-1) ** 2
    return 1 - disagreement / np.maximum(by_chance, 1e-300)


class Margins:
    """What the dense model's PnL allows a candidate. A stub quote must not set that, so outlying rows are clipped."""

    def __init__(self, timeline: Timeline, dense: Trades) -> None:
        edges = timeline.edges(BLOCKS)
        self._blocks = [timeline.sums(_clipped(pnl), edges) for pnl in (dense.gross, dense.net)]
        # A profit that comes from many large rows is beyond chance only with them.
        nets = (
            percentiles(float(pnl.sum()), resample(pnl)) for pnl in (self._blocks[1], timeline.sums(dense.net, edges))
        )
        self.profit = next((net.estimate for net in nets if net.low > 0), None)  # after costs, if beyond chance

    def under(self, limits: GateSettings) -> list[float]:
        """The PnL margin before costs and after."""
        gross, net = (limits.margin(float(pnl.sum()), standard_error(pnl)) for pnl in self._blocks)
        if self.profit and limits.profit_kept is not None and limits.pnl_margin is None:
            # The standard error of a slight profit is a large part of it.
            net = min(net, BOUND_OVER_LOSS * max(1 - limits.profit_kept, limits.pnl_share) * self.profit)
        return [gross, net]

    @property
    def narrowest_default(self) -> float:
        default = GateSettings()
        return min(*self.under(default), default.pnl_share * (self.profit or np.inf))


def _clipped(pnl: Array) -> Array:
    sizes = thinned(computed(lambda part: abs(part[part != 0]), pnl), PERCENTILE_ROWS)
    if not len(sizes):
        return pnl
    place = max(len(sizes) - max(len(sizes) // 100, OUTLYING_ROWS), 0)
    most = LARGEST_ROW * np.partition(sizes, place)[place]
    return Derived(lambda part: part.clip(-most, most), pnl)


class PairedTrades:
    """Both models' trades on the same rows, reduced to sums over blocks."""

    def __init__(
        self,
        timeline: Timeline,
        dense: Trades,
        candidate: Trades,
        levels: Positions,
        look: int,
        continuous: ContinuousPositions | None = None,
    ) -> None:
        """`levels` are the positions that either takes, unless those are `continuous`."""
        self.timeline, self.dense, self.candidate, self.continuous = timeline, dense, candidate, continuous
        self.decisions = dense.positions, candidate.positions
        if continuous:
            self.decisions = continuous.decisions, continuous.decisions_of(candidate.positions)
            levels = np.union1d(*(computed(np.unique, own)[:] for own in self.decisions))
        self.levels, self.edges = levels + 0.0, timeline.edges(BLOCKS)
        self.wrong = computed(np.not_equal, *self.decisions)
        first, second = map(timeline.ordered, self.decisions)
        self.confusions = _confusions(first, second, self.edges, self.levels)
        self.errors = self._errors(self.wrong, look)
        opposed = computed(lambda a, b, wrong: wrong & (a * b < 0), dense.positions, candidate.positions, self.wrong)
        self.reversals = self._errors(opposed, look)

    def blocks(self, values: Array) -> Values:
        return self.timeline.sums(values, self.edges)

    def delta(self, dense: Array, candidate: Array) -> tuple[Interval, Values]:
        """The difference in PnL, and each block's part in it."""
        by_row = computed(np.subtract, candidate, dense)
        by_block = self.blocks(by_row)
        return self.errors.total(by_block, float(np.sqrt(total(Derived(np.square, by_row))))), by_block

    def totals(self, limits: GateSettings, margins: Margins) -> list[Check]:
        """The checks that have bounds. Agreement is the first."""
        rate = self.errors.rate()
        agreement = rate.complement()
        gross, _ = self.delta(self.dense.gross, self.candidate.gross)
        net, _ = self.delta(self.dense.net, self.candidate.net)
        gross_margin, net_margin = margins.under(limits)
        found = [
            check(checks.AGREEMENT, "min_agreement", "share", agreement, "at least", limits.min_agreement),
            check(checks.KAPPA, "min_kappa", "number", self._kappa(rate), "at least", limits.min_kappa),
            check(checks.REVERSALS, "max_reversals", "share", self.reversals.rate(), "at most", limits.max_reversals),
            check(checks.GROSS, "pnl_margin", "money", gross, "within", gross_margin),
            check(checks.NET, "pnl_margin", "money", net, "within", net_margin),
        ]
        if margins.profit and (least := limits.profit_kept) is not None:
            kept, at_best = (1 + delta / margins.profit for delta in (net.estimate, net.high))
            key = "min_profit_kept"
            found.append(check(checks.PROFIT, key, "share", kept, "at least", least, may_fail=at_best < least))
        return found

    def worst_stretch(self, limits: GateSettings, zone: str, may_fail: bool) -> Check:
        """Windows run over all symbols in time, and over each symbol's own rows, where the others cannot dilute it."""
        width, times = max(round(limits.stretch_share * len(self.wrong)), 1), self.timeline.times
        most, start = densest(self.timeline.ordered(self.wrong), width)
        where = f"{between(int(times[start]), int(times[start + width - 1]), zone)} {zone}"
        if self.timeline.interleaved and (alone := densest(self.wrong, width)[0]) > most:
            most, where = alone, "taking the symbols one at a time"
        limit, key = limits.min_stretch_agreement, "min_stretch_agreement"
        return check(checks.STRETCH, key, "share", 1 - most / width, "at least", limit, detail=where, may_fail=may_fail)

    def worst_decision(self, limits: GateSettings) -> tuple[float, int, str]:
        """How often the worst-matched decision is matched, on how many rows, and which it is."""
        confusion = self.confusions.sum(0)
        taken = confusion.sum(1)
        if not len(common := np.flatnonzero(taken >= limits.decision_rows)):
            return 1.0, len(self.wrong), f"no decision is taken {limits.decision_rows} times"
        matched = confusion.diagonal()[common] / taken[common]
        worst = common[matched.argmin()]
        which = "positions near" if self.continuous else "position"
        detail = f"{which} {self.levels[worst]:g}, on {figure(taken[worst], 'count')} rows"
        return float(matched.min()), int(taken[worst]), detail

    def _errors(self, wrong: Array, look: int) -> Errors:
        return Errors.of(wrong, self.blocks(wrong), np.diff(self.edges).astype(np.float64), look)

    def _kappa(self, rate: Interval) -> Interval:
        if self.continuous:
            found = rate.complement(max(self.continuous.chance_of_differing(self.candidate.positions), 1e-9))
            return found._replace(low=max(found.low, min(found.estimate, -1.0)))
        first, second = self.confusions.sum(2), self.confusions.sum(1)
        estimate, at_most_errors = kappa(np.array([rate.estimate, rate.high]), first.sum(0), second.sum(0)).tolist()
        resampled = kappa(resample(self.errors.counts) / resample(self.errors.rows), resample(first), resample(second))
        found = percentiles(estimate, resampled, below=self.errors.widening())
        return found._replace(low=max(min(found.low, at_most_errors), -1.0)) if found.widened else found


def densest(wrong: Array, width: int) -> tuple[int, int]:
    """The most errors in any window, and where that window starts."""
    before, most, where = cumulative(wrong, np.int64), -1, 0
    for starts in chunks(len(before) - width):
        inside = before[starts.start + width : starts.stop + width] - before[starts]
        if inside.max() > most:
            most, where = int(inside.max()), starts.start + int(inside.argmax())
    return most, where


def _confusions(dense: Array, candidate: Array, edges: NDArray[np.int64], levels: Positions) -> NDArray[np.intp]:
    """For each block, how often each of the dense model's positions meets each of the candidate's."""
    counts = np.zeros((len(edges) - 1, len(levels), len(levels)), np.intp)
    for chunk in chunks(len(dense)):
        block = np.arange(len(counts)).repeat(np.diff(edges.clip(chunk.start, chunk.stop)))
        cell = (block * len(levels) + levels.searchsorted(dense[chunk])) * len(levels)
        counts += np.bincount(cell + levels.searchsorted(candidate[chunk]), minlength=counts.size).reshape(counts.shape)
    return counts
