"""Run an engine and judge it, on rows in memory: for `auto`, sweeps, and the gate's stress."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from sparsegate.engines.engine import Engine
from sparsegate.engines.timing import Timing, measure
from sparsegate.exporter.job import Job
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.market import Floats, Rows, Samples
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.paths import OnProgress, run_batched, run_streamed
from sparsegate.parity.gate.results import Judgement
from sparsegate.parity.gate.stress import Stress
from sparsegate.parity.records import StressRecord, Trial
from sparsegate.parity.rules import Rules
from sparsegate.parity.verdict import PathResult

BATCH, MIXED_BATCH = 256, 37
TIMING_INPUTS = 512

Run = Callable[[Samples, OnProgress | None], Floats]


@dataclass
class Evaluator:
    """`rows` can earn a pass. The rows of `audited`, by name, and the stress can only block one."""

    job: Job
    rows: Rows
    rules: Rules
    progress: Progress
    audited: dict[str, Rows] = field(default_factory=dict)
    looks: int = 1
    trials: Sequence[Trial] = ()
    _last: tuple[Floats, Judgement] | None = field(default=None, init=False)

    @cached_property
    def all_rows(self) -> Rows:
        return np.sort(np.concatenate([self.rows, *self.audited.values()]))

    @cached_property
    def stress(self) -> Stress:
        return Stress(self.job.samples(self.all_rows), self.job.run_dense, self.rules)

    def run(self, engine: Engine, rows: Rows, stage: str) -> Floats:
        """Through the engine's quickest path."""
        return quickest_path(engine)(self.job.samples(rows), partial(self.progress, stage))

    def judge(self, outputs: Floats) -> Judgement:
        # Most paths of one engine give the same bits.
        if self._last is None or not np.array_equal(outputs, self._last[0]):
            self._last = outputs, self._judge.judge(outputs)
        return self._last[1]

    def audit(self, engine: Engine) -> Iterator[PathResult]:
        for name, audit in self._audits.items():
            outputs = self.run(engine, self.audited[name], f"Auditing {engine.target} on the {name}")
            yield PathResult(target=engine.target, path=name, judgement=audit.judge(outputs))

    def stressed(self, engine: Engine, proven: Envelope | None) -> Iterator[StressRecord]:
        """Each case on its worst path. `proven` is the range beyond which the engine hands rows over, if it does."""
        bounds = proven or self.stress.envelope
        cases = self.stress.cases(bounds)
        for number, case in enumerate(cases):
            self.progress(f"Stressing {engine.target}", number / len(cases))
            records = [
                self.stress.judge(engine.target, case, run(case.samples, None), bounds, hands_over=proven is not None)
                for run in paths_of(engine, (1, MIXED_BATCH)).values()
            ]
            yield max(records, key=lambda record: (record.status == "fail", -record.agreement))

    @cached_property
    def _judge(self) -> Judge:
        job, dense = self.job, self.job.dense_outputs(self.rows, self.progress)
        return Judge(job.market, self.rows, dense, self.rules, looks=self.looks, trials=self.trials, unseen=job.unseen)

    @cached_property
    def _audits(self) -> dict[str, Audit]:
        job = self.job
        return {
            name: Audit(job.market, rows, job.dense_outputs(rows, self.progress), self.rules)
            for name, rows in self.audited.items()
            if len(rows)
        }


def quickest_path(engine: Engine) -> Run:
    if engine.options.window > 1 and (stream := engine.stream()).reason is None:
        return partial(run_streamed, stream)
    size = 1 if engine.options.state else BATCH  # only then does a stretch run whole
    return lambda samples, on_progress: run_batched(engine, samples, min(size, len(samples)), on_progress)


def paths_of(engine: Engine, sizes: Sequence[int]) -> dict[str, Run]:
    def batched(size: int) -> Run:
        return lambda samples, on_progress: run_batched(engine, samples, size, on_progress)

    paths, stream = {f"batch {size}": batched(size) for size in sorted({1, *sizes})}, engine.stream()
    # A stream with a state cannot start among the samples, so the gate's runner takes it from the last gap.
    if (engine.options.window > 1 or stream.reason is None) and not engine.options.state:
        paths["stream"] = partial(run_streamed, stream)
    return paths


def time_calls(job: Job, run: Callable[[Floats], object], batch: int, seconds: float) -> Timing:
    """On the selection rows, with whatever share of them is handed over."""
    inputs = job.samples(job.split.selection).spread(max(TIMING_INPUTS, batch))
    return measure({"": run}, inputs, batch, seconds)[""]
