"""The host's half of the mailbox protocol, in native code. docs/mailbox.md describes the protocol."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from sparsegate.engines.cpu.compiler import compiled
from sparsegate.engines.cpu.driver import Status
from sparsegate.engines.cpu.python_call import python_call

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

    def sender(self, input_shape: tuple[int, ...], most_rows: int = sys.maxsize) -> Callable[[object, object], Any]:
        """A `python_call` that sends each row and waits for its answer."""
        return python_call(_native().address, self._state.ctypes.data, input_shape, self.outputs, most_rows)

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
def _native() -> Any:
    return compiled(_exchange, numba.int64(*[numba.int64] * 4), "resident_exchange")


def _exchange(context: int, features: int, out: int, rows: int) -> int:
    state = numba.carray(_pointer(context), ROWS_DONE + 1, np.int64)
    bits = numba.carray(_pointer(features), (rows, state[INPUTS]), np.uint32)
    answers = numba.carray(_pointer(out), (rows, state[OUTPUTS]), np.uint32)
    inbox, outbox = state[INBOX], state[OUTBOX]
    state[ROWS_DONE] = 0
    finite = True
    for word in bits.ravel():
        finite &= word & 0x7F800000 != 0x7F800000
    if not finite:
        return NOT_FINITE
    for row in range(rows):
        request = state[ANSWERED] + 1
        if request > state[LIMIT]:
            return GONE
        for place in range(bits.shape[1]):
            _poke(inbox + 8 * place, request << 32 | bits[row, place])
        place = 0
        for _ in range(SPINS + answers.shape[1]):
            got = _peek(outbox + 8 * place)
            if got >> 32 == STOP:
                return GONE
            if got >> 32 == request:
                answers[row, place] = got & 0xFFFFFFFF
                place += 1
                if place == answers.shape[1]:
                    break
        else:
            return WAITING
        state[ANSWERED], state[ROWS_DONE] = request, row + 1
    return DONE


def _builtin(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, address: Any) -> Any:
    byte = ir.IntType(8).as_pointer()
    return _builtin(numba.types.voidptr(numba.int64), lambda builder, address: builder.inttoptr(address, byte))


@intrinsic  # type: ignore[untyped-decorator]
def _peek(_: Any, address: Any) -> Any:
    """A load that is never split, and never hoisted out of a spin loop."""
    return _builtin(numba.int64(numba.int64), lambda builder, at: builder.load_atomic(_word(builder, at), "acquire", 8))


@intrinsic  # type: ignore[untyped-decorator]
def _poke(_: Any, address: Any, word: Any) -> Any:
    """A store that is never split."""

    def emit(builder: Any, at: Any, word: Any) -> Any:
        builder.store_atomic(word, _word(builder, at), "monotonic", 8)
        return word

    return _builtin(numba.int64(numba.int64, numba.int64), emit)
