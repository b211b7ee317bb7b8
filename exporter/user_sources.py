"""The user's feature and rule code, which a release records because a serving program has its own copy."""

import ast
import hashlib
import importlib.util
import json
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import SourceFile, sha256
from sparsegate.exporter.code_slice import EVERYTHING, Import, canonical, imports_in, slice_of
from sparsegate.exporter.config import Config
from sparsegate.parity.errors import BadInput
from sparsegate.parity.user_code import load_callable

Sources = dict[str, dict[str, SourceFile]]
SECTIONS = {"features": "data", "rule": "decision"}  # the section whose `function` names each kind of code


def sources(config: Config, root: Path) -> Sources:
    """Each function's file, and the user's own modules that it needs, by relative path.

    A hash covers only the code that the function depends on: not comments, nor a model's class in the same file.
    """
    return {kind: _files(spec, root) for kind, spec in _functions(config).items() if spec}


def digests(sources: Sources) -> dict[str, str]:
    """One hash for each kind of code."""
    return {kind: _hash({name: file.sha256 for name, file in files.items()}) for kind, files in sources.items()}


def check_unchanged(release: Release, config: Config, root: Path) -> None:
    """Refuse to judge a release with other feature or rule code than it was gated with."""
    advice = "Use the code that it was built with, or build again with --replace"
    for kind, spec in _functions(config).items():
        built = release.manifest.config[SECTIONS[kind]].get("function")
        if Path(built or "").name != Path(spec or "").name:
            raise BadInput(
                f"[{SECTIONS[kind]}] function is {spec or 'not set'}, and {release.folder} was built with "
                f"{built or 'none'}. {advice}"
            )
        if spec and (recorded := release.manifest.code.get(kind)):
            then, now = (
                {name: file.sha256 for name, file in files.items()} for files in (recorded, _files(spec, root))
            )
            if changed := sorted({name for name, _ in then.items() ^ now.items()}):
                raise BadInput(
                    f"{', '.join(changed)}: the code of [{SECTIONS[kind]}] function {spec} has changed since "
                    f"{release.folder} was built. Its manifest holds the source under 'code'. {advice}"
                )


def _functions(config: Config) -> dict[str, str | None]:
    return {"features": config.data.function, "rule": config.decision.function}


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _files(spec: str, root: Path) -> dict[str, SourceFile]:
    load_callable(spec, root)  # for its errors
    where, _, function = spec.rpartition(":")
    if where.endswith(".py"):
        entry = (root / where).resolve()
        modules = _Modules([entry.parent, root.resolve()], "")
        modules.need(entry, function)
    else:
        modules = _Modules([], where.partition(".")[0])
        entry = modules.need_module(where, function) or Path(where)
    # The root comes first, so that a file keeps the path that the config knows it by.
    bases = [root.resolve(), entry.parent] if where.endswith(".py") else []
    return {
        _relative(path, [*bases, *modules.bases]): _source_file(path, names, function if path == entry else "")
        for path, names in sorted(modules.needed.items())
    }


def _relative(path: Path, bases: Sequence[Path]) -> str:
    return next((path.relative_to(base).as_posix() for base in bases if path.is_relative_to(base)), path.name)


def _source_file(path: Path, names: set[str], function: str) -> SourceFile:
    if path.suffix != ".py":  # a compiled extension
        return SourceFile(sha256=_hash([function, sha256(path)]), source="")
    source = _text(path)
    return SourceFile(sha256=_hash([function, canonical(slice_of(source, names))]), source=source)


def _text(path: Path) -> str:
    return importlib.util.decode_source(path.read_bytes())


class _Modules:
    """Follows imports through the user's own files, without running them."""

    def __init__(self, folders: list[Path], package: str) -> None:
        self.folders, self.package = folders, package  # the package is the user's wherever it is installed
        self.needed: dict[Path, set[str]] = defaultdict(set)
        self.bases: list[Path] = []  # the folders that hold the top-level modules found

    def need(self, path: Path, name: str) -> None:
        if name in self.needed[path]:
            return
        self.needed[path].add(name)
        if path.suffix != ".py":
            return
        try:
            statements = slice_of(_text(path), self.needed[path])
        except (SyntaxError, ValueError) as error:
            raise BadInput(f"{path} is not Python: {error}") from error
        for statement in imports_in(statements):
            self._follow(statement, path)

    def need_module(self, dotted: str, name: str, folder: Path | None = None) -> Path | None:
        """The module's file, if it is the user's. The packages around it run on import too."""
        found = list(self._find(dotted.split("."), folder))
        whole = len(found) == dotted.count(".") + 1
        for spec in found:
            if spec.has_location and spec.origin:
                self.need(Path(spec.origin).resolve(), name if whole and spec is found[-1] else "")
        return Path(found[-1].origin).resolve() if whole and found[-1].origin else None

    def _follow(self, statement: Import, path: Path) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                self.need_module(alias.name, EVERYTHING)
                if not alias.asname:  # `import a.b` binds all of `a`
                    self.need_module(alias.name.partition(".")[0], EVERYTHING)
                continue
            folder = path.parents[statement.level - 1] if statement.level else None
            self.need_module(statement.module or "__init__", alias.name, folder)
            self.need_module(".".join(filter(None, [statement.module, alias.name])), EVERYTHING, folder)

    def _find(self, parts: list[str], folder: Path | None) -> Iterator[ModuleSpec]:
        spec = PathFinder.find_spec(parts[0], [str(folder)]) if folder else self._top_level(parts[0])
        for part in [*parts[1:], None]:
            if spec is None:
                return
            yield spec
            inside = list(spec.submodule_search_locations or [])
            spec = PathFinder.find_spec(part, inside) if part and inside else None

    def _top_level(self, name: str) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, list(map(str, self.folders)))
        if not (spec and spec.has_location) and name != "__main__":
            # A folder with no __init__.py gives way to a real module of its name, wherever that is.
            elsewhere = importlib.util.find_spec(name)
            spec = elsewhere if spec is None or (elsewhere and elsewhere.origin) else spec
        if spec is None or not (spec.has_location or spec.submodule_search_locations):
            return None
        place = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).resolve()
        installed = {"site-packages", "dist-packages"} & set(place.parts)
        if name != self.package and (
            installed or name == "sparsegate" or place.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        ):
            return None
        self.bases.append(place.parent)
        return spec
