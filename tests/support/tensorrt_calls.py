"""`python tests/support/tensorrt_calls.py` checks our source's TensorRT names and calls against `tensorrt_bindings`.

Nothing of TensorRT's runs. A name that starts at `trt` or at an import from Polygraphy is looked up. Any other object
has no known type, so all that one function asks of it must fit one of the bindings' classes, or be names of other code.
"""

import ast
import builtins
import contextlib
import inspect
import re
import sys
import weakref
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

ROOT = Path(__file__).parents[2]
PACKAGES = ("bench", "engines", "exporter")
# Add here any other type that is not ours, if a module that uses TensorRT comes to use it.
OTHER_TYPES = (*vars(builtins).values(), Path, np.ndarray, re.Match, weakref.finalize, contextlib.ExitStack)


def signatures(function) -> list[inspect.Signature]:
    """pybind11 gives them only in the docstring, one for each overload."""
    if inspect.isclass(function) and signatures_in(function.__init__):
        return signatures_in(function.__init__)
    with contextlib.suppress(TypeError, ValueError):
        return signatures_in(function) or [inspect.signature(function)]
    return []


def signatures_in(function) -> list[inspect.Signature]:
    name, found = re.escape(getattr(function, "__name__", "?")), []
    for text in re.findall(rf"^(?:\d+\. )?{name}\((.*)\) -> ", function.__doc__ or "", re.MULTILINE):
        while (flat := re.sub(r"\[[^][]*\]|<[^<>]*>|\([^()]*\)", "", text)) != text:
            text = flat
        parts = [re.sub(r":[^=]*", "", part).partition("=") for part in text.split(", ")]
        words = [word.strip() + ("=0" if default else "") for word, default, _ in parts if word != "self"]
        found.append(inspect.signature(eval(f"lambda {', '.join(words)}: 0")))
    return found


def misuse(owner, use: ast.Attribute | ast.Name, call: ast.Call | None) -> str | None:
    if isinstance(use, ast.Attribute):
        if not hasattr(owner, use.attr):
            return "does not exist"
        owner = getattr(owner, use.attr)
        if isinstance(use.ctx, ast.Store) and isinstance(owner, property) and not owner.fset:
            return "cannot be set"
    if call is None:
        return None
    if not callable(owner):
        return "cannot be called"
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    named = {keyword.arg: 0 for keyword in call.keywords if keyword.arg}
    whole = len(plain) + len(named) == len(call.args) + len(call.keywords)
    for signature in (known := signatures(owner)):
        with contextlib.suppress(TypeError):
            (signature.bind if whole else signature.bind_partial)(*plain, **named)
            return None
    return f"takes {' or '.join(map(str, known))}" if known else None


def imports(tree: ast.AST) -> dict[str, str]:
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {alias.asname or alias.name: package + alias.name for alias in node.names}
    return found


def names_defined(trees) -> set[str]:
    names = {name for kind in OTHER_TYPES if inspect.isclass(kind) for name in dir(kind)}
    for kind in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            match node:
                case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                    names.add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    names.add(name)
    return names


def check(tree: ast.Module, bindings, other_names: set[str]) -> tuple[set[str], list[str]]:
    """The uses that were checked, and the faults."""
    imported = imports(tree)
    roots = {name: resolve_name(path) for name, path in imported.items() if path.split(".")[0] == "polygraphy"}
    roots |= {name: bindings for name, path in (imported | {"trt": "tensorrt"}).items() if path == "tensorrt"}
    roots |= {name: getattr(bindings, path[9:]) for name, path in imported.items() if path.startswith("tensorrt.")}
    classes = [kind for kind in vars(bindings).values() if inspect.isclass(kind)]
    classes += [root.Profile for root in roots.values() if hasattr(root, "Profile")]
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    scopes = {node: function for function in functions for node in ast.walk(function)}
    checked, faults, asked = set(), [], defaultdict(list)

    def look_up(node):
        if isinstance(node, ast.Attribute):
            return getattr(look_up(node.value), node.attr, None)
        return roots.get(node.id) if isinstance(node, ast.Name) else None

    for use in ast.walk(tree):
        if not isinstance(use, ast.Attribute | ast.Name):
            continue
        if (owner := look_up(use.value if isinstance(use, ast.Attribute) else use)) is not None:
            checked.add(ast.unparse(use))
            if fault := misuse(owner, use, calls.get(use)):
                faults.append(f"{use.lineno}: {ast.unparse(use)} {fault}")
        elif isinstance(use, ast.Attribute) and ast.unparse(use).split(".")[0] not in imported | roots:
            asked[scopes.get(use), ast.unparse(use.value)].append(use)
    for (_, value), uses in asked.items():
        names = {use.attr for use in uses}
        if any(not any(misuse(kind, use, calls.get(use)) for use in uses) for kind in classes):
            checked |= set(map(ast.unparse, uses))
        elif not names <= other_names:
            faults.append(f"{uses[0].lineno}: no class fits what is asked of {value}: {', '.join(sorted(names))}")
    return checked, faults


def uses_tensorrt(tree: ast.Module) -> bool:
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return "trt" in names or any(path.split(".")[0] in ("tensorrt", "polygraphy") for path in imports(tree).values())


def main() -> None:
    bindings = import_module("tensorrt_bindings")
    trees = {path: ast.parse(path.read_text()) for top in PACKAGES for path in (ROOT / top).rglob("*.py")}
    other_names, count, faults = names_defined(trees.values()), 0, []
    for path, tree in trees.items():
        if uses_tensorrt(tree):
            checked, found = check(tree, bindings, other_names)
            count += len(checked)
            faults += [f"{path.relative_to(ROOT)}:{fault}" for fault in found]
    print(
        *faults,
        f"TensorRT {bindings.__version__}: {count} expressions checked, {len(faults)} faults. Nothing ran.",
        sep="\n",
    )
    sys.exit(bool(faults) or not count)


if __name__ == "__main__":
    main()
