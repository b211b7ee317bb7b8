"""Build engines from an ONNX file, and serve them from a release."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sparsegate.engines.errors import BadFeatures, BadRelease, EngineError, HostLacks

if TYPE_CHECKING:
    from sparsegate.engines.engine import Engine

__all__ = ["BadFeatures", "BadRelease", "EngineError", "HostLacks", "load"]


def load(release: str | Path, target: str | None = None, threads: int = 1) -> Engine:
    """The gated engine of a release, after checking every hash and replaying the recorded inputs."""
    from sparsegate.engines.release import Release

    return Release.open(release).engine(target, threads)
