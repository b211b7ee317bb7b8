"""Judge a release or anyone's ONNX file, and publish nothing."""

import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sparsegate.engines.errors import BadRelease
from sparsegate.engines.release import Release
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.build import gate_folder
from sparsegate.exporter.pipeline.building import build_engines, choose_targets
from sparsegate.exporter.pipeline.candidate import Candidate, Metadata, check_fits
from sparsegate.exporter.pipeline.gating import Gating, served_bytes
from sparsegate.exporter.pipeline.workshop import export_dense
from sparsegate.exporter.progress import Progress, silent
from sparsegate.parity.errors import BadInput
from sparsegate.parity.verdict import Verdict


def gate(job: Job, candidate: Path, targets: Sequence[str] = (), progress: Progress = silent) -> Verdict:
    if not candidate.exists():
        raise BadInput(f"{candidate}: no such release or ONNX file")
    with tempfile.TemporaryDirectory() as scratch:
        progress("Exporting the dense model", 0)
        dense_model = export_dense(job, Path(scratch))
        if candidate.is_dir():
            return _gate_release(job, Release.open(candidate), targets, dense_model, progress)
        notes, chosen = check_fits(candidate, job), choose_targets(targets)
        # A copy, so that the bytes that the ledger names are the bytes that run.
        copy = Candidate(shutil.copyfile(candidate, Path(scratch) / "candidate.onnx"), Metadata(recipe="unknown"))
        build_engines(copy.model, Path(scratch), chosen, job.options, progress)
        return gate_folder(job, copy, Path(scratch), chosen, dense_model, progress).conclude(chosen, notes)


def _gate_release(job: Job, release: Release, asked: Sequence[str], dense_model: Path, progress: Progress) -> Verdict:
    manifest, candidate = release.manifest, Candidate.of_release(release, job)
    if absent := [target for target in asked if target not in manifest.targets]:
        raise BadRelease(f"{release.folder} has no '{absent[0]}' engine. It has: {', '.join(manifest.targets)}")
    notes, chosen = check_fits(release.model, job), choose_targets(asked, among=manifest.targets)
    gating = Gating(job, candidate, progress)
    for target in chosen.names:
        gating.run(target, partial(release.engine, target), served_bytes(release.folder / target, release.model))
    gating.time_dense(dense_model)
    return gating.conclude(chosen, notes)
