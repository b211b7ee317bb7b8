"""Rebuild each trial's engine, judge it on the selection rows, and enter it in the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparsegate.engines.errors import Unsupported
from sparsegate.engines.release.manifest import sha256
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.building import trial_engine
from sparsegate.exporter.progress import Progress
from sparsegate.exporter.sweep.results import BATCHES, DENSE, Point
from sparsegate.parity.data.market import Floats
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.paths import run_batched
from sparsegate.parity.rules import Rules


@dataclass(frozen=True)
class Entry:
    recipe: str
    family: str
    model: Path
    sparsity: float


def judge_curve(
    job: Job, rules: Rules, entries: Sequence[Entry], targets: Sequence[str], out: Path, progress: Progress
) -> tuple[list[Point], list[str], str]:
    """The points, why each entry that has no point has none, and the definition behind their accuracy."""
    rows, span = job.split.selection, job.market.time_range(job.split.selection)
    dense = job.dense_outputs(rows, progress)
    judge, ran, notes = Judge(job.market, rows, dense, rules), [], []
    for index, entry in enumerate(entries):
        progress("Judging on the selection rows", index / len(entries))
        try:
            target, outputs = _run(job, entry.model, targets)
        except Unsupported as error:
            notes.append(f"{entry.recipe} has no point: {error}")
            continue
        ran.append((entry, target, outputs))
        if entry.recipe != DENSE:
            job.ledger.add_trial(sha256(entry.model), entry.recipe, span, judge.judge(outputs))

    # Again, now that the ledger is complete: the first point was picked from as many trials as the last.
    judge, points, definition = Judge(job.market, rows, dense, rules, trials=job.ledger.trials(span)), [], ""
    for entry, target, outputs in ran:
        judgement = judge.judge(outputs)
        if judgement.details is None:
            notes.append(f"{entry.recipe} has no point: {judgement.reasons[0]}")
            continue
        traded, definition = judgement.details.candidate, judgement.details.labels
        point = Point(
            recipe=entry.recipe,
            family=entry.family,
            model=entry.model.relative_to(out).as_posix(),
            sha256=sha256(entry.model),
            target=target,
            sparsity=entry.sparsity,
            bytes=entry.model.stat().st_size,
            accuracy=traded.accuracy,
            agreement=judgement.agreement,
            pnl_gross=traded.gross,
            pnl_net=traded.net,
            deflated_sharpe=traded.deflated_sharpe,
            status=judgement.status,
        )
        points.append(point)
    return points, notes, definition


def _run(job: Job, model: Path, targets: Sequence[str]) -> tuple[str, Floats]:
    """On the first of `targets` that can serve the model."""
    try:
        with trial_engine(model, targets[0], job.options) as engine:
            return targets[0], run_batched(engine, job.samples(job.split.selection), max(BATCHES))
    except Unsupported:
        if len(targets) == 1:
            raise
    return _run(job, model, targets[1:])
