"""Make candidates, resuming from any stage that is already finished."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from torch import nn

from sparsegate import exporter
from sparsegate.engines.release.manifest import MODEL, WEIGHTS, sha256
from sparsegate.exporter.compress import stages
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.device import accelerator
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.result import Compressed
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.export.pattern import check_two_four
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.hashes import rows_sha256, weights_sha256
from sparsegate.exporter.job import EXPORT_EXAMPLES, Job
from sparsegate.exporter.models.stored import load_compressed, save_compressed
from sparsegate.exporter.pipeline.cache import StageCache, code_digest, digest
from sparsegate.exporter.pipeline.candidate import UNCOMPRESSED, Candidate, Metadata, Variant, stamp
from sparsegate.exporter.pipeline.provenance import libraries
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.splits import Split
from sparsegate.parity.records import TimeRange

INT8_KEYS = {"int8", "int8_tolerance", "keep_float", "force_int8"}  # the settings that only the last stage reads
OWN_CODE = "compress/**/*.py", "export/*.py", "models/*.py", "pipeline/compressor.py", "pipeline/candidate.py"


def own_code() -> str:
    return code_digest(Path(exporter.__file__).parent, *OWN_CODE)


@dataclass(frozen=True)
class Inputs:
    """All that a candidate is made from, but for its variant."""

    dense: nn.Module
    dense_sha256: str  # of its ONNX file, which stands for its code as well as its weights
    calibration: TrainingData
    made_from: TimeRange  # of the calibration and selection rows
    settings: CompressSettings

    @classmethod
    def of(cls, job: Job, split: Split) -> Self:
        made_from = job.market.time_range(np.concatenate([split.calibration, split.selection]))
        calibration = job.training_data_on(split.calibration)
        return cls(job.dense, sha256(job.dense_onnx), calibration, made_from, job.config.compress)

    @cached_property
    def fingerprint(self) -> str:
        """Without the settings, since each stage reads only some. No later row changes it."""
        data, samples = self.calibration, self.calibration.samples
        market = samples.market
        seen = np.flatnonzero(market.times <= self.made_from[1])
        models = [(repr(model), weights_sha256(model)) for model in (self.dense, data.initial) if model is not None]
        shape = samples.window, samples.shape, samples.features_first, market.feature_names
        teacher = data.quick_teacher and data.quick_teacher.sha256
        return digest(
            repr((self.dense_sha256, teacher, data.recency, models, shape, self.made_from, libraries(), own_code())),
            rows_sha256(market, seen),
            seen.searchsorted(samples.rows).data,
            b"" if data.labels is None else np.ascontiguousarray(data.labels).data,
        )


@dataclass(frozen=True)
class Compressor:
    inputs: Inputs
    cache: StageCache
    progress: Progress

    def make(self, variant: Variant) -> Candidate:
        dense, data, recipe = self.inputs.dense, self.inputs.calibration, variant.recipe
        if recipe is None:
            whole = Compressed(Recipe(), dense, dense, {}, [], [], False)
            return self._exported(digest(self.inputs.fingerprint, UNCOMPRESSED), variant, lambda: whole)
        settings = self.inputs.settings
        settings = settings.model_copy(update={"int8_tolerance": settings.int8_tolerance * variant.tolerance})
        # A GPU has its own budget.
        pruned_key = digest(
            self.inputs.fingerprint, accelerator(), str(recipe), settings.model_dump_json(exclude=INT8_KEYS)
        )
        recovered_key = digest(pruned_key, repr(variant.recovery * recipe.prunes))

        def progress(stage: str, done: float) -> None:
            self.progress(f"{recipe}: {stage}", done)

        def pruned() -> Compressed:
            return self._kept(pruned_key, recipe, lambda: stages.prune(dense, recipe, data, settings, progress))

        def recover() -> Compressed:
            return stages.recover(pruned(), dense, data, settings, progress, variant.recovery)

        def quantize() -> Compressed:
            recovered = self._kept(recovered_key, recipe, recover) if variant.recovery and recipe.prunes else pruned()
            compressed = stages.quantize(recovered, dense, data, settings, progress)
            progress("Exporting to ONNX", 0)
            return compressed

        key = digest(recovered_key, settings.model_dump_json(), repr(variant.tolerance))
        return self._exported(key, variant, quantize)

    def _exported(self, key: str, variant: Variant, compress: Callable[[], Compressed]) -> Candidate:
        samples = self.inputs.calibration.samples

        def export(folder: Path) -> None:
            compressed = compress()
            export_onnx(compressed.model, samples.spread(EXPORT_EXAMPLES), folder / MODEL)
            check_two_four(folder / MODEL, compressed.layers)
            stamp(folder / MODEL, self.inputs.made_from, samples.market.feature_names)
            _save(compressed, variant, folder)

        return Candidate.in_folder(self.cache.get(key, export))

    def _kept(self, key: str, recipe: Recipe, stage: Callable[[], Compressed]) -> Compressed:
        """Always read back from the cache, so that a resumed build and a fresh one go on from the same bytes."""
        folder = self.cache.get(key, lambda folder: _save(stage(), Variant(recipe), folder))
        model, masks = load_compressed(folder / WEIGHTS, self.inputs.dense)
        stored = Metadata.read(folder)
        return Compressed(recipe, model, model, masks, stored.layers, stored.training, stored.recovers, stored.findings)


def _save(compressed: Compressed, variant: Variant, folder: Path) -> None:
    save_compressed(compressed.float_model, compressed.masks, folder / WEIGHTS)
    Metadata(
        recipe=str(variant.recipe or UNCOMPRESSED),
        variant=variant,
        device=accelerator(),
        layers=compressed.layers,
        training=compressed.history,
        recovers=compressed.recovers,
        findings=compressed.findings,
    ).write(folder)
