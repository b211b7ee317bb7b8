"""How a release serves new rows: which tiers answer, and whether they still trade like the dense model."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, computed, sliced, taken, total
from sparsegate.parity.data.market import StoredSamples
from sparsegate.parity.data.sorting import Sorting
from sparsegate.parity.drift.report import LATEST_SHARE, DriftReport, Measure, Reading
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.rules import Rules

MOST_HANDED_OVER = 0.05  # with more at the dense tier, the 95th percentile of latency is the dense model's


def add_tier_shares(report: DriftReport, samples: StoredSamples, tiers: Array, names: Sequence[str], slow: str) -> None:
    """`tiers` has each sample's place among `names`. Only the share of the `slow` tier can raise an alert."""
    tiers = Sorting(taken(samples.market.times, samples.rows)).ordered(tiers)
    for place, name in enumerate(names):
        answers = Derived(partial(np.equal, place), tiers)
        report.add([_share("tier share", name, answers, MOST_HANDED_OVER if name == slow else None)])


def add_audit(report: DriftReport, samples: StoredSamples, outputs: Array, dense_outputs: Array, rules: Rules) -> None:
    """Whatever would block a pass at the gate is an alert."""
    audit = Audit(samples.market, samples.rows, dense_outputs, rules)
    judgement = audit.judge(outputs)
    if judgement.rows:  # outputs that could not be compared have no agreement
        same = Derived(np.logical_not, audit.timeline.ordered(audit.pair(outputs).wrong))
        report.add([_share("agreement", "dense model", same)])
        if audit.baskets and len(audit.baskets.times):
            held = computed(np.compress, audit.timeline.ordered(audit.baskets.held), same)
            report.add([_share("agreement", "its baskets", held)])
    report.checks = judgement.checks
    report.alerts += [f"agreement with the dense model: {c.shortfall}" for c in report.checks if c.status == "fail"]


def _share(kind: str, subject: str, holds: Array, high: float | None = None) -> Measure:
    """`holds` is in order of time."""
    newest = sliced(holds, len(holds) + -len(holds) // LATEST_SHARE, len(holds))
    overall, latest = (Reading(value=float(total(part)) / len(part), high=high) for part in (holds, newest))
    return Measure(kind=kind, subject=subject, overall=overall, latest=latest)
