"""The trial behind each point of the curve: one recipe, from the dense model to an ONNX file."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from sparsegate.exporter.compress.device import accelerator
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.stages import compress
from sparsegate.exporter.export.pattern import check_two_four
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.pipeline.candidate import stamp
from sparsegate.exporter.pipeline.workshop import EXPORT_EXAMPLES
from sparsegate.exporter.progress import silent
from sparsegate.exporter.sweep.store import Outcome
from sparsegate.exporter.sweep.study import Study
from sparsegate.parity.errors import BadInput


class Made(BaseModel):
    sparsity: float = 0.0
    failure: str = ""  # why the recipe does not apply to this model
    device: str = ""  # of the host that compressed it, which sets the budget for recovery


@dataclass(frozen=True)
class PointTrial:
    recipe: Recipe

    def run(self, study: Study) -> Outcome:
        samples = study.calibration.samples
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "model.onnx"
            try:
                compressed = compress(study.dense, self.recipe, study.calibration, study.settings, silent)
                export_onnx(compressed.model, samples.spread(EXPORT_EXAMPLES), model)
            except BadInput as error:
                return Outcome(Made(failure=str(error)).model_dump_json())
            layers = compressed.layers
            check_two_four(model, layers)
            stamp(model, study.market.time_range(np.union1d(samples.rows, study.selection)), study.market.feature_names)
            left = sum(layer.weights - layer.zeros for layer in layers) / sum(layer.dense_weights for layer in layers)
            return Outcome(Made(sparsity=1 - left, device=accelerator()).model_dump_json(), model.read_bytes())
