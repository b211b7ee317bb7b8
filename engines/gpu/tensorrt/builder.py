"""Build a plan through Polygraphy: `python -m sparsegate.engines.gpu.tensorrt.builder REQUEST`.

This runs in a process of its own. Polygraphy binds to TensorRT or TensorRT-RTX once for a whole process, and a
builder that crashes must not take the pipeline with it. The verbose log goes to standard output, and the exit
status is EX_DATAERR if TensorRT rejects the model.
"""

import json
import os
import sys
from pathlib import Path

from polygraphy import config as polygraphy_config
from polygraphy.backend import trt as backend
from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER


def build(model: str, plan: str, batch_sizes: list[int], timing_cache: str | None) -> None:
    G_LOGGER.module_severity = G_LOGGER.EXTRA_VERBOSE  # the level of TensorRT's account of sparse tactics
    G_LOGGER.colors = False
    parsed = backend.network_from_onnx_bytes(Path(model).read_bytes(), strongly_typed=True)
    features = parsed[1].get_input(0)
    sample = tuple(features.shape)[1:]
    settings = {
        "profiles": [
            backend.Profile().add(features.name, (1, *sample), (size, *sample), (size, *sample)) for size in batch_sizes
        ],
        # STRICT_NANS can rule sparse kernels out. The engine refuses a NaN before TensorRT sees it.
        "sparse_weights": True,
    }
    if polygraphy_config.USE_TENSORRT_RTX:
        # A named architecture lets TensorRT-RTX build with no GPU.
        config = CreateConfigRTX(compute_capabilities=[(8, 0)], **settings)
    else:
        config = backend.CreateConfig(tf32=False, load_timing_cache=timing_cache, **settings)
    built = backend.engine_bytes_from_network(parsed, config, save_timing_cache=timing_cache)
    Path(plan).write_bytes(bytes(built))


if __name__ == "__main__":
    backend.create_network()  # a library that does not load, or CUDA that does not start, is no fault of the model's
    try:
        build(**json.loads(sys.argv[1]))
    except PolygraphyException:
        sys.exit(os.EX_DATAERR)
