"""Run the trials that the cache lacks, in this process or on a Ray cluster."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from types import ModuleType

from sparsegate.engines.errors import HostLacks
from sparsegate.exporter.pipeline.cache import StageCache, digest
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.sweep.study import Files, Study, SweepTrial


def run_trials(
    trials: Sequence[SweepTrial],
    study: Study,
    cache: StageCache,
    fingerprint: str,
    address: str | None = None,
    carry: Sequence[ModuleType] = (),
    progress: Progress = silent,
) -> dict[SweepTrial, Path]:
    """Each trial's folder. Its files are stored as they arrive, so an interruption loses only the running trials.

    `carry` names the modules that `study` refers to and that a cluster's workers cannot import.
    """
    keys = {trial: digest(fingerprint, repr(trial)) for trial in trials}
    folders = {trial: cache.root / key for trial, key in keys.items() if cache.has(key)}
    missing = [trial for trial in trials if trial not in folders]
    if not missing:
        return folders
    stage = f"Running {len(missing)} of {len(trials)} trials"
    progress(stage, len(folders) / len(trials))
    outcomes: Generator[tuple[SweepTrial, Files], None, None]
    if address is None:
        outcomes = ((trial, trial.run(study)) for trial in missing)
    else:
        try:
            from sparsegate.exporter.sweep.cluster import run_on_cluster
        except ModuleNotFoundError as error:
            raise HostLacks(f"{error.name} is not installed. Install sparsegate with its 'ray' extra") from error

        outcomes = run_on_cluster(missing, study, address, carry)
    with closing(outcomes):
        for trial, files in outcomes:
            folders[trial] = cache.get(keys[trial], partial(_write, files))
            progress(stage, len(folders) / len(trials))
    return folders


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
