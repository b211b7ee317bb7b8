"""Run the trials that the store lacks, in this process or on a Ray cluster."""

from collections.abc import Generator, Sequence
from contextlib import closing
from types import ModuleType
from typing import TypeVar

from sparsegate.engines.errors import HostLacks
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.sweep.store import Outcome, Store, Trial

Shared = TypeVar("Shared")


def run_trials(
    trials: Sequence[Trial[Shared]],
    shared: Shared,
    store: Store,
    address: str | None = None,
    carry: Sequence[ModuleType] = (),
    progress: Progress = silent,
) -> dict[Trial[Shared], str]:
    """Each trial's record. An outcome is stored as it arrives, so an interruption loses only the running trials.

    `carry` names the modules that `shared` refers to and that a cluster's workers cannot import.
    """
    records = {trial: kept.record for trial in trials if (kept := store.get(repr(trial)))}
    missing = [trial for trial in trials if trial not in records]
    if not missing:
        return records
    stage = f"Running {len(missing)} of {len(trials)} trials"
    progress(stage, len(records) / len(trials))
    outcomes: Generator[tuple[Trial[Shared], Outcome], None, None]
    if address is None:
        outcomes = ((trial, trial.run(shared)) for trial in missing)
    else:
        try:
            from sparsegate.exporter.sweep.cluster import run_on_cluster
        except ModuleNotFoundError as error:
            raise HostLacks(f"{error.name} is not installed. Install sparsegate with its 'ray' extra") from error

        outcomes = run_on_cluster(missing, shared, address, carry)
    with closing(outcomes):
        for trial, outcome in outcomes:
            store.put(repr(trial), outcome)
            records[trial] = outcome.record
            progress(stage, len(records) / len(trials))
    return records
