"""Choose the targets that this host can run, and build them."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sparsegate.engines.cuda import gpu
from sparsegate.engines.engine import Engine, Options
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.targets import MODULES, backend
from sparsegate.exporter.progress import Progress


@dataclass
class Targets:
    names: list[str]
    required: set[str]  # those that the user named: skipping one is an error
    skipped: dict[str, str] = field(default_factory=dict)

    def skip(self, target: str, reason: str) -> None:
        self.names.remove(target)
        self.skipped[target] = reason


def choose_targets(asked: Sequence[str], preferred: str | None = None, among: Sequence[str] = ()) -> Targets:
    """Those asked for, or else all of `among` (by default, of all targets) that this host can run."""
    names = list(dict.fromkeys(asked or among or MODULES))
    targets = Targets(names, {*asked, *filter(None, [preferred])})
    for target in list(names):
        if not (reason := backend(target).unavailable()):
            continue
        if target in asked:
            raise HostLacks(f"this host cannot run the '{target}' target: {reason}")
        if target == "tensorrt" and gpu():
            raise HostLacks(f"this host has a GPU, but no TensorRT: {reason}. Or name the other targets with --target")
        targets.skip(target, reason)
    if not names:
        raise HostLacks("this host can run none of the targets. " + _list(targets.skipped))
    return targets


def build_engines(model: Path, folder: Path, targets: Targets, options: Options, progress: Progress) -> None:
    """One folder for each target. Those that cannot serve the model move to `targets.skipped`."""
    for target in list(targets.names):
        progress(f"Building the {target} engine", 0)
        (folder / target).mkdir()
        try:
            backend(target).build(model, folder / target, options)
        except Unsupported as error:
            if target in targets.required:
                raise Unsupported(f"the '{target}' target cannot serve this model: {error}") from error
            shutil.rmtree(folder / target)
            targets.skip(target, str(error))
    if not targets.names:
        raise Unsupported("no target can serve this model. " + _list(targets.skipped))


@contextmanager
def trial_engine(model: Path, target: str, options: Options) -> Iterator[Engine]:
    """An engine that is never released."""
    with tempfile.TemporaryDirectory() as folder:
        backend(target).build(model, Path(folder), options)
        with backend(target).load(model, Path(folder), options) as engine:
            yield engine


def tensorrt_check(model: Path, options: Options) -> str:
    """What TensorRT's builder says of the graph, on a host that cannot run the plan."""
    from sparsegate.engines.gpu.tensorrt import build_check

    try:
        return build_check(model, options)
    except Unsupported as error:
        return f"TensorRT's builder REJECTED this graph, so a GPU host will not build it either: {error}"
    except HostLacks as error:
        return f"TensorRT's build check did not run: {error}"


def _list(reasons: dict[str, str]) -> str:
    return "; ".join(f"{target}: {reason}" for target, reason in reasons.items())
