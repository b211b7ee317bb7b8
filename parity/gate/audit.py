"""Judge rows that cannot earn a pass but can block one: calibration rows, selection rows and walk-forward folds."""

from math import log

from sparsegate.parity.gate import checks
from sparsegate.parity.gate.baskets import PairedBaskets
from sparsegate.parity.gate.bounds import TAIL
from sparsegate.parity.gate.checks import check
from sparsegate.parity.gate.dense_run import DenseRun
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.local import most_by_chance
from sparsegate.parity.gate.paired import PairedTrades
from sparsegate.parity.gate.results import Check
from sparsegate.parity.limits import GateSettings


class Audit(DenseRun):
    """Its status is "fail" where the rows show a fault beyond chance, and otherwise "pass".

    The rows may be few, and need not be consecutive.
    """

    def _statistics(
        self, paired: PairedTrades, baskets: PairedBaskets | None, output_error: Check
    ) -> tuple[list[Check], list[Check]]:
        limits = self.rules.gate
        # On too few rows a bootstrap mistakes one burst for the rule. The local checks allow for that, and still run.
        enough = all(found.status == "pass" for found in self.evidence(GateSettings()))
        overlap = [baskets.overlap(limits, may_fail=enough)] if baskets else []
        totals = [checks.blocking(found, enough) for found in (*overlap, *paired.totals(limits, self.margins))]
        matched, rows, detail = paired.worst_decision(limits)
        evidence = log(len(paired.levels) / TAIL) * paired.errors.burst_rows / rows
        limit = 1 - most_by_chance(1 - limits.min_decision_match, evidence)
        decision = check(checks.DECISION, "min_decision_match", "share", matched, "at least", limit, detail=detail)
        return [*totals, decision, output_error] if enough else [totals[0], decision], []


class FoldAudit(Audit, Judge):
    """An audit with the details that make it a trial. Whether there is an edge is for the gate rows to say."""

    def _sharpe_checks(self, ratio: float | None) -> list[Check]:
        return []
