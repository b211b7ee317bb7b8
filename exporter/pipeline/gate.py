"""One look at the gate rows: every engine through every path, and the verdict."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sparsegate.engines.baseline import dense_baseline
from sparsegate.engines.cuda import with_torch
from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import BadRelease, HostLacks
from sparsegate.engines.release import probe
from sparsegate.engines.release.manifest import sha256
from sparsegate.engines.spec import FAST_TARGET, EngineSpec
from sparsegate.engines.tiers import DENSE
from sparsegate.exporter.chunked import EngineFiles
from sparsegate.exporter.cluster import Cluster
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import provenance
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.candidate import UNCOMPRESSED, Candidate
from sparsegate.exporter.pipeline.evaluator import Evaluator, time_calls
from sparsegate.exporter.pipeline.quote_loop import server_of
from sparsegate.exporter.pipeline.runner import PathOutputs, Runner
from sparsegate.exporter.pipeline.targets import Targets
from sparsegate.exporter.pipeline.tiers import envelope_of, nearest_ties_and_spread, tier_records
from sparsegate.exporter.progress import Progress
from sparsegate.exporter.user_sources import digests
from sparsegate.parity.data.arrays import Array, Derived, chunks, computed, equal, total
from sparsegate.parity.data.market import Floats
from sparsegate.parity.data.splits import FEWEST_IN_A_PART, StoredSplit
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.gate.dense_run import broken
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.ledger import Look
from sparsegate.parity.gate.pricing import Pricing
from sparsegate.parity.gate.results import Judgement
from sparsegate.parity.records import LatencyPnl, LatencyRecord, StressRecord
from sparsegate.parity.verdict import PathResult, Verdict, conclude

TIMING_SECONDS, PRICING_SECONDS, MOST_PRICED_CALLS = 0.5, 1.5, 1 << 16
PROBE_ROWS, WINDOW_PROBE_ROWS = 128, 32  # a window costs far more to replay than a row
MANY_HANDED_OVER = 0.01  # of the gate rows: beyond it they set the p99, and could dilute the main tier's errors


class Gate:
    """The look is entered in the ledger before any of its rows is seen."""

    def __init__(
        self,
        job: Job,
        split: StoredSplit,
        candidate: Candidate,
        spec: EngineSpec,
        progress: Progress,
        cluster: Cluster | None = None,
    ) -> None:
        self.job, self.split, self.candidate, self.spec, self.progress = job, split, candidate, spec, progress
        self.look = look_at(job, candidate, split.gate)
        selection, gate = job.stored.time_range(job.stored_split.selection), self.look.time_range
        self.place = job.ledger.look(self.look, (min(selection[0], gate[0]), max(selection[1], gate[1])))
        parts = {"calibration rows": split.calibration, "selection rows": split.selection}
        audited = parts if len(split.selection) else {"earlier rows": split.calibration}
        self.runner = Runner(job, split.gate, progress, cluster)
        self.audited = {name: Runner(job, rows, progress, cluster) for name, rows in audited.items() if len(rows)}
        looks, dense = self.place.number, self.runner.dense_outputs
        self.judge = Judge(
            job.stored, split.gate, dense, job.rules, looks=looks, trials=self.place.trials, unseen=job.unseen
        )
        # Before any engine runs, so that none is blamed for a fault of the dense model or of the rule.
        self._audits = {
            name: Audit(job.stored, own.rows, own.dense_outputs, job.rules) for name, own in self.audited.items()
        }
        self.time_ranges = provenance.time_ranges(job.stored, split) | candidate.metadata.time_ranges
        self.proven = envelope_of(spec.tiers)
        # The stress is drawn from the rows in memory.
        sample = job.on(split)
        earlier = {"earlier rows": np.r_[sample.split.calibration, sample.split.selection]}
        self.evaluator = Evaluator(sample, sample.split.gate, job.rules, progress, earlier)
        count = PROBE_ROWS if job.options.window == 1 else WINDOW_PROBE_ROWS
        self.probed = nearest_ties_and_spread(self.judge.tie_margins, count)
        self.probe_inputs = self.runner.samples.load(self.probed)[:]
        self.paths, self.audits, self.stress = list[PathResult](), list[PathResult](), list[StressRecord]()
        self.latency, self.notes = list[LatencyRecord](), list[str]()
        self.pricing, self.latency_pnl = Pricing(self.judge), list[LatencyPnl]()
        self.engine_layers: dict[str, list[dict[str, Any]]] = {}
        self.replays: dict[str, dict[str, Floats]] = {}
        self._last: tuple[Array, Judgement] | None = None

    def run(self, targets: Targets, load: Callable[[str], Engine]) -> None:
        """`load` opens a target's engine from its files."""
        dense = self.job.dense_onnx
        for target in targets.names:
            served = [tier.model for tier in self.spec.served_by(target).tiers if tier.name != DENSE]
            self._run(target, load, sum(model.stat().st_size for model in served))
        self.latency[:0] = self._time("fp32 (onnxruntime)", dense_baseline(dense), dense.stat().st_size, baseline=True)
        self.progress("Pricing latency", 0)
        self.latency_pnl[:0] = [*self.pricing.curve(), self.pricing.of_dense(self.latency[0].name, self.latency[0].p50)]

    @property
    def default_target(self) -> str | None:
        """The one that `engines.load` serves."""
        goal = self.job.config.build.optimize_for
        timed = {
            record.name: getattr(record, goal.latency)
            for record in self.latency
            if record.batch == goal.batch and not record.baseline
        }
        return goal.target if goal.target in timed else min(timed, key=timed.__getitem__, default=None)

    def conclude(self, targets: Targets, notes: list[str], **fields: Any) -> Verdict:
        job, metadata = self.job, self.candidate.metadata
        if metadata.recipe == UNCOMPRESSED:
            notes = [*notes, "This is the dense fp32 model itself: neither pruned nor quantized."]
        if (share := self.dense_share) > MANY_HANDED_OVER:
            notes = [
                *notes,
                f"{share:.1%} of the gate rows lie beyond the proven range, where the dense tier answers at the dense "
                "model's speed. Build on data that includes rows like them.",
            ]
        if job.market is not job.stored:
            notes = [
                *notes,
                f"The gate and its audits ran every row. All else took a sample of {len(job.market):,} of the "
                f"{len(job.stored):,}.",
            ]
        spec = self.spec if FAST_TARGET in targets.names else self.spec.without_fast_tier()
        if self.candidate.fast_tier and (others := [name for name in targets.names if name != FAST_TARGET]):
            notes = [*notes, f"Only {FAST_TARGET} runs the fast tier. Gated without it: {', '.join(others)}."]
        verdict = conclude(
            self.paths,
            job.rules,
            notes=[
                *self._slower_than_dense(),
                *job.notes,
                *self.split.notes,
                *metadata.notes,
                *notes,
                *dict.fromkeys(self.notes),
            ],
            recipe=metadata.recipe,
            looks=self.place.number,
            files_gated=self.place.total,
            earlier=self.place.earlier,
            audits=self.audits,
            stress=self.stress,
            tiers=tier_records(spec.tiers, self.runner.tiers(spec), [own.tiers(spec) for own in self.audited.values()]),
            skipped=targets.skipped,
            layers=metadata.layers,
            engine_layers=self.engine_layers,
            latency=self.latency,
            latency_pnl=self.latency_pnl,
            edge=next((priced.edge for priced in self.latency_pnl if priced.name == self.default_target), ""),
            candidates=metadata.candidates,
            training=metadata.training,
            counts=job.market.counts,
            provenance={
                "title": f"{job.name}, recipe {metadata.recipe}" + ", on simulated data" * job.market.simulated,
                "data": Path(job.market.source).name,
                "data sha256": job.data_sha256,
                "checkpoint sha256": job.checkpoint_sha256,
                **{f"{tier.model.name} sha256": sha256(tier.model) for tier in spec.tiers if tier.near_ties},
                "model.onnx sha256": sha256(self.candidate.model),
                "identity": spec.identity,
                **{f"{kind} code sha256": found for kind, found in digests(job.code).items()},
                "rows": self.time_ranges,
                "hardware": provenance.hardware(),
                "libraries": provenance.libraries(),
            },
            **fields,
        )
        job.ledger.conclude(self.look, verdict.status)
        if verdict.worst:
            job.ledger.add_trial(self.candidate.sha256, metadata.recipe, self.look.time_range, verdict.worst.judgement)
        return verdict

    def _slower_than_dense(self) -> list[str]:
        """Of the engine that `load` opens by default."""
        goal = self.job.config.build.optimize_for
        rows = [row for row in self.latency if row.batch == goal.batch]
        dense = [row.p50 for row in rows if row.baseline]
        default = next((row for row in rows if row.name == self.default_target), None)
        if not (default and dense and default.p50 > dense[0]):
            return []
        return [
            f"This is SLOWER than the dense model: at batch {goal.batch}, {default.name} takes {default.p50:.1f} µs, "
            f"and the fp32 model on ONNX Runtime {dense[0]:.1f}."
        ]

    def _run(self, target: str, load: Callable[[str], Engine], size: int) -> None:
        """An engine that raises fails the gate."""
        path = "load"
        try:
            with load(target) as engine:
                files, gated = EngineFiles(self.spec, target, engine), dict[str, Array]()
                paths = PathOutputs(self.runner, files, lambda: self.reach)
                if paths.shares:
                    paths.of(path := paths.leading)
                for path in paths.names:
                    gated[path] = outputs = paths.of(path)
                    self.paths.append(PathResult(target=target, path=path, judgement=self._judged(outputs)))
                if paths.shared:
                    self.notes.append(
                        f"On {target}, {paths.leading} ran every gate row, and stands for the paths that gave its bits "
                        f"on {len(paths.compared):,} of them: {', '.join(paths.shared)}."
                    )
                path = "audit"
                self.audits += [*self._audit(files), *self._audit_main_tier(target, outputs)]
                path = "stress"
                is_dense = self.candidate.without_fast_tier().metadata.recipe == UNCOMPRESSED
                self.stress += self.evaluator.stressed(engine, self.proven, is_dense)
                path = "replay"
                self._record(engine, gated[probe.SINGLE][self.probed])
                self.latency += (timed := self._time(target, engine, size))
                if self.paths[-1].judgement.details:
                    self._price(engine, outputs, timed[0])
        except Exception as error:
            of_the_system = getattr(error, "errno", None) or with_torch.remedy(error)
            if isinstance(error, HostLacks | BadRelease | MemoryError) or of_the_system:
                raise  # the host's fault, which says nothing about the engine
            self._fail(target, path, f"The engine raised {type(error).__name__}: {error}.")

    @cached_property
    def reach(self) -> Array:
        """How far out each gate row lies. Above 1 it is beyond the proven range, if there is one."""
        return self.runner.reach(self.proven or self.evaluator.stress.envelope)

    @cached_property
    def dense_share(self) -> float:
        return float(total(Derived(lambda part: part > 1, self.reach))) / len(self.reach) if self.proven else 0.0

    def _judged(self, outputs: Array) -> Judgement:
        # Most paths of one engine give the same bits.
        if self._last is None or not equal(outputs, self._last[0]):
            self._last = outputs, self.judge.judge(outputs)
        return self._last[1]

    def _audit(self, files: EngineFiles) -> Iterator[PathResult]:
        for name, runner in self.audited.items():
            outputs = runner.run(files, f"Auditing {files.target} on the {name}")
            yield PathResult(target=files.target, path=name, judgement=self._audits[name].judge(outputs))

    def _audit_main_tier(self, target: str, outputs: Array) -> list[PathResult]:
        if self.dense_share <= MANY_HANDED_OVER:
            return []
        answered: Array = Derived(lambda reach: reach <= 1, self.reach)
        if self.job.rules.decision.ranks:  # a ranking needs all the symbols of a time
            answered = self.judge.decider.mostly(answered)
        rows, dense, outputs = (
            computed(lambda part, chosen: part[chosen], values, answered)
            for values in (self.split.gate, self.runner.dense_outputs, outputs)
        )
        if len(rows) < FEWEST_IN_A_PART:
            return []
        judgement = Audit(self.job.stored, rows, dense, self.job.rules).judge(outputs)
        return [PathResult(target=target, path="gate rows of the main tier", judgement=judgement)]

    def _record(self, engine: Engine, gated: Floats) -> None:
        target = engine.target
        self.engine_layers[target] = [asdict(layer) for layer in engine.layers()]
        if target == "cpu" and engine.options.window > 1 and (reason := engine.stream().reason):
            self.notes.append(f"engine.stream() recomputes whole windows: {reason}.")
        self.replays[target] = replayed = probe.replay(engine, self.probe_inputs, large=True)
        if engine.options.state:  # the gated rows met the engine's own states, and the recorded ones hold others
            gated = probe.replay(engine, self.probe_inputs, large=False)[probe.SINGLE]
        if np.isfinite(gated).all() and (found := probe.difference(replayed[probe.SINGLE], gated)):
            self._fail(target, "replay", f"The engine does not repeat its own answers: {found}.")

    def _price(self, engine: Engine, outputs: Array, alone: LatencyRecord) -> None:
        count = min(len(outputs), MOST_PRICED_CALLS, math.ceil(1e6 * PRICING_SECONDS / alone.p50))
        server = server_of(engine, self.runner.samples.load(np.arange(count)))
        self.latency_pnl.append(self.pricing.of_engine(engine.target, outputs, server))

    def _fail(self, target: str, path: str, reason: str) -> None:
        self.paths.append(PathResult(target=target, path=path, judgement=broken(reason)))

    def _time(self, name: str, run: Callable[..., Any], size: int, baseline: bool = False) -> list[LatencyRecord]:
        self.progress(f"Timing {name}", 0)
        batches = sorted({1, self.job.config.build.optimize_for.batch})
        timings = {batch: time_calls(self.job, run, batch, TIMING_SECONDS) for batch in batches}
        return [LatencyRecord(name, batch, size, t.p50, t.p95, t.p99, baseline, t.mean) for batch, t in timings.items()]


def look_at(job: Job, candidate: Candidate, rows: Array) -> Look:
    """The limits are left out: loosening one is named in the verdict, and shows nothing new of the rows."""
    market, code, times = job.stored, digests(job.code), hashlib.sha256()
    for chunk in chunks(len(rows)):
        times.update(market.times[rows[chunk]].data)
    rule = job.config.decision.model_dump_json(exclude={"function"}, exclude_defaults=True), code.get("rule", "")
    return Look(
        onnx_sha256=candidate.sha256,
        time_range=market.time_range(rows),
        rule_sha256=digest(*rule, job.config.costs.model_dump_json(exclude={"wire_us"}, exclude_defaults=True)),
        rows_sha256=digest(repr(market.symbols), times.digest(), code.get("features", "")),
    )
