"""Refuse a model, data and rules that are known not to belong together, before any compression."""

from dataclasses import dataclass, replace

from sparsegate.exporter.config import Config
from sparsegate.parity.data.market import Market, Samples
from sparsegate.parity.data.splits import Split
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.paths import Model, check_recorded, run_batched
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import are_probabilities

DEMO_CLASS = "sparsegate.exporter.demo:DemoModel"
BATCH = 256


@dataclass(frozen=True)
class Preflight:
    """What the checks learned of a job that they did not refuse."""

    notes: list[str]  # for the verdict
    outputs: int
    gives_probabilities: bool


def check_simulated(config: Config, market: Market) -> None:
    if market.simulated and config.model.class_ != DEMO_CLASS:
        raise BadInput(f"{market.source} is simulated, and only the demo's model is gated on simulated data")


def check(config: Config, rules: Rules, dense: Model, samples: Samples, split: Split) -> Preflight:
    """`samples` are all those that have a whole window."""
    notes = [check_recorded(dense, samples, rules), *split.notes]
    if samples.market.simulated:
        notes.insert(0, "The data is simulated, so this result says nothing about any real market.")
    first = run_batched(dense, replace(samples, rows=split.calibration[:BATCH]), BATCH)
    rules.check(first)
    return Preflight(notes, first.shape[1], first.shape[1] > 1 and are_probabilities(first))
