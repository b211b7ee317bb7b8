"""Find where AVX2 may add up products in 16 bits and still be exact.

Without VNNI, half of the multiplier's time goes on widening each pair of products to 32 bits. A span of inputs can
be summed first and widened once, if the sum is sure to fit. By Cauchy and Schwarz it is at most the weights' norm
times the inputs' norm, so each span has a limit on the inputs' squared norm, checked on every call.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.cpu.quantizer import SPAN, Coding
from sparsegate.engines.cpu.vector import I8, I16, I32, I64, Value, Variable, call, loop, vector

GROUP = 4  # rows that are checked together
CHUNK = SPAN // 2  # inputs in one turn of the loop that widens every pair


def _lanes(packed: bool) -> list[list[int]]:
    """The inputs of a span that reach each of an output's two 16-bit lanes."""
    neighbours = 4 if packed else 2
    return [[index for index in range(SPAN) if index // neighbours % 2 == lane] for lane in range(2)]


def limits(weight: NDArray[np.int8], packed: bool) -> NDArray[np.int32]:
    """The largest squared norm of a lane's inputs that no output's weights can overflow.

    For each span: over the whole of it and then chunk by chunk, first for unsigned inputs and then for signed ones.
    """
    inputs = weight.shape[1]
    members = np.zeros((CHUNK, 2), np.float32)
    for lane, indices in enumerate(_lanes(packed)):
        members[indices[: CHUNK // 2], lane] = 1
    largest = np.ones((-(-inputs // SPAN), 4))
    for first in range(0, len(weight), 32):  # in strips that stay in cache
        strip = np.pad(weight[first : first + 32], ((0, 0), (0, -inputs % SPAN)))
        both, positive = (
            (np.square(part, dtype=np.float32).reshape(-1, CHUNK) @ members).reshape(len(strip), -1)  # exact
            for part in (strip, strip * (strip > 0))
        )
        # Unsigned inputs push a sum up only through the positive weights, and down only through the others.
        for column, norms in ((0, positive), (0, both - positive), (2, both)):
            whole = np.maximum(norms[:, 0::4] + norms[:, 2::4], norms[:, 1::4] + norms[:, 3::4])
            found = np.stack([whole.max(0), norms.max(0).reshape(-1, 4).max(1)], 1)
            largest[:, column : column + 2] = np.maximum(largest[:, column : column + 2], found)
    slack = np.array([0, 0, CHUNK**0.5, CHUNK**0.5])  # complementing a lane's bytes adds this to their norm at most
    return np.square(32767 / (np.sqrt(largest) + slack) - slack).astype(np.int32)


@dataclass(frozen=True)
class Runs:
    """For a group of rows and each whole span: how many of its chunks may be summed at once, which is 2, 1 or 0."""

    start: Value

    @staticmethod
    def among(start: Value, width: Value, group: Value) -> "Runs":
        return Runs(start.at(group * (width // CHUNK + 4)))

    def end(self) -> Value:
        """The chunk from which on no span gains."""
        return self.start.load(I32).convert("zext", I64)

    def length(self, chunk: Value) -> Value:
        return self.start.at(chunk + 4).load(I8)

    def find(self, rows: list[Value], chunks: Value, span_limits: Value, coding: Coding, packed: bool) -> None:
        own_limits, end = span_limits.at(0 if coding is Coding.UNSIGNED else 8), Variable(chunks.like(0))
        with loop(chunks - 1, SPAN // CHUNK) as chunk:
            codes = [row.at(chunk * CHUNK).load(vector(I8, SPAN)) for row in rows]
            norms = _norms([abs(own) for own in codes] if coding is Coding.SIGNED else codes, packed)
            over = [(norms > own_limits.at(chunk * 8 + column).load(I32)).bits() for column in (0, 4)]
            whole, by_chunk = (flags.equals(0).convert("zext", I8) for flags in over)
            length = whole + (whole if packed else by_chunk)  # a packed chunk has too few steps to gain
            self.start.at(chunk + 4).store(length)
            end.value = length.equals(0).choose(end.value, chunk + SPAN // CHUNK)
        self.start.store(end.value.convert("trunc", I32))


def _norms(rows: list[Value], packed: bool) -> Value:
    """The squared norms of four rows' two lanes, in some order."""
    first, second = _lanes(packed)
    # Pairs of inputs, from each lane in turn. The additions below then keep even and odd places apart.
    order = [index for start in range(0, CHUNK, 2) for lane in (first, second) for index in lane[start : start + 2]]
    sums = []
    for row in rows:
        halves = [row.pick(order[start : start + CHUNK]).convert("zext", I16) for start in (0, CHUNK)]
        low, high = (call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), half, half) for half in halves)
        sums.append(low + high)
    a, b = (
        left.pick((0, 1, 8, 9, 4, 5, 12, 13), right) + left.pick((2, 3, 10, 11, 6, 7, 14, 15), right)
        for left, right in (sums[:2], sums[2:])
    )
    return a.pick((0, 1, 2, 3, 8, 9, 10, 11), b) + a.pick((4, 5, 6, 7, 12, 13, 14, 15), b)
