"""Peers that our own back ends can drive: ONNX Runtime, on one thread and through its cheapest call, and TensorRT.

A runner may return the same buffer from every call, which is a freedom that saves the peer an allocation.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from sparsegate.engines.baseline import Prepare as Prepare
from sparsegate.engines.baseline import onnx_runtime as onnx_runtime
from sparsegate.engines.engine import Options
from sparsegate.engines.onnx_calls import Run as Run
from sparsegate.engines.targets import backend


def tensorrt(model: Path, batches: Sequence[int]) -> Prepare:
    """Host to host, with a profile and a CUDA graph for each batch size."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (model, Path(folder), Options(tuple(batches)))
        backend("tensorrt").build(*arguments)
        engine = backend("tensorrt").load(*arguments)
    return lambda batch: engine
