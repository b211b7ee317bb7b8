"""Run engines over the gate rows through every path, and conclude."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sparsegate.engines.baseline import dense_baseline
from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import BadRelease, HostLacks
from sparsegate.engines.release import probe
from sparsegate.engines.release.manifest import sha256
from sparsegate.engines.timing import measure
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import provenance
from sparsegate.exporter.pipeline.building import Targets
from sparsegate.exporter.pipeline.candidate import DENSE, Candidate
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.market import Floats, Rows
from sparsegate.parity.gate.judge import Judge, Judgement, broken
from sparsegate.parity.gate.ledger import Look
from sparsegate.parity.gate.paths import OnProgress, run_batched, run_streamed
from sparsegate.parity.records import LatencyRecord
from sparsegate.parity.verdict import PathResult, Verdict, conclude

TIMING_SECONDS, TIMING_INPUTS = 0.5, 512
PROBE_ROWS, WINDOW_PROBE_ROWS = 128, 32  # a window costs far more to replay than a row


@dataclass
class Gating:
    """One look at the gate rows. It is entered in the ledger before any of them is seen."""

    job: Job
    candidate: Candidate
    progress: Progress
    paths: list[PathResult] = field(default_factory=list)
    latency: list[LatencyRecord] = field(default_factory=list)
    engine_layers: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    replays: dict[str, dict[str, Floats]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        job, rows = self.job, self.job.split.gate
        self.samples, self.time_range = job.samples(rows), job.market.time_range(rows)
        self.time_ranges = provenance.time_ranges(job) | self.candidate.making.time_ranges
        self.onnx_sha256 = sha256(self.candidate.model)
        self.looks = job.ledger.look(self.onnx_sha256, self.time_range)
        held_out = job.market.time_range(job.split.selection)[0], self.time_range[1]
        tried = job.ledger.trials(held_out, before=Look(onnx_sha256=self.onnx_sha256, time_range=self.time_range))
        dense = job.dense_outputs(rows, self.progress)
        self.judge = Judge(job.market, rows, dense, job.rules, looks=self.looks, trials=tried)
        self.probed = _probe_rows(job.rules.margin(dense), PROBE_ROWS if job.options.window == 1 else WINDOW_PROBE_ROWS)
        self._last: tuple[Floats, Judgement] | None = None

    def run(self, target: str, load: Callable[[], Engine], size: int) -> None:
        """`load` opens the engine from its files. An engine that raises fails the gate."""
        path = "load"
        try:
            with load() as engine:
                gated = {}
                for path, run in self._paths(engine):
                    gated[path] = run(partial(self.progress, f"Gating {target}, {path}"))
                    self.paths.append(PathResult(target=target, path=path, judgement=self._judged(gated[path])))
                path = "replay"
                self._record(target, engine, gated[probe.SINGLE])
                self.latency += self._time(target, engine, size)
        except Exception as error:
            if isinstance(error, HostLacks | BadRelease | MemoryError) or getattr(error, "errno", None):
                raise  # the host's fault, which says nothing about the engine
            failure = broken(f"The engine raised {type(error).__name__}: {error}.")
            self.paths.append(PathResult(target=target, path=path, judgement=failure))

    def time_dense(self, dense_model: Path) -> None:
        timed = self._time("fp32 (onnxruntime)", dense_baseline(dense_model), dense_model.stat().st_size, baseline=True)
        self.latency = timed + self.latency

    def conclude(self, targets: Targets, notes: list[str], **fields: Any) -> Verdict:
        job, making = self.job, self.candidate.making
        if making.recipe == DENSE:
            notes = [*notes, "This is the dense fp32 model itself: neither pruned nor quantized."]
        verdict = conclude(
            self.paths,
            job.rules,
            notes=[*job.notes, *making.notes, *notes, *dict.fromkeys(self.notes)],
            files_gated=len(job.ledger.gated(self.time_range)),
            looks=self.looks,
            skipped=targets.skipped,
            layers=making.layers,
            engine_layers=self.engine_layers,
            latency=self.latency,
            candidates=making.candidates,
            training=making.training,
            counts=job.market.counts,
            provenance={
                "title": f"{job.name}, recipe {making.recipe}" + ", on simulated data" * job.market.simulated,
                "data": Path(job.market.source).name,
                "checkpoint sha256": job.checkpoint_sha256,
                "model.onnx sha256": self.onnx_sha256,
                "rows": self.time_ranges,
                "hardware": provenance.hardware(),
                "libraries": provenance.libraries(),
            },
            **fields,
        )
        if verdict.worst:
            job.ledger.add_trial(self.onnx_sha256, making.recipe, self.time_range, verdict.worst.judgement)
        return verdict

    def _paths(self, engine: Engine) -> Iterator[tuple[str, Callable[[OnProgress], Floats]]]:
        for size in sorted({1, *engine.path_sizes()}):
            yield f"batch {size}", partial(run_batched, engine, self.samples, size)
        stream = engine.stream()
        if engine.options.window > 1 or stream.reason is None:
            if stream.reason and engine.target == "cpu":
                self.notes.append(f"engine.stream() recomputes whole windows: {stream.reason}.")
            yield "stream", partial(run_streamed, stream, self.samples)

    def _judged(self, outputs: Floats) -> Judgement:
        # Most paths of one engine give the same bits.
        if self._last is None or not np.array_equal(outputs, self._last[0]):
            self._last = outputs, self.judge.judge(outputs)
        return self._last[1]

    def _record(self, target: str, engine: Engine, gated: Floats) -> None:
        self.engine_layers[target] = [asdict(layer) for layer in engine.layers()]
        self.replays[target] = probe.replay(engine, self.samples[self.probed], large=True)
        if np.isfinite(gated).all() and (
            found := probe.difference(self.replays[target][probe.SINGLE], gated[self.probed])
        ):
            failure = broken(f"The engine does not repeat its own answers: {found}.")
            self.paths.append(PathResult(target=target, path="replay", judgement=failure))

    def _time(self, name: str, run: Callable[..., Any], size: int, baseline: bool = False) -> list[LatencyRecord]:
        self.progress(f"Timing {name}", 0)
        records = []
        for batch in sorted({1, self.job.config.build.optimize_for.batch}):
            timing = measure({name: run}, timing_inputs(self.job, batch), batch, TIMING_SECONDS)[name]
            records.append(LatencyRecord(name, batch, size, timing.p50, timing.p95, timing.p99, baseline))
        return records


def timing_inputs(job: Job, batch: int) -> Floats:
    inputs = job.samples(job.split.selection).spread(max(TIMING_INPUTS, batch))
    return inputs if len(inputs) >= batch else np.resize(inputs, (batch, *inputs.shape[1:]))


def served_bytes(folder: Path, model: Path) -> int:
    """An engine with no weights of its own serves the ONNX file."""
    own = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and path.suffix != ".json")
    return own or model.stat().st_size


def _probe_rows(margin: Floats, count: int) -> Rows:
    """Half are the nearest ties, and half are spread over the rows."""
    spread = np.linspace(0, len(margin) - 1, count // 2).astype(np.int64)
    return np.union1d(np.argsort(margin, kind="stable")[: count // 2], spread)
