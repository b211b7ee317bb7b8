"""Code that asks the CPU which instruction sets it runs."""

from collections.abc import Sequence

from llvmlite import ir

from sparsegate.engines.cpu.ir import I32, Index, Value, Variable, builder, constant, when
from sparsegate.engines.cpu.isa import Isa

EAX, EBX, ECX = range(3)
# The leaf, subleaf, register and bit of each feature.
BITS = {
    **{"fma": (1, 0, ECX, 12), "popcnt": (1, 0, ECX, 23), "osxsave": (1, 0, ECX, 27)},
    **{"bmi": (7, 0, EBX, 3), "avx2": (7, 0, EBX, 5), "bmi2": (7, 0, EBX, 8), "avxvnni": (7, 1, EAX, 4)},
    **{"avx512f": (7, 0, EBX, 16), "avx512dq": (7, 0, EBX, 17), "avx512bw": (7, 0, EBX, 30)},
    **{"avx512vl": (7, 0, EBX, 31), "avx512vnni": (7, 0, ECX, 11)},
}
YMM_STATE, ZMM_STATE = 0x06, 0xE6  # the bits of XCR0 that say that the kernel saves such registers


def runnable(paths: Sequence[Isa]) -> Index:
    """A bit for each path that this CPU runs, the first lowest."""
    found = Variable(0)
    for number, isa in enumerate(paths):
        if isa.name == "portable":
            found.value |= 1 << number
            continue
        has_all = _has("osxsave")
        for feature in isa.features:
            has_all &= _has(feature)
        with when(has_all):
            state = ZMM_STATE if "avx512f" in isa.features else YMM_STATE
            found.value |= (_instruction("xgetbv", "={ax},={dx},{cx}", 0)[0] & state).equals(state).bits() << number
    return found.value


def _has(feature: str) -> Value:
    leaf, subleaf, register, bit = BITS[feature]
    return (_instruction("cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", leaf, subleaf)[register] >> bit & 1).equals(1)


def _instruction(name: str, constraints: str, *inputs: int) -> list[Value]:
    count = constraints.count("=")
    kind = ir.FunctionType(ir.LiteralStructType([I32] * count), [I32] * len(inputs))
    result = builder().asm(kind, name, constraints, [constant(I32, number).raw for number in inputs], side_effect=True)
    return [Value(builder().extract_value(result, register)) for register in range(count)]
