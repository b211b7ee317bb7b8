"""What a release says about itself."""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from sparsegate.engines.cpu.abi import LIBRARY
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Options
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import MAIN, NearTies, ProvenRange, Tier

FORMAT_VERSION = 2
MANIFEST, SEAL = "manifest.json", "manifest.sha256"
MODEL, DENSE_MODEL, WEIGHTS, PROBE = "model.onnx", "dense.onnx", "compressed.safetensors", "probe.npz"
FAST_MODEL, VERDICT, REPORT = "fast.onnx", "parity.json", "report.html"


class StoredTier(BaseModel):
    name: str
    file: str
    proven_range: ProvenRange | None = None
    near_ties: NearTies | None = None


class SourceFile(BaseModel):
    """The user's own code, as it was when the release was gated."""

    sha256: str
    source: str


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    created: str
    previous: str | None = None  # the release that was current before this one
    status: str
    recipe: str
    targets: list[str]  # each ran through the gate, and has a folder of this name
    default_target: str
    options: Options
    input_shape: tuple[int, ...]
    outputs: int
    features: list[str]
    interface: dict[str, str]  # what a serving program relies on, which the next release must keep
    config: dict[str, Any]  # by section, the decision rule among them
    time_ranges: dict[str, tuple[str, str]]
    loosened: list[str]
    checkpoint_sha256: str | None  # None for a module that was passed from Python
    libraries: dict[str, str]
    hardware: dict[str, str]
    files: dict[str, str]  # the SHA-256 of every other file
    # Format 1 has none of the rest.
    tiers: list[StoredTier] = [StoredTier(name=MAIN, file=MODEL)]
    code: dict[str, dict[str, SourceFile]] = {}  # under "features" and "rule", by file
    variant: dict[str, Any] | None = None  # the settings with which walk-forward folds make it again
    data_sha256: str | None = None

    def spec(self, folder: Path) -> EngineSpec:
        tiers = tuple(Tier(tier.name, folder / tier.file, tier.proven_range, tier.near_ties) for tier in self.tiers)
        return EngineSpec(tiers, self.options, tuple(self.features), DecisionRule.of(self.config["decision"]))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(folder: Path) -> dict[str, str]:
    """Every file under `folder` but the manifest and its seal."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {name: sha256(path) for name, path in paths.items() if name not in (MANIFEST, SEAL)}


def changes(folder: Path, expected: dict[str, str]) -> list[str]:
    """How the files under `folder` differ from `expected`."""
    found = hash_files(folder)
    # A back end may open whatever is in its folder. But nothing reads a stray file beside the manifest, or beside a
    # library, where example.c is built.
    harmless = {Path(), *(Path(name).parent for name in expected if Path(name).name == LIBRARY)}
    added = [f"{name} was added" for name in found if name not in expected and Path(name).parent not in harmless]
    return added + [
        f"{name} has changed" if name in found else f"{name} is missing"
        for name, digest in expected.items()
        if found.get(name) != digest
    ]
