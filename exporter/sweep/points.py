"""The trial behind each point of the curve: one recipe, from the dense model to an ONNX file."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from sparsegate.engines.release.manifest import MODEL
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.pipeline.cache import StageCache
from sparsegate.exporter.pipeline.candidate import RECORD, Variant
from sparsegate.exporter.pipeline.compressor import Compressor
from sparsegate.exporter.progress import silent
from sparsegate.exporter.sweep.study import Files, Study
from sparsegate.parity.errors import BadInput

FAILURE = "failure.txt"  # why the recipe does not apply to this model


@dataclass(frozen=True)
class PointTrial:
    recipe: Recipe

    def run(self, study: Study) -> Files:
        with tempfile.TemporaryDirectory() as folder:
            try:
                candidate = Compressor(study.inputs, StageCache(Path(folder)), silent).make(Variant(self.recipe))
            except BadInput as error:
                return {FAILURE: str(error).encode()}
            return {name: candidate.model.with_name(name).read_bytes() for name in (MODEL, RECORD)}
