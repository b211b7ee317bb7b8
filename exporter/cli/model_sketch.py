"""What a checkpoint and the source files beside it show, without running either."""

import ast
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from sparsegate.exporter.models.archive import is_archive, read_archive
from sparsegate.exporter.models.checkpoint import read_arguments, read_weight_sets, read_weights
from sparsegate.parity.errors import BadInput

LARGEST_SOURCE = 1 << 20


@dataclass(frozen=True)
class ModelSketch:
    summary: str
    needs_class: bool
    choices: list[str]  # of [model] key, where the file holds several sets of weights
    input_shape: list[int] | None  # where the file records it
    row_width: int | None  # the first layer's inputs, where the weights are a plain chain of linear layers
    outputs: int | None
    arguments: dict[str, dict[str, Any]]  # the settings that the file records, by their key


def sketch_model(checkpoint: Path) -> ModelSketch:
    sets, choices = read_weight_sets(checkpoint), []
    try:
        weights = read_weights(checkpoint)
    except BadInput:
        weights, choices = max(sets.values(), key=len), list(sets)
    matrices = {name: list(tensor.shape) for name, tensor in weights.items() if tensor.ndim > 1}
    summary = f"{sum(tensor.numel() for tensor in weights.values()):,} numbers in {len(weights)} tensors."
    shapes, names = list(matrices.values()), list(matrices)
    if shapes:
        summary += f" The first weight is {names[0]} {shapes[0]}, and the last {names[-1]} {shapes[-1]}."
    linear = [name.endswith("weight") and len(shape) == 2 for name, shape in matrices.items()]
    chain = bool(shapes) and all(linear) and all(before[0] == after[1] for before, after in pairwise(shapes))
    archive = is_archive(checkpoint)
    return ModelSketch(
        summary=summary,
        needs_class=not archive,
        choices=choices,
        input_shape=_archived_shape(checkpoint) if archive else None,
        row_width=shapes[0][1] if chain else None,
        outputs=shapes[-1][0] if shapes and linear[-1] else None,
        arguments=read_arguments(checkpoint),
    )


def classes_in(folder: Path) -> list[tuple[Path, str, str]]:
    """The file, name and arguments of each class with a `forward`. The source is parsed, never imported."""
    found = []
    for file in sorted([*folder.glob("*.py"), *folder.glob("model*/*.py")]):
        try:
            body = ast.parse(file.read_bytes()).body if file.stat().st_size < LARGEST_SOURCE else []
        except (OSError, SyntaxError, ValueError):
            continue
        for node in (node for node in body if isinstance(node, ast.ClassDef)):
            methods = {method.name: method for method in node.body if isinstance(method, ast.FunctionDef)}
            if "forward" in methods:
                arguments = ast.unparse(methods["__init__"].args) if "__init__" in methods else ""
                found.append((file, node.name, arguments.removeprefix("self").lstrip(", ")))
    return found


def _archived_shape(checkpoint: Path) -> list[int] | None:
    archive = read_archive(checkpoint)
    given = [spec["user_input"]["arg"] for spec in archive.signature["input_specs"] if "user_input" in spec]
    if len(given) != 1 or "as_tensor" not in given[0]:
        return None
    sizes = archive.graph["tensor_values"][given[0]["as_tensor"]["name"]]["sizes"][1:]
    return [size["as_int"] for size in sizes] if all("as_int" in size for size in sizes) else None
