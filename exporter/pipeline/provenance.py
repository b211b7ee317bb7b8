"""Where a result came from."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from llvmlite.binding import get_host_cpu_name

from sparsegate.engines.cuda import gpu
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.data.splits import StoredSplit, time_text

LIBRARIES = (
    *("sparsegate", "torch", "numpy", "numba", "llvmlite", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu"),
    *("tensorrt", "polygraphy", "triton"),
)


def libraries() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def hardware() -> dict[str, str]:
    card = gpu()
    return {"cpu": f"{platform.machine()} {get_host_cpu_name()}", "gpu": f"{card.name} {card.arch}" if card else "none"}


def time_ranges(market: StoredMarket, split: StoredSplit) -> dict[str, tuple[str, str]]:
    ranges = {name: market.time_range(rows) for name, rows in split.parts.items() if len(rows)}
    return {name: (time_text(first), time_text(last)) for name, (first, last) in ranges.items()}
