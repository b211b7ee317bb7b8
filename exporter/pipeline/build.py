"""The main job: compress, export, build, gate, and release only on a pass."""

import copy
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import WEIGHTS, hash_files
from sparsegate.engines.release.store import Store
from sparsegate.engines.spec import FAST_TARGET, EngineSpec
from sparsegate.engines.targets import backend, load
from sparsegate.exporter.config import AUTO
from sparsegate.exporter.export.ampere import dense_on_ampere
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import release
from sparsegate.exporter.pipeline.cache import StageCache
from sparsegate.exporter.pipeline.candidate import Candidate, Variant, check_fits, check_unseen
from sparsegate.exporter.pipeline.compressor import Compressor, Inputs
from sparsegate.exporter.pipeline.fast_tier import make_whole
from sparsegate.exporter.pipeline.gate import Gate
from sparsegate.exporter.pipeline.precision import reduce_precision
from sparsegate.exporter.pipeline.search import search
from sparsegate.exporter.pipeline.targets import Targets, build_engines, choose_targets, tensorrt_check
from sparsegate.exporter.pipeline.tiers import Tiering
from sparsegate.exporter.pipeline.walk_forward import folds_of, walk_forward
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.data.splits import StoredSplit
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.checks import CHANGES, ROWS, STRETCHES
from sparsegate.parity.verdict import Verdict


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    folder: Path  # the release, or the report of the refusal
    finish_on_a_gpu: bool = False  # TensorRT was skipped here, and nothing shows that a GPU host would skip it too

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
    """With `source`, the engines are built from that release's ONNX file, and only folds are compressed."""
    if source and recipe:
        raise BadInput("--from builds a release's model as it is, so it takes no --recipe")
    wanted = recipe or job.config.build.recipe
    fixed = None if wanted == AUTO else Variant.parse(wanted)
    chosen, store = choose_targets(targets, job.config.build.optimize_for.target), Store(out)
    if fixed and fixed.fast and not source and FAST_TARGET not in chosen.names:
        raise BadInput(
            f"{wanted} has a fast tier, which only the {FAST_TARGET} target runs: add --target {FAST_TARGET}"
        )
    folds = folds_of(job)
    if not replace:
        release.check_replaces(job, store, chosen)

    progress("Exporting the dense model", 0)
    cache, tiering = StageCache(out), Tiering(job, job.split)
    if source:
        candidate = Candidate.of_release(Release.open(source), job)
    else:
        compressor = Compressor(Inputs.of(job, job.split), cache, progress)
        candidate = make_whole(fixed, compressor, tiering) if fixed else search(job, compressor, tiering, chosen.names)
    if made_from := check_fits(candidate.model, job):
        check_unseen(candidate.model, made_from, job.stored.time_range(job.stored_split.gate))
    release_it = partial(_gate_and_release, tiering, store, cache, folds, replace, progress)
    result = release_it(candidate, copy.deepcopy(chosen))
    if (reserve := candidate.reserve) and not result.released and not _lacks_rows(result.verdict):
        # The ledger counts this as a further look.
        note = f"auto's first choice, {candidate.metadata.recipe}, did not pass: see refused/{result.folder.name}."
        metadata = reserve.metadata.model_copy(update={"notes": [*reserve.metadata.notes, note]})
        return release_it(Candidate(reserve.model, metadata), chosen)
    return result


def _gate_and_release(
    tiering: Tiering,
    store: Store,
    cache: StageCache,
    folds: list[StoredSplit],
    replace: bool,
    progress: Progress,
    candidate: Candidate,
    chosen: Targets,
) -> Result:
    job = tiering.job
    with store.staging() as staged:
        progress("Measuring the proven range", 0)
        spec = _copied(tiering.spec(candidate), staged)
        shutil.copyfile(candidate.model.with_name(WEIGHTS), staged / WEIGHTS)
        candidate = Candidate(staged / candidate.model.name, candidate.metadata)
        build_engines(spec, staged, chosen, progress)
        notes = reduce_precision(job, spec, staged, chosen.names, progress)
        notes += dense_on_ampere(candidate.model) if "tensorrt" in (*chosen.names, *chosen.skipped) else []

        gated_files = hash_files(staged)
        gate = Gate(job, job.stored_split, candidate, spec, progress)
        gate.run(chosen, lambda target: load(target, spec, staged / target))
        finish_on_a_gpu = False
        if (goal := job.config.build.optimize_for.target) and goal not in chosen.names:
            notes.append(f"[build] optimize_for names {goal}, which was not built here: the fastest target stands in.")
        if "tensorrt" in chosen.skipped and backend("tensorrt").unavailable():
            progress("Checking the graph in TensorRT's builder", 0)
            finish_on_a_gpu, note = tensorrt_check(spec)
            notes.append(note)
        variant = candidate.metadata.variant
        remade = variant if variant and (variant.recipe or variant.fast) else None
        folded = walk_forward(job, folds, remade, chosen.names, cache, progress) if remade else ()
        verdict = gate.conclude(chosen, notes, walk_forward=list(folded))

        progress("Writing the report", 0)
        if verdict.status != "pass":
            with store.staging() as refused:
                release.write_verdict(verdict, refused)
                return Result(verdict, store.keep_refused(refused))
        manifest = release.complete(staged, gate, verdict, chosen, gated_files)
        return Result(verdict, store.publish(staged, manifest, replace), finish_on_a_gpu)


def _lacks_rows(verdict: Verdict) -> bool:
    """No other candidate would pass then either."""
    checks = (check for path in verdict.paths for check in path.judgement.checks)
    return any(check.status != "pass" and check.name in (ROWS, STRETCHES, CHANGES) for check in checks)


def _copied(spec: EngineSpec, folder: Path) -> EngineSpec:
    tiers = (replace(tier, model=shutil.copyfile(tier.model, folder / tier.model.name)) for tier in spec.tiers)
    return replace(spec, tiers=tuple(tiers))
