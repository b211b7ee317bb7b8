"""The statistics that the gate decides on, each held against its limit."""

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.gate.bounds import Errors, Interval, Values, percentiles, resample, standard_error
from sparsegate.parity.gate.limits import BLOCKS, GateSettings
from sparsegate.parity.gate.results import Check, Side, Unit, figure
from sparsegate.parity.gate.timeline import Timeline, span
from sparsegate.parity.records import Status
from sparsegate.parity.trading.backtest import Money, Trades
from sparsegate.parity.trading.decisions import Positions

AGREEMENT = "Decision agreement"
KAPPA = "Cohen's kappa"
REVERSALS = "Reversals"
GROSS = "PnL delta before costs"
NET = "PnL delta after costs"
STRETCH = "Worst stretch"
DECISION = "Worst-matched decision"
OUTPUTS = "Unusable outputs"
ROWS = "Gate rows"
CHANGES = "Position changes"
SHARPE = "Deflated Sharpe ratio"


def check(
    name: str,
    key: str,
    unit: Unit,
    value: Interval | float,
    side: Side,
    limit: float,
    *,
    detail: str = "",
    may_fail: bool = True,
) -> Check:
    """Pass when all of `value` is inside the limit, fail when all of it is outside, and otherwise do not conclude."""
    bounded = isinstance(value, Interval)
    interval = value if isinstance(value, Interval) else Interval(value, value, value)
    found = Check(
        name=name, key=key, unit=unit, side=side, limit=limit, bounded=bounded, detail=detail, **interval._asdict()
    )
    # Binary rounding must not refuse a figure that equals its limit.
    rounding = 1e-12 * abs(limit)
    if found.room(found.bound) >= -rounding:
        return found
    nearest = {"at least": found.high, "at most": found.low, "within": min(max(0, found.low), found.high)}[side]
    status: Status = "fail" if may_fail and found.room(nearest) < -rounding else "inconclusive"
    return found.model_copy(update={"status": status, "shortfall": _shortfall(found)})


def _shortfall(found: Check) -> str:
    def miss(value: float) -> str:
        gap = -found.room(value)
        if found.unit == "share":
            return f"{100 * gap:.3g} points"
        return f"{gap:.3g}" if found.unit == "number" else found.text(gap)

    said = f"{found.name}: {found.text(found.estimate)}" + (f" ({found.detail})" if found.detail else "")
    if found.room(found.estimate) < 0:
        return f"{said} misses the limit of {found.limit_text} by {miss(found.estimate)}."
    return (
        f"{said} meets the limit of {found.limit_text}, "
        f"but its bound, {found.text(found.bound)}, misses it by {miss(found.bound)}."
    )


def kappa(disagreement: Values, first: Values, second: Values) -> Values:
    """From the share of rows that differ, and how often each model takes each decision (on the last axis)."""
    by_chance: Values = 1 - (first * second).sum(-1) / first.sum(-1) ** 2
    return 1 - disagreement / np.maximum(by_chance, 1e-300)


