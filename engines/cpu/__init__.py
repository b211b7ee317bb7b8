"""The `cpu` target: a compiler from ONNX to one shared library, which Python and C programs both load."""

import platform
import sys
from pathlib import Path

from sparsegate.engines.cpu.abi import LIBRARY
from sparsegate.engines.cpu.engine import CpuEngine
from sparsegate.engines.cpu.library import Library
from sparsegate.engines.engine import Options
from sparsegate.engines.spec import EngineSpec


def unavailable() -> str | None:
    supported = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return None if supported else "it needs Linux on x86-64 or ARM64"


def build_tiers(spec: EngineSpec, folder: Path) -> None:
    from sparsegate.engines.cpu import compiler  # serving needs neither LLVM nor ONNX

    compiler.build(spec, folder)


def load_tiers(spec: EngineSpec, folder: Path) -> CpuEngine:
    if (folder / LIBRARY).exists():
        library = Library.of_file(folder / LIBRARY)
    else:
        from sparsegate.engines.cpu import compiler

        library = compiler.for_format_1(spec, folder)
    spec.describe(engine := CpuEngine(library, spec.options))
    return engine


def build(model: Path, folder: Path, options: Options) -> None:
    build_tiers(EngineSpec.of(model, options), folder)


def load(model: Path, folder: Path, options: Options) -> CpuEngine:
    return load_tiers(EngineSpec.of(model, options), folder)
