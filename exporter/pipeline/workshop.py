"""Make candidates from a job, resuming from any stage that is already finished."""

import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from sparsegate import exporter
from sparsegate.engines.release.manifest import MODEL, WEIGHTS, sha256
from sparsegate.engines.release.store import Store
from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.device import accelerator
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.result import Compressed
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.export.pattern import check_two_four
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.job import Job
from sparsegate.exporter.models.stored import load_compressed, save_compressed
from sparsegate.exporter.pipeline.cache import StageCache, digest
from sparsegate.exporter.pipeline.candidate import DENSE, Candidate, Metadata, stamp
from sparsegate.exporter.pipeline.provenance import libraries
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.splits import Split

EXPORT_EXAMPLES = 256
INT8_KEYS = {"int8", "int8_tolerance", "keep_float", "force_int8"}  # the settings that only the last stage reads


def export_dense(job: Job, folder: Path) -> Path:
    export_onnx(job.dense, job.samples(job.split.calibration).spread(EXPORT_EXAMPLES), folder / MODEL)
    return folder / MODEL


class Builder:
    """`dense_model` is the dense model's ONNX file, whose hash stands for its weights and its code alike."""

    def __init__(self, job: Job, split: Split, dense_model: Path, store: Store, progress: Progress) -> None:
        self.job, self.dense_model, self.progress = job, dense_model, progress
        self.cache = StageCache(store)
        self.data = job.training_data_on(split.calibration)
        self.made_from = job.market.time_range(np.concatenate([split.calibration, split.selection]))

    @cached_property
    def inputs(self) -> str:
        """A digest of all that a candidate depends on, but for its recipe and settings."""
        job, labels = self.job, self.data.labels
        arrays = [job.market.features, self.data.samples.rows, *([] if labels is None else [labels])]
        arrays += [tensor.numpy() for tensor in job.initial.state_dict().values()] if job.initial is not None else []
        return digest(
            sha256(self.dense_model),
            accelerator(),  # a GPU has its own budget
            repr((job.checkpoint_sha256, job.options, job.market.feature_names, self.made_from, libraries())),
            *(np.ascontiguousarray(array).data for array in arrays),
            *(path.read_bytes() for path in sorted(Path(exporter.__file__).parent.rglob("*.py"))),
        )

    def dense(self) -> Candidate:
        def make(folder: Path) -> None:
            shutil.copyfile(self.dense_model, folder / MODEL)
            stamp(folder / MODEL, self.made_from, self.job.market.feature_names)
            save_compressed(self.job.dense, {}, folder / WEIGHTS)
            Metadata(recipe=DENSE).write(folder)

        return Candidate.in_folder(self.cache.get(digest(self.inputs, DENSE), make))

    def make(self, recipe: Recipe, settings: CompressSettings, share: float = 1.0) -> Candidate:
        """`share` is how much of the budget for recovery is spent."""
        dense, data = self.job.dense, self.data
        pruned_key = digest(self.inputs, str(recipe), settings.model_dump_json(exclude=INT8_KEYS))
        recovered_key = digest(pruned_key, repr(share))

        def progress(stage: str, done: float) -> None:
            self.progress(f"{recipe}: {stage}", done)

        def pruned() -> Compressed:
            return self._kept(pruned_key, recipe, lambda: stages.prune(dense, recipe, data, settings, progress))

        def recover() -> Compressed:
            return stages.recover(pruned(), dense, data, settings, progress, share)

        def finish(folder: Path) -> None:
            recovered = self._kept(recovered_key, recipe, recover) if share and recipe.prunes else pruned()
            compressed = stages.quantize(recovered, dense, data, settings, progress)
            progress("Exporting to ONNX", 0)
            export_onnx(compressed.model, data.samples.spread(EXPORT_EXAMPLES), folder / MODEL)
            check_two_four(folder / MODEL, compressed.layers)
            stamp(folder / MODEL, self.made_from, self.job.market.feature_names)
            _save(compressed, folder)

        return Candidate.in_folder(self.cache.get(digest(recovered_key, settings.model_dump_json()), finish))

    def _kept(self, key: str, recipe: Recipe, stage: Callable[[], Compressed]) -> Compressed:
        """Always read back from the cache, so that a resumed build and a fresh one go on from the same bytes."""
        folder = self.cache.get(key, lambda folder: _save(stage(), folder))
        model, masks = load_compressed(folder / WEIGHTS, self.job.dense)
        making = Metadata.read(folder)
        return Compressed(recipe, model, model, masks, making.layers, making.training, making.recovers, making.findings)


def _save(compressed: Compressed, folder: Path) -> None:
    save_compressed(compressed.float_model, compressed.masks, folder / WEIGHTS)
    Metadata(
        recipe=str(compressed.recipe),
        layers=compressed.layers,
        training=compressed.history,
        recovers=compressed.recovers,
        findings=compressed.findings,
    ).write(folder)
