"""Put a candidate in front of the dense model, with the range in which it is shown to be right."""

from dataclasses import asdict

import numpy as np

from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.onnx_runtime import CPU, OnnxRuntime
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import DENSE, MAIN, ProvenRange, Tier
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.candidate import UNCOMPRESSED, Candidate
from sparsegate.parity.data.arrays import Array, Derived, highest
from sparsegate.parity.data.market import Rows
from sparsegate.parity.data.splits import Split
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.stress import Stress
from sparsegate.parity.records import TierRecord

SELF_TEST_ROWS, SELF_TEST_WINDOWS, SELF_TEST_HANDED_OVER = 32, 8, 2


class Tiering:
    """Ranges come from a split's calibration and selection rows. No gate row plays a part."""

    def __init__(self, job: Job, split: Split) -> None:
        self.job, self.split = job, split
        self.stress = Stress(job.samples(np.union1d(split.calibration, split.selection)), job.run_dense, job.rules)

    def spec(self, candidate: Candidate) -> EngineSpec:
        job, rows = self.job, self.split.selection
        tiers: tuple[Tier, ...] = (Tier(MAIN, candidate.model),)
        count = SELF_TEST_ROWS if job.options.window == 1 else SELF_TEST_WINDOWS
        self_test = job.samples(rows)[to_replay(job, rows, count)]
        if candidate.metadata.recipe != UNCOMPRESSED:
            proven = self.stress.proven_range(OnnxRuntime(candidate.model, CPU, job.options))
            tiers = Tier(MAIN, candidate.model, _stored(proven)), Tier(DENSE, job.dense_onnx)
            self_test = np.concatenate([self_test, self.stress.beyond(proven).samples[:SELF_TEST_HANDED_OVER]])
        rule = DecisionRule.of(job.config.decision.model_dump())
        return EngineSpec(tiers, job.options, job.market.feature_names, rule, self_test)


def envelope_of(tiers: tuple[Tier, ...]) -> Envelope | None:
    """The range beyond which the dense tier answers."""
    if len(tiers) < 2 or not (proven := tiers[-2].proven_range):
        return None
    bounds = {name: np.array(values, np.float32) for name, values in asdict(proven).items() if name != "radius"}
    return Envelope(**bounds, radius=proven.radius)


def to_replay(job: Job, rows: Rows, count: int) -> Rows:
    """Places among `rows` of samples to replay on another host: the nearest ties, and as many that are spread out."""
    return nearest_ties_and_spread(job.rules.margin(job.dense_outputs(rows)), count)


def nearest_ties_and_spread(margin: Array, count: int) -> Rows:
    spread = np.linspace(0, len(margin) - 1, count // 2).astype(np.int64)
    return np.union1d(highest(Derived(np.negative, margin), count // 2), spread)


def within(job: Job, proven: Envelope, rows: Rows) -> Rows:
    return rows[proven.window_reach(job.fed.features, rows, job.options.window) <= 1]


def tier_records(job: Job, tiers: tuple[Tier, ...], rows: Rows, gate: Rows) -> list[TierRecord]:
    if not (proven := envelope_of(tiers)):
        return [TierRecord(MAIN, 1.0, 1.0)]
    answered = within(job, proven, rows)
    share, gate_share = len(answered) / len(rows), float(np.isin(gate, answered).mean())
    reach = np.maximum(proven.high - proven.center, proven.center - proven.low) * proven.inverse_scale
    main = TierRecord(MAIN, share, gate_share, proven.radius, float(reach.max()))
    return [main, TierRecord(DENSE, 1 - share, 1 - gate_share)]


def _stored(envelope: Envelope) -> ProvenRange:
    bounds = {name: tuple(values.tolist()) for name, values in asdict(envelope).items() if name != "radius"}
    return ProvenRange(**bounds, radius=float(np.float32(envelope.radius)))
