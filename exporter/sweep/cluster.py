"""Trials on a Ray cluster whose workers have sparsegate installed and none of the driver's files."""

from collections.abc import Generator, Sequence
from types import ModuleType

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from sparsegate.engines.errors import HostLacks
from sparsegate.exporter.sweep.study import Files, Study, SweepTrial, trial_code
from sparsegate.parity.errors import BadInput

RETRIES = 3  # of a trial whose worker or node died


def run_on_cluster(
    trials: Sequence[SweepTrial], study: Study, address: str, carry: Sequence[ModuleType]
) -> Generator[tuple[SweepTrial, Files], None, None]:
    """Each trial with its files, as it finishes. A trial that fails does not stop the others, and is raised last."""
    packed = _pack(study, carry)
    try:
        connection = ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise BadInput(f"there is no Ray cluster at '{address}' that this host can join: {error}") from error
    with connection:
        gpus = int(ray.cluster_resources().get("GPU", 0) >= 1)  # Ray hides the GPUs from a task that asks for none
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=RETRIES)(_run)
        sent, code = ray.put(packed), trial_code()
        running = {task.remote(trial, sent, code): trial for trial in trials}
        failure: Exception | None = None
        while running:
            (finished,), _ = ray.wait(list(running))
            trial = running.pop(finished)
            try:
                outcome = ray.get(finished)
            except RayTaskError as error:
                failure = error.cause if isinstance(error.cause, BadInput | HostLacks) else error
            except RayError as error:
                failure = HostLacks(f"the cluster lost {trial}. Run the sweep again to go on from here. {error}")
            else:
                yield trial, outcome
        if failure:
            raise failure


def _pack(study: Study, carry: Sequence[ModuleType]) -> bytes:
    """With the code of the user's classes inside, where a plain pickle would only name their modules."""
    for module in carry:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(study))
    finally:
        for module in carry:
            cloudpickle.unregister_pickle_by_value(module)


def _run(trial: SweepTrial, packed: bytes, code: str) -> Files:
    if trial_code() != code:
        raise HostLacks("a worker has another version of sparsegate than this host. Install the same one on every node")
    try:
        study = cloudpickle.loads(packed)
    except ModuleNotFoundError as error:
        raise HostLacks(f"the model needs {error.name}, which a worker lacks. Install it on every node") from error
    return trial.run(study)
