"""Refuse a model, data and rules that are known not to belong together, before any compression."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import prod

import numpy as np

from sparsegate.exporter.config import Config
from sparsegate.parity.data.look_ahead import refuse_leaks
from sparsegate.parity.data.market import Floats, Market, Rows, Samples, StoredMarket
from sparsegate.parity.data.splits import Split
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.direction import check_direction
from sparsegate.parity.gate.paths import Model, check_recorded, run_batched
from sparsegate.parity.gate.rule_checks import check_rule
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import DecisionSettings, are_probabilities, in_unit_range

DEMO_CLASS = "sparsegate.exporter.demo:DemoModel"
BATCH = 256
DIRECTION_SAMPLES = (2048, 16_384)
DIRECTION_VALUES = 1 << 24  # bounds the cost for window models, whose samples are large


@dataclass(frozen=True)
class Preflight:
    """What the checks learned of a job that they did not refuse."""

    notes: list[str]  # for the verdict
    outputs: int
    gives_probabilities: bool


def check_simulated(config: Config, market: StoredMarket) -> None:
    if market.simulated and config.model.class_ != DEMO_CLASS:
        raise BadInput(f"{market.source} is simulated, and only the demo's model is gated on simulated data")


def check(config: Config, rules: Rules, dense: Model, market: Market, samples: Samples, split: Split) -> Preflight:
    """`samples` are all those that have a whole window."""
    state = samples.market.state
    notes = [check_recorded(dense, samples, rules)]
    if market.simulated:
        notes.insert(0, "The data is simulated, so this result says nothing about any real market.")
    refuse_leaks(market, rules.horizon)

    inputs = replace(samples, rows=split.calibration).spread(BATCH)

    def served(some: Floats) -> Floats:
        return dense(some)[:, : -state or None]

    outputs = served(inputs)
    finite = outputs[np.isfinite(outputs).all(1)]  # the gate says where the others are
    if len(finite):
        rules.check(finite)
        _check_meaning(rules.decision, served, inputs, finite)

    def on_rows(rows: Rows) -> Floats:
        return run_batched(dense, replace(samples, rows=rows), BATCH)

    check_rule(market, split.calibration, on_rows, rules)
    notes += check_direction(
        market,
        split.calibration,
        on_rows,
        rules,
        trained=_may_be_training_rows(market, split.calibration, config.data.trained_until),
        most_samples=int(np.clip(DIRECTION_VALUES // prod(samples.shape), *DIRECTION_SAMPLES)),
    )
    return Preflight(notes, outputs.shape[1], outputs.shape[1] > 1 and are_probabilities(outputs))


def _check_meaning(rule: DecisionSettings, dense: Model, inputs: Floats, outputs: Floats) -> None:
    """Hold `[decision] outputs` against the model. A weak model's logits may look like probabilities on real rows."""

    def always(holds: Callable[[Floats], bool]) -> bool:
        return holds(outputs) and all(map(holds, _outputs_further_out(dense, inputs)))

    if rule.outputs == "logits" and always(in_unit_range):
        raise BadInput(
            '[decision] outputs = "logits", but the model\'s outputs lie from 0 to 1 however large its inputs, as '
            'after a sigmoid. Set it to "probabilities"'
        )
    if rule.outputs == "logits" and rule.positions and outputs.shape[1] == 1 and always(lambda y: not (y > 0).any()):
        raise BadInput(
            '[decision] outputs = "logits", but the model\'s one output is never above 0, so the second class could '
            "never win. If it is a log-probability, return the logit or the probability from forward"
        )
    if rule.outputs == "probabilities" and not are_probabilities(outputs) and not always(in_unit_range):
        raise BadInput(
            '[decision] outputs = "probabilities", but the model\'s outputs do not sum to 1, and leave the range '
            'from 0 to 1 on larger inputs. Set it to "logits"'
        )


def _outputs_further_out(dense: Model, inputs: Floats) -> Iterator[Floats]:
    for factor in (4, -4, 100, -100):
        try:
            outputs = dense(inputs * np.float32(factor))
        except Exception:
            continue  # a model may refuse such inputs, as an embedding does
        yield outputs[np.isfinite(outputs).all(1)]


def _may_be_training_rows(market: Market, rows: Rows, trained_until: datetime | None) -> bool:
    if trained_until is None:
        return True
    until = trained_until.replace(tzinfo=trained_until.tzinfo or UTC)
    return bool(np.median(market.times[rows]) / 1e9 <= until.timestamp())
