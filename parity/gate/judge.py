"""Compare any outputs with the dense model's, on one set of rows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate import breakdown
from sparsegate.parity.gate.checks import OUTPUTS, SHARPE, Comparison, check
from sparsegate.parity.gate.limits import BLOCKS, GateSettings
from sparsegate.parity.gate.results import Check, Details, Judgement, Performance, worst_status
from sparsegate.parity.gate.timeline import Timeline, clock
from sparsegate.parity.records import Trial
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.accuracy import Scorer
from sparsegate.parity.trading.backtest import Backtest, Trades
from sparsegate.parity.trading.sharpe import FEWEST_BARS, Bars

__all__ = ["Judge", "Judgement", "broken"]

MOST_POSITIONS = 101


def broken(reason: str, rows: int = 1) -> Judgement:
    """The judgement on an engine that gave nothing to compare."""
    unusable = check(OUTPUTS, "", "count", rows, "at most", 0).model_copy(update={"shortfall": reason})
    return Judgement(status="fail", checks=[unusable], reasons=[reason])


class Judge:
    """`looks` is this candidate's place among those gated on these rows, and `trials` are all that were tried."""

    def __init__(
        self,
        market: Market,
        rows: Rows,
        dense_outputs: Floats,
        rules: Rules,
        *,
        looks: int = 1,
        trials: Sequence[Trial] = (),
    ) -> None:
        if len(rows) < BLOCKS:
            raise BadInput(f"{market.source}: {len(rows)} rows are too few to judge. Bring more data")
        self.market, self.rows, self.rules, self.looks, self.trials = market, rows, rules, looks, trials
        self.dense_outputs = dense_outputs
        if not np.isfinite(dense_outputs).all():
            raise BadInput(
                f"the dense model's own outputs are not finite {self._non_finite(dense_outputs)[1]} of "
                f"{market.source}. Check its weights and the scale of its features"
            )
        rules.check(dense_outputs)
        self.backtest = Backtest(market, rows, rules.costs)
        self.timeline = Timeline(market.times[rows])
        self.dense = self._trade(dense_outputs)
        self.levels = np.unique(self.dense.positions)

    def judge(self, outputs: Floats) -> Judgement:
        outputs = np.asarray(outputs)
        if outputs.shape != self.dense_outputs.shape or outputs.dtype.kind not in "fiu":
            given, wanted = f"{outputs.dtype} {outputs.shape}", self.dense_outputs.shape
            return broken(f"The outputs are {given}, and the dense model's are numbers {wanted}.", len(self.rows))
        if not np.isfinite(outputs).all():
            count, where = self._non_finite(outputs)
            return broken(f"The outputs are not finite {where}.", count)
        outputs = outputs.astype(np.float32, copy=False)
        try:
            compared = self.compare(outputs)
        except BadInput as error:
            return broken(f"The decision rule took the dense model's outputs, but not these: {error}.", len(self.rows))
        checks = compared.checks(self.rules.gate)
        details = self._details(compared, outputs)
        if self.rules.gate.min_deflated_sharpe is not None:
            checks.append(_sharpe_check(details, self.rules.gate.min_deflated_sharpe))
        return Judgement(
            status=worst_status(found.status for found in checks),
            checks=checks,
            reasons=[found.shortfall for found in checks if found.shortfall],
            agreement=checks[0].estimate,
            agreement_low=checks[0].low,
            rows=len(self.rows),
            time_range=(int(self.timeline.times[0]), int(self.timeline.times[-1])),
            looks=self.looks,
            details=details,
        )

    def compare(self, outputs: Floats) -> Comparison:
        """All that the checks need, for finite outputs of the right shape."""
        candidate = self._trade(outputs)
        levels = np.union1d(self.levels, candidate.positions[candidate.positions != self.dense.positions])
        return Comparison(self.timeline, self.dense, candidate, levels + 0.0, self.looks)

    def _trade(self, outputs: Floats) -> Trades:
        positions = self.rules.decide(outputs, self.backtest.stretch)
        if self.rules.decision.function and (count := len(np.unique(positions))) > MOST_POSITIONS:
            raise BadInput(
                f"[decision] function {self.rules.decision.function} returns {count:,} different positions. "
                f"Decisions are compared exactly, so round them to at most {MOST_POSITIONS} sizes, as orders would be"
            )
        return self.backtest.run(positions)

    def _non_finite(self, outputs: Floats) -> tuple[int, str]:
        bad = self.rows[~np.isfinite(outputs).all(1)]
        first = clock(int(self.market.times[bad[0]]))
        return len(bad), f"on {len(bad):,} of {len(self.rows):,} rows, first at {first} UTC"

    @cached_property
    def _bars(self) -> Bars:
        return Bars(self.timeline, self.rules.gate, self.trials, self.looks)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.market, self.rows, self.rules)

    @cached_property
    def _confidence(self) -> breakdown.ConfidenceGroups:
        return breakdown.ConfidenceGroups(self.dense_outputs, self.rules)

    def _performance(self, trades: Trades, outputs: Floats) -> Performance:
        sharpe, deflated = self._bars.ratios(trades.net)
        accuracy, f1 = self._scorer.score(outputs, trades.positions)
        gross, net = float(trades.gross.sum()), float(trades.net.sum())
        return Performance(gross=gross, net=net, sharpe=sharpe, deflated_sharpe=deflated, accuracy=accuracy, f1=f1)

    def _details(self, compared: Comparison, outputs: Floats) -> Details:
        dense = self._performance(self.dense, self.dense_outputs)
        return Details(
            dense=dense,
            candidate=self._performance(compared.candidate, outputs),
            edge=breakdown.edge(compared, dense.deflated_sharpe),
            default_margin=min(compared.margins(GateSettings())),
            deflation=self._bars.deflation,
            labels=self._scorer.definition,
            positions=compared.levels.tolist(),
            confusion=compared.confusions.sum(0).tolist(),
            periods=breakdown.by_period(compared, self.rules.gate.periods),
            symbols=breakdown.by_symbol(compared, self.market, self.rows),
            series=breakdown.series(compared),
            confidence=self._confidence.against(compared.wrong),
        )


def _sharpe_check(details: Details, limit: float) -> Check:
    ratio = details.candidate.deflated_sharpe
    detail = "" if ratio is not None else f"it needs {FEWEST_BARS} bars whose PnL varies"
    key = "min_deflated_sharpe"
    return check(SHARPE, key, "number", ratio or 0.0, "at least", limit, detail=detail, may_fail=ratio is not None)
