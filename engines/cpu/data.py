"""The constants of a library: weights, ranges and names. They are linked as they are, and never pass through LLVM."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import Value
from sparsegate.engines.cpu.kernels.rows import LINE

SYMBOL = "model_data"


class Data:
    """Equal arrays are stored once, so instruction sets that pack a layer alike share its weights."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._offsets: dict[bytes, int] = {}
        self._seen: dict[int, tuple[int, NDArray[Any]]] = {}  # by id. Holding the array keeps that id its own

    def append(self, content: bytes) -> int:
        """Its offset, which is that of a cache line."""
        offset = len(self.content)
        self.content += content
        self.content += bytes(-len(content) % LINE)
        return offset

    def offset(self, array: NDArray[Any]) -> int:
        if id(array) not in self._seen:
            content = array.tobytes()
            if (digest := hashlib.sha256(content).digest()) not in self._offsets:
                self._offsets[digest] = self.append(content)
            self._seen[id(array)] = self._offsets[digest], array
        return self._seen[id(array)][0]

    def place(self, array: NDArray[Any]) -> Value:
        """A pointer into the library's own file, whose pages cost nothing until they are read."""
        return ir.linked(SYMBOL).at(self.offset(array))

    def text_offset(self, text: str) -> int:
        return self.offset(np.frombuffer(text.encode() + b"\0", np.uint8))

    def text(self, text: str) -> Value:
        return ir.linked(SYMBOL).at(self.text_offset(text))


class HotData:
    """The arrays that one instruction set reads on every call. Opening the model copies them to huge pages."""

    def __init__(self, data: Data) -> None:
        self._data, self.size = data, 0
        self._copies: dict[tuple[int, int], int] = {}

    def offset(self, array: NDArray[Any]) -> int:
        """In the copy."""
        if (original := (self._data.offset(array), array.nbytes)) not in self._copies:
            self._copies[original] = self.size
            self.size += array.nbytes + -array.nbytes % LINE
        return self._copies[original]

    @property
    def copies(self) -> NDArray[np.int64]:
        """Rows of (offset in the copy, offset in the library's data, bytes)."""
        return np.array([(to, *original) for original, to in self._copies.items()], np.int64)
