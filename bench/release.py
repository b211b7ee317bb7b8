"""Time the engines of one release."""

import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sparsegate.bench.compare import TimingMethod, compare
from sparsegate.bench.in_order import in_order
from sparsegate.bench.results import Results
from sparsegate.engines.engine import Engine, Floats, rows_of
from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import sha256
from sparsegate.engines.spec import FAST_TARGET
from sparsegate.engines.targets import backend
from sparsegate.engines.tiers import answering_tier
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.progress import Progress
from sparsegate.parity.errors import BadInput
from sparsegate.parity.report.render import Table

if TYPE_CHECKING:
    from sparsegate.exporter.job import Job

MOST_INPUT_BYTES = 1 << 27


def open_job(release: Release, checkpoint: Path, config: Path | None, data: Path | None) -> "Job":
    from sparsegate.exporter.job import Job

    if checkpoint.is_file() and release.manifest.checkpoint_sha256 not in (None, sha256(checkpoint)):
        raise BadInput(f"{release.folder} was not built from {checkpoint}: give its own checkpoint, or none")
    job = Job.open(checkpoint, config, data)
    if (shape := job.input_shape) != release.manifest.input_shape:
        raise BadInput(f"[model] input_shape is {shape}, and {release.folder} takes {release.manifest.input_shape}")
    return job


def in_range(release: Release, samples: Floats) -> Floats:
    """Those that the main tier can answer: it is the one that the peers run too."""
    spec = release.spec.without_fast_tier()
    kept: Floats = samples[answering_tier(spec.tiers, rows_of(samples, spec.options)) == 0]
    if not len(kept):
        raise BadInput(f"every sample is beyond the proven range of {release.folder}, so only its dense tier would run")
    return kept


def main_tier(release: Release, target: str, threads: int = 1) -> AbstractContextManager[Engine]:
    """The release's engine or, where that has a fast tier, one that is compiled without it."""
    spec = release.spec
    if not spec.served_by(target).tiers[0].near_ties:
        return release.engine(target, threads)
    return trial_engine(replace(spec.without_fast_tier(), options=replace(spec.options, threads=threads)), target)


def run_beside(release: Release, other: Release, job: "Job", batches: Sequence[int], target: str | None) -> list[Table]:
    if (shape := other.manifest.input_shape) != release.manifest.input_shape:
        raise BadInput(f"{other.folder} takes {shape}, and {release.folder} takes {release.manifest.input_shape}")
    samples = job.samples(job.split.selection)
    inputs = samples[: max(MOST_INPUT_BYTES // samples[:1].nbytes, 1)]
    with release.engine(target) as ours, other.engine(target) as theirs:
        engines = {
            f"{number}: {one.manifest.recipe} on {engine.target}": engine
            for number, one, engine in ((1, release, ours), (2, other, theirs))
        }
        return [in_order(engines, inputs, batch) for batch in batches or (1,)]


def run_release(
    release: Release,
    job: "Job | None",
    batches: Sequence[int],
    threads: int,
    targets: Sequence[str],
    method: TimingMethod,
    progress: Progress,
) -> Results:
    found, batches = Results(), list(batches or (1, 8, 256))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        progress("Loading the engines and the peers", 0)
        engines: dict[str, Engine] = {}
        for target in targets or release.manifest.targets:
            if not targets and (reason := backend(target).unavailable()):
                found.note(f"The {target} engine was not timed: {reason}")
                continue
            engines[target] = stack.enter_context(main_tier(release, target))
            if threads > 1 and target == "cpu":
                engines[f"cpu on {threads} threads"] = stack.enter_context(main_tier(release, target, threads))
        if release.spec.tiers[0].near_ties and FAST_TARGET in engines:
            found.note(
                f"The {FAST_TARGET} engine was timed without its fast tier, on the model that the peers run. To time "
                "the whole engine, add --model CKPT --beside RELEASE."
            )
        inputs, dense = release.probe_inputs(), None
        if job:
            from sparsegate.exporter.export.to_onnx import export_onnx

            # The selection rows: the gate's rows stay unseen.
            count = min(MOST_INPUT_BYTES // inputs[0].nbytes, max(4096, 2 * max(batches)))
            inputs, dense = job.samples(job.split.selection)[:count], Path(folder) / "dense.onnx"
            export_onnx(job.dense, inputs[:32], dense)
        else:
            found.note(
                "With no checkpoint, the inputs are the release's recorded ones, and fp32 means the release's own "
                "weights in float. Add --model CKPT to time the dense model on its data."
            )
        own = compare(
            release.model,
            engines,
            in_range(release, inputs),
            batches,
            dense,
            job.dense if job else None,
            name=release.manifest.recipe,
            method=method,
            on_batch=lambda batch: progress(f"Timing batch {batch}", batches.index(batch) / len(batches)),
        )
    found.extend(own)
    return found
