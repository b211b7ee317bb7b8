"""One unit of a sweep's work, which may run on another host."""

from pathlib import Path
from typing import Protocol, TypeVar

from sparsegate.exporter.pipeline.cache import code_digest, digest
from sparsegate.exporter.pipeline.compressor import own_code

Files = dict[str, bytes]  # by name
Shared = TypeVar("Shared", contravariant=True)


class Trial(Protocol[Shared]):
    """A frozen dataclass. Its `repr` and the fingerprint of the shared inputs together decide its files."""

    def run(self, shared: Shared, /) -> Files: ...


def trial_code() -> str:
    return digest(own_code(), code_digest(Path(__file__).parent, "controls.py", "points.py", "study.py"))
