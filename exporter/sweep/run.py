"""A whole sweep: the trials, then the curve and the answers, then the timing step."""

import math
from dataclasses import replace
from pathlib import Path

from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import StageCache, digest
from sparsegate.exporter.pipeline.candidate import Candidate, Variant
from sparsegate.exporter.pipeline.compressor import Compressor
from sparsegate.exporter.pipeline.provenance import time_ranges
from sparsegate.exporter.pipeline.targets import choose_targets
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.sweep import table
from sparsegate.exporter.sweep.curve import judge_curve
from sparsegate.exporter.sweep.plot import write_plot
from sparsegate.exporter.sweep.points import FAILURE, PointTrial
from sparsegate.exporter.sweep.questions import Questions
from sparsegate.exporter.sweep.results import DENSE, RESULTS, Sweep
from sparsegate.exporter.sweep.runner import run_trials
from sparsegate.exporter.sweep.settings import SweepSettings
from sparsegate.exporter.sweep.study import Study
from sparsegate.exporter.sweep.timing import time_points
from sparsegate.exporter.user_modules import user_modules
from sparsegate.parity.errors import BadInput
from sparsegate.parity.report.tables import ZEROS
from sparsegate.parity.rules import LabelSettings, Rules

CPU_TARGETS = ("cpu", "onnxruntime")
NO_LABELS = "The config defines no labels, so any move of the mid counts. Set [labels] to those of your own training."


def run_sweep(
    job: Job, out: Path, settings: SweepSettings, address: str | None = None, progress: Progress = silent
) -> Sweep:
    """Everything but the timing step. `address` names a Ray cluster, and trials that `out` holds are not run again."""
    if job.options.state:
        raise BadInput("a sweep trains its controls on labels, which cannot teach a state: use build with each recipe")
    target = settings.target or job.config.build.optimize_for.target
    targets = choose_targets([target] if target else [], among=CPU_TARGETS).names
    # Pruning nothing still checks the model and the layers' names: such a fault is no one point's.
    stages.prune(job.dense, Recipe(), job.training_data, job.config.compress.model_copy(update={"int8": True}))
    rules = _with_labels(job.rules, job.market.labels is not None)
    progress("Exporting the dense model", 0)
    study = Study.of(job, rules.labels_for(job.market))
    questions = Questions(study, settings.seeds, settings.rounds)

    cache, curve = StageCache(out, "trials", math.inf), [PointTrial(recipe) for recipe in settings.parsed()]
    fingerprint = digest(study.fingerprint(), job.config.model.model_dump_json())
    trials = [*curve, *questions.trials()]
    folders = run_trials(trials, study, cache, fingerprint, address, user_modules(job.dense), progress)

    candidates, notes = {DENSE: Compressor(study.inputs, cache, progress).make(Variant())}, []
    for trial in curve:
        if (failure := folders[trial] / FAILURE).exists():
            notes.append(f"{trial.recipe} has no point: {failure.read_text('utf-8')}")
        else:
            candidates[str(trial.recipe)] = Candidate.in_folder(folders[trial])
    points, unjudged, definition = judge_curve(job, rules, candidates, targets, out, progress)
    labels = f"Labels: {definition or 'none, so there is no accuracy'}." + f" {NO_LABELS}" * (rules is not job.rules)
    notes = [_rows_note(job), labels, *_device_notes(candidates), *notes, *unjudged, ZEROS, *questions.notes()]
    return _written(Sweep(points=points, notes=notes, answers=questions.answers(folders)), out)


def time_sweep(job: Job, out: Path, progress: Progress = silent, target: str | None = None) -> Sweep:
    """Add latencies to the sweep in `out`, which must be of `target` if one is given. Run it on an idle host."""
    found = Sweep.read(out)
    if target and (other := next((point.target for point in found.points if point.target != target), None)):
        raise BadInput(f"the points in {out} were judged on {other}. To time {target}, run the trials with that target")
    return _written(time_points(job, found, out, progress), out)


def _with_labels(rules: Rules, has_column: bool) -> Rules:
    return rules if has_column or rules.labels.from_prices else replace(rules, labels=LabelSettings(threshold=0))


def _rows_note(job: Job) -> str:
    first, last = time_ranges(job.market, job.split)["selection"]
    data = job.config.data
    return (
        f"Measured on the {len(job.split.selection):,} selection rows, {first} to {last}, with "
        f"{data.window + data.horizon} rows purged on each side. No gate row was used, so no point is cleared for "
        "release." + " The data is simulated." * job.market.simulated
    )


def _device_notes(candidates: dict[str, Candidate]) -> list[str]:
    """A sweep may be resumed on another host, or on a cluster, and a GPU's budget for recovery is far larger."""
    devices: dict[str, list[str]] = {}
    for recipe, candidate in list(candidates.items())[1:]:
        devices.setdefault(candidate.metadata.device, []).append(recipe)
    if len(devices) < 2:
        return [f"The points were compressed with the budgets for {device}." for device in devices]
    parts = "; ".join(f"{', '.join(recipes)} on {device}" for device, recipes in devices.items())
    return [f"The points are not comparable, since their budgets differ by device: {parts}. Sweep into a new folder."]


def _written(found: Sweep, out: Path) -> Sweep:
    (out / RESULTS).write_text(found.model_dump_json(indent=1), encoding="utf-8")
    (out / "sweep.md").write_text(table.markdown(found), encoding="utf-8")
    (out / "sweep.csv").write_text(table.as_csv(found), encoding="utf-8")
    write_plot(found, out / "sweep.png")
    return found
