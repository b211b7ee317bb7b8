"""Quick checks of the host. Each returns what it found, or raises HostLacks with the remedy."""

import os
import shutil
import subprocess
import sysconfig
from importlib import metadata
from importlib.util import find_spec

from sparsegate.engines import cpu, cuda
from sparsegate.engines.cuda import driver, with_torch
from sparsegate.engines.cuda.driver import CONSTANTS
from sparsegate.engines.errors import HostLacks

GIB = 1 << 30
LEAST_FREE = GIB  # TensorRT's builder starts a CUDA context of its own, and times kernels in it
FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
TOOLCHAIN = ("torch", "onnxscript", "pandas", "polygraphy")
ONNX_RUNTIMES = [f"onnxruntime{build}" for build in ("", "-gpu", "-openvino", "-migraphx", "-rocm", "-training")]


def toolchain() -> str:
    if reason := cpu.unavailable():
        raise HostLacks(f"sparsegate cannot build here: {reason}")
    if missing := [module for module in TOOLCHAIN if find_spec(module) is None]:
        raise HostLacks(f"this install can only serve, as it lacks {', '.join(missing)}. {_install()}")
    return "installed"


def cuda_driver() -> str:
    if not driver.has_card():
        raise HostLacks(
            "this host has no NVIDIA GPU in sight. If it has a card, install NVIDIA's driver, "
            "check CUDA_VISIBLE_DEVICES, and start a container with --gpus all"
        )
    if not cuda.gpu():
        raise HostLacks(cuda.lacks())
    major, minor = driver.cuda_version()
    if major < min(FIRST_DRIVERS):
        raise HostLacks(f"the driver runs CUDA {major}.{minor}. Install driver {min(FIRST_DRIVERS.values())} or later")
    return f"runs CUDA {major}.{minor}"


def card() -> str:
    gpu = cuda.require()
    return f"{gpu.name}, sm_{gpu.arch}, {gpu.multiprocessors} multiprocessors"


def gpu_memory() -> str:
    from sparsegate.engines.cuda.session import memory

    free, total = memory()
    found = f"{free / GIB:.1f} of {total / GIB:.1f} GiB are free"
    if free < LEAST_FREE:
        raise HostLacks(f"{found} on the card, and a build needs {LEAST_FREE // GIB} GiB. {driver.MAKE_ROOM}")
    return found


def compute_mode() -> str:
    if driver.attribute("COMPUTE_MODE") == CONSTANTS["CU_COMPUTEMODE_EXCLUSIVE_PROCESS"]:
        raise HostLacks(
            "the card is in exclusive-process mode, and TensorRT's builder needs a second process. "
            "Run `nvidia-smi --compute-mode=DEFAULT` as root for the build. Serving takes only one process"
        )
    return "processes can share the card"


def torch_build() -> str:
    _require_module("torch")
    import torch

    found = _suits_driver(f"torch {torch.__version__}", torch.version.cuda)
    with_torch.require()
    return found


def tensorrt_build() -> str:
    from sparsegate.engines.gpu import tensorrt

    _require_module("tensorrt")
    wheels = {name: major for major in FIRST_DRIVERS if _version(name := f"tensorrt-cu{major}")}
    _require_one("TensorRT", list(wheels))
    found = [_suits_driver(f"{name} {_version(name)}", str(major)) for name, major in wheels.items()]
    if reason := tensorrt.unavailable():
        raise HostLacks(f"{reason}. {_install()}")
    return found[0] if found else "installed without pip, so its CUDA is not known"


def triton_build() -> str:
    _require_module("triton")
    return _version("triton") or "installed"


def c_compiler() -> str:
    """Triton compiles its launcher as a Python extension, with the compiler that this finds."""
    compiler = shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        raise HostLacks("Triton needs a C compiler. Install one (on Debian, gcc and libc6-dev), or name one in CC")
    command = [compiler, "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-xc", "-"]
    for header, package in (("stdlib.h", "libc6-dev"), ("Python.h", f"python{sysconfig.get_python_version()}-dev")):
        if subprocess.run(command, input=f"#include <{header}>", text=True, capture_output=True).returncode:
            raise HostLacks(
                f"Triton needs {header}, and {compiler} cannot compile it. Install it (on Debian, {package})"
            )
    return f"{compiler}, with Python's headers"


def onnx_runtime_build() -> str:
    from sparsegate.engines import onnx_runtime

    _require_one("ONNX Runtime", [name for name in ONNX_RUNTIMES if _version(name)])
    _require_module("onnxruntime")
    try:
        library = onnx_runtime.library()
    except (ImportError, AttributeError) as error:  # uninstalling one of two builds takes the other's files too
        raise HostLacks(f"ONNX Runtime does not load: {error}. Uninstall it. {_install()}") from error
    found = f"onnxruntime {library.__version__}"
    if not cuda.gpu():
        return f"{found}, on the CPU"
    if onnx_runtime.CUDA not in library.get_available_providers():
        raise HostLacks(f"this host has a GPU, and {found} has no CUDA provider. Uninstall it. {_install()}")
    return _suits_driver(found, library.cuda_version)


def _suits_driver(library: str, built_for: str | None) -> str:
    """A driver runs every minor version of its own CUDA, and older ones."""
    if not built_for:
        raise HostLacks(f"{library} was built without CUDA. {_install()}")
    needed, (major, minor) = int(built_for.split(".")[0]), driver.cuda_version()
    if needed > major:
        raise HostLacks(
            f"{library} is built for CUDA {built_for}, and the driver runs {major}.{minor}. "
            f"{_install()} in a new environment, or install driver {FIRST_DRIVERS.get(needed, 'for that CUDA')}"
        )
    return f"{library}, for CUDA {built_for}"


def _require_module(module: str) -> None:
    if find_spec(module) is None:
        raise HostLacks(f"{module} is not installed. {_install()}")


def _require_one(library: str, builds: list[str]) -> None:
    if len(builds) > 1:
        raise HostLacks(
            f"{len(builds)} builds of {library} have overwritten each other's files. "
            f"Remove all of them ({', '.join(builds)}), or start a new environment. {_install()}"
        )


def _version(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def _install() -> str:
    extra = "build" if not driver.has_card() else "gpu12" if driver.cuda_version()[0] < 13 else "gpu"
    return f"Install sparsegate with its `{extra}` extra"
