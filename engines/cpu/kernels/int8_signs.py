"""How AVX2 multiplies inputs of both signs exactly, though vpmaddubsw wants one operand unsigned.

Negating a byte would take the multiplier's own ports. Complementing it does not, and ~b = -b - 1 is off by an amount
that is known before the sum begins:

- Dense weights: |x| times the weight, complemented where x is negative. The sum falls short by those |x|.
- 2:4 weights: |w| times the input, complemented where w is negative. The sum falls short by those |w|. The shuffle
  that picks the inputs picks the complements too, so the signs cost nothing.
"""

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import I8, I16, I32, Value, Variable
from sparsegate.engines.cpu.isa import AVX2
from sparsegate.engines.cpu.kernels.quantizer import SEGMENT

LARGEST_PAIR = 32767 // 127  # two unsigned inputs that total no more cannot saturate vpmaddubsw
BYTES = ir.vector(I8, SEGMENT)


def shortfall(magnitudes: Value, width: int) -> Value:
    """The total of a row's negative inputs, as a magnitude. Its masks follow its `width` magnitudes."""
    total = Variable(ir.constant(ir.vector(I32, AVX2.lanes), 0))
    with ir.loop(width, SEGMENT) as place:
        total.value = AVX2.dot(total.value, magnitudes.at(place).load(BYTES), magnitudes.at(width + place).load(BYTES))
    return ir.call("llvm.vector.reduce.add.v8i32", I32, total.value) * -1


def add_complements(codes: Value, width: int) -> None:
    """In place, follow every four codes with their complements."""
    with ir.loop(width, SEGMENT) as done:
        place = width - SEGMENT - done  # backwards, so that nothing is overwritten before it is read
        x = codes.at(place).load(BYTES).split(I32)
        codes.at(place * 2).store(x.shuffle((lane + side for lane in range(8) for side in (0, 8)), x ^ -1))


def try_lifting(rows: list[Value], width: int) -> Value:
    """Add a constant that makes some rows unsigned, if no pair of inputs can then saturate. Returns it, or -1.

    That spares an instruction for each product, and after GELU and its kin the inputs are barely negative.
    """

    def signed(codes: Value) -> Value:
        masks = codes.at(width).load(BYTES)
        return (codes.load(BYTES) ^ masks) - masks

    lowest, highest = Variable(ir.constant(BYTES, 0)), Variable(ir.constant(ir.vector(I16, SEGMENT // 2), 0))
    with ir.loop(width, SEGMENT) as place:
        for x in (signed(row.at(place)) for row in rows):
            lowest.value = lowest.value.min(x)
            highest.value = highest.value.max(AVX2.pair_sums(x.like(1), x))
    lift = ir.call("llvm.vector.reduce.smin.v32i8", I8, lowest.value).convert("sext", I16) * -1
    fits = (highest.value + lift * 2 > LARGEST_PAIR).bits().equals(0)
    with ir.when(fits), ir.loop(width, SEGMENT) as place:
        lifted = [signed(row.at(place)) + lift.convert("trunc", I8) for row in rows]  # all first: a row may repeat
        for row, codes in zip(rows, lifted, strict=True):
            row.at(place).store(codes)
    return fits.select(lift, -1).convert("sext", I32)
