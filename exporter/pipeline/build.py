"""The main job: compress, export, build, gate, and release only on a pass."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from sparsegate.engines.release import Release, probe
from sparsegate.engines.release.manifest import MODEL, PROBE, REPORT, VERDICT, WEIGHTS, Manifest, hash_files
from sparsegate.engines.release.store import Store
from sparsegate.engines.targets import backend
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.config import AUTO
from sparsegate.exporter.job import Job
from sparsegate.exporter.monitor import baselines
from sparsegate.exporter.pipeline import provenance
from sparsegate.exporter.pipeline.building import Targets, build_engines, choose_targets, tensorrt_check
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.candidate import DENSE, Candidate, check_fits
from sparsegate.exporter.pipeline.gating import Gating, served_bytes
from sparsegate.exporter.pipeline.search import search
from sparsegate.exporter.pipeline.walk_forward import folds_of, walk_forward
from sparsegate.exporter.pipeline.workshop import Builder, export_dense
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput
from sparsegate.parity.report.html import write_html
from sparsegate.parity.verdict import Verdict


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    folder: Path  # the release, or the report of the refusal

    @property
    def released(self) -> bool:
        return self.verdict.status == "pass"


def build(
    job: Job,
    out: Path,
    recipe: str | None = None,
    targets: Sequence[str] = (),
    source: Path | None = None,
    replace: bool = False,
    progress: Progress = silent,
) -> Result:
    """With `source`, nothing is compressed: the engines are built from that release's ONNX file."""
    if source and recipe:
        raise BadInput("--from builds a release's model as it is, so it takes no --recipe")
    wanted = recipe or job.config.build.recipe
    fixed = None if wanted == AUTO else Recipe.parse(wanted)
    chosen, store = choose_targets(targets, job.config.build.optimize_for.target), Store(out)
    folds = [] if source else folds_of(job)
    if not replace:
        store.check_replaces(_interface(job), chosen.names)

    with store.staging() as scratch, store.staging() as staged:
        progress("Exporting the dense model", 0)
        dense_model = export_dense(job, scratch)
        if source:
            candidate = Candidate.of_release(Release.open(source), job)
        else:
            workshop = Builder(job, job.split, dense_model, store, progress)
            candidate = workshop.make(fixed, job.config.compress) if fixed else search(workshop, chosen.names)
        check_fits(candidate.model, job)
        for name in (MODEL, WEIGHTS):
            shutil.copyfile(candidate.model.with_name(name), staged / name)
        candidate = Candidate(staged / MODEL, candidate.making)
        build_engines(candidate.model, staged, chosen, job.options, progress)

        gated_files = hash_files(staged)
        gating = gate_folder(job, candidate, staged, chosen, dense_model, progress)
        notes, extras = [], dict[str, Any]()
        if (goal := job.config.build.optimize_for.target) and goal not in chosen.names:
            notes.append(
                f"[build] optimize_for names {goal}, which was not built here, so the fastest target stands in."
            )
        if "tensorrt" in chosen.skipped and backend("tensorrt").unavailable():
            progress("Checking the graph in TensorRT's builder", 0)
            notes.append(tensorrt_check(candidate.model, job.options))
        if folds and candidate.making.recipe != DENSE:
            made_by = Recipe.parse(candidate.making.recipe)
            extras["walk_forward"] = walk_forward(job, folds, made_by, chosen.names[0], dense_model, store, progress)
        verdict = gating.conclude(chosen, notes, **extras)

        progress("Writing the report", 0)
        if verdict.status != "pass":
            with store.staging() as refused:
                write_verdict(verdict, refused)
                return Result(verdict, store.keep_refused(refused))
        selection = job.samples(job.split.selection)
        verdict.baselines = baselines(candidate.model, selection, job.rules.decide, job.rules.probabilities)
        write_verdict(verdict, staged)
        probe.save(staged / PROBE, gating.samples[gating.probed], gating.replays)
        manifest = _manifest(job, gating, verdict, chosen, hash_files(staged) | gated_files)
        return Result(verdict, store.publish(staged, manifest, replace))


def gate_folder(
    job: Job, candidate: Candidate, folder: Path, targets: Targets, dense_model: Path, progress: Progress
) -> Gating:
    """Gate the engines that were just built under `folder`, each reloaded from its files."""
    gating = Gating(job, candidate, progress)
    for target in targets.names:
        load = partial(backend(target).load, candidate.model, folder / target, job.options)
        gating.run(target, load, served_bytes(folder / target, candidate.model))
    gating.time_dense(dense_model)
    return gating


def write_verdict(verdict: Verdict, folder: Path) -> None:
    verdict.write(folder / VERDICT)
    write_html(verdict, folder / REPORT)


def _interface(job: Job) -> dict[str, str]:
    """What a serving program relies on."""
    decision = job.config.decision
    parts = {
        "features or their order": digest(*job.market.feature_names),
        "input shape": job.config.model.input_shape,
        "window or layout": (job.options.window, job.options.features_first),
        "number of outputs": job.outputs,
        "meaning of the outputs": (decision.positions, decision.score_output, job.gives_probabilities),
    }
    return {name: json.dumps(value) for name, value in parts.items()}


def _manifest(job: Job, gating: Gating, verdict: Verdict, targets: Targets, files: dict[str, str]) -> Manifest:
    goal = job.config.build.optimize_for
    timed = {row.name: row.p50 for row in verdict.latency if row.batch == goal.batch and not row.baseline}
    return Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        status=verdict.status,
        recipe=gating.candidate.making.recipe,
        targets=targets.names,
        default_target=goal.target if goal.target in targets.names else min(targets.names, key=timed.__getitem__),
        options=job.options,
        input_shape=job.config.model.input_shape,
        outputs=job.outputs,
        features=list(job.market.feature_names),
        interface=_interface(job),
        config=job.config.model_dump(mode="json", by_alias=True),
        time_ranges=gating.time_ranges,
        loosened=verdict.loosened,
        checkpoint_sha256=job.checkpoint_sha256,
        libraries=provenance.libraries(),
        hardware=provenance.hardware(),
        files=files,
    )
