"""Judge a release or anyone's ONNX file, and publish nothing."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from sparsegate.engines.errors import BadRelease
from sparsegate.engines.release import Release
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.targets import load
from sparsegate.exporter.cluster import Cluster, connected
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.candidate import Candidate, Metadata, check_fits, check_unseen
from sparsegate.exporter.pipeline.gate import Gate
from sparsegate.exporter.pipeline.targets import build_engines, choose_targets
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.user_modules import user_modules
from sparsegate.exporter.user_sources import check_unchanged
from sparsegate.parity.data import splits
from sparsegate.parity.errors import BadInput
from sparsegate.parity.verdict import Verdict

UNSTAMPED = "This ONNX file does not say which rows made it, so it may have seen the gate rows."


def gate(
    job: Job, candidate: Path, targets: Sequence[str] = (), progress: Progress = silent, address: str | None = None
) -> Verdict:
    """`address` names a Ray cluster, over which the rows are spread."""
    if not candidate.exists():
        raise BadInput(f"{candidate}: no such release or ONNX file")
    with connected(address, user_modules(job.dense)) if address else nullcontext() as cluster:
        if candidate.is_dir():
            return _gate_release(job, Release.open(candidate), targets, progress, cluster)
        return _gate_file(job, candidate, targets, progress, cluster)


def _gate_file(
    job: Job, candidate: Path, targets: Sequence[str], progress: Progress, cluster: Cluster | None
) -> Verdict:
    split, chosen = _later_rows(job, candidate), choose_targets(targets)
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, so that the bytes that the ledger names are the bytes that run.
        copy = Candidate(shutil.copyfile(candidate, Path(scratch) / "candidate.onnx"), Metadata(recipe="unknown"))
        spec = EngineSpec.of(copy.model, job.options)
        build_engines(spec, Path(scratch), chosen, progress)
        look = Gate(job, split, copy, spec, progress, cluster)
        look.run(chosen, lambda target: load(target, spec, Path(scratch) / target))
        return look.conclude(chosen, [])


def _gate_release(
    job: Job, release: Release, asked: Sequence[str], progress: Progress, cluster: Cluster | None
) -> Verdict:
    manifest, candidate = release.manifest, Candidate.of_release(release, job)
    if absent := [target for target in asked if target not in manifest.targets]:
        raise BadRelease(f"{release.folder} has no '{absent[0]}' engine. It has: {', '.join(manifest.targets)}")
    check_unchanged(release, job.config, job.root)
    split, chosen = _later_rows(job, release.model), choose_targets(asked, among=manifest.targets)
    look = Gate(job, split, candidate, manifest.spec(release.folder), progress, cluster)
    look.run(chosen, release.engine)
    return look.conclude(chosen, [])


def _later_rows(job: Job, model: Path) -> splits.StoredSplit:
    data, made_from = job.config.data, check_fits(model, job)
    split = splits.after(job.stored, data.window, data.horizon, data.trained_until, made_from and made_from[1])
    if len(split.gate) < splits.FEWEST_IN_A_PART:
        if made_from:
            check_unseen(model, made_from, job.stored.time_range(split.calibration))
        raise BadInput(
            f"{job.market.source}: only {len(split.gate)} rows are later than those that made {model} and the dense "
            "model. Gate it on later data"
        )
    split.notes.extend([] if made_from else [UNSTAMPED])
    return split
