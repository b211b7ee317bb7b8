"""Make the candidate again on each rolling window, with the same settings, and judge it on the period that follows."""

from collections.abc import Iterator, Sequence

from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import StageCache
from sparsegate.exporter.pipeline.candidate import Variant
from sparsegate.exporter.pipeline.compressor import Compressor, Inputs
from sparsegate.exporter.pipeline.evaluator import Evaluator
from sparsegate.exporter.pipeline.gate import look_at
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.pipeline.tiers import Tiering
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.splits import Split, rolling
from sparsegate.parity.verdict import PathResult


def folds_of(job: Job) -> list[Split]:
    data, count = job.config.data, job.config.build.walk_forward
    return rolling(job.market, data.window, data.horizon, data.trained_until, count) if count else []


def walk_forward(
    job: Job, folds: list[Split], variant: Variant, targets: Sequence[str], cache: StageCache, progress: Progress
) -> Iterator[PathResult]:
    for number, fold in enumerate(folds, 1):
        name = f"fold {number} of {len(folds)}"

        def report(stage: str, done: float, name: str = name) -> None:
            progress(f"Walk-forward {name}, {stage}", done)

        candidate = Compressor(Inputs.of(job, fold), cache, report).make(variant)
        spec, look = Tiering(job, fold).spec(candidate), look_at(job, candidate, fold.gate)
        job.ledger.look(look)  # a fold shows the gate's rows to one more file
        evaluator = Evaluator(job, fold.gate, job.rules, report)
        for target in targets:
            with trial_engine(spec, target) as engine:
                judgement = evaluator.judge(evaluator.run(engine, fold.gate, f"Judging {target}"))
            job.ledger.add_trial(candidate.sha256, candidate.metadata.recipe, look.time_range, judgement)
            yield PathResult(target=target, path=name, judgement=judgement)
