"""The registry of back ends."""

import importlib
from pathlib import Path
from typing import cast

from sparsegate.engines import cpu, tiered
from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiered import Backend

MODULES = {
    "cpu": "cpu",
    "resident": "gpu.resident",
    "tensorrt": "gpu.tensorrt",
    "semi-structured": "gpu.semi_structured",
    "torch-sparse": "gpu.torch_sparse",
    "onnxruntime": "onnx_runtime",
}


def backend(target: str) -> Backend:
    if target not in MODULES:
        raise Unsupported(f"there is no target '{target}'. The targets are: {', '.join(MODULES)}")
    return cast(Backend, importlib.import_module(f"sparsegate.engines.{MODULES[target]}"))


def build(target: str, spec: EngineSpec, folder: Path) -> None:
    """Write the engine's files, for all its tiers, into the empty `folder`, or raise Unsupported."""
    if target == "cpu":
        cpu.build_tiers(spec, folder)
    else:
        tiered.build(backend(target), spec.served_by(target), folder)


def load(target: str, spec: EngineSpec, folder: Path) -> Engine:
    """Open what `build` wrote."""
    if target == "cpu":
        return cpu.load_tiers(spec, folder)
    return tiered.load(backend(target), spec.served_by(target), folder)
