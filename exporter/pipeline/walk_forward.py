"""Make the candidate again on each rolling window, with the same settings, and judge it on the period that follows."""

from collections.abc import Iterator, Sequence

from sparsegate.exporter.chunked import EngineFiles
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import StageCache
from sparsegate.exporter.pipeline.candidate import Variant
from sparsegate.exporter.pipeline.compressor import Compressor, Inputs
from sparsegate.exporter.pipeline.fast_tier import make_whole
from sparsegate.exporter.pipeline.gate import look_at
from sparsegate.exporter.pipeline.runner import Runner
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.pipeline.tiers import Tiering
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.splits import StoredSplit, rolling
from sparsegate.parity.gate.audit import FoldAudit
from sparsegate.parity.gate.results import worst_status
from sparsegate.parity.verdict import PathResult


def folds_of(job: Job) -> list[StoredSplit]:
    data, count = job.config.data, job.config.build.walk_forward
    return rolling(job.stored, data.window, data.horizon, data.trained_until, count) if count else []


def walk_forward(
    job: Job, folds: list[StoredSplit], variant: Variant, targets: Sequence[str], cache: StageCache, progress: Progress
) -> Iterator[PathResult]:
    for number, fold in enumerate(folds, 1):
        name = f"fold {number} of {len(folds)}"

        def report(stage: str, done: float, name: str = name) -> None:
            progress(f"Walk-forward {name}, {stage}", done)

        own = job.on(fold)
        tiering = Tiering(own, own.split)
        candidate = make_whole(variant, Compressor(Inputs.of(own, own.split), cache, report), tiering)
        spec, look = tiering.spec(candidate), look_at(job, candidate, fold.gate)
        job.ledger.look(look)  # a fold shows the gate's rows to one more file
        runner = Runner(job, fold.gate, report)
        audit = FoldAudit(job.stored, fold.gate, runner.dense_outputs, job.rules, unseen=job.unseen)
        statuses = []
        for target in targets:
            with trial_engine(spec, target) as engine:
                judgement = audit.judge(runner.run(EngineFiles(spec, target, engine), f"Judging {target}"))
            job.ledger.add_trial(candidate.sha256, candidate.metadata.recipe, look.time_range, judgement)
            statuses.append(judgement.status)
            yield PathResult(target=target, path=name, judgement=judgement)
        job.ledger.conclude(look, worst_status(statuses))
