"""The user's own code behind a model, which a cluster's workers cannot import."""

import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from torch import nn


def user_modules(model: nn.Module) -> list[ModuleType]:
    """The modules that are not installed, and that define the model's layers or are imported by one that does."""
    found: dict[str, ModuleType] = {}
    waiting = [kind.__module__ for layer in model.modules() for kind in type(layer).__mro__]
    while waiting:
        module = sys.modules.get(waiting.pop())
        if module is None or module.__name__ in found or not _is_users(module):
            continue
        found[module.__name__] = module
        for value in vars(module).values():
            name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            waiting += [name] if isinstance(name, str) else []
    return [found[name] for name in sorted(found)]


def _is_users(module: ModuleType) -> bool:
    file = Path(getattr(module, "__file__", None) or "")
    installed = {"site-packages", "dist-packages"} & set(file.parts) or file.is_relative_to(
        sysconfig.get_path("stdlib")
    )
    return file.is_file() and not installed and module.__name__.partition(".")[0] != "sparsegate"
