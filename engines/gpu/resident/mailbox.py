"""The host's half of the mailbox protocol, in native code. docs/mailbox.md describes the protocol."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.cpu import ir, machine_code
from sparsegate.engines.cpu.abi import Status
from sparsegate.engines.cpu.ir import I32, I64, POINTER, Baseline, Function, Value, Variable
from sparsegate.engines.cpu.kernels.python_entry import python_entry
from sparsegate.engines.cpu.kernels.ranges import not_finite
from sparsegate.engines.cpu.python_call import python_call
from sparsegate.engines.cpu.range_test import if_inside
from sparsegate.engines.engine import Options
from sparsegate.engines.tiers import ProvenRange

STOP = -1
LAST_REQUEST = 2**31 - 2  # numbers start again with each launch, so they never wrap inside a kernel
SPINS = 200_000  # loads from the cache before Python gets a turn, to look at the clock and for Ctrl-C

DONE, NOT_FINITE, DECLINED = int(Status.DONE), int(Status.NOT_FINITE), int(Status.DECLINED)
WAITING = DECLINED + 1  # no answer yet. Send the same row again, or stop the kernel
GONE = DECLINED + 2  # the kernel has left, or has used up its request numbers

# The words of the state that `_exchange` is given.
INBOX, OUTBOX, INPUTS, OUTPUTS, LIMIT, ANSWERED, ROWS_DONE = range(7)


class Mailbox:
    def __init__(self, inbox: NDArray[np.int64], outbox: NDArray[np.int64], outputs: int) -> None:
        self._inbox, self._outbox, self.outputs = inbox, outbox, outputs
        self._state = np.array([inbox.ctypes.data, outbox.ctypes.data, len(inbox), outputs, LAST_REQUEST, 0, 0])

    def sender(
        self,
        input_shape: tuple[int, ...],
        most_rows: int = sys.maxsize,
        only: tuple[ProvenRange, Options] | None = None,
    ) -> Callable[[object, object], Any]:
        """A `python_call` that sends each row and waits for its answer. It declines a batch that may leave `only`."""
        function = if_inside(*only, then=_native()) if only else _native()
        library = machine_code.loaded(function, python_entry())
        return python_call(library, function.name, self._state.ctypes.data, input_shape, self.outputs, most_rows)

    def take_rows_done(self) -> int:
        """How many rows the last send finished."""
        done, self._state[ROWS_DONE] = int(self._state[ROWS_DONE]), 0
        return done

    def ask_to_stop(self) -> None:
        self._inbox.fill(STOP)

    def reset(self) -> None:
        """Only while no kernel runs."""
        self._inbox.fill(0)
        self._outbox.fill(0)
        self._state[ANSWERED] = 0


@functools.cache
def _native() -> Function:
    return ir.define(Baseline(), _exchange, [POINTER] * 3 + [I64], "resident_exchange")


def _exchange(state: Value, features: Value, out: Value, rows: Value) -> int:
    """Atomic loads and stores are never split, and never hoisted out of the spin loop."""
    inbox, outbox = (state.at(8 * word).load(POINTER) for word in (INBOX, OUTBOX))
    inputs, outputs, limit = (state.at(8 * word).load(I64) for word in (INPUTS, OUTPUTS, LIMIT))
    state.at(8 * ROWS_DONE).store(0)
    ir.return_if(not_finite(features, rows * inputs), NOT_FINITE)
    with ir.loop(rows) as row:
        request = state.at(8 * ANSWERED).load(I64) + 1
        ir.return_if(request > limit, GONE)
        with ir.loop(inputs) as place:
            bits = features.at((row * inputs + place) * 4).load(I32).convert("zext", I64)
            inbox.at(8 * place).store_atomic(request << 32 | bits, "monotonic")
        received, spins = Variable(0), Variable(0)
        with ir.repeat(lambda: received.value < outputs):
            ir.return_if(spins.value >= outputs + SPINS, WAITING)
            spins.value += 1
            got = outbox.at(8 * received.value).load_atomic("acquire")
            ir.return_if((got >> 32).equals(STOP), GONE)
            with ir.when((got >> 32).equals(request)):
                out.at((row * outputs + received.value) * 4).store(got.convert("trunc", I32))
                received.value += 1
        state.at(8 * ANSWERED).store(request)
        state.at(8 * ROWS_DONE).store(row + 1)
    ir.return_if(not_finite(out, rows * outputs), Status.OVERFLOW.value)
    return DONE
