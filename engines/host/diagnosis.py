"""Run the checks that a set of targets depends on."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from sparsegate.engines import cuda
from sparsegate.engines.cuda import driver
from sparsegate.engines.errors import HostLacks
from sparsegate.engines.host import checks
from sparsegate.engines.targets import MODULES

ALL = frozenset(MODULES)
NEED_A_GPU = ALL - {"cpu", "onnxruntime"}


def _ampere_or_later() -> bool:
    return cuda.lacks() is None


@dataclass(frozen=True)
class HostCheck:
    name: str
    run: Callable[[], str]
    targets: Collection[str]
    applies: Callable[[], object] = _ampere_or_later  # where it does not, an earlier check says why


CHECKS = (
    HostCheck("Toolchain", checks.toolchain, ALL, lambda: True),
    HostCheck("Driver", checks.cuda_driver, NEED_A_GPU, lambda: True),
    HostCheck("Card", checks.card, NEED_A_GPU, cuda.gpu),
    HostCheck("GPU memory", checks.gpu_memory, ALL - {"cpu"}, cuda.gpu),
    HostCheck("Compute mode", checks.compute_mode, {"tensorrt"}),
    HostCheck("TensorRT", checks.tensorrt_build, {"tensorrt"}),
    HostCheck("torch", checks.torch_build, {"semi-structured", "torch-sparse"}),
    HostCheck("Triton", checks.triton_build, {"resident", "semi-structured"}),
    HostCheck("C compiler", checks.c_compiler, {"semi-structured"}),
    HostCheck("ONNX Runtime", checks.onnx_runtime_build, {"onnxruntime"}, lambda: True),
)


@dataclass(frozen=True)
class CheckResult:
    name: str
    text: str
    blocks: tuple[str, ...] = ()  # the targets that cannot be built until this is mended

    @classmethod
    def of(cls, name: str, run: Callable[[], str], targets: Collection[str]) -> "CheckResult":
        try:
            return cls(name, run())
        except HostLacks as error:
            return cls(name, str(error), tuple(targets))


def default_targets() -> list[str]:
    """What this host is expected to build. A card whose driver is broken still counts."""
    return [target for target in MODULES if target not in NEED_A_GPU or driver.has_card()]


def diagnose(targets: Collection[str]) -> Iterator[CheckResult]:
    for check in CHECKS:
        concerned = [target for target in targets if target in check.targets]
        if concerned and check.applies():
            yield CheckResult.of(check.name, check.run, concerned)


def require(targets: Collection[str]) -> None:
    """Raise HostLacks, naming every fault that would stop one of these targets."""
    if faults := [finding for finding in diagnose(targets) if finding.blocks]:
        blocked = [target for target in targets if any(target in fault.blocks for fault in faults)]
        lines = [f"this host cannot build {', '.join(blocked)}:", *(f"  {each.name}: {each.text}." for each in faults)]
        if others := [f"--target {target}" for target in targets if target not in blocked]:
            lines.append(f"To build only the rest, use {' '.join(others)}")
        raise HostLacks("\n".join(lines))
