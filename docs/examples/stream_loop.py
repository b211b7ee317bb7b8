"""Feed a stream from a Numba loop, with no Python on the path.

python stream_loop.py release rows.npy
"""

import sys

import numba
import numpy as np

from sparsegate import engines


@numba.njit(nogil=True)
def classes(push, reset, context, rows, outputs):
    """The class after each row, or -1 where there is none."""
    out, found = np.empty(outputs, np.float32), np.empty(len(rows), np.int64)
    for tick in range(len(rows)):
        status = push(context, rows[tick].ctypes.data, out.ctypes.data, 1)
        found[tick] = out.argmax() if status == 0 else -1
        if status == 1:  # the row was refused, which this loop treats as a gap
            reset(context)
    return found


if __name__ == "__main__":
    native = engines.load(sys.argv[1], target="cpu").stream().native()
    # The pointer trusts its caller: rows must be contiguous float32 of the right size.
    rows = np.ascontiguousarray(np.load(sys.argv[2]), np.float32).reshape(-1, native.inputs)
    print(*classes(native.function, native.reset, native.context, rows, native.outputs))
