"""Give a GPU engine's main tier faster arithmetic, where earlier rows show that it costs nothing."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.gpu import semi_structured, tensorrt
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.targets import load
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.evaluator import Evaluator
from sparsegate.exporter.pipeline.tiers import envelope_of
from sparsegate.exporter.progress import Progress

REDUCED = {
    "tensorrt": ("TF32 in float layers", tensorrt),
    "semi-structured": ("fp16 in float layers, with ReLUs left to quantizers", semi_structured),
}
ERROR_GROWTH = 1.01  # of the mean distance from the dense model's outputs, which decisions flip in proportion to


def reduce_precision(job: Job, spec: EngineSpec, folder: Path, targets: Sequence[str], progress: Progress) -> list[str]:
    """Rebuild the main tier of the engines in `folder`, and return the verdict's notes. No gate row plays a part."""
    notes = []
    for target, (arithmetic, backend) in REDUCED.items():
        if target not in targets or not spec.main.proven_range:  # a lone tier is the dense model, which stays in fp32
            continue
        with tempfile.TemporaryDirectory() as scratch, load(target, spec, folder / target) as exact:
            if backend is tensorrt and all(layer.precision == "int8" for layer in exact.layers()):
                continue
            progress(f"Trying faster arithmetic in the {target} engine", 0)
            trial = shutil.copytree(folder / target, Path(scratch) / target)
            backend.build(spec.main.model, trial, spec.options, reduced=True)
            with load(target, spec, trial) as reduced:
                harm = _harm(job, exact, reduced, progress)
            if harm:
                notes.append(f"The {target} engine does not use {arithmetic}: that {harm}.")
            else:
                shutil.copytree(trial, folder / target, dirs_exist_ok=True)
                notes.append(f"The {target} engine's main tier may use {arithmetic}.")
    return notes


def _harm(job: Job, exact: Engine, reduced: Engine, progress: Progress) -> str:
    parts = {"calibration rows": job.split.calibration, "selection rows": job.split.selection}
    evaluator = Evaluator(job, job.split.selection, job.rules, progress, parts)
    try:
        for name, rows in parts.items():
            dense, stage = job.dense_outputs(rows, progress), f"Comparing precisions on the {name}"
            before, after = (np.abs(evaluator.run(engine, rows, stage) - dense).mean() for engine in (exact, reduced))
            if not after <= ERROR_GROWTH * before:
                return f"moves the outputs further from the dense model's on the {name}"
        failed = [audit.path for audit in evaluator.audit(reduced) if audit.judgement.status == "fail"]
        failed += [
            "stress" for case in evaluator.stressed(reduced, envelope_of(reduced.tiers)) if case.status == "fail"
        ]
    except BadFeatures:
        return "overflows"
    return f"fails on the {failed[0]}" if failed else ""
