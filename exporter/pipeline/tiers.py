"""Put a candidate in front of the dense model, with the range in which it is shown to be right."""

from dataclasses import asdict

import numpy as np

from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.onnx_runtime import CPU, OnnxRuntime
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import DENSE, MAIN, ProvenRange, Tier
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.candidate import UNCOMPRESSED, Candidate
from sparsegate.parity.data.arrays import Array, Derived, chunks, highest
from sparsegate.parity.data.market import Rows
from sparsegate.parity.data.splits import Split
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.positions import FINEST, Decider
from sparsegate.parity.gate.stress import Stress
from sparsegate.parity.records import TierRecord

SELF_TEST_ROWS, SELF_TEST_WINDOWS, SELF_TEST_HANDED_OVER = 32, 8, 2


class Tiering:
    """Ranges come from a split's calibration and selection rows. No gate row plays a part."""

    def __init__(self, job: Job, split: Split) -> None:
        self.job, self.split = job, split
        self.stress = Stress(job.samples(np.union1d(split.calibration, split.selection)), job.run_dense, job.rules)
        self._proven: dict[str, Envelope] = {}  # by the main model's hash

    def spec(self, candidate: Candidate) -> EngineSpec:
        job, rows = self.job, self.split.selection
        tiers: tuple[Tier, ...] = (Tier(MAIN, candidate.model),)
        count = SELF_TEST_ROWS if job.options.window == 1 else SELF_TEST_WINDOWS
        self_test = job.samples(rows)[to_replay(job, rows, count)]
        if (main := candidate.without_fast_tier()).metadata.recipe != UNCOMPRESSED:
            if main.sha256 not in self._proven:
                self._proven[main.sha256] = self.stress.proven_range(OnnxRuntime(main.model, CPU, job.options))
            proven = self._proven[main.sha256]
            tiers = Tier(MAIN, candidate.model, stored(proven)), Tier(DENSE, job.dense_onnx)
            self_test = np.concatenate([self_test, self.stress.beyond(proven).samples[:SELF_TEST_HANDED_OVER]])
        tiers = (fast, *tiers) if (fast := candidate.fast_tier) else tiers
        rule = DecisionRule.of(job.config.decision.model_dump())
        return EngineSpec(tiers, job.options, job.market.feature_names, rule, self_test)


def envelope_of(tiers: tuple[Tier, ...]) -> Envelope | None:
    """The range beyond which the dense tier answers."""
    return None if len(tiers) < 2 or tiers[-2].near_ties else range_of(tiers[-2])


def range_of(tier: Tier) -> Envelope:
    proven = tier.proven_range
    assert proven, "the last tier has no range"
    bounds = {name: np.array(values, np.float32) for name, values in asdict(proven).items() if name != "radius"}
    return Envelope(**bounds, radius=proven.radius)


def to_replay(job: Job, rows: Rows, count: int) -> Rows:
    """Places among `rows` of samples to replay on another host: the nearest ties, and as many that are spread out."""
    return nearest_ties_and_spread(Decider(job.market, rows, job.rules).margins(job.dense_outputs(rows), FINEST), count)


def nearest_ties_and_spread(margin: Array, count: int) -> Rows:
    spread = np.linspace(0, len(margin) - 1, count // 2).astype(np.int64)
    return np.union1d(highest(Derived(np.negative, margin), count // 2), spread)


def within(job: Job, proven: Envelope, rows: Rows) -> Rows:
    return rows[proven.window_reach(job.fed.features, rows, job.options.window) <= 1]


def tier_records(tiers: tuple[Tier, ...], gate: Array, audited: list[Array]) -> list[TierRecord]:
    """Each array has the place among `tiers` of the one that answers each row."""
    counts = np.zeros((1 + len(audited), len(tiers)))
    for count, part in zip(counts, (gate, *audited), strict=True):
        count += sum(np.bincount(part[chunk], minlength=len(tiers)) for chunk in chunks(len(part)))
    records = []
    for tier, share, gate_share in zip(tiers, counts.sum(0) / counts.sum(), counts[0] / len(gate), strict=True):
        radius, reach, margin = None, None, tier.near_ties.margin if tier.near_ties else None
        if tier.proven_range:
            proven = range_of(tier)
            room = np.maximum(proven.high - proven.center, proven.center - proven.low) * proven.inverse_scale
            radius, reach = proven.radius, float(room.max())
        records.append(TierRecord(tier.name, float(share), float(gate_share), radius, reach, margin))
    return records


def stored(envelope: Envelope) -> ProvenRange:
    bounds = {name: tuple(values.tolist()) for name, values in asdict(envelope).items() if name != "radius"}
    return ProvenRange(**bounds, radius=float(np.float32(envelope.radius)))
