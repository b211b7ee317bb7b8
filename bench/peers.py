"""Peers that our own back ends can drive: ONNX Runtime, on one thread and through its cheapest call, and TensorRT.

A runner may return the same buffer from every call, which is a freedom that saves the peer an allocation.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from sparsegate.engines.engine import Options
from sparsegate.engines.onnx_calls import Calls
from sparsegate.engines.onnx_calls import Run as Run
from sparsegate.engines.onnx_runtime import library
from sparsegate.engines.signature import signature
from sparsegate.engines.targets import backend

Prepare = Callable[[int], Run]  # from a batch size to a runner that is set up for it


def onnx_runtime(model: Path, literal: bool = False) -> Prepare:
    """With `literal` each node runs as written, which makes it a reference and no longer a peer."""
    onnxruntime = library()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    if literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return Calls(session, *signature(model)).of


def tensorrt(model: Path, batches: Sequence[int]) -> Prepare:
    """Host to host, with a profile and a CUDA graph for each batch size."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (model, Path(folder), Options(tuple(batches)))
        backend("tensorrt").build(*arguments)
        engine = backend("tensorrt").load(*arguments)
    return lambda batch: engine


def dense_baseline(float_onnx: Path) -> Run:
    """The fp32 model on ONNX Runtime, at any batch size."""
    prepare = onnx_runtime(float_onnx)
    return lambda features: prepare(len(features))(features).copy()
