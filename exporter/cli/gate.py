"""`sparsegate gate`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from sparsegate.exporter.cli.options import Checkpoint, ConfigFile, DataFile, RayAddress, TargetNames
from sparsegate.exporter.cli.terminal import console, progress_bars, say

SUMMARY = "summary.md"


def gate(
    checkpoint: Checkpoint,
    candidate: Annotated[Path, Option(help="A release, or an ONNX file.", show_default=False)],
    config: ConfigFile = None,
    data: DataFile = None,
    out: Annotated[Path | None, Option(help="A folder for parity.json, report.html and summary.md.")] = None,
    junit: Annotated[Path | None, Option(help="Write JUnit XML here.")] = None,
    summary: Annotated[Path | None, Option(help="Write a Markdown summary here.")] = None,
    targets: TargetNames = None,
    ray: RayAddress = None,
) -> None:
    """Judge a release or an ONNX file against the dense model. It never publishes."""
    with progress_bars() as progress:
        progress("Loading the model and the data", 0)
        from sparsegate.engines.release.manifest import REPORT, VERDICT
        from sparsegate.engines.release.store import outside_releases
        from sparsegate.exporter.job import Job
        from sparsegate.exporter.pipeline import regate
        from sparsegate.exporter.pipeline.release import write_verdict
        from sparsegate.parity.report.junit import write_junit
        from sparsegate.parity.report.markdown import write_markdown
        from sparsegate.parity.report.terminal import show

        for path in filter(None, (junit, summary, *(out and out / name for name in (VERDICT, REPORT, SUMMARY)))):
            outside_releases(path).parent.mkdir(parents=True, exist_ok=True)
            if path.is_file():  # an earlier pass must not outlive a run that stops early
                path.write_text("")
        verdict = regate.gate(Job.open(checkpoint, config, data), candidate, targets or (), progress, ray)
    show(verdict, console)
    if junit:
        write_junit(verdict, junit)
    for path in filter(None, (summary, out and out / SUMMARY)):
        write_markdown(verdict, path)
    if out:
        write_verdict(verdict, out)
        say(f"\nThe report is {out / 'report.html'}")
    raise Exit(0 if verdict.status == "pass" else 1)
