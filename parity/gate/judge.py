"""Compare any outputs with the dense model's on held-out rows, which alone can earn a pass."""

from collections.abc import Sequence
from functools import cached_property

from sparsegate.parity.data.arrays import Array, total
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.gate import breakdown
from sparsegate.parity.gate.accuracy import Scorer
from sparsegate.parity.gate.baskets import PairedBaskets
from sparsegate.parity.gate.checks import DECISION, SHARPE, check
from sparsegate.parity.gate.dense_run import DenseRun
from sparsegate.parity.gate.paired import PairedTrades
from sparsegate.parity.gate.results import Check, Details, Performance
from sparsegate.parity.gate.sharpe import FEWEST_BARS, Bars
from sparsegate.parity.records import Trial
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import Trades, drawdown

MAY_BE_TRAINING_ROWS = "with no [data] trained_until, the dense model may have been trained on these rows"


class Judge(DenseRun):
    """`looks` is this candidate's place among those gated on these rows, and `trials` are all that were tried.

    `unseen` says that the dense model is known not to have been trained on the rows.
    """

    def __init__(
        self,
        market: StoredMarket,
        rows: Array,
        dense_outputs: Array,
        rules: Rules,
        *,
        looks: int = 1,
        trials: Sequence[Trial] = (),
        unseen: bool = True,
    ) -> None:
        super().__init__(market, rows, dense_outputs, rules)
        self.looks, self.trials, self.unseen = looks, trials, unseen

    def _statistics(
        self, paired: PairedTrades, baskets: PairedBaskets | None, output_error: Check
    ) -> tuple[list[Check], list[Check]]:
        limits = self.rules.gate
        evidence = self.evidence(limits)
        # A point estimate from too little data shows nothing, either way.
        enough = all(found.status == "pass" for found in evidence)
        matched, _, detail = paired.worst_decision(limits)
        limit, key = limits.min_decision_match, "min_decision_match"
        decision = check(DECISION, key, "share", matched, "at least", limit, detail=detail, may_fail=enough)
        stretch = paired.worst_stretch(limits, self.market.zone, may_fail=enough)
        overlap = [baskets.overlap(limits, enough), baskets.worst_stretch(limits, enough)] if baskets else []
        return [*overlap, *paired.totals(limits, self.margins), stretch, decision, output_error], evidence

    def _details(self, paired: PairedTrades, outputs: Array) -> tuple[Details, list[Check]]:
        dense, baskets = self._performance(self.dense, self.dense_outputs), self.paired_baskets(paired)
        details = Details(
            dense=dense,
            candidate=self._performance(paired.candidate, outputs),
            edge=breakdown.edge("The dense model", dense.gross, paired.blocks(self.dense.net), dense.deflated_sharpe)
            if self.unseen
            else f"No edge is claimed and no Sharpe ratio is given: {MAY_BE_TRAINING_ROWS}.",
            default_margin=self.margins.narrowest_default,
            deflation=self.bars.deflation,
            labels=self._scorer.definition,
            positions=paired.levels.tolist(),
            confusion=paired.confusions.sum(0).tolist(),
            periods=breakdown.by_period(paired, self.rules.gate.periods),
            symbols=breakdown.by_symbol(paired, self.market, self.rows),
            series=breakdown.series(paired),
            confidence=self._confidence.against(paired.wrong),
            baskets=baskets.summary(outputs) if baskets else None,
            position_errors=self.continuous.errors(paired.candidate.positions) if self.continuous else None,
        )
        return details, self._sharpe_checks(details.candidate.deflated_sharpe)

    def _sharpe_checks(self, ratio: float | None) -> list[Check]:
        if (limit := self.rules.gate.min_deflated_sharpe) is None:
            return []
        found = check(SHARPE, "min_deflated_sharpe", "number", ratio or 0.0, "at least", limit)
        if ratio is not None:
            return [found]
        why = f"it needs {FEWEST_BARS} bars whose PnL varies" if self.unseen else MAY_BE_TRAINING_ROWS
        shortfall = f"There is no deflated Sharpe ratio to hold against min_deflated_sharpe: {why}."
        return [found.model_copy(update={"status": "inconclusive", "detail": why, "shortfall": shortfall})]

    def _performance(self, trades: Trades, outputs: Array) -> Performance:
        sharpe, deflated = self.bars.ratios(trades.net) if self.unseen else (None, None)
        accuracy, f1 = self._scorer.score(outputs, trades.positions)
        return Performance(
            gross=float(total(trades.gross)),
            net=float(total(trades.net)),
            sharpe=sharpe,
            deflated_sharpe=deflated,
            accuracy=accuracy,
            f1=f1,
            drawdown=drawdown(self.timeline.ordered(trades.net), self.timeline.times),
            turnover=trades.turnover,
            overnight=trades.overnight,
        )

    @cached_property
    def bars(self) -> Bars:
        return Bars(self.timeline, self.rules.gate, self.trials, self.looks)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.market, self.rows, self.rules)

    @cached_property
    def _confidence(self) -> breakdown.ConfidenceGroups:
        return breakdown.ConfidenceGroups(self.dense_outputs, self.tie_margins, self.rules)
