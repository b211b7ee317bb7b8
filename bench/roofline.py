"""What one core of this host can do at best, measured: bytes read, and multiplications."""

import ctypes
import functools
import mmap
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sparsegate.engines.cpu import ir, machine_code
from sparsegate.engines.cpu.exports import HUGE_PAGE
from sparsegate.engines.cpu.ir import F32, I8, I32, I64, POINTER, Value, Variable
from sparsegate.engines.cpu.isa import Isa, chosen
from sparsegate.engines.timing import measure

SIZES = [1 << power for power in range(14, 28)]  # from within L1 to beyond most L3 caches
BYTES_PER_CALL = 1 << 22  # enough to hide the call itself
STREAMS = 4
CHAINS = 12  # independent sums: enough to hide a multiplication's latency
TURNS = 20_000


@dataclass(frozen=True)
class Roofline:
    """Rates for one microsecond."""

    read_bytes: dict[int, float]  # by the size of what is read over and over
    float_macs: float
    int16_macs: float
    int8_macs: float  # with the instruction set's plain dot product

    def floor(self, footprint: int, moved: float, macs: dict[str, float]) -> float:
        """Microseconds to read `moved` bytes out of `footprint`, or to multiply, whichever takes longer."""
        sizes, rates = zip(*sorted(self.read_bytes.items()), strict=True)
        rate = float(np.interp(np.log2(footprint), np.log2(sizes), rates))
        multiplying = macs["fp32"] / self.float_macs + macs["int16"] / self.int16_macs + macs["int8"] / self.int8_macs
        return max(moved / rate, multiplying)


@functools.cache
def roofline() -> Roofline:
    isa, pages = chosen(), mmap.mmap(-1, SIZES[-1] + HUGE_PAGE, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # a kernel may lack huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    memory = memory[-memory.ctypes.data % HUGE_PAGE :]
    memory[:] = 1

    def microseconds(name: str, emit: Callable[..., Value], size: int, turns: int) -> float:
        library = machine_code.loaded(ir.define(isa, emit, [POINTER, I64, I64], "roofline"))
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(library.address("roofline"))
        run = functools.partial(function, memory.ctypes.data, size, turns)
        return measure({name: lambda _: run()}, np.zeros((1, 1), np.float32), 1, 0.04)[name].best

    reads = {}
    for size in SIZES:
        turns = max(1, BYTES_PER_CALL // size)
        reads[size] = size * turns / microseconds("read", _read, size, turns)
    memory[:4096].view(np.float32)[:] = 1e-3

    def macs(bits: int) -> float:
        emit = functools.partial(_multiply, isa, bits)
        return TURNS * CHAINS * isa.lanes * (32 // bits) / microseconds(f"{bits} bits", emit, 0, TURNS)

    return Roofline(reads, macs(32), macs(16), macs(8))


def _read(memory: Value, size: Value, turns: Value) -> Value:
    kind, part = ir.vector(I32, 16), size // STREAMS
    totals = [Variable(ir.constant(kind, 0)) for _ in range(STREAMS)]
    with ir.loop(turns), ir.loop(part, 64) as place:
        for stream, total in enumerate(totals):
            total.value += memory.at(part * stream + place).load(kind)
    return _keep(totals)


def _multiply(isa: Isa, bits: int, memory: Value, size: Value, turns: Value) -> Value:
    """A tile of 6 × 2 sums. The operands' address moves within a page, so that no product can be hoisted."""
    sums = ir.vector(F32 if bits == 32 else I32, isa.lanes)
    kind = ir.vector(I8, isa.bytes) if bits == 8 else sums
    totals = [Variable(ir.constant(sums, 0)) for _ in range(CHAINS)]
    with ir.loop(turns) as turn:
        operands = [memory.at((turn & 7) * 64 + index * 64).load(kind) for index in range(2 + CHAINS // 2)]
        for index, total in enumerate(totals):
            left, right = operands[2 + index // 2], operands[index % 2]
            if bits == 32:
                total.value = left.fma(right, total.value)
            elif bits == 16:
                total.value += isa.dot_16(left, right)
            else:
                total.value = isa.dot(total.value, left, right)
    return _keep(totals)


def _keep(totals: list[Variable]) -> Value:
    """A result that depends on every sum, or LLVM would drop the work."""
    total = functools.reduce(operator.add, (total.value for total in totals))
    return total.convert("bitcast", I32).differs(0).bits()
