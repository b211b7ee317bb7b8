"""Find a model's weights in any kind of checkpoint."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

import safetensors.torch
import torch
from torch import Tensor

from sparsegate.exporter.errors import TooLarge
from sparsegate.exporter.models.archive import is_archive, read_archive
from sparsegate.exporter.models.arguments import recorded_arguments
from sparsegate.exporter.models.budget import MemoryBudget
from sparsegate.exporter.models.pickles import Pickled, is_tensor, read_pickle, to_tensor
from sparsegate.parity.errors import BadInput

STEP_COUNTER = "num_batches_tracked"  # BatchNorm's, which no output depends on and old checkpoints lack
COUNTERS = (STEP_COUNTER, "n_averaged")  # and that of an AveragedModel

Weights = dict[str, Tensor]
TOP_LEVEL = "."
WRAPPERS = ("module.", "_orig_mod.")  # DataParallel and torch.compile
MAX_DEPTH = 6
# How each kind of file starts. The header of safetensors follows its length.
ZIP, PICKLES, SAFETENSORS = b"PK\x03\x04", [bytes([0x80, protocol]) for protocol in range(2, 6)], b'{"'


def read_weights(path: Path, key: str | None = None) -> Weights:
    """The checkpoint's state dict, on the CPU and in float32. `key` chooses among several."""
    sets = read_weight_sets(path, key)
    likely = {name: weights for name, weights in sets.items() if any("weight" in entry for entry in weights)}
    return only_set(path, likely or sets)


def read_weight_sets(path: Path, key: str | None = None) -> dict[str, Weights]:
    """Every mapping of names to tensors in the file, by where it is stored. Only `key`, if that is given."""
    if not path.is_file():
        raise BadInput(f"{path}: no such file. Name the checkpoint file itself.")
    budget = MemoryBudget(path)
    found = dict(pair for name, saved in _decode(path, budget).items() for pair in _search(saved, name, set()))
    if not found:
        raise BadInput(f"{path} holds no named tensors. Save the model with torch.save(model.state_dict(), path).")
    if key is not None and key not in found:
        raise BadInput(f"{path} has no weights under [model] key = '{key}'. It has: {', '.join(map(repr, found))}")
    return {where: _tensors(path, entries, budget) for where, entries in found.items() if key in (None, where)}


def read_arguments(path: Path) -> dict[str, dict[str, Any]]:
    """The settings that the file records beside the weights, by where they are stored."""
    found = (recorded_arguments(saved) for saved in _decode(path, MemoryBudget(path)).values())
    return {key: table for tables in found for key, table in tables.items()}


def only_set(path: Path, sets: dict[str, Weights]) -> Weights:
    first, *others = sets.values()
    if not all(_same(first, other) for other in others):
        raise BadInput(
            f"{path} holds several sets of weights: {', '.join(map(repr, sets))}. "
            "Set [model] key to the one that trades."
        )
    return first


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if f"{part}." not in WRAPPERS)


def _same(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def _decode(path: Path, budget: MemoryBudget) -> dict[tuple[str, ...], Any]:
    """What was saved: one object, or one for each checkpoint inside a plain zip, under its name."""
    if is_archive(path):
        return {(): read_archive(path).weights}
    try:
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, so run git lfs pull")
        if not _is_plain_zip(data):
            return {(): _parse(data, budget)}
        bundle = zipfile.ZipFile(io.BytesIO(data))
        names = (name for name in bundle.namelist() if _may_hold_weights(budget.unzip(bundle, name, 10)))
        members = ((name, budget.unzip(bundle, name)) for name in names)
        return {(name,): _parse(member, budget) for name, member in members if not _is_plain_zip(member)}
    except TooLarge:
        raise
    except Exception as error:
        raise BadInput(
            f"{path} cannot be read as a checkpoint ({type(error).__name__}: {error}). It is truncated, damaged, or "
            "not from torch.save, torch.export.save or safetensors. Copy or save it again."
        ) from error


def _parse(data: bytes, budget: MemoryBudget) -> Any:
    return safetensors.torch.load(data) if data[8:10] == SAFETENSORS else read_pickle(data, budget)


def _may_hold_weights(start: bytes) -> bool:
    return start.startswith((ZIP, *PICKLES)) or start[8:10] == SAFETENSORS


def _is_plain_zip(data: bytes) -> bool:
    """As stable-baselines3 saves a policy, and not as torch.save does."""
    members = zipfile.ZipFile(io.BytesIO(data)).infolist() if data.startswith(ZIP) else []
    # Members that start further in belong to a zip inside a truncated one.
    whole = bool(members) and not members[0].header_offset
    return whole and not any(member.filename.endswith("/data.pkl") for member in members)


def _search(value: Any, place: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(value, dict | list | tuple) or is_tensor(value) or id(value) in seen or len(place) > MAX_DEPTH:
        return
    seen.add(id(value))
    where = ".".join(place) or TOP_LEVEL
    if _is_module(value):
        yield where, dict(_module_tensors(value, ""))
        return
    items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, Pickled) and not items and isinstance(value.state, dict):
        items = value.state
    if "param_groups" in items:  # an optimizer's moments
        return
    if tensors := {name: item for name, item in items.items() if isinstance(name, str) and is_tensor(item)}:
        yield where, tensors
    for name, item in items.items():
        yield from _search(item, (*place, str(name)), seen)


def _is_module(value: Any) -> TypeGuard[Pickled]:
    state = value.state if isinstance(value, Pickled) else None
    return isinstance(state, dict) and ("_modules" in state or value.name.startswith("__torch__."))


def _module_tensors(module: Pickled, prefix: str) -> Iterator[tuple[str, Pickled]]:
    """What `state_dict` would give, for a pickled module or a TorchScript one."""
    members = module.state
    if "_modules" in members:
        unsaved = members.get("_non_persistent_buffers_set", ())
        unsaved = unsaved.args[0] if isinstance(unsaved, Pickled) else unsaved
        buffers = {name: buffer for name, buffer in members["_buffers"].items() if name not in unsaved}
        members = {**members["_parameters"], **buffers, **members["_modules"]}
    for name, member in members.items():
        if is_tensor(member):
            yield prefix + name, member
        elif _is_module(member):
            yield from _module_tensors(member, f"{prefix}{name}.")


def _tensors(path: Path, entries: dict[str, Any], budget: MemoryBudget) -> Weights:
    weights = {}
    for name, entry in entries.items():
        try:
            tensor = entry if isinstance(entry, Tensor) else to_tensor(entry, budget)
        except TooLarge:
            raise
        except Exception as error:
            raise BadInput(f"{path}: '{name}' cannot be read: {error}. Save the float model again.") from error
        weights[name] = tensor.float() if tensor.is_floating_point() else tensor
    for name in [name.removesuffix("_mask") for name in weights if name.endswith("_mask")]:
        if f"{name}_orig" in weights:  # left by torch.nn.utils.prune
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights
