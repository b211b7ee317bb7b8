"""Read a `torch.export.save` archive as data.

`torch.export.load` is not safe on a stranger's file: it unpickles weights, constants and sample inputs, and evaluates
shape expressions and guards as Python. This reads only the graph's JSON and the tensors' raw bytes.
"""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsegate.exporter.errors import TooLarge
from sparsegate.exporter.models.budget import MemoryBudget
from sparsegate.exporter.models.pickles import from_bytes
from sparsegate.parity.errors import BadInput

SCHEMA_MAJOR = 8
DTYPES = {  # the schema's ScalarType
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
RESAVE = "Save it again with a current torch, or save the state dict and name its class in [model] class."


@dataclass(frozen=True)
class Archive:
    path: Path
    graph: dict[str, Any]
    signature: dict[str, Any]
    weights: dict[str, Tensor]
    constants: dict[str, Tensor]


def is_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as file:
            return any(name.endswith(("/archive_format", "exported_program.json")) for name in file.namelist())
    except Exception:  # zipfile raises many kinds on a damaged file
        return False


def read_archive(path: Path) -> Archive:
    try:
        with zipfile.ZipFile(path) as file:
            root, budget = file.namelist()[0].partition("/")[0], MemoryBudget(path)
            read = cache(lambda name: bytearray(budget.unzip(file, f"{root}/{name}")))
            program = json.loads(read("models/model.json"))
            if (major := program["schema_version"]["major"]) != SCHEMA_MAJOR:
                raise ValueError(f"its schema is version {major}, and version {SCHEMA_MAJOR} is supported")
            module = program["graph_module"]
            weights, constants = (_tensors(read, kind, budget) for kind in ("weights", "constants"))
            return Archive(path, module["graph"], module["signature"], weights, constants)
    except TooLarge:
        raise
    except Exception as error:
        raise BadInput(f"{path} cannot be read as a torch.export archive: {error}. {RESAVE}") from error


def _tensors(read: Callable[[str], bytearray], kind: str, budget: MemoryBudget) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise ValueError(f"'{name}' is a pickled object, and loading it could run code")
        meta = entry["tensor_meta"]
        shape, strides = ([size["as_int"] for size in meta[part]] for part in ("sizes", "strides"))
        data = read(f"data/{kind}/{entry['path_name']}")
        tensor = from_bytes(data, DTYPES[meta["dtype"]], shape, strides, meta["storage_offset"]["as_int"], budget)
        tensors[name] = tensor.float() if tensor.is_floating_point() else tensor
    return tensors
