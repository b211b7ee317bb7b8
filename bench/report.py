"""Write a benchmark as JSON, as Markdown tables and as a plot."""

import json
import math
import os
import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from llvmlite.binding import get_host_cpu_name

from sparsegate.bench.plot import write_plot
from sparsegate.bench.results import Cell, Measurement, Results, gain
from sparsegate.bench.roofline import roofline
from sparsegate.engines.cpu.isa import chosen
from sparsegate.engines.cuda import gpu
from sparsegate.parity.report.render import Table, as_markdown

FORMAT_VERSION = 1
LIBRARIES = ("ai-edge-litert", "llvmlite", "numpy", "onnxruntime", "onnxruntime-gpu", "openvino", "torch")
FILES = ("bench.json", "bench.md", "bench.png")


def write_all(found: Results, command: str, folder: Path) -> None:
    data, text, plot = (folder / name for name in FILES)
    cells = [
        {"model": cell.model, "batch": cell.batch, "entries": [_record(cell, entry) for entry in cell.entries]}
        for cell in found.cells
    ]
    about = {"format_version": FORMAT_VERSION, "command": command, "host": host(), "roofline": asdict(roofline())}
    data.write_text(json.dumps(about | {"notes": found.notes, "cells": cells}, indent=1) + "\n")
    parts = [f"`{command}`", host_line(), as_markdown(summary(found.cells)), *found.notes, "## Every runner"]
    text.write_text("\n\n".join([*parts, as_markdown(details(found.cells))]) + "\n", encoding="utf-8")
    write_plot(found, host_line(), plot)


def host() -> dict[str, str]:
    card = gpu()
    installed = {package.name: package.version for name in LIBRARIES for package in metadata.distributions(name=name)}
    return {
        "cpu": f"{platform.machine()} {get_host_cpu_name()}, {os.cpu_count()} CPUs",
        "path": chosen().name,
        "gpu": card.name if card else "none",
        "python": platform.python_version(),
    } | installed


def host_line() -> str:
    return "; ".join(f"{name} {value}" for name, value in host().items())


def summary(cells: list[Cell]) -> Table:
    """A line for each engine of ours, with the two gains apart."""
    heading = ["Model", "Batch", "Engine", "p50 µs", "p99 µs", "× roofline"]
    heading += ["Fastest peer", "Its p50", "Kernel gain", "Fastest fp32", "Its p50", "Release gain"]
    lines = []
    for cell in cells:
        for entry in cell.engines:
            times = [_number(entry.timing.p50), _number(entry.timing.p99), _roofline(entry)]
            line = [cell.model, str(cell.batch), _name(entry), *times]
            for other in (cell.peer, cell.dense):
                line += [_name(other), _number(other.timing.p50), f"{gain(entry, other):.2f}×"] if other else [""] * 3
            lines.append(line)
    return Table("", heading, lines, (0, 2, 6, 9))


def details(cells: list[Cell]) -> Table:
    heading = ["Model", "Batch", "Runner", "p50 µs", "p95 µs", "p99 µs", "Best µs", "Calls", "kB", "Error"]
    lines = []
    for cell in cells:
        for entry in cell.entries:
            timing = entry.timing
            times = map(_number, (timing.p50, timing.p95, timing.p99, timing.best))
            rest = f"{timing.calls:,}", f"{entry.bytes_moved / 1e3:,.0f}", f"{entry.error:.1%}"
            lines.append([cell.model, str(cell.batch), _name(entry), *times, *rest])
    return Table("", heading, lines, (0, 2))


def _record(cell: Cell, entry: Measurement) -> dict[str, Any]:
    record = asdict(entry) | {"wrong": entry.wrong, "error": entry.error if math.isfinite(entry.error) else None}
    if entry.role == "engine":
        record |= {"kernel_gain": gain(entry, cell.peer), "release_gain": gain(entry, cell.dense)}
    return record


def _name(entry: Measurement) -> str:
    return f"{entry.name} (wrong outputs)" if entry.wrong else entry.name


def _roofline(entry: Measurement) -> str:
    return f"{entry.timing.p50 / entry.floor:.1f}" if entry.floor else ""


def _number(microseconds: float) -> str:
    return f"{microseconds:,.{0 if microseconds >= 100 else 1 if microseconds >= 10 else 2}f}"
