"""The dense model on one set of rows: all that is worked out once, for any number of candidates."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.checks import check
from sparsegate.parity.gate.limits import GateSettings
from sparsegate.parity.gate.local import LocalChecks
from sparsegate.parity.gate.output_error import FLOAT_TOLERANCE, OutputError
from sparsegate.parity.gate.paired import Margins, PairedTrades
from sparsegate.parity.gate.persistence import persistence
from sparsegate.parity.gate.results import Check, Details, Judgement, worst_status
from sparsegate.parity.gate.timeline import Timeline, clock
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import Backtest, Trades

MOST_POSITIONS = 101
FLIPPED_TIES = 2  # how many rows of an exact copy may differ, where min_agreement would allow fewer


def broken(reason: str, rows: int = 1) -> Judgement:
    """The judgement on an engine that gave nothing to compare."""
    unusable = check(checks.OUTPUTS, "", "count", rows, "at most", 0).model_copy(update={"shortfall": reason})
    return Judgement(status="fail", checks=[unusable], reasons=[reason])


class DenseRun(ABC):
    """What `Judge` and `Audit` share. Each says which checks its rows can bear."""

    looks = 1

    def __init__(self, market: Market, rows: Rows, dense_outputs: Floats, rules: Rules) -> None:
        if not len(rows):
            raise BadInput(f"{market.source}: there are no rows to judge. Bring more data")
        self.market, self.rows, self.rules, self.dense_outputs = market, rows, rules, dense_outputs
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
        self.margins = Margins(self.timeline, self.dense)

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
            paired = self.pair(outputs)
        except BadInput as error:
            return broken(f"The decision rule took the dense model's outputs, but not these: {error}.", len(self.rows))
        found, exact = self.checks(paired, outputs)
        details, further = self._details(paired, outputs)
        found += further
        return Judgement(
            status=worst_status(result.status for result in found),
            checks=found,
            reasons=[result.shortfall for result in found if result.shortfall],
            agreement=found[0].estimate,
            agreement_low=found[0].low,
            rows=len(self.rows),
            time_range=self.timeline.time_range,
            zone=self.market.zone,
            looks=self.looks,
            exact=exact,
            time_of_day=self._local.by_time_of_day(paired.candidate.positions),
            details=details,
        )

    def pair(self, outputs: Floats) -> PairedTrades:
        """For finite outputs of the right shape."""
        candidate = self._trade(outputs)
        levels = np.union1d(self.levels, candidate.positions[candidate.positions != self.dense.positions])
        return PairedTrades(self.timeline, self.dense, candidate, levels + 0.0, self.looks)

    def checks(self, paired: PairedTrades, outputs: Floats) -> tuple[list[Check], bool]:
        """The checks, of which agreement is the first, and whether the outputs are so exact as to need no others."""
        limits, errors = self.rules.gate, self._output_error.of(outputs)
        usable = check(checks.OUTPUTS, "", "count", 0, "at most", 0)
        # Float rounding may flip a near tie. Where it flips many, the decisions rest on rounding, and are judged.
        allowed = max(1 - limits.min_agreement, FLIPPED_TIES / len(errors))
        if (largest := float(errors.max())) <= FLOAT_TOLERANCE and (share := float(paired.wrong.mean())) <= allowed:
            agreement = check(checks.AGREEMENT, "min_agreement", "share", 1 - share, "at least", max(1 - allowed, 0))
            return [agreement, check(checks.EXACT, "", "error", largest, "at most", FLOAT_TOLERANCE), usable], True
        means = errors.mean(0, np.float64)
        mean, detail = float(means.max()), f"output {means.argmax()}"
        average = check(
            checks.OUTPUT_ERROR, "max_output_error", "error", mean, "at most", limits.output_error, detail=detail
        )
        local = self._local.checks(paired.candidate.positions, errors)
        overall, evidence = self._statistics(paired, average)
        return [*overall, *local, usable, *evidence], False

    def evidence(self, limits: GateSettings) -> list[Check]:
        """Whether these rows are enough to show anything on average."""
        stretches, detail = len(self.rows) // self._persistence, f"the data persists for {self._persistence:,.0f} rows"
        return [
            check(name, key, "count", count, "at least", limit, detail=said, may_fail=False)
            for name, key, count, limit, said in (
                (checks.ROWS, "min_rows", len(self.rows), limits.min_rows, ""),
                (checks.STRETCHES, "min_stretches", stretches, limits.stretches, detail),
                (checks.CHANGES, "min_position_changes", self.dense.changes, limits.min_position_changes, ""),
            )
        ]

    @abstractmethod
    def _statistics(self, paired: PairedTrades, output_error: Check) -> tuple[list[Check], list[Check]]:
        """The checks over all the rows, and those on the evidence for them."""

    def _details(self, paired: PairedTrades, outputs: Floats) -> tuple[Details | None, list[Check]]:
        return None, []

    @cached_property
    def _output_error(self) -> OutputError:
        return OutputError(self.dense_outputs, self.rules)

    @cached_property
    def _local(self) -> LocalChecks:
        return LocalChecks(
            self.market, self.rows, self.dense_outputs, self.dense.positions, self.rules, self._persistence
        )

    @cached_property
    def _persistence(self) -> float:
        return persistence(self.market, self.rows, self.timeline, self.dense.positions)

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
        first = clock(int(self.market.times[bad[0]]), self.market.zone)
        return len(bad), f"on {len(bad):,} of {len(self.rows):,} rows, first at {first} {self.market.zone}"
