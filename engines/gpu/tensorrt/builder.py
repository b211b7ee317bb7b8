"""Build a plan through Polygraphy: `python -m sparsegate.engines.gpu.tensorrt.builder REQUEST`.

This runs in a process of its own. Polygraphy binds to TensorRT or TensorRT-RTX once for a whole process, and a
builder that crashes must not take the pipeline with it. The verbose log goes to standard output, and the exit
status is EX_DATAERR only if TensorRT finds fault with the model.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from polygraphy import config as polygraphy_config
from polygraphy.backend import trt as backend
from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from sparsegate.engines.gpu.tensorrt.faults import model_is_at_fault

trt: Any = import_module("tensorrt_rtx" if polygraphy_config.USE_TENSORRT_RTX else "tensorrt")


class ErrorRecorder(trt.IErrorRecorder):  # type: ignore[misc]
    """Only a recorder is given the errors' codes. It gets the errors in the logger's place, so it logs them."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[tuple[Any, str]] = []

    def report_error(self, code: Any, description: str) -> bool:
        self.errors.append((code, description))
        G_LOGGER.error(description)
        return False  # TensorRT may go on, as it does when it skips a kernel

    def get_num_errors(self) -> int:
        return len(self.errors)

    def get_error_code(self, index: int) -> Any:
        return self.errors[index][0]

    def get_error_desc(self, index: int) -> str:
        return self.errors[index][1]

    def has_overflowed(self) -> bool:
        return False

    def clear(self) -> None:
        self.errors.clear()


def build(model: str, plan: str, batch_sizes: list[int], timing_cache: str | None, tf32: bool) -> None:
    G_LOGGER.module_severity = G_LOGGER.EXTRA_VERBOSE  # the level of TensorRT's account of sparse tactics
    G_LOGGER.colors = False
    try:
        parsed = backend.network_from_onnx_bytes(Path(model).read_bytes(), strongly_typed=True)
    except PolygraphyException:
        sys.exit(os.EX_DATAERR)
    parsed[0].error_recorder = recorder = ErrorRecorder()
    features = parsed[1].get_input(0)
    sample = tuple(features.shape)[1:]
    settings = {
        # Batches are padded to these sizes, and a fixed shape admits kernels that a range of shapes rules out.
        "profiles": [backend.Profile().add(features.name, *[(size, *sample)] * 3) for size in batch_sizes],
        # STRICT_NANS can rule sparse kernels out. The engine refuses a NaN before TensorRT sees it.
        "sparse_weights": True,
    }
    if polygraphy_config.USE_TENSORRT_RTX:
        # A named architecture lets TensorRT-RTX build with no GPU.
        config = CreateConfigRTX(compute_capabilities=[(8, 0)], **settings)
    else:
        config = backend.CreateConfig(tf32=tf32, load_timing_cache=timing_cache, **settings)
    try:
        built = backend.engine_bytes_from_network(parsed, config, save_timing_cache=timing_cache)
    except PolygraphyException:
        codes, on_gpu = {code for code, _ in recorder.errors}, not polygraphy_config.USE_TENSORRT_RTX
        sys.exit(os.EX_DATAERR if model_is_at_fault(trt, codes, on_gpu) else os.EX_UNAVAILABLE)
    Path(plan).write_bytes(bytes(built))


if __name__ == "__main__":
    backend.create_network()  # a library that does not load, or CUDA that does not start, is no fault of the model's
    build(**json.loads(sys.argv[1]))
