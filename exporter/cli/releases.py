"""`sparsegate verify` and `sparsegate rollback`. Both work on a plain install."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparsegate.exporter.cli.options import ReleaseFolder
from sparsegate.exporter.cli.terminal import console, say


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
