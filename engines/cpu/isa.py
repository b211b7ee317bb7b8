"""All that differs between instruction sets. The layer logic is written once, over this."""

import os
import platform
from dataclasses import dataclass

import llvmlite.binding as llvm

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.abi import CHOICE, no_such_path
from sparsegate.engines.cpu.ir import I8, I16, I32, Value

ROUNDER = 1.5 * 2**23  # adding it rounds half to even, and leaves the integer in the low bits


@dataclass(frozen=True)
class Isa:
    """The portable path: generic IR, which LLVM lowers for any CPU."""

    name: str
    features: tuple[str, ...]
    lanes: int  # 32-bit lanes in a register
    tile_rows: int  # rows whose sums fit in registers together, at two registers a row

    shuffles = False  # has `shuffle_bytes`, which packed 2:4 weights need
    pairs = False  # multiplies through 16-bit pair sums, so its unsigned operand must not pass 128

    @property
    def bytes(self) -> int:
        return 4 * self.lanes

    @property
    def panel(self) -> int:
        """Outputs whose weights are stored together."""
        return 2 * self.lanes

    @property
    def for_floats(self) -> "Isa":
        """The path whose float kernels this one shares."""
        return AVX2 if self == AVX_VNNI else self

    def dot(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        """Add to each 32-bit lane the four products of its bytes."""
        unsigned, signed = unsigned.split(I16), signed.split(I16)
        for products in ((unsigned & 0xFF) * (signed << 8 >> 8), unsigned.unsigned_shift(8) * (signed >> 8)):
            both = products.split(I32)
            sums = sums + (both << 16 >> 16) + (both >> 16)
        return sums

    def dot_16(self, left: Value, right: Value) -> Value:
        """In each 32-bit lane, the sum of the products of its halves."""
        if "avx2" in self.features:
            name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[self.lanes]
            return ir.call(name, left.type, left.split(I16), right.split(I16))
        return (left << 16 >> 16) * (right << 16 >> 16) + (left >> 16) * (right >> 16)

    def to_bytes(self, floats: Value, lowest: int) -> Value:
        """Round 32 floats half to even, and saturate them at `lowest` and 127."""
        return (floats.max(lowest).min(127) + ROUNDER).convert("bitcast", I32).convert("trunc", I8)

    def shuffle_bytes(self, table: Value, indices: Value) -> Value:
        """Look up bytes by the low four bits of each index, within each 16 bytes."""
        name = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}[table.lanes]
        return ir.call(name, table.type, table, indices)


class Avx2(Isa):
    shuffles = pairs = True

    def dot(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        return self.widen(sums, self.pair_sums(unsigned, signed))

    def to_bytes(self, floats: Value, lowest: int) -> Value:
        # A float too negative to convert becomes the least integer, and packing saturates.
        quarters = (floats.shuffle(range(start, start + 8)).min(127) for start in range(0, 32, 8))
        integers = [ir.call("llvm.x86.avx.cvt.ps2dq.256", ir.vector(I32, 8), quarter) for quarter in quarters]
        halves = (ir.call("llvm.x86.avx2.packssdw", ir.vector(I16, 16), *pair) for pair in (integers[:2], integers[2:]))
        packed = ir.call("llvm.x86.avx2.packsswb", ir.vector(I8, 32), *halves)  # each 16 bytes on their own
        return packed.split(I32).shuffle((0, 4, 1, 5, 2, 6, 3, 7)).split(I8).max(lowest)

    @staticmethod
    def pair_sums(unsigned: Value, signed: Value) -> Value:
        """vpmaddubsw saturates at 32,767, and 2 × 128 × 127 is less."""
        return ir.call("llvm.x86.avx2.pmadd.ub.sw", ir.vector(I16, 16), unsigned, signed)

    @staticmethod
    def widen(sums: Value, pair_sums: Value) -> Value:
        return sums + ir.call("llvm.x86.avx2.pmadd.wd", sums.type, pair_sums, pair_sums.like(1))


class Vnni(Isa):
    shuffles = True

    def dot(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        # LLVM 22 takes the operands as bytes, and upgrades this older form that every version reads.
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return ir.call(name, sums.type, sums, unsigned.split(I32), signed.split(I32))


_HASWELL = ("avx2", "fma", "bmi", "bmi2", "popcnt")
_CASCADE_LAKE = (*_HASWELL, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
AVX512_VNNI = Vnni("avx512-vnni", _CASCADE_LAKE, lanes=16, tile_rows=8)
AVX_VNNI = Vnni("avx-vnni", (*_HASWELL, "avxvnni"), lanes=8, tile_rows=4)
AVX2 = Avx2("avx2", _HASWELL, lanes=8, tile_rows=4)
# With AVX2's lanes, as two registers, it shares AVX2's packed weights.
PORTABLE = Isa("portable", ("sse2",), lanes=8, tile_rows=2)
BY_MACHINE = {
    "x86_64": (AVX512_VNNI, AVX_VNNI, AVX2, PORTABLE),
    "aarch64": (Isa("portable", ("neon",), lanes=8, tile_rows=4),),
}


def available() -> list[Isa]:
    """The paths that this host runs, fastest first."""
    *faster, portable = BY_MACHINE[platform.machine()]
    return [*(isa for isa in faster if all(map(llvm.get_host_cpu_features().get, isa.features))), portable]


def chosen() -> Isa:
    paths = {isa.name: isa for isa in available()}
    if (name := os.environ.get(CHOICE) or next(iter(paths))) not in paths:
        raise no_such_path(paths)
    return paths[name]
