"""Run an engine and judge it, on rows in memory: for `auto`, sweeps, and the gate's stress."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, cycle
from typing import Self

import numpy as np

from sparsegate.engines.engine import Engine, Stream
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.timing import Runner, Timing, batches_of, measure, replay, summarize
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.tiers import envelope_of, range_of, stored
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.market import Floats, Rows, Samples
from sparsegate.parity.data.splits import Split
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.paths import OnProgress, run_batched, run_streamed
from sparsegate.parity.gate.results import Judgement
from sparsegate.parity.gate.stress import Case, Stress
from sparsegate.parity.records import StressRecord, Trial
from sparsegate.parity.rules import Rules
from sparsegate.parity.verdict import PathResult

BATCH, MIXED_BATCH = 256, 37
TIMING_INPUTS = 512
STRETCH_SAMPLES, IN_ORDER_CALLS, IN_ORDER_BYTES = 32, 2048, 16 << 20
# The fastest that scrapes through was probably lucky, so selection uses the wider bounds of a later look.
SELECTION_LOOKS = 2
PNL_DOUBT = 1.5  # times its margin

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
    _blocked: dict[tuple[str, str], str] = field(default_factory=dict, init=False)
    _cases: dict[str, list[Case]] = field(default_factory=dict, init=False)  # by range, which candidates often share

    @classmethod
    def for_selection(cls, job: Job, split: Split, progress: Progress) -> Self:
        """Whether there is enough evidence, and enough of an edge, is for the gate to say on its own rows."""
        waived = {"min_rows": 0, "min_position_changes": 0, "min_deflated_sharpe": None}
        rules = replace(job.rules, gate=job.rules.gate.model_copy(update=waived))
        return cls(job, split.selection, rules, progress, {"calibration rows": split.calibration}, SELECTION_LOOKS)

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

    def stressed(self, engine: Engine, proven: Envelope | None, is_dense: bool = False) -> Iterator[StressRecord]:
        """Each case on its worst path. `proven` is the range beyond which the engine hands rows over, if it does."""
        bounds = proven or self.stress.envelope
        if (key := repr(stored(bounds))) not in self._cases:
            self._cases[key] = self.stress.cases(bounds)
        cases = self._cases[key]
        for fast in (tier for tier in engine.tiers if tier.near_ties):
            cases = [*cases, *self.stress.to_edge_of(range_of(fast), "the fast tier's edge")]
        for number, case in enumerate(cases):
            self.progress(f"Stressing {engine.target}", number / len(cases))
            records = [
                self.stress.judge(engine.target, case, _outputs_or_nan(run, case), bounds, proven is not None, is_dense)
                for run in paths_of(engine, (1, MIXED_BATCH)).values()
            ]
            yield max(records, key=lambda record: (record.status == "fail", -record.agreement))

    def blocked_by(self, engine: Engine) -> str:
        """The first audit or stress that the engine fails, or ""."""
        if (key := (engine.target, engine.identity)) not in self._blocked:
            stress = self.stressed(engine, envelope_of(engine.tiers))
            failures = chain(
                (f"the {audit.path}" for audit in self.audit(engine) if audit.judgement.status == "fail"),
                (f"the stress, with {record.name}" for record in stress if record.status == "fail"),
            )
            self._blocked[key] = next(failures, "")
        return self._blocked[key]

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


def _outputs_or_nan(run: Run, case: Case) -> Floats:
    """An engine raises for a whole call if one sample overflows, and where that sample lies decides the verdict."""
    with suppress(BadFeatures):
        return run(case.samples, None)
    outputs, segments = np.full_like(case.dense_outputs, np.nan), case.samples.market.segment[case.samples.rows]
    for own in (segments == segment for segment in np.unique(segments)):
        with suppress(BadFeatures):
            outputs[own] = run(case.only(own).samples, None)
    return outputs


class SometimesPrepared:
    """A stream as a quote loop drives it, with time to prepare for some rows and not for others."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._has_time = stream, cycle((True, True, False, True, False))

    def reset(self) -> None:
        self._stream.reset()

    def push(self, row: Floats) -> Floats | None:
        if next(self._has_time):
            self._stream.prepare()
        return self._stream.push(row)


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
        paths["stream"] = partial(run_streamed, SometimesPrepared(stream))
    return paths


def time_calls(job: Job, run: Callable[[Floats], object], batch: int, seconds: float) -> Timing:
    """On the selection rows, with whatever share of them is handed over."""
    inputs = job.samples(job.split.selection).spread(max(TIMING_INPUTS, batch))
    return measure({"": run}, inputs, batch, seconds)[""]


def time_in_order(job: Job, runners: Mapping[str, Runner], batch: int, seconds: float) -> dict[str, Timing]:
    """On stretches of consecutive selection rows.

    A call counts at its median over the rounds, so the figures show the engine's slow rows and not the host's stalls.
    """
    samples, length = job.samples(job.split.selection), max(STRETCH_SAMPLES, batch)
    count = max(min(IN_ORDER_BYTES // samples[:1].nbytes, IN_ORDER_CALLS * batch, len(samples)) // length, 1)
    starts = np.random.default_rng(0).permutation(np.linspace(0, max(len(samples) - length, 0), count, dtype=int))
    calls = [call for start in starts for call in batches_of(samples[start : start + length], batch)]
    timed = replay(runners, calls, seconds)
    return {name: summarize([np.median(rounds, 0).tolist()]) for name, rounds in timed.items()}


def excess(judgement: Judgement) -> float:
    """Its disagreements, at their bound, as a multiple of what the limits allow."""
    shares = [check for check in judgement.checks if check.key in ("min_agreement", "min_kappa")]
    return max(((1 - check.bound) / max(1 - check.limit, 1e-9) for check in shares), default=math.inf)


def likely_to_pass(judgement: Judgement) -> bool:
    """For a choice on the selection rows. Whether a bound on PnL is just in or just out depends on a few trades."""
    return judgement.status != "fail" and all(
        check.status == "pass"
        or (check.key == "pnl_margin" and min(map(check.room, (check.estimate, check.bound / PNL_DOUBT))) >= 0)
        for check in judgement.checks
    )
