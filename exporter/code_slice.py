"""The top-level statements of a Python file on which some of its names depend. Nothing is run."""

import ast
import copy
from collections.abc import Iterator, Set

EVERYTHING = "*"
REFLECTION = {"globals", "vars", "eval", "exec"}  # code that uses these may reach any name in its file
INERT_DECORATORS = {"torch", "dataclass", "dataclasses"}  # usual on a model, and they register it nowhere

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom


def slice_of(source: str, names: Set[str]) -> list[ast.stmt]:
    """In the file's order. Only what plainly defines other names is left out: the rest may have side effects."""
    statements = [single for statement in ast.parse(source).body for single in _runs_on_import(statement)]
    mentioned = set[str]().union(*map(_mentions, statements))
    defined = {statement.name for statement in statements if isinstance(statement, Definition)}
    needed = set(names)
    while True:
        kept = [s for s in statements if EVERYTHING in needed or _matters(s, needed, mentioned, defined)]
        reached = needed.union(*map(_mentions, kept), [EVERYTHING] if any(map(_reflects, kept)) else [])
        if reached == needed:
            return kept
        needed = reached


def imports_in(statements: list[ast.stmt]) -> Iterator[Import]:
    """Those inside functions too."""
    return (node for statement in statements for node in ast.walk(statement) if isinstance(node, Import))


def canonical(node: object) -> object:
    """Code as nested lists, without its comments, docstrings and layout. Unlike `ast.dump`, alike in each Python."""
    if isinstance(node, list):
        return [canonical(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        return [type(node).__name__, *([name, canonical(value)] for name, value in ast.iter_fields(node) if value)]
    return node


def _runs_on_import(statement: ast.stmt) -> list[ast.stmt]:
    """An import is split into one for each name."""
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        return statement.orelse
    if not isinstance(statement, Import):
        return [statement]
    singles = [copy.copy(statement) for _ in statement.names]
    for single, alias in zip(singles, statement.names, strict=True):
        single.names = [alias]
    return list(singles)


def _matters(statement: ast.stmt, needed: Set[str], mentioned: Set[str], defined: Set[str]) -> bool:
    if isinstance(statement, Import):
        name = statement.names[0].asname or statement.names[0].name.partition(".")[0]
        return name in needed or name not in mentioned  # one that nothing mentions is there for its side effects
    if isinstance(statement, Definition):
        # A decorator or a base class may enter it in a registry.
        decorators = set[str]().union(*map(_mentions, statement.decorator_list))
        bases = set[str]().union(*map(_mentions, getattr(statement, "bases", [])))
        registered = decorators - INERT_DECORATORS or bases & defined & needed
        return statement.name in needed or bool(registered)
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        plain = all(isinstance(target, ast.Name) for target in targets)
        return not plain or any(_mentions(target) & needed for target in targets)
    return not _is_docstring(statement)


def _mentions(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _reflects(statement: ast.stmt) -> bool:
    return bool(_mentions(statement) & REFLECTION) or "sys.modules" in ast.unparse(statement)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
