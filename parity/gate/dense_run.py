"""The dense model on one set of rows: all that is worked out once, for any number of candidates."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, LazyArray, chunks, computed, largest, row_maxima, total
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.data.timeline import Timeline, clock
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.checks import check
from sparsegate.parity.gate.local import LocalChecks
from sparsegate.parity.gate.output_error import FLOAT_TOLERANCE, ServedOutputError
from sparsegate.parity.gate.paired import Margins, PairedTrades
from sparsegate.parity.gate.persistence import persistence
from sparsegate.parity.gate.positions import positions_of
from sparsegate.parity.gate.results import Check, Details, Judgement, worst_status
from sparsegate.parity.limits import GateSettings
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import ChunkedBacktest, Trades, stretches
from sparsegate.parity.trading.decisions import Positions

MOST_POSITIONS = 101
FLIPPED_TIES = 2  # how many rows of an exact copy may differ, where min_agreement would allow fewer


def broken(reason: str, rows: int = 1) -> Judgement:
    """The judgement on an engine that gave nothing to compare."""
    unusable = check(checks.OUTPUTS, "", "count", rows, "at most", 0).model_copy(update={"shortfall": reason})
    return Judgement(status="fail", checks=[unusable], reasons=[reason])


class DenseRun(ABC):
    """What `Judge` and `Audit` share. Each says which checks its rows can bear.

    `rows` are in order, and every other array has an entry for each of them. Any of these may be on disk.
    """

    looks = 1

    def __init__(self, market: StoredMarket, rows: Array, dense_outputs: Array, rules: Rules) -> None:
        if not len(rows):
            raise BadInput(f"{market.source}: there are no rows to judge. Bring more data")
        self.market, self.rows, self.rules, self.dense_outputs = market, rows, rules, dense_outputs
        if found := self._non_finite(dense_outputs):
            raise BadInput(
                f"the dense model's own outputs are not finite {found[1]} of "
                f"{market.source}. Check its weights and the scale of its features"
            )
        for chunk in chunks(len(rows)):
            rules.check(dense_outputs[chunk])
        self.stretch = computed(np.asarray, stretches(market, rows))
        self.backtest = ChunkedBacktest(market, rows, rules.costs)
        self.timeline = Timeline(computed(market.times.__getitem__, rows))
        self.dense = self._trade(dense_outputs)
        self.levels = _distinct(self.dense.positions)
        self.margins = Margins(self.timeline, self.dense)

    def judge(self, outputs: Array) -> Judgement:
        outputs = outputs if isinstance(outputs, LazyArray) else np.asarray(outputs)
        if outputs.shape != self.dense_outputs.shape or outputs.dtype.kind not in "fiu":
            given, wanted = f"{outputs.dtype} {outputs.shape}", self.dense_outputs.shape
            return broken(f"The outputs are {given}, and the dense model's are numbers {wanted}.", len(self.rows))
        if unusable := self._non_finite(outputs):
            count, where = unusable
            return broken(f"The outputs are not finite {where}.", count)
        outputs = Derived(lambda part: part.astype(np.float32, copy=False), outputs)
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
            time_of_day=self._local.by_time_of_day(paired.wrong),
            details=details,
        )

    def pair(self, outputs: Array) -> PairedTrades:
        """For finite outputs of the right shape."""
        candidate = self._trade(outputs)
        levels = np.union1d(self.levels, _distinct(candidate.positions))
        return PairedTrades(self.timeline, self.dense, candidate, levels + 0.0, self.looks)

    def checks(self, paired: PairedTrades, outputs: Array) -> tuple[list[Check], bool]:
        """The checks, of which agreement is the first, and whether the outputs are so exact as to need no others."""
        limits, errors = self.rules.gate, self._output_error.of(outputs)
        usable = check(checks.OUTPUTS, "", "count", 0, "at most", 0)
        # Float rounding may flip a near tie. Where it flips many, the decisions rest on rounding, and are judged.
        allowed = max(1 - limits.min_agreement, FLIPPED_TIES / len(errors))
        by_row, share = computed(row_maxima, errors), float(paired.errors.counts.sum()) / len(errors)
        if (most := largest(by_row)[0]) <= FLOAT_TOLERANCE and share <= allowed:
            agreement = check(checks.AGREEMENT, "min_agreement", "share", 1 - share, "at least", max(1 - allowed, 0))
            return [agreement, check(checks.EXACT, "", "error", most, "at most", FLOAT_TOLERANCE), usable], True
        means = total(errors) / len(errors)
        mean, detail = float(means.max()), f"output {means.argmax()}"
        average = check(
            checks.OUTPUT_ERROR, "max_output_error", "error", mean, "at most", limits.output_error, detail=detail
        )
        local = self._local.checks(paired.candidate.positions, paired.levels, errors, by_row)
        overall, evidence = self._statistics(paired, average)
        return [*overall, *local, usable, *evidence], False

    def evidence(self, limits: GateSettings) -> list[Check]:
        """Whether these rows are enough to show anything on average."""
        independent = len(self.rows) // self._persistence
        detail = f"the data persists for {self._persistence:,.0f} rows"
        return [
            check(name, key, "count", count, "at least", limit, detail=said, may_fail=False)
            for name, key, count, limit, said in (
                (checks.ROWS, "min_rows", len(self.rows), limits.min_rows, ""),
                (checks.STRETCHES, "min_stretches", independent, limits.stretches, detail),
                (checks.CHANGES, "min_position_changes", self.dense.changes, limits.min_position_changes, ""),
            )
        ]

    @abstractmethod
    def _statistics(self, paired: PairedTrades, output_error: Check) -> tuple[list[Check], list[Check]]:
        """The checks over all the rows, and those on the evidence for them."""

    def _details(self, paired: PairedTrades, outputs: Array) -> tuple[Details | None, list[Check]]:
        return None, []

    @cached_property
    def _output_error(self) -> ServedOutputError:
        return ServedOutputError(self.dense_outputs, self.rules)

    @cached_property
    def _local(self) -> LocalChecks:
        dense = self.dense_outputs, self.dense.positions
        return LocalChecks(self.market, self.rows, self.timeline, *dense, self.rules, self._persistence)

    @cached_property
    def _persistence(self) -> float:
        return persistence(self.market, self.rows, self.timeline, self.dense.positions)

    def _trade(self, outputs: Array) -> Trades:
        positions = positions_of(self.rules, outputs, self.stretch)
        if self.rules.decision.function and (count := len(_distinct(positions))) > MOST_POSITIONS:
            raise BadInput(
                f"[decision] function {self.rules.decision.function} returns {count:,} different positions. "
                f"Decisions are compared exactly, so round them to at most {MOST_POSITIONS} sizes, as orders would be"
            )
        return self.backtest.run(positions)

    def _non_finite(self, outputs: Array) -> tuple[int, str] | None:
        if all(np.isfinite(outputs[chunk]).all() for chunk in chunks(len(outputs))):
            return None
        bad = computed(lambda rows, part: rows[~np.isfinite(part).all(1)], self.rows, outputs)
        first = clock(int(self.market.times[int(bad[0])]), self.market.zone)
        return len(bad), f"on {len(bad):,} of {len(self.rows):,} rows, first at {first} {self.market.zone}"


def _distinct(positions: Array) -> Positions:
    return np.unique(computed(np.unique, positions)[:])
