"""`sparsegate build` and `sparsegate demo`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from sparsegate.exporter.cli.options import Checkpoint, ConfigFile, DataFile, TargetNames
from sparsegate.exporter.cli.terminal import console, progress_bars, say

Out = Annotated[Path, Option(help="The folder that holds the releases.")]
RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        help="auto (the default), 2:4, structured:F, structured:F+2:4, int8, unstructured:F, lottery:ROUNDS or "
        "movement:F, where F is the share removed. Add +fast for a fast tier, as in 2:4+fast.",
    ),
]


def build(
    checkpoint: Checkpoint,
    config: ConfigFile = None,
    data: DataFile = None,
    out: Out = Path("release"),
    recipe: RecipeName = None,
    targets: TargetNames = None,
    source: Annotated[Path | None, Option("--from", help="Build from this release's model.onnx.")] = None,
    replace: Annotated[bool, Option("--replace", help="Release even with other features, code or targets.")] = False,
) -> None:
    """Compress a model, build its engines, gate them, and release them if all pass."""
    with progress_bars() as progress:
        progress("Loading the model and the data", 0)
        from sparsegate.exporter.job import Job
        from sparsegate.exporter.pipeline import build as pipeline
        from sparsegate.parity.report.terminal import show

        job = Job.open(checkpoint, config, data)
        result = pipeline.build(job, out, recipe, targets or (), source, replace, progress)
    show(result.verdict, console)
    if not result.released:
        say(f"\nNothing was released. The report is {result.folder / 'report.html'}", "bold red")
        raise Exit(1)
    say(
        f"\nReleased {out / 'current'} -> {result.folder.name}. The report is {out / 'current/report.html'}",
        "bold green",
    )
    say(f"Serve it with: sparsegate.engines.load({str(out)!r})")
    if result.finish_on_a_gpu:
        given = {"--config": config, "--data": data, "--from": out, "--out": out}
        words = [str(word) for option, value in given.items() if value for word in (option, value)]
        say("No TensorRT engine was released. To finish the job, run this on the GPU host:")
        say("  " + shlex.join(["sparsegate", "build", str(checkpoint), *words]))


def demo(out: Out = Path("release-demo"), recipe: RecipeName = None, targets: TargetNames = None) -> None:
    """Train a small model on a simulated order book, and release it."""
    say(f"This demo runs on SIMULATED data. Its checkpoint, config and book are written to {out / 'demo'}")
    with progress_bars() as progress:
        progress("Simulating an order book", 0)
        from sparsegate.exporter.demo import write_demo

        checkpoint = write_demo(out / "demo", progress=progress)
    build(checkpoint, out=out, recipe=recipe, targets=targets)
