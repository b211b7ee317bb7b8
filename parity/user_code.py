"""Import a class or function that the config names as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from sparsegate.parity.errors import BadInput


class _File(NamedTuple):
    module: str
    neighbours: dict[str, tuple[Path, bytes]]  # by module: its path from the file's folder or the root, and its source


_files: list[_File] = []  # those that this process has imported


def load_callable(spec: str, root: Path) -> Callable[..., Any]:
    """A file is found relative to `root`, which is the root for imports too. It may also import its neighbours."""
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise BadInput(f"'{spec}' must have the form 'file.py:name' or 'package.module:name'")
    if where.endswith(".py") and not (root / where).is_file():
        raise BadInput(f"{root / where}: no such file (named by '{spec}')")
    if str(root := root.resolve()) not in sys.path:
        sys.path.append(str(root))
    try:
        is_file = where.endswith(".py")
        module = _import_file((root / where).resolve(), root) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise BadInput(f"importing {where} failed: {describe_failure(error, root)}") from error
    found: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise BadInput(f"{where} defines no class or function '{name}'. It defines: {', '.join(own) or 'none'}")
    return found


def describe_failure(error: BaseException, root: Path) -> str:
    """The error in one line, with the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if Path(f.filename).is_relative_to(root.resolve()) and "site-packages" not in f.filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno}: {own[-1].line})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _import_file(path: Path, root: Path) -> ModuleType:
    # Named by content, so that two files called models.py, or an edited one, never share a module.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    package = path.parent.relative_to(root).parts if path.is_relative_to(root) else ()
    if all(part.isidentifier() for part in package):
        name = ".".join([*package, name])  # for its relative imports
    folders = list(dict.fromkeys([path.parent, root]))
    for folder in folders:
        _forget_outdated(folder)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
        known = set(sys.modules)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        _files.extend(_File(name, _neighbours(set(sys.modules) - known - {name}, folder)) for folder in folders)
    return sys.modules[name]


def _neighbours(names: set[str], folder: Path) -> dict[str, tuple[Path, bytes]]:
    files = {name: Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "") for name in names}
    return {
        name: (file.relative_to(folder), file.read_bytes())
        for name, file in files.items()
        if file.is_relative_to(folder) and file.is_file() and "site-packages" not in file.relative_to(folder).parts
    }


def _forget_outdated(folder: Path) -> None:
    """In a process that builds twice, the code that runs must be the code on disk, which the release records."""
    sources = [source for file in _files for source in file.neighbours.values()]
    if any((folder / path).is_file() and (folder / path).read_bytes() != source for path, source in sources):
        for file in _files:
            for name in (file.module, *file.neighbours):
                sys.modules.pop(name, None)
        _files.clear()
