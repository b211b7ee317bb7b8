"""Open one release, and refuse it unless it is whole and passed the gate."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from sparsegate.engines.engine import Engine, Floats
from sparsegate.engines.errors import BadRelease, HostLacks, Unsupported
from sparsegate.engines.release import probe
from sparsegate.engines.release.manifest import FORMAT_VERSION, MANIFEST, MODEL, PROBE, SEAL, Manifest, changes, sha256
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.targets import backend, load


@dataclass(frozen=True)
class Release:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """`path` is an output folder, whose current release is meant, or one release's own folder."""
        path = Path(path)
        # Resolved once, so that a release published meanwhile cannot be mixed with this one.
        folder = (path / "current" if (path / "current").exists() else path).resolve()
        manifest = read_manifest(folder)
        if differences := changes(folder, manifest.files):
            raise BadRelease(f"{folder} is not what was gated: {'; '.join(differences)}")
        if manifest.status != "pass":
            raise BadRelease(f"{folder} did not pass the gate: its verdict is '{manifest.status}'")
        return cls(folder, manifest)

    @property
    def model(self) -> Path:
        return self.folder / MODEL

    @property
    def spec(self) -> EngineSpec:
        return self.manifest.spec(self.folder)

    def probe_inputs(self) -> Floats:
        with np.load(self.folder / PROBE) as recorded:
            inputs: Floats = recorded[probe.INPUTS]
        return inputs

    def engine(self, target: str | None = None, threads: int = 1) -> Engine:
        """Load a gated engine, and replay the recorded inputs through it."""
        target = target or self.manifest.default_target
        gated = f"This release has: {', '.join(self.manifest.targets)}."
        rebuild = f"Build and gate it on this host with: sparsegate build CKPT --from {shlex.quote(str(self.folder))}"
        if target not in self.manifest.targets:
            raise BadRelease(f"{self.folder} has no gated '{target}' engine. {gated} {rebuild}")
        if threads < 1:
            raise ValueError(f"threads must be at least 1, and is {threads}")
        if reason := backend(target).unavailable():
            raise HostLacks(f"this host cannot run the '{target}' engine: {reason}. {gated}")
        spec = replace(self.spec, options=replace(self.manifest.options, threads=threads))
        try:
            engine = load(target, spec, self.folder / target)
        except (HostLacks, Unsupported, BadRelease) as error:
            raise HostLacks(f"the '{target}' engine does not load here: {error}. {rebuild}") from error
        try:
            if difference := probe.check(engine, self.folder / PROBE):
                raise HostLacks(f"the '{target}' engine computes differently on this host: {difference}. {rebuild}")
        except BaseException:
            engine.close()
            raise
        engine.reset_tier_counts()
        return engine


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise BadRelease(f"{folder} holds no release: it has neither 'current' nor {MANIFEST}")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise BadRelease(f"{path} has format {version}, and this sparsegate reads {FORMAT_VERSION}: upgrade it")
        if (folder / SEAL).read_text().split()[:1] != [sha256(path)]:
            raise BadRelease(f"{folder} is not what was gated: {MANIFEST} has changed")
        return Manifest.model_validate(fields)
    except BadRelease:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadRelease(f"{path} is damaged: {error}") from error
