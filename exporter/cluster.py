"""A Ray cluster whose workers have sparsegate installed and none of this host's files."""

import hashlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from sparsegate import engines, exporter, parity
from sparsegate.engines.errors import HostLacks
from sparsegate.parity.errors import BadInput

Item = TypeVar("Item")
Result = TypeVar("Result")

RETRIES = 3  # of a task whose worker or node died


class Cluster:
    """`carry` names the user's modules that the work refers to, and that the workers cannot import."""

    def __init__(self, ray: Any, carry: Sequence[ModuleType]) -> None:
        self._ray, self._carry = ray, carry

    def starter(self, work: Callable[[Item], Any], gpu: bool = False) -> Callable[[Item], Any]:
        """Sends `work` once. Each call of the result starts it on one item, and gives a task."""
        ray = self._ray
        gpus = int(gpu and ray.cluster_resources().get("GPU", 0) >= 1)  # Ray hides them from a task that asks for none
        task, sent = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=RETRIES)(_run), ray.put(self._pack(work))
        return lambda item: task.remote(sent, item, _code())

    def first_finished(self, tasks: Iterable[Any]) -> Any:
        return self._ray.wait(list(tasks))[0][0]

    def result(self, task: Any) -> Any:
        """Raises what the work raised."""
        try:
            return self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self._ray.exceptions.RayError as error:
            raise HostLacks(f"the cluster lost a task {RETRIES + 1} times. Run the command again. {error}") from error

    def map(self, work: Callable[[Item], Result], items: Iterable[Item], gpu: bool = False) -> Iterator[Result]:
        """In order. Only as many items are held at once as keep every worker busy."""
        start, running = self.starter(work, gpu), deque[Any]()
        for item in items:
            running.append(start(item))
            while len(running) > self._ray.cluster_resources().get("CPU", 1):
                yield self.result(running.popleft())
        while running:
            yield self.result(running.popleft())

    def _pack(self, work: object) -> bytes:
        """With the code of the user's classes inside, where a plain pickle would only name their modules."""
        cloudpickle = self._ray.cloudpickle
        for module in self._carry:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(work))
        finally:
            for module in self._carry:
                cloudpickle.unregister_pickle_by_value(module)


@contextmanager
def connected(address: str, carry: Sequence[ModuleType] = ()) -> Iterator[Cluster]:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise HostLacks(f"{error.name} is not installed. Install sparsegate with its 'ray' extra") from error
    try:
        connection = ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise BadInput(f"there is no Ray cluster at '{address}' that this host can join: {error}") from error
    # Ray prints that a worker died, which must not end up in a command's JSON.
    with connection, redirect_stdout(sys.stderr):
        yield Cluster(ray, carry)


@cache
def _code() -> str:
    folders = (Path(package.__path__[0]) for package in (engines, exporter, parity))
    files = (file for folder in folders for file in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _run(packed: bytes, item: object, code: str) -> Any:
    if _code() != code:
        raise HostLacks("a worker has another version of sparsegate than this host. Install the same one on every node")
    return _unpacked(packed)(item)


@lru_cache(1)
def _unpacked(packed: bytes) -> Any:
    from ray import cloudpickle

    try:
        return cloudpickle.loads(packed)
    except ModuleNotFoundError as error:
        raise HostLacks(f"the model needs {error.name}, which a worker lacks. Install it on every node") from error
