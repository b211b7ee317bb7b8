"""Stock ONNX Runtime, on one thread and through its cheapest call: what an engine's speed is set against."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparsegate.engines.onnx_calls import BoundSession, Run
from sparsegate.engines.onnx_runtime import library
from sparsegate.engines.signature import signature

Prepare = Callable[[int], Run]  # from a batch size to a runner that is set up for it


def stock_session(model: Path | bytes, literal: bool) -> Any:
    """With `literal` each node runs as written, which makes it a reference and no longer a peer."""
    onnxruntime = library()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    if literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime(model: Path, literal: bool = False) -> Prepare:
    return BoundSession(stock_session(model, literal), *signature(model)).of


def dense_baseline(float_onnx: Path) -> Run:
    """The fp32 model on ONNX Runtime, at any batch size."""
    prepare = onnx_runtime(float_onnx)
    return lambda features: prepare(len(features))(features).copy()
