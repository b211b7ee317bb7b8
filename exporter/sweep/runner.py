"""Run the trials that the cache lacks, in this process or on a Ray cluster."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from types import ModuleType

from sparsegate.exporter.cluster import connected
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
        outcomes = _on_cluster(missing, study, address, carry)
    with closing(outcomes):
        for trial, files in outcomes:
            folders[trial] = cache.get(keys[trial], partial(_write, files))
            progress(stage, len(folders) / len(trials))
    return folders


def _on_cluster(
    trials: Sequence[SweepTrial], study: Study, address: str, carry: Sequence[ModuleType]
) -> Generator[tuple[SweepTrial, Files], None, None]:
    """Each trial with its files, as it finishes. A trial that fails does not stop the others, and is raised last."""
    with connected(address, carry) as cluster:
        start = cluster.starter(partial(_run, study), gpu=True)
        running, failure = {start(trial): trial for trial in trials}, None
        while running:
            trial = running.pop(finished := cluster.first_finished(running))
            try:
                files = cluster.result(finished)
            except Exception as error:
                failure = error
            else:
                yield trial, files
        if failure:
            raise failure


def _run(study: Study, trial: SweepTrial) -> Files:
    return trial.run(study)


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
