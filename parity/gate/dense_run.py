"""The dense model on one set of rows: all that is worked out once, for any number of candidates."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, LazyArray, chunks, computed, largest, row_maxima, total
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.data.timeline import clock
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.baskets import Baskets, PairedBaskets
from sparsegate.parity.gate.bounds import Errors
from sparsegate.parity.gate.checks import check
from sparsegate.parity.gate.continuous import ContinuousPositions
from sparsegate.parity.gate.local import LocalChecks
from sparsegate.parity.gate.output_error import FLOAT_TOLERANCE, ServedOutputError
from sparsegate.parity.gate.paired import Margins, PairedTrades
from sparsegate.parity.gate.persistence import persistence
from sparsegate.parity.gate.positions import Decider
from sparsegate.parity.gate.results import Check, Details, Judgement, worst_status
from sparsegate.parity.gate.rule_checks import checked_positions, levels_of
from sparsegate.parity.limits import GateSettings
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import ChunkedBacktest

FLIPPED_TIES = 2  # how many rows of an exact copy may differ, where min_agreement would allow fewer
RELATIVE_EXACT_AGREEMENT = 0.9999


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
        self.decider = decider = Decider(market, rows, rules)
        self.backtest, self.timeline = ChunkedBacktest(market, rows, rules.costs), decider.timeline
        positions, tolerance = checked_positions(decider, dense_outputs), rules.decision.tolerance
        self.dense, self.levels = self.backtest.run(positions), levels_of(positions, rules)
        self.continuous = ContinuousPositions(positions, tolerance) if tolerance else None
        self.baskets = (
            Baskets(decider, dense_outputs, positions, lambda: self.tie_margins) if rules.decision.ranks else None
        )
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
        positions = self.decider.positions(outputs)
        levels = np.union1d(self.levels, levels_of(positions, self.rules))
        return PairedTrades(
            self.timeline, self.dense, self.backtest.run(positions), levels, self.looks, self.continuous
        )

    def paired_baskets(self, paired: PairedTrades) -> PairedBaskets | None:
        return self.baskets.against(paired) if self.baskets and len(self.baskets.times) else None

    def checks(self, paired: PairedTrades, outputs: Array) -> tuple[list[Check], bool]:
        """The checks, and whether the outputs are so exact as to need no others.

        The first is the basket overlap if there are baskets, and else the agreement.
        """
        limits, errors = self.rules.gate, self._output_error.of(outputs)
        usable = check(checks.OUTPUTS, "", "count", 0, "at most", 0)
        by_row, baskets = computed(row_maxima, errors), self.paired_baskets(paired)
        differing = ({checks.OVERLAP: baskets.errors} if baskets else {}) | {checks.AGREEMENT: paired.errors}
        ties = [_flipped_ties(name, found, self._exact_agreement) for name, found in differing.items()]
        exact = check(checks.EXACT, "", "error", largest(by_row)[0], "at most", FLOAT_TOLERANCE)
        if all(found.status == "pass" for found in (*ties, exact)):
            return [*ties, exact, usable], True
        means = total(errors) / len(errors)
        mean, detail = float(means.max()), f"output {means.argmax()}"
        average = check(
            checks.OUTPUT_ERROR, "max_output_error", "error", mean, "at most", limits.output_error, detail=detail
        )
        local = [
            self._local.agreement(checks.LOCAL_AGREEMENT, *paired.decisions, paired.levels),
            *(baskets.local_checks() if baskets else []),
            self._local.outputs(errors, by_row),
        ]
        overall, evidence = self._statistics(paired, baskets, average)
        return [*overall, *local, usable, *evidence], False

    def evidence(self, limits: GateSettings) -> list[Check]:
        """Whether these rows are enough to show anything on average."""
        independent = len(self.rows) // self._persistence
        detail = f"the data persists for {self._persistence:,.0f} rows"
        changes = self.continuous.changes(self.decider.stretch) if self.continuous else self.dense.changes
        return [
            check(name, key, "count", count, "at least", limit, detail=said, may_fail=False)
            for name, key, count, limit, said in (
                (checks.ROWS, "min_rows", len(self.rows), limits.min_rows, ""),
                (checks.STRETCHES, "min_stretches", independent, limits.stretches, detail),
                (checks.CHANGES, "min_position_changes", changes, limits.min_position_changes, ""),
            )
        ] + (self.baskets.evidence(limits) if self.baskets else [])

    @cached_property
    def tie_margins(self) -> Array:
        return self.decider.margins(self.dense_outputs)

    @abstractmethod
    def _statistics(
        self, paired: PairedTrades, baskets: PairedBaskets | None, output_error: Check
    ) -> tuple[list[Check], list[Check]]:
        """The checks over all the rows, and those on the evidence for them."""

    def _details(self, paired: PairedTrades, outputs: Array) -> tuple[Details | None, list[Check]]:
        return None, []

    @property
    def _exact_agreement(self) -> float:
        """Against a quote or another symbol's score, an error that is slight for the output's size may decide much."""
        return max(self.rules.gate.min_agreement, RELATIVE_EXACT_AGREEMENT * self.rules.is_relative)

    @cached_property
    def _output_error(self) -> ServedOutputError:
        return ServedOutputError(self.dense_outputs, self.rules)

    @cached_property
    def _local(self) -> LocalChecks:
        dense = self.dense_outputs, self.tie_margins
        return LocalChecks(self.market, self.rows, self.timeline, *dense, self.rules.gate, self._persistence)

    @cached_property
    def _persistence(self) -> float:
        return persistence(self.market, self.rows, self.timeline, self.dense.positions)

    def _non_finite(self, outputs: Array) -> tuple[int, str] | None:
        if all(np.isfinite(outputs[chunk]).all() for chunk in chunks(len(outputs))):
            return None
        bad = computed(lambda rows, part: rows[~np.isfinite(part).all(1)], self.rows, outputs)
        first = clock(int(self.market.times[int(bad[0])]), self.market.zone)
        return len(bad), f"on {len(bad):,} of {len(self.rows):,} rows, first at {first} {self.market.zone}"


def _flipped_ties(name: str, errors: Errors, agreement: float) -> Check:
    """Float rounding may flip a near tie. Where it flips many, the decisions rest on rounding, and are judged."""
    rows = float(errors.rows.sum())
    least = max(min(agreement, 1 - FLIPPED_TIES / rows), 0)
    return check(name, "min_agreement", "share", 1 - float(errors.counts.sum()) / rows, "at least", least)
