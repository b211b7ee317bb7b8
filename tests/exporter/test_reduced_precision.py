"""The choice of TF32 or fp16 for a GPU engine's float layers, with ONNX Runtime standing in for TensorRT."""

import json

import numpy as np
import pytest

from sparsegate.engines import onnx_runtime
from sparsegate.engines.engine import LayerRun
from sparsegate.engines.gpu import tensorrt
from sparsegate.engines.release import Release
from sparsegate.engines.targets import build
from sparsegate.engines.tiered import TieredEngine
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline import precision
from sparsegate.exporter.progress import silent

FAULTS = {
    "none": lambda x: x.astype(np.float16).astype(np.float32),
    "coarse": lambda x: np.round(x * 2) / 2,
    "overflow": lambda x: np.where(abs(x) > 3, np.float32(np.inf), x),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_main_tier_is_reduced_and_only_where_earlier_rows_show_no_harm(project, monkeypatch, tmp_path, fault):
    job, spec, seen = Job.open(project.checkpoint), Release.open(project.out).spec, set()

    class StandIn(TieredEngine):
        target = "tensorrt"

        def __init__(self, model, folder, options):
            self.inner = onnx_runtime.OnnxRuntime(model, onnx_runtime.CPU, options)
            self.reduced = json.loads((folder / "reduced").read_text())
            super().__init__(self.inner.input_shape, self.inner.outputs, options)

        def run(self, features, out):
            seen.update(map(bytes, features))
            self.inner.run(features, out)
            out[...] = FAULTS[fault](out) if self.reduced else out

        def layers(self):
            return [LayerRun("first", "fp32", "no")]

    def write(model, folder, options, reduced=False):
        (folder / "reduced").write_text(json.dumps(reduced))

    monkeypatch.setattr(tensorrt, "build", write)
    monkeypatch.setattr(tensorrt, "load", StandIn)
    (folder := tmp_path / "tensorrt").mkdir()
    build("tensorrt", spec, folder)
    (note,) = precision.reduce_precision(job, spec, tmp_path, ["cpu", "tensorrt"], silent)
    assert json.loads((folder / "reduced").read_text()) == (fault == "none") == ("does not use" not in note)
    assert (folder / "dense" / "reduced").read_text() == "false"
    assert seen
    assert seen.isdisjoint(map(bytes, job.samples(job.split.gate)[:]))
