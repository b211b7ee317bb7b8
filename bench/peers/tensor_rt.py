"""TensorRT as a peer, driven by our own back end."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from sparsegate.engines.baseline import Prepare
from sparsegate.engines.engine import Options
from sparsegate.engines.gpu.tensorrt import build, load


def tensorrt(model: Path, batches: Sequence[int]) -> Prepare:
    """Host to host, with a profile and a CUDA graph for each batch size."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (model, Path(folder), Options(tuple(batches)))
        build(*arguments)
        engine = load(*arguments)
    return lambda batch: engine
