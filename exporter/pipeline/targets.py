"""Choose the targets that this host can run, and build them."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparsegate.engines.cuda import gpu
from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.host import diagnosis
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.targets import MODULES, backend, build, load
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
    if not among:  # with `among`, the engines are built already or are only trials
        diagnosis.require(names if asked else diagnosis.default_targets())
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


def build_engines(spec: EngineSpec, folder: Path, targets: Targets, progress: Progress) -> None:
    """One folder for each target. Those that cannot serve the model move to `targets.skipped`."""
    for target in list(targets.names):
        progress(f"Building the {target} engine", 0)
        (folder / target).mkdir()
        try:
            build(target, spec, folder / target)
        except Unsupported as error:
            diagnosis.require([target])  # a library that runs out of memory may say that it cannot serve the model
            if target in targets.required:
                raise Unsupported(f"the '{target}' target cannot serve this model: {error}") from error
            shutil.rmtree(folder / target)
            targets.skip(target, str(error))
    if not targets.names:
        raise Unsupported("no target can serve this model. " + _list(targets.skipped))


@contextmanager
def trial_engine(spec: EngineSpec, target: str) -> Iterator[Engine]:
    """An engine that is never released."""
    spec = replace(spec, this_host_only=True)
    with tempfile.TemporaryDirectory() as folder:
        build(target, spec, Path(folder))
        with load(target, spec, Path(folder)) as engine:
            yield engine


def tensorrt_check(spec: EngineSpec) -> tuple[bool, str]:
    """On a host that cannot run a plan: whether a GPU host may build one, and what TensorRT's builder says."""
    from sparsegate.engines.gpu.tensorrt import build_check

    try:
        first, *_ = [build_check(tier.model, spec.options) for tier in spec.without_fast_tier().tiers]
        return True, first
    except Unsupported as error:
        return False, f"TensorRT's builder REJECTED this graph, so a GPU host will not build it either: {error}"
    except HostLacks as error:
        return True, f"TensorRT's build check did not run: {error}"


def _list(reasons: dict[str, str]) -> str:
    return "; ".join(f"{target}: {reason}" for target, reason in reasons.items())
