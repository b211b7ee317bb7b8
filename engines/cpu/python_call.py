"""Reach a native function from Python as a built-in one. A call through ctypes costs more than a small model."""

import ctypes
import importlib
import math
import struct
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from sparsegate.engines.cpu.abi import PYTHON_FUNCTIONS, PYTHON_RECORD, RECORD_OFFSET
from sparsegate.engines.cpu.library import Library

# NumPy's PyArrayObject and PyArray_Descr, which its C ABI fixes. Both follow Python's object header.
FIELDS = {"type": -8, "data": 0, "axes": 8, "shape": 16, "dtype": 40, "flags": 48, "character": 9, "byte_order": 10}
NUMPY_API, EMPTY_SLOT = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, 184  # PyArray_Empty
FASTCALL_WITH_KEYWORDS = 0x82


def python_call(
    library: Library,
    name: str,
    context: int,
    shape: tuple[int, ...],
    outputs: int,
    most_rows: int = sys.maxsize,
    owner: object = None,
) -> Callable[[object, object], Any]:
    """A function of (features, out) that gives the status of `name(context, features, out, rows)`, or DECLINED.

    Where `out` is None it makes the array, and gives that in place of DONE. It keeps `library` and `owner` alive.
    """
    table = _c_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(NUMPY_API, None)
    words = {
        **{"function": library.address(name), "context": context, "most_rows": most_rows},
        **{"axes": len(shape) + 1, "inputs": math.prod(shape), "outputs": outputs},
        **{"ndarray": id(np.ndarray), "float32": id(np.dtype(np.float32)), "none": id(None)},
        "PyArray_Empty": ctypes.c_int64.from_address(table + 8 * EMPTY_SLOT).value,
        **{own: ctypes.cast(ctypes.pythonapi[own], ctypes.c_void_p).value for own in PYTHON_FUNCTIONS},
        **{f"{field}_at": object.__basicsize__ + offset for field, offset in FIELDS.items()},
    }
    record = struct.pack(f"{len(words) + len(shape)}q", *(words[field] for field in PYTHON_RECORD), *shape)
    # The PyMethodDef lies in `self` too, so that it lasts exactly as long as the function. Its name is empty.
    start = bytes.__basicsize__ - 1
    method = struct.pack("4q", id(b"") + start, library.address("sparsegate_python_call"), FASTCALL_WITH_KEYWORDS, 0)
    itself = method.rjust(RECORD_OFFSET - start, b"\0") + record
    new = _c_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    return cast(Callable[..., Any], new(id(itself) + RECORD_OFFSET - len(method), itself, (library, owner)))


def _c_api(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))
