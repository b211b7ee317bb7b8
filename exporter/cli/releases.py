"""`sparsegate verify` and `sparsegate rollback`. Both work on a plain install."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparsegate.exporter.cli.options import ReleaseFolder
from sparsegate.exporter.cli.terminal import console, say

OLDER_RULES = (
    "It was gated by older rules, on the gate rows alone. It has no proven range and no dense tier, "
    "so it may be wrong on unusual rows, such as the open's."
)


def verify(release: ReleaseFolder = Path("release")) -> None:
    """Check every hash of a release, and show its verdict."""
    from sparsegate.engines.release import Release
    from sparsegate.engines.release.manifest import VERDICT
    from sparsegate.parity.report.terminal import show
    from sparsegate.parity.verdict import Verdict

    opened = Release.open(release)
    manifest = opened.manifest
    show(Verdict.read(opened.folder / VERDICT), console)
    say(f"\n{opened.folder}: all {len(manifest.files) + 1} files are as they were gated.", "bold green")
    say(f"Made {manifest.created}. Engines: {', '.join(manifest.targets)}. The default is {manifest.default_target}.")
    if manifest.format_version == 1:
        say(OLDER_RULES, "yellow")
        out = opened.folder.parents[1] if opened.folder.parent.name == "releases" else Path("release")
        say(f"Build it again from its checkpoint with: sparsegate build CKPT --out {shlex.quote(str(out))}")


def rollback(
    out: Annotated[Path, Argument(help="The folder that holds the releases.")] = Path("release"),
    to: Annotated[str | None, Option(help="A folder under OUT/releases, such as 0003.")] = None,
) -> None:
    """Point `current` back at the release that it replaced."""
    from sparsegate.engines.release.store import Store

    release = Store(out).rollback(to)
    say(f"{out / 'current'} -> {release.folder.name}, made {release.manifest.created} by {release.manifest.recipe}")
    for limit in release.manifest.loosened:
        say(f"Loosened: {limit}", "yellow")
