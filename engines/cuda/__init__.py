"""What the GPU back ends share. Importing this loads neither torch nor the driver."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from sparsegate.engines.cuda import driver
from sparsegate.engines.errors import HostLacks

AMPERE = (8, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may ask for

    @property
    def arch(self) -> int:
        """86 for sm_86."""
        return 10 * self.capability[0] + self.capability[1]


@cache
def _probe() -> Gpu | str:
    """The first visible GPU, or why there is none."""
    if not driver.has_card():
        return "this host has no NVIDIA GPU"
    try:
        return Gpu(
            driver.device_name(),
            (driver.attribute("COMPUTE_CAPABILITY_MAJOR"), driver.attribute("COMPUTE_CAPABILITY_MINOR")),
            driver.attribute("MULTIPROCESSOR_COUNT"),
            driver.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
    except HostLacks as error:
        return f"this host has no usable NVIDIA GPU ({error})"


def gpu() -> Gpu | None:
    """The GPU that engines run on: the first of CUDA_VISIBLE_DEVICES."""
    found = _probe()
    return found if isinstance(found, Gpu) else None


def lacks(*modules: str) -> str | None:
    """Why this host cannot run a GPU target that needs these modules, or None when it can."""
    found = _probe()
    if isinstance(found, str):
        return found
    if found.capability < AMPERE:
        return f"the {found.name} is sm_{found.arch}, and the GPU targets need Ampere (sm_80) or later"
    if missing := [module for module in modules if find_spec(module) is None]:
        return f"{' and '.join(missing)} must be installed: install sparsegate with its `gpu` extra"
    return None


def require(*modules: str) -> Gpu:
    """The GPU, or HostLacks."""
    found, reason = gpu(), lacks(*modules)
    if found is None or reason:
        raise HostLacks(reason)
    return found
