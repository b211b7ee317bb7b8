"""The `tensorrt` target: a strongly typed plan that may use sparse weights, for TensorRT 10 and 11."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from sparsegate.engines import cuda
from sparsegate.engines.cuda import card, stamp, with_torch
from sparsegate.engines.cuda.batches import graph_sizes
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.tiered import TieredEngine

SERVES_DENSE = True
PLAN = "model.plan"
OLDEST_MAJOR = 10


def unavailable() -> str | None:
    if reason := cuda.lacks("tensorrt"):
        return reason
    try:
        version = _libraries()["TensorRT"]
    except (ImportError, OSError) as error:
        return f"TensorRT is installed and does not load: {error}"
    if int(version.split(".")[0]) < OLDEST_MAJOR:
        return f"TensorRT {version} is installed, and this target needs {OLDEST_MAJOR} or later"
    return None


def build(model: Path, folder: Path, options: Options, reduced: bool = False) -> None:
    """With `reduced`, float layers may multiply in TF32, which has fp16's precision and cannot overflow."""
    from sparsegate.engines.gpu.tensorrt.evidence import sparsity_lines

    gpu, libraries = cuda.require("tensorrt", "polygraphy"), _libraries()
    with card.exclusive():  # the builder times kernels
        with_torch.return_cached_memory()
        timings = _timing_cache(gpu, libraries["TensorRT"])
        log = _run_builder(model, folder / PLAN, options, timings, rtx=False, tf32=reduced)
    stamp.write(folder, gpu, libraries, sparsity_log=sparsity_lines(log), tf32=reduced)


def load(model: Path, folder: Path, options: Options) -> TieredEngine:
    details = stamp.read(folder, cuda.require("tensorrt"), _libraries())
    from sparsegate.engines.gpu.tensorrt.runtime import TensorRTEngine

    tf32 = details.get("tf32", False)  # format 1 has no such key
    return TensorRTEngine(model, (folder / PLAN).read_bytes(), details["sparsity_log"], tf32, options)


def build_check(model: Path, options: Options | None = None) -> str:
    """Put the graph through NVIDIA's parser and builder for Ampere, which needs no GPU. The plan is thrown away."""
    if missing := [name for name in ("tensorrt_rtx", "polygraphy") if find_spec(name) is None]:
        raise HostLacks(f"the TensorRT build check needs {' and '.join(missing)}, from sparsegate's `build` extra")
    with tempfile.TemporaryDirectory() as scratch:
        plan = Path(scratch) / PLAN
        _run_builder(model, plan, options or Options(), None, rtx=True)
        size = plan.stat().st_size
    return (
        f"TensorRT-RTX {metadata.version('tensorrt_rtx')} built the graph for sm_80 ({size / 1e6:.2f} MB). "
        "That plan has not run, is not released, and shows nothing about sparse kernels."
    )


def _libraries() -> dict[str, str]:
    return {"TensorRT": import_module("tensorrt").__version__}


def _timing_cache(gpu: cuda.Gpu, version: str) -> Path | None:
    """One file for each card and version, as TensorRT refuses the timings of any other."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparsegate"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return None
    return folder / re.sub(r"[^\w.]+", "-", f"tensorrt {version} {gpu.name} {gpu.multiprocessors}.timings")


def _run_builder(
    model: Path, plan: Path, options: Options, timing_cache: Path | None, rtx: bool, tf32: bool = False
) -> str:
    """Write the plan, and return the builder's log."""
    request = {
        "model": str(model),
        "plan": str(plan),
        "batch_sizes": graph_sizes(options),
        "timing_cache": timing_cache and str(timing_cache),
        "tf32": tf32,
    }
    done = subprocess.run(
        [sys.executable, "-P", "-m", f"{__name__}.builder", json.dumps(request)],
        env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(rtx))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode == 0:
        return done.stdout
    # The last errors sum up the others, and the parser's name the node.
    errors = "; ".join(list(dict.fromkeys(re.findall(r"^\[[E!]\] (.*)", done.stdout, re.MULTILINE)))[-3:])
    if done.returncode == os.EX_DATAERR:
        raise Unsupported(f"TensorRT rejects {model.name}: {errors}")
    last_line = done.stdout.strip().rpartition("\n")[2]
    raise HostLacks(
        f"TensorRT's builder stopped with status {done.returncode}, and named no fault in {model.name}: "
        f"{errors or last_line}. Check the host with `sparsegate doctor`, or name other targets with --target"
    )
