"""How a release serves new rows: which tiers answer, and whether they still trade like the dense model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Floats, Samples
from sparsegate.parity.drift.report import LATEST_SHARE, DriftReport, Measure, Reading
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import stretches

MOST_HANDED_OVER = 0.05  # with more at the dense tier, the 95th percentile of latency is the dense model's


def add_tier_shares(
    report: DriftReport, samples: Samples, tiers: NDArray[np.intp], names: Sequence[str], slow: str
) -> None:
    """`tiers` has each sample's place among `names`. Only the share of the `slow` tier can raise an alert."""
    for place, name in enumerate(names):
        report.add([_share("tier share", name, samples, tiers == place, MOST_HANDED_OVER if name == slow else None)])


def add_audit(report: DriftReport, samples: Samples, outputs: Floats, dense_outputs: Floats, rules: Rules) -> None:
    """Whatever would block a pass at the gate is an alert."""
    market, rows = samples.market, samples.rows
    judgement = Audit(market, rows, dense_outputs, rules).judge(outputs)
    if judgement.rows:  # outputs that could not be compared have no agreement
        stretch = stretches(market, rows)[:]
        same = rules.decide(outputs, stretch) == rules.decide(dense_outputs, stretch)
        report.add([_share("agreement", "dense model", samples, same)])
    report.checks = judgement.checks
    report.alerts += [f"agreement with the dense model: {c.shortfall}" for c in report.checks if c.status == "fail"]


def _share(kind: str, subject: str, samples: Samples, holds: NDArray[np.bool_], high: float | None = None) -> Measure:
    newest = np.argsort(samples.market.times[samples.rows], kind="stable")[-len(holds) // LATEST_SHARE :]
    overall, latest = (Reading(value=part.mean(), high=high) for part in (holds, holds[newest]))
    return Measure(kind=kind, subject=subject, overall=overall, latest=latest)
