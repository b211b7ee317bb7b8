"""Find where AVX2 may add up products in 16 bits and still be exact.

Without VNNI, half of the multiplier's time goes on widening each pair of products to 32 bits. A run of inputs can
be summed first and widened once, if the sum is sure to fit. By Cauchy and Schwarz it is at most the weights' norm
times the inputs' norm, so each segment has limits on the inputs' squared norm, checked on every call.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import I8, I16, I32, I64, Index, Value, Variable
from sparsegate.engines.cpu.kernels.quantizer import SEGMENT, Coding

GROUP = 4  # rows that are checked together
CHUNK = SEGMENT // 2  # inputs in one turn of the loop that widens every pair
SEGMENT_CHUNKS = SEGMENT // CHUNK


def run_lengths(packed: bool) -> tuple[int, ...]:
    """In inputs, longest first. Packed weights take half as many steps, too few for a shorter run to gain."""
    return (32,) if packed else (32, 16, 8)


def _lanes(packed: bool) -> list[list[int]]:
    """The inputs of a segment that reach each of an output's two 16-bit lanes."""
    neighbours = 4 if packed else 2
    return [[index for index in range(SEGMENT) if index // neighbours % 2 == lane] for lane in range(2)]


def limits(weight: NDArray[np.int8], packed: bool) -> NDArray[np.int32]:
    """The largest squared norm of a lane's inputs that no output's weights can overflow.

    By segment, then for unsigned and for signed inputs, and then by the length of the run.
    """
    inputs, lengths = weight.shape[1], run_lengths(packed)
    parts = [
        (length, start, lane) for length in lengths for start in range(0, SEGMENT, length) for lane in _lanes(packed)
    ]
    members = np.array(
        [[index in lane and 0 <= index - start < length for length, start, lane in parts] for index in range(SEGMENT)],
        np.float32,
    )
    largest = np.ones((-(-inputs // SEGMENT), 2, len(parts)), np.float32)
    for first in range(0, len(weight), 32):  # in strips that stay in cache
        strip = np.pad(weight[first : first + 32], ((0, 0), (0, -inputs % SEGMENT)))
        both, positive = (
            (np.square(part, dtype=np.float32).reshape(-1, SEGMENT) @ members).reshape(
                len(strip), -1, len(parts)
            )  # exact
            for part in (strip, strip * (strip > 0))
        )
        # Unsigned inputs push a sum up only through the positive weights, and down only through the others.
        found = np.stack([np.maximum(positive, both - positive).max(0), both.max(0)], 1)
        largest = np.maximum(largest, found)
    by_length = [largest[..., [own == length for own, _, _ in parts]].max(-1) for length in lengths]
    slack = np.sqrt(np.outer([0, 1], lengths) / 2)  # the most that complementing a lane's bytes adds to their norm
    bounds = np.square(32767 / (np.sqrt(np.stack(by_length, -1), dtype=np.float64) + slack) - slack)
    return np.asarray(bounds, np.int32)


@dataclass(frozen=True)
class Runs:
    """For a group of rows and each whole segment: how many inputs may be summed at once, or 0."""

    start: Value

    @staticmethod
    def among(start: Value, width: int, group: Index) -> "Runs":
        return Runs(start.at(group * (width // CHUNK + 4)))

    def end(self) -> Value:
        """The count of chunks, or 0 if most segments have no run: the branches would cost more than the rest gain."""
        return self.start.load(I32).convert("zext", I64)

    def length(self, chunk: Index) -> Value:
        return self.start.at(chunk + 4).load(I8)

    def find(self, rows: list[Value], chunks: int, limits: Value, coding: Coding, packed: bool) -> None:
        lengths, gaining = run_lengths(packed), Variable(0)
        with ir.loop(chunks - 1, SEGMENT_CHUNKS) as chunk:
            own_limits = limits.at((chunk + int(coding is not Coding.UNSIGNED)) * (4 * len(lengths)))
            codes = [row.at(chunk * CHUNK).load(ir.vector(I8, SEGMENT)) for row in rows]
            norms = _norms([abs(own) for own in codes] if coding is Coding.SIGNED else codes, packed)
            longest = ir.constant(I8, 0)
            for index, length in reversed(list(enumerate(lengths))):
                over = functools.reduce(Value.max, norms[length]) > own_limits.at(index * 4).load(I32)
                longest = over.bits().differs(0).select(longest, length)
            self.start.at(chunk + 4).store(longest)
            gaining.value += longest.differs(0).bits()
        self.start.store((gaining.value * (2 * SEGMENT_CHUNKS) >= chunks).select(chunks, 0).convert("trunc", I32))


def _norms(rows: list[Value], packed: bool) -> dict[int, list[Value]]:
    """For each length of run, the squared norms of four rows' two lanes, in some order."""
    first, second = _lanes(packed)
    # Pairs of inputs, from each lane in turn. The additions below then keep even and odd places apart.
    order = [index for start in range(0, CHUNK, 2) for lane in (first, second) for index in lane[start : start + 2]]
    halves, chunks = [], []
    for start in (0, CHUNK):
        inputs = [row.shuffle(order[start : start + CHUNK]).convert("zext", I16) for row in rows]
        pairs = [ir.call("llvm.x86.avx2.pmadd.wd", ir.vector(I32, 8), x, x) for x in inputs]
        a, b = (
            left.shuffle((0, 1, 8, 9, 4, 5, 12, 13), right) + left.shuffle((2, 3, 10, 11, 6, 7, 14, 15), right)
            for left, right in (pairs[:2], pairs[2:])
        )
        halves += [a, b]
        chunks.append(a.shuffle((0, 1, 2, 3, 8, 9, 10, 11), b) + a.shuffle((4, 5, 6, 7, 12, 13, 14, 15), b))
    return {SEGMENT: [chunks[0] + chunks[1]], CHUNK: chunks, CHUNK // 2: halves}