class Comparison:
    """A candidate's trades beside the dense model's, reduced to sums over blocks."""

    def __init__(self, timeline: Timeline, dense: Trades, candidate: Trades, levels: Positions, look: int) -> None:
        self.timeline, self.dense, self.candidate, self.levels = timeline, dense, candidate, levels
        self.edges = timeline.edges(BLOCKS)
        self.wrong: NDArray[np.bool_] = dense.positions != candidate.positions
        first, second = (np.split(timeline.ordered(model.positions), self.edges[1:-1]) for model in (dense, candidate))
        self.confusions = np.array([_confusion(*block, levels=levels) for block in zip(first, second, strict=True)])
        self.errors = self._errors(self.wrong, look)
        self.reversals = self._errors(dense.positions * candidate.positions < 0, look)

    def blocks(self, values: Money | NDArray[np.bool_]) -> Values:
        return self.timeline.sums(values, self.edges)

    def margins(self, limits: GateSettings) -> list[float]:
        """The PnL margin before costs and after."""
        sums = map(self.blocks, (self.dense.gross, self.dense.net))
        return [limits.margin(float(pnl.sum()), standard_error(pnl)) for pnl in sums]

    def delta(self, dense: Money, candidate: Money) -> tuple[Interval, Values]:
        """The difference in PnL, and each block's part in it."""
        by_row = candidate - dense
        by_block = self.blocks(by_row)
        return self.errors.total(by_block, float(np.linalg.norm(by_row))), by_block

    def checks(self, limits: GateSettings) -> list[Check]:
        rate = self.errors.rate()
        agreement = Interval(1 - rate.estimate, 1 - rate.high, 1 - rate.low, rate.widened)
        gross, _ = self.delta(self.dense.gross, self.candidate.gross)
        net, _ = self.delta(self.dense.net, self.candidate.net)
        gross_margin, net_margin = self.margins(limits)
        evidence = self._evidence(limits)
        # A point estimate from too little data shows nothing, either way.
        enough = all(found.status == "pass" for found in evidence)
        return [
            check(AGREEMENT, "min_agreement", "share", agreement, "at least", limits.min_agreement),
            check(KAPPA, "min_kappa", "number", self._kappa(rate), "at least", limits.min_kappa),
            check(REVERSALS, "max_reversals", "share", self.reversals.rate(), "at most", limits.max_reversals),
            check(GROSS, "pnl_margin", "money", gross, "within", gross_margin),
            check(NET, "pnl_margin", "money", net, "within", net_margin),
            self._worst_stretch(limits, enough),
            self._worst_decision(limits, enough),
            check(OUTPUTS, "", "count", 0, "at most", 0),
            *evidence,
        ]

    def _errors(self, wrong: NDArray[np.bool_], look: int) -> Errors:
        return Errors.of(wrong, self.blocks(wrong), np.diff(self.edges).astype(np.float64), look)

    def _kappa(self, rate: Interval) -> Interval:
        first, second = self.confusions.sum(2), self.confusions.sum(1)
        estimate, at_most_errors = kappa(np.array([rate.estimate, rate.high]), first.sum(0), second.sum(0)).tolist()
        resampled = kappa(resample(self.errors.counts) / resample(self.errors.rows), resample(first), resample(second))
        found = percentiles(estimate, resampled, below=self.errors.stretch())
        return found._replace(low=max(min(found.low, at_most_errors), -1.0)) if found.widened else found

    def _worst_stretch(self, limits: GateSettings, may_fail: bool) -> Check:
        """Windows run over all symbols in time, and over each symbol's own rows, where the others cannot dilute it."""
        width = max(round(limits.stretch_share * len(self.wrong)), 1)
        most, start = _densest(self.timeline.ordered(self.wrong), width)
        where = span(int(self.timeline.times[start]), int(self.timeline.times[start + width - 1]))
        if self.timeline.interleaved and (alone := _densest(self.wrong, width)[0]) > most:
            most, where = alone, "taking the symbols one at a time"
        limit, key = limits.min_stretch_agreement, "min_stretch_agreement"
        return check(STRETCH, key, "share", 1 - most / width, "at least", limit, detail=where, may_fail=may_fail)

    def _worst_decision(self, limits: GateSettings, may_fail: bool) -> Check:
        confusion = self.confusions.sum(0)
        taken = confusion.sum(1)
        share, detail = 1.0, f"no decision is taken {limits.decision_rows} times"
        if len(common := np.flatnonzero(taken >= limits.decision_rows)):
            matched = confusion.diagonal()[common] / taken[common]
            share, worst = float(matched.min()), common[matched.argmin()]
            detail = f"position {self.levels[worst]:g}, on {figure(taken[worst], 'count')} rows"
        limit, key = limits.min_decision_match, "min_decision_match"
        return check(DECISION, key, "share", share, "at least", limit, detail=detail, may_fail=may_fail)

    def _evidence(self, limits: GateSettings) -> list[Check]:
        return [
            check(name, key, "count", count, "at least", limit, may_fail=False)
            for name, key, count, limit in (
                (ROWS, "min_rows", len(self.wrong), limits.min_rows),
                (CHANGES, "min_position_changes", self.dense.changes, limits.min_position_changes),
            )
        ]


def _densest(wrong: NDArray[np.bool_], width: int) -> tuple[int, int]:
    """The most errors in any window, and where that window starts."""
    before = np.zeros(len(wrong) + 1, np.int32)
    np.cumsum(wrong, out=before[1:])
    inside = before[width:] - before[:-width]
    return int(inside.max()), int(inside.argmax())


def _confusion(dense: Positions, candidate: Positions, *, levels: Positions) -> NDArray[np.intp]:
    pairs = levels.searchsorted(dense) * len(levels) + levels.searchsorted(candidate)
    return np.bincount(pairs, minlength=len(levels) ** 2).reshape(len(levels), -1)
