"""A lowered graph on disk, so that serving needs no ONNX library."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.errors import BadRelease

STRUCTURE, ARRAYS = "graph.json", "graph.npz"
FORMAT_VERSION = 2
_CLASSES = {name: kind for name, kind in vars(g).items() if isinstance(kind, type) and dataclasses.is_dataclass(kind)}


def write_graph(graph: g.Graph, fine_rows: int | None, folder: Path) -> None:
    arrays: dict[str, Any] = {}
    numbers = {step: number for number, step in enumerate(graph.operations)}

    def fields(record: Any) -> dict[str, Any]:
        values = {field.name: encode(getattr(record, field.name)) for field in dataclasses.fields(record)}
        return {"class": type(record).__name__, **values}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return {"array": name}
        if isinstance(value, tuple):
            return [numbers[source] for source in value]
        return fields(value) if dataclasses.is_dataclass(value) else value

    structure = {
        "format_version": FORMAT_VERSION,
        "input_shape": graph.input_shape,
        "features_first": graph.features_first,
        "fine_rows": fine_rows,
        "operations": [fields(step) for step in graph.operations],
    }
    (folder / STRUCTURE).write_text(json.dumps(structure, indent=1))
    np.savez(folder / ARRAYS, **arrays)


def read_graph(folder: Path) -> tuple[g.Graph, int | None]:
    """With its `fine_rows`. Format 1 has none, so it is served in float, as it was gated."""
    structure = json.loads((folder / STRUCTURE).read_text())
    if (version := structure["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise BadRelease(
            f"{folder / STRUCTURE} has format {version}, and this sparsegate reads up to {FORMAT_VERSION}: upgrade it"
        )
    operations: list[g.Operation] = []

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(operations[number] for number in value)
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return arrays[value["array"]]
        return _CLASSES[value["class"]](**{name: decode(item) for name, item in value.items() if name != "class"})

    with np.load(folder / ARRAYS) as arrays:
        for step in structure["operations"]:
            operations.append(decode(step))
    graph = g.Graph(tuple(structure["input_shape"]), operations[-1].width, operations, structure["features_first"])
    return graph, structure.get("fine_rows")
