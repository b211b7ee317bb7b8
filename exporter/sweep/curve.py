"""Build each candidate's engine, judge it on the selection rows, and enter it in the ledger."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sparsegate.engines.errors import Unsupported
from sparsegate.engines.spec import EngineSpec
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.candidate import Candidate, Metadata
from sparsegate.exporter.pipeline.evaluator import Evaluator
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.progress import Progress
from sparsegate.exporter.sweep.results import DENSE, Point
from sparsegate.parity.data.market import Floats
from sparsegate.parity.rules import Rules


def judge_curve(
    job: Job, rules: Rules, candidates: dict[str, Candidate], targets: Sequence[str], out: Path, progress: Progress
) -> tuple[list[Point], list[str], str]:
    """The points, why each candidate that has no point has none, and the definition behind their accuracy."""
    time_range = job.market.time_range(job.split.selection)
    evaluator, ran, notes = Evaluator(job, job.split.selection, rules, progress), {}, []
    for recipe, candidate in candidates.items():
        try:
            ran[recipe] = _run(evaluator, candidate, targets)
        except Unsupported as error:
            notes.append(f"{recipe} has no point: {error}")
            continue
        if recipe != DENSE:
            job.ledger.add_trial(candidate.sha256, recipe, time_range, evaluator.judge(ran[recipe][1]))

    # Again, now that the ledger is complete: the first point was picked from as many trials as the last.
    evaluator, points, definition = replace(evaluator, trials=job.ledger.trials(time_range)), [], ""
    for recipe, (target, outputs) in ran.items():
        candidate, judgement = candidates[recipe], evaluator.judge(outputs)
        if judgement.details is None:
            notes.append(f"{recipe} has no point: {judgement.reasons[0]}")
            continue
        traded, definition = judgement.details.candidate, judgement.details.labels
        point = Point(
            recipe=recipe,
            family=_family(candidate.metadata),
            model=candidate.model.relative_to(out).as_posix(),
            sha256=candidate.sha256,
            target=target,
            sparsity=_sparsity(candidate.metadata),
            bytes=candidate.model.stat().st_size,
            accuracy=traded.accuracy,
            agreement=judgement.agreement,
            pnl_gross=traded.gross,
            pnl_net=traded.net,
            deflated_sharpe=traded.deflated_sharpe,
            status=judgement.status,
        )
        points.append(point)
    return points, notes, definition


def _run(evaluator: Evaluator, candidate: Candidate, targets: Sequence[str]) -> tuple[str, Floats]:
    """On the first of `targets` that can serve the model."""
    try:
        with trial_engine(EngineSpec.of(candidate.model, evaluator.job.options), targets[0]) as engine:
            stage = f"{candidate.metadata.recipe}: Judging on the selection rows"
            return targets[0], evaluator.run(engine, evaluator.rows, stage)
    except Unsupported:
        if len(targets) == 1:
            raise
    return _run(evaluator, candidate, targets[1:])


def _family(metadata: Metadata) -> str:
    if not (recipe := metadata.variant and metadata.variant.recipe):
        return DENSE
    return str(recipe) if recipe.method is None else recipe.method + "+2:4" * recipe.two_four


def _sparsity(metadata: Metadata) -> float:
    whole = sum(layer.dense_weights for layer in metadata.layers)
    return 1 - sum(layer.weights - layer.zeros for layer in metadata.layers) / whole if whole else 0.0
