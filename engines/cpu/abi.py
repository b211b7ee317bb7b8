"""What a library and its callers agree on. Libraries are stored, so a change to any of it needs a new VERSION."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from sparsegate.engines.errors import HostLacks

VERSION = 1
LIBRARY = "libmodel.so"
CHOICE = "SPARSEGATE_CPU_PATH"
LIVE_COLUMNS = "live columns"


class Status(IntEnum):
    """model.h explains them."""

    DONE = 0
    NOT_FINITE = 1
    OVERFLOW = 2
    DECLINED = 3  # from Python only: the arrays need checking, converting or sharing between threads
    FILLING = 4
    NO_MEMORY = 5
    NO_SUCH_PATH = 6
    SELF_TEST_FAILED = 7


@dataclass(frozen=True)
class Description:
    """What `sparsegate_description` gives, as JSON. The layers are the main tier's, and the sizes the first's."""

    input_shape: list[int]
    outputs: int
    tiers: list[str]
    tile: int  # samples that pass through the layers together
    multiplications: int  # for one sample
    int16_multiplications: int
    stream_reason: str | None
    layers: dict[str, list[dict[str, Any]]]  # by instruction set, fastest first
    weight_bytes: dict[str, list[int]]  # likewise: what a call on one sample walks, and on several


# The library knows nothing of Python or NumPy. Its entry for them finds all that it needs in 64-bit words of these
# names, which lie RECORD_OFFSET bytes into the function's `self`, and are followed by the shape of a sample.
PYTHON_FUNCTIONS = "PyLong_FromSsize_t", "Py_IncRef", "Py_DecRef", "PyEval_SaveThread", "PyEval_RestoreThread"
PYTHON_RECORD = (
    *("function", "context", "axes", "inputs", "outputs", "most_rows"),
    *("ndarray", "float32", "none", "PyArray_Empty", *PYTHON_FUNCTIONS),
    *("type_at", "data_at", "axes_at", "shape_at", "dtype_at", "flags_at", "character_at", "byte_order_at"),
)
RECORD_OFFSET = 128


def no_such_path(runnable: Iterable[str]) -> HostLacks:
    if not (paths := ", ".join(runnable)):
        return HostLacks("the library was compiled for one instruction set, which this CPU lacks")
    return HostLacks(f"{CHOICE} is '{os.environ.get(CHOICE)}', and this CPU runs only: {paths}")
