"""Load a compiled library into this process, and open its model."""

import _ctypes
import ctypes
import itertools
import json
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from sparsegate.engines.cpu import abi
from sparsegate.engines.cpu.abi import Description, Status
from sparsegate.engines.errors import BadRelease, HostLacks

MFD_CLOEXEC = 1
_loads = itertools.count()


class Library:
    """Unloaded when the last reference to it goes."""

    def __init__(self, path: Path) -> None:
        # dlopen answers a name that it has seen with the library that it loaded then, so no spelling is used twice.
        detour = "".join("/." if bit == "1" else "//." for bit in f"{next(_loads):b}")
        try:
            self._loaded = ctypes.CDLL(f"{path.absolute().parent}{detour}/{path.name}")
        except OSError as error:
            raise HostLacks(f"{path} cannot be loaded: {str(error).rpartition(': ')[2]}") from error
        _on_collection(self, _ctypes.dlclose, self._loaded._handle)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """A volume that is mounted noexec cannot be mapped as code, so a library there is copied to memory."""
        return cls.from_bytes(path.read_bytes()) if os.statvfs(path).f_flag & os.ST_NOEXEC else cls(path)

    @classmethod
    def from_bytes(cls, content: bytes | bytearray) -> Self:
        # Not os.memfd_create, which the Pythons of conda lack.
        with os.fdopen(ctypes.CDLL(None).memfd_create(abi.LIBRARY.encode(), MFD_CLOEXEC), "wb") as file:
            file.write(content)
            file.flush()
            return cls(Path(f"/proc/self/fd/{file.fileno()}"))

    def address(self, name: str) -> int:
        return ctypes.cast(self._loaded[name], ctypes.c_void_p).value or 0

    def call(self, name: str, *arguments: Any) -> int:
        """A function whose arguments and result are all 64-bit integers or pointers."""
        kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(arguments))
        return int(kind(self.address(name))(*arguments))

    def text(self, name: str, *arguments: Any) -> str:
        return ctypes.string_at(self.call(name, *arguments)).decode()


class Handle:
    """A `model *` or a `model_stream *`, closed when the last reference to it goes."""

    def __init__(self, library: Library, address: int, close: str, parent: "Handle | None" = None) -> None:
        self.library, self.address, self._parent = library, address, parent
        _on_collection(self, library.call, close, address)

    def stream(self) -> "Handle":
        if not (address := self.library.call("model_stream_open", self.address)):
            raise MemoryError("there is no memory for another stream")
        return Handle(self.library, address, "model_stream_close", self)


def describe(library: Library) -> Description:
    if (version := library.call("model_abi")) > abi.VERSION:
        raise BadRelease(f"{abi.LIBRARY} has ABI {version}, and this sparsegate reads up to {abi.VERSION}: upgrade it")
    return Description(**json.loads(library.text("sparsegate_description")))


def open_model(library: Library, path: str | None = None) -> Handle:
    """`path` names an instruction set. Without it, the environment or the CPU chooses."""
    opened = ctypes.c_void_p()
    status = library.call("model_open", ctypes.byref(opened), path and path.encode())
    if status == Status.NO_SUCH_PATH:
        runnable = library.call("sparsegate_runnable")
        raise abi.no_such_path(name for bit, name in enumerate(describe(library).layers) if runnable >> bit & 1)
    if status == Status.NO_MEMORY:
        raise MemoryError("there is no memory for the model")
    if status != Status.DONE:
        raise HostLacks(f"{abi.LIBRARY} fails its self-test: it computes differently here than where it was built")
    return Handle(library, opened.value or 0, "model_close")


def _on_collection(owner: object, function: Callable[..., object], *arguments: object) -> None:
    weakref.finalize(owner, function, *arguments).atexit = False  # at exit, other threads may still be inside
