"""What a GPU engine was built on, kept beside its files, so that another card or library refuses to load it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparsegate.engines.cuda import Gpu
from sparsegate.engines.errors import BadRelease, HostLacks

FILE = "engine.json"
FORMAT_VERSION = 2  # which added TF32 plans, and more kinds of semi-structured kernel


def write(folder: Path, gpu: Gpu, libraries: dict[str, str], **details: Any) -> None:
    fields = {"format_version": FORMAT_VERSION, "gpu": asdict(gpu), "libraries": libraries, **details}
    (folder / FILE).write_text(json.dumps(fields, indent=2))


def read(folder: Path, gpu: Gpu, libraries: dict[str, str]) -> dict[str, Any]:
    """What `write` stored, if this host is like the one that wrote it."""
    fields: dict[str, Any] = json.loads((folder / FILE).read_text())
    if fields["format_version"] > FORMAT_VERSION:
        raise BadRelease(f"{folder / FILE} has format {fields['format_version']}, and this reads {FORMAT_VERSION}")
    built = Gpu(**fields["gpu"])
    if (built.arch, built.multiprocessors) != (gpu.arch, gpu.multiprocessors):
        raise HostLacks(f"it was built for {_card(built)}, and this host has {_card(gpu)}")
    for name, version in libraries.items():
        if (stored := fields["libraries"][name]) != version:
            raise HostLacks(f"it was built with {name} {stored}, and this host has {version}")
    return fields


def _card(gpu: Gpu) -> str:
    return f"the {gpu.name} (sm_{gpu.arch}, {gpu.multiprocessors} multiprocessors)"
