"""`sparsegate bench`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from sparsegate.exporter.cli.options import ConfigFile, DataFile, TargetNames
from sparsegate.exporter.cli.terminal import console, progress_bars, say
from sparsegate.parity.errors import BadInput

if TYPE_CHECKING:
    from sparsegate.bench.results import Results


def bench(
    release: Annotated[
        Path | None, Argument(metavar="[RELEASE]", help="An output folder, or one release in it.")
    ] = None,
    model: Annotated[Path | None, Option(help="The dense checkpoint, to time it too, on its own data.")] = None,
    beside: Annotated[
        Path | None, Option(help="Another release. Times just the two whole engines, on real rows in order.")
    ] = None,
    config: ConfigFile = None,
    data: DataFile = None,
    matrix: Annotated[bool, Option("--matrix", help="Time a range of untrained models instead of a release.")] = False,
    full: Annotated[bool, Option("--full", help="A larger matrix, with every batch size for every model.")] = False,
    only: Annotated[list[str] | None, Option(help="Models of the matrix, such as 'mlp-512*'. Once for each.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="A batch size, once for each.")] = None,
    target: TargetNames = None,
    peer: Annotated[
        list[str] | None, Option(help="onnxruntime, openvino, xnnpack, torch, torch-compile, cuda-graph or tensorrt.")
    ] = None,
    threads: Annotated[int, Option(min=1, help="Also time a release's cpu engine on this many threads.")] = 1,
    seconds: Annotated[float, Option(min=0.001, max=600, help="For each runner at each batch size.")] = 0.15,
    cold: Annotated[int, Option(min=0, max=4096, help="Megabytes of other memory to write before each call.")] = 0,
    out: Annotated[Path, Option(help="The folder for the JSON, the tables and the plot.")] = Path("bench-results"),
) -> None:
    """Time a release's engines beside ONNX Runtime, OpenVINO, XNNPACK and torch, on one core."""
    if matrix == (release is not None):
        raise BadInput("give either a release or --matrix")
    if matrix and (model or threads > 1):
        raise BadInput("--model and --threads are for a release, not for --matrix")
    if release and (full or only):
        raise BadInput("--full and --only are for --matrix, not for a release")
    if (config or data or beside) and not model:
        raise BadInput("--config, --data and --beside need --model CKPT")
    if beside and (threads > 1 or cold or peer or len(target or ()) > 1):
        raise BadInput("--beside takes one --target at most, and no --threads, --cold or --peer")
    if release and model and beside:
        return _beside(release, beside, (model, config, data), sorted({*(batch or ())}), target[0] if target else None)

    from sparsegate.bench import report
    from sparsegate.bench.compare import TimingMethod
    from sparsegate.bench.entrants import PEERS
    from sparsegate.engines.release.store import outside_releases

    outside_releases(out)
    if unknown := [name for name in peer or () if name not in PEERS]:
        raise BadInput(f"there is no peer '{unknown[0]}'. The peers are: {', '.join(PEERS)}")
    batches, rest = sorted({*(batch or ())}), (target or (), TimingMethod(seconds, peer or PEERS, cold))
    with progress_bars() as progress:
        if release:
            from sparsegate.bench.release import open_job, run_release
            from sparsegate.engines.release import Release

            opened = Release.open(release)
            job = open_job(opened, model, config, data) if model else None
            out.mkdir(parents=True, exist_ok=True)
            found = run_release(opened, job, batches, threads, *rest, progress)
        else:
            from sparsegate.bench.matrix.cases import select
            from sparsegate.bench.matrix.run import run_matrix

            cases = select(only or [], full)
            out.mkdir(parents=True, exist_ok=True)
            found = run_matrix(cases, batches, full, *rest, progress)
    report.write_all(found, shlex.join(["sparsegate", *sys.argv[1:]]), out)
    _show(found, every_runner=not matrix)
    say(f"Wrote {', '.join(report.FILES)} in {out}")
    if not found.engines_are_right:
        say("An engine gave wrong outputs.", "bold red")
        raise Exit(1)


def _beside(
    release: Path, other: Path, files: tuple[Path, Path | None, Path | None], batches: list[int], target: str | None
) -> None:
    from sparsegate.bench import report
    from sparsegate.bench.release import open_job, run_beside
    from sparsegate.engines.release import Release
    from sparsegate.parity.report.render import print_table

    ours, theirs = Release.open(release), Release.open(other)
    tables = run_beside(ours, theirs, open_job(ours, *files), batches, target)
    say(report.host_line())
    for table in tables:
        print_table(console, table)


def _show(found: "Results", every_runner: bool) -> None:
    from sparsegate.bench import report
    from sparsegate.parity.report.render import print_table

    # The terminal has room for fewer columns than the file.
    summary, gains = report.summary(found.cells), ("Kernel gain", "Release gain")
    say(report.host_line())
    if every_runner:
        times = ("p50 µs", "p95 µs", "p99 µs")
        print_table(console, report.details(found.cells).only("Batch", "Runner", *times, "kB", "Error"))
        print_table(console, summary.only("Batch", "Engine", "Fastest peer", *gains))
    else:
        print_table(console, summary.only("Model", "Batch", "Engine", "p50 µs", *gains))
    console.print()
    for note in found.notes:
        say(note)
