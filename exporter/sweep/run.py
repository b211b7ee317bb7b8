"""A whole sweep: the trials, then the curve and the answers, then the timing step."""

from dataclasses import replace
from pathlib import Path

from sparsegate.engines.release.manifest import sha256
from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.building import choose_targets
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.provenance import time_ranges
from sparsegate.exporter.pipeline.workshop import export_dense
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.sweep import table
from sparsegate.exporter.sweep.curve import Entry, judge_curve
from sparsegate.exporter.sweep.fingerprint import user_modules
from sparsegate.exporter.sweep.plot import write_plot
from sparsegate.exporter.sweep.points import Made, PointTrial
from sparsegate.exporter.sweep.questions import Questions
from sparsegate.exporter.sweep.results import DENSE, RESULTS, Sweep
from sparsegate.exporter.sweep.runner import run_trials
from sparsegate.exporter.sweep.settings import SweepSettings
from sparsegate.exporter.sweep.store import Store
from sparsegate.exporter.sweep.study import Study
from sparsegate.exporter.sweep.timing import time_points
from sparsegate.parity.errors import BadInput
from sparsegate.parity.report.tables import ZEROS
from sparsegate.parity.rules import LabelSettings, Rules

CPU_TARGETS = ("cpu", "onnxruntime")
NO_LABELS = "The config defines no labels, so any move of the mid counts. Set [labels] to those of your own training."


def run_sweep(
    job: Job, out: Path, settings: SweepSettings, address: str | None = None, progress: Progress = silent
) -> Sweep:
    """Everything but the timing step. `address` names a Ray cluster, and trials that `out` holds are not run again."""
    target = settings.target or job.config.build.optimize_for.target
    targets = choose_targets([target] if target else [], among=CPU_TARGETS).names
    # Pruning nothing still checks the model and the layers' names: such a fault is no one point's.
    stages.prune(job.dense, Recipe(), job.training_data, job.config.compress.model_copy(update={"int8": True}))
    rules = _with_labels(job.rules, job.market.labels is not None)
    study = Study.of(job, rules.labels_for(job.market))
    questions = Questions(study, settings.seeds, settings.rounds)

    progress("Exporting the dense model", 0)
    (out / "dense").mkdir(parents=True, exist_ok=True)
    dense = export_dense(job, out / "dense")
    store = Store(out / "trials", digest(study.fingerprint(), sha256(dense), job.config.model.model_dump_json()))
    curve = [PointTrial(recipe) for recipe in settings.parsed()]
    trials = [*curve, *questions.trials()]
    outcomes = run_trials(trials, study, store, address, user_modules(job.dense), progress)

    entries, notes = [Entry(DENSE, DENSE, dense, 0.0)], []
    devices: dict[str, list[str]] = {}
    for trial in curve:
        made = Made.model_validate_json(outcomes[trial])
        if made.failure:
            notes.append(f"{trial.recipe} has no point: {made.failure}")
        else:
            devices.setdefault(made.device, []).append(str(trial.recipe))
            entries.append(
                Entry(str(trial.recipe), _family(trial.recipe), store.model_path(repr(trial)), made.sparsity)
            )
    points, unjudged, definition = judge_curve(job, rules, entries, targets, out, progress)
    labels = f"Labels: {definition or 'none, so there is no accuracy'}." + f" {NO_LABELS}" * (rules is not job.rules)
    notes = [_rows_note(job), labels, *_device_notes(devices), *notes, *unjudged, ZEROS, *questions.notes()]
    return _written(Sweep(points=points, notes=notes, answers=questions.answers(outcomes)), out)


def time_sweep(job: Job, out: Path, progress: Progress = silent, target: str | None = None) -> Sweep:
    """Add latencies to the sweep in `out`, which must be of `target` if one is given. Run it on an idle host."""
    found = Sweep.read(out)
    if target and (other := next((point.target for point in found.points if point.target != target), None)):
        raise BadInput(f"the points in {out} were judged on {other}. To time {target}, run the trials with that target")
    return _written(time_points(job, found, out, progress), out)


def _with_labels(rules: Rules, has_column: bool) -> Rules:
    return rules if has_column or rules.labels.from_prices else replace(rules, labels=LabelSettings(threshold=0))


def _family(recipe: Recipe) -> str:
    return str(recipe) if recipe.method is None else recipe.method + "+2:4" * recipe.two_four


def _rows_note(job: Job) -> str:
    first, last = time_ranges(job)["selection"]
    data = job.config.data
    return (
        f"Measured on the {len(job.split.selection):,} selection rows, {first} to {last}, with "
        f"{data.window + data.horizon} rows purged on each side. No gate row was used, so no point is cleared for "
        "release." + " The data is simulated." * job.market.simulated
    )


def _device_notes(devices: dict[str, list[str]]) -> list[str]:
    """A sweep may be resumed on another host, or on a cluster, and a GPU's budget for recovery is far larger."""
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
