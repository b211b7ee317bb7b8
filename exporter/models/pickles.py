"""Read what `torch.save` wrote as plain data.

Every name in the pickle resolves to an inert `Pickled`, so nothing that a file names is ever imported or called, and
tensors are made afterwards from the raw bytes. torch's own `weights_only` reader gives the same guarantee, but it
refuses pickle protocol 4, subclasses of dict and list, and so many ordinary training checkpoints.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import IO, Any, Self

import torch
from torch import Tensor

from sparsegate.exporter.models.budget import MemoryBudget

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # opens a file from before torch 1.6
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Pickled(dict[Any, Any]):
    """What the pickle asked for: a name, its arguments, its state, and its items if it is a mapping."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.args = args
        return record

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *args: Any) -> "Pickled":
        return Pickled(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, _: Any) -> None: ...

    extend = add = append


@dataclass(frozen=True)
class _Storage:
    kind: str
    read: Callable[[], bytearray]


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read: Callable[[str], bytearray]) -> None:
        super().__init__(file, encoding="latin1")
        self.read_storage = read
        self.kinds: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type("Pickled", (Pickled,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # an old pickled module's class, beside its source text
            return pid[1]
        _, kind, key, *_ = pid
        self.kinds[key] = kind.name.rpartition(".")[2]
        return _Storage(self.kinds[key], partial(self.read_storage, key))


def read_pickle(data: bytes, budget: MemoryBudget) -> Any:
    """The saved object as builtins and Records. Any error that this raises means a damaged or foreign file."""
    file = io.BytesIO(data)
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(file)
        if archive.infolist()[0].header_offset:  # what was found is a zip that is stored inside this one
            raise EOFError("the archive has no end")
        folder = archive.namelist()[0].partition("/")[0]
        storage = cache(lambda key: bytearray(budget.unzip(archive, f"{folder}/data/{key}")))
        return _Reader(io.BytesIO(budget.unzip(archive, f"{folder}/data.pkl")), storage).load()
    storages: dict[str, bytearray] = {}
    reader = partial(_Reader, file, storages.__getitem__)
    if (first := reader().load()) != LEGACY_MAGIC:
        return first
    reader().load(), reader().load()  # the format's version, and facts about the host
    main = reader()
    saved = main.load()
    for key in reader().load():
        (count,) = struct.unpack("<q", file.read(8))
        size = count * _DTYPES[main.kinds[key]].itemsize
        storages[key] = bytearray(file.read(size))
        if len(storages[key]) < size:
            raise EOFError("the file ends inside a tensor")
    return saved


def is_tensor(value: object) -> bool:
    rebuilds = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
    return isinstance(value, Tensor) or (isinstance(value, Pickled) and value.name.startswith(rebuilds))


def to_tensor(record: Pickled, budget: MemoryBudget) -> Tensor:
    kind, args = record.name.rpartition("._rebuild_")[2], record.args
    if kind.startswith(("parameter", "device_tensor_from_cpu_tensor")):
        return to_tensor(args[0], budget)
    if kind == "from_type_v2":  # a tensor with attributes of its own
        return to_tensor(args[0](*args[2]), budget)
    if kind not in ("tensor", "tensor_v2"):
        raise ValueError(f"it is stored as a {kind}, and only dense float tensors are supported")
    storage, offset, shape, strides, *_ = args
    if isinstance(storage, Pickled):  # pickle.dump nests a whole old-style file for each storage
        nested = storage.args[0]
        storage = read_pickle(nested.args[0].encode("latin1") if isinstance(nested, Pickled) else nested, budget)
    return from_bytes(storage.read(), _DTYPES[storage.kind], shape, strides, offset, budget)


def from_bytes(
    data: bytearray, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int, budget: MemoryBudget
) -> Tensor:
    budget.spend(abs(math.prod(shape)) * max(dtype.itemsize, 4))  # narrower floats are about to become float32
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.as_strided(shape, strides, offset).clone(memory_format=torch.contiguous_format)
