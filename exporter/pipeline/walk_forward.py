"""Redo the compression on each rolling window, and judge it on the period that follows."""

from pathlib import Path

from sparsegate.engines.release.manifest import sha256
from sparsegate.engines.release.store import Store
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.building import trial_engine
from sparsegate.exporter.pipeline.workshop import Builder
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.splits import Split, rolling
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.paths import run_batched
from sparsegate.parity.verdict import PathResult


def folds_of(job: Job) -> list[Split]:
    data, count = job.config.data, job.config.build.walk_forward
    return rolling(job.market, data.window, data.horizon, data.trained_until, count) if count else []


def walk_forward(
    job: Job, folds: list[Split], recipe: Recipe, target: str, dense_model: Path, store: Store, progress: Progress
) -> list[PathResult]:
    results = []
    for number, fold in enumerate(folds, 1):
        name = f"fold {number} of {len(folds)}"

        def report(stage: str, done: float, name: str = name) -> None:
            progress(f"Walk-forward {name}, {stage}", done)

        candidate = Builder(job, fold, dense_model, store, report).make(recipe, job.config.compress)
        onnx_sha256, time_range = sha256(candidate.model), job.market.time_range(fold.gate)
        job.ledger.look(onnx_sha256, time_range)  # a fold shows the gate's rows to one more file
        with trial_engine(candidate.model, target, job.options) as engine:
            outputs = run_batched(engine, job.samples(fold.gate), 256)
        judgement = Judge(job.market, fold.gate, job.dense_outputs(fold.gate, report), job.rules).judge(outputs)
        job.ledger.add_trial(onnx_sha256, str(recipe), time_range, judgement)
        results.append(PathResult(target=target, path=name, judgement=judgement))
    return results
