"""`sparsegate sweep`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from sparsegate.exporter.cli.options import Checkpoint, ConfigFile, DataFile
from sparsegate.exporter.cli.terminal import progress_bars, say
from sparsegate.exporter.sweep.settings import RECIPES, SweepSettings


class SweepStep(StrEnum):
    ALL = "all"
    TRIALS = "trials"
    TIMING = "timing"


def sweep(
    checkpoint: Checkpoint,
    config: ConfigFile = None,
    data: DataFile = None,
    out: Annotated[Path, Option(help="Where the results go. A rerun resumes from what is there.")] = Path("sweep"),
    recipe: Annotated[list[str] | None, Option(help="A point of the curve, once for each. By default, ten.")] = None,
    seeds: Annotated[int, Option(help="Seeds for each control. 0 leaves the controls out.")] = SweepSettings.seeds,
    rounds: Annotated[int, Option(help="Rounds of pruning for the controls' tickets.")] = SweepSettings.rounds,
    target: Annotated[str | None, Option(help="The engine to judge and time. By default, the CPU's.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")] = None,
    step: Annotated[
        SweepStep, Option(help="Only the trials, or only the timing of an earlier run's points.")
    ] = SweepStep.ALL,
) -> None:
    """Measure sparsity against accuracy, PnL and latency, and answer three controls. Releases nothing."""
    settings = SweepSettings(tuple(recipe or RECIPES), seeds, rounds, target)

    from sparsegate.engines.release.store import outside_releases
    from sparsegate.exporter.job import Job
    from sparsegate.exporter.sweep.run import run_sweep, time_sweep
    from sparsegate.exporter.sweep.table import plain

    outside_releases(out)
    with progress_bars() as progress:
        progress("Loading the model and the data", 0)
        job = Job.open(checkpoint, config, data)
        if step != SweepStep.TIMING:
            found = run_sweep(job, out, settings, ray, progress)
        if step != SweepStep.TRIALS:
            found = time_sweep(job, out, progress, target)
    say(plain(found))
    say(f"\nThe table and the controls' intervals are in {out / 'sweep.md'}, and the plot is {out / 'sweep.png'}.")
