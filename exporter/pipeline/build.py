"""The main job: compress, export, build, gate, and release only on a pass."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import WEIGHTS, hash_files
from sparsegate.engines.release.store import Store
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.targets import backend, load
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.config import AUTO
from sparsegate.exporter.export.ampere import dense_on_ampere
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import release
from sparsegate.exporter.pipeline.cache import StageCache
from sparsegate.exporter.pipeline.candidate import Candidate, Variant, check_fits, check_unseen
from sparsegate.exporter.pipeline.compressor import Compressor, Inputs
from sparsegate.exporter.pipeline.gate import Gate
from sparsegate.exporter.pipeline.precision import reduce_precision
from sparsegate.exporter.pipeline.search import search
from sparsegate.exporter.pipeline.targets import build_engines, choose_targets, tensorrt_check
from sparsegate.exporter.pipeline.tiers import Tiering
from sparsegate.exporter.pipeline.walk_forward import folds_of, walk_forward
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput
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
    """With `source`, nothing is compressed: the engines are built from that release's ONNX file."""
    if source and recipe:
        raise BadInput("--from builds a release's model as it is, so it takes no --recipe")
    wanted = recipe or job.config.build.recipe
    fixed = None if wanted == AUTO else Variant(Recipe.parse(wanted))
    chosen, store = choose_targets(targets, job.config.build.optimize_for.target), Store(out)
    folds = [] if source else folds_of(job)
    if not replace:
        release.check_replaces(job, store, chosen)

    with store.staging() as staged:
        progress("Exporting the dense model", 0)
        inputs, cache, tiering = Inputs.of(job, job.split), StageCache(out), Tiering(job, job.split)
        if source:
            candidate = Candidate.of_release(Release.open(source), job)
        else:
            compressor = Compressor(inputs, cache, progress)
            candidate = compressor.make(fixed) if fixed else search(job, compressor, tiering, chosen.names)
        if made_from := check_fits(candidate.model, job):
            check_unseen(candidate.model, made_from, job.stored.time_range(job.stored_split.gate))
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
        folded = walk_forward(job, folds, variant, chosen.names, cache, progress) if variant and variant.recipe else ()
        verdict = gate.conclude(chosen, notes, walk_forward=list(folded))

        progress("Writing the report", 0)
        if verdict.status != "pass":
            with store.staging() as refused:
                release.write_verdict(verdict, refused)
                return Result(verdict, store.keep_refused(refused))
        manifest = release.complete(staged, gate, verdict, chosen, gated_files)
        return Result(verdict, store.publish(staged, manifest, replace), finish_on_a_gpu)


def _copied(spec: EngineSpec, folder: Path) -> EngineSpec:
    tiers = (replace(tier, model=shutil.copyfile(tier.model, folder / tier.model.name)) for tier in spec.tiers)
    return replace(spec, tiers=tuple(tiers))
