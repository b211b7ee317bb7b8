"""One row after a ReLU: read only the weights of the inputs that are not zero.

At batch 1 each weight is used once, so time goes on bytes, and about half of them meet a zero. The weights are
stored input by input. For each strip of outputs, the live columns are added to sums that stay in registers.
"""

from dataclasses import dataclass

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, I8, I32, I64, Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels.quantizer import SEGMENT, Coding, quantize
from sparsegate.engines.cpu.kernels.rows import LINE, Rows, odd_lines

STRIP_VECTORS = 8  # registers of sums
AHEAD = 32  # cache lines in flight: the hardware cannot guess which column is next
SLACK = 3 * AHEAD  # entries past the end of the list that may be touched
SET_BITS = b"".join(bytes(bit for bit in range(8) if mask >> bit & 1).ljust(8, b"\0") for mask in range(257))


def scratch_bytes(inputs: int) -> int:
    return 9 * (inputs + SEGMENT + SLACK)


def column_bytes(isa: Isa, outputs: int, item_bytes: int) -> int:
    return odd_lines(round_up(outputs, STRIP_VECTORS * isa.lanes) * item_bytes)


@dataclass(frozen=True)
class Live:
    """The list of the inputs that are not zero: each one's value, and the offset of its column."""

    values: Value
    offsets: Value
    count: Variable

    def append(self, first: Index, x: Value, is_live: Value, stride: int) -> None:
        """Eight inputs at a time, from a table: a branch on each would be a coin toss."""
        item, set_bits, bits = 1 if x.element == I8 else 4, ir.table("set_bits", SET_BITS), is_live.bits()
        for start in range(0, x.lanes, 8):
            mask = bits.unsigned_shift(start) & 0xFF
            places = set_bits.at(mask * 8).load(ir.vector(I8, 8)).convert("zext", I32)
            if item == 1:  # byte shuffles are 16 wide
                kept = x.shuffle([*range(start, start + 8)] * 2).lookup(set_bits.at(mask * 8).load(ir.vector(I8, 16)))
            else:
                kept = x.shuffle(range(start, start + 8)).lookup(places)
            self.values.at(self.count.value * item).store(kept)
            offsets = (places + ir.as_value(first + start).convert("trunc", I32)) * stride
            self.offsets.at(self.count.value * 4).store(offsets)
            self.count.value += ir.call("llvm.ctpop.i64", I64, mask)

    def column(self, strip: Value, place: Value) -> Value:
        return strip.at(self.offsets.at(place * 4).load(I32).convert("zext", I64))


def live_columns(isa: Isa, int8: bool, rows: Rows) -> Index:
    """Gives nonzero if the quantizer met a NaN."""
    layer, item, strip_outputs = rows.layer, 1 if int8 else 4, STRIP_VECTORS * isa.lanes
    inputs, stride = layer.inputs, column_bytes(isa, layer.outputs, item)
    room = round_up(inputs, SEGMENT) + SLACK
    live, codes = Live(rows.scratch, rows.scratch.at(room * 4), Variable(0)), rows.scratch.at(room * 8)
    met_nan: Index = 0
    group = 4 if int8 else 1
    if int8:
        met_nan = quantize(isa, Coding.UNSIGNED, inputs, rows.term("multiplier"), rows.input_scale, rows.x, codes)
        with ir.loop(inputs, SEGMENT) as first:
            x = codes.at(first).load(ir.vector(I8, SEGMENT))
            live.append(first, x, x.differs(0), stride)
        # Fill the last group with zeros, times the first column.
        live.values.at(live.count.value).store(ir.constant(I32, 0))
        live.offsets.at(live.count.value * 4).store(ir.constant(ir.vector(I32, group), 0))
        live.count.value = round_up(live.count.value, group)
    else:
        for index, x, _ in ir.vectors(rows.x, inputs, 8):
            live.append(index, x, x.differs(0) | x.is_nan(), stride)

    # Past its end, the list names the start of the next strip, for fetching early.
    lines = range(0, strip_outputs * item, LINE)
    ahead = AHEAD // len(lines)
    live.offsets.at(live.count.value * 4).store(live.offsets.load(ir.vector(I32, ahead)) + strip_outputs * item)

    for start, _ in ir.blocks(round_up(layer.outputs, strip_outputs), [strip_outputs]):
        strip, zero = rows.weights.at(start * item), ir.constant(ir.vector(I32 if int8 else F32, isa.lanes), 0)
        sums = [Variable(zero) for _ in range(STRIP_VECTORS)]
        with ir.loop(live.count.value, group) as place:
            for later in range(ahead, ahead + group):
                for line in lines:
                    live.column(strip, place + later).at(line).prefetch()
            columns = [live.column(strip, place + later) for later in range(group)]
            (_add_bytes if int8 else _add_floats)(isa, sums, live.values.at(place * item), columns)
        for index, total in enumerate(sums):
            rows.finish(0, start + index * isa.lanes, total.value)
    return met_nan


def _add_floats(isa: Isa, sums: list[Variable], values: Value, columns: list[Value]) -> None:
    for index, total in enumerate(sums):
        weights = columns[0].at(index * isa.bytes).load(ir.vector(F32, isa.lanes))
        total.value = weights.fma(values.load(F32), total.value)


def _add_bytes(isa: Isa, sums: list[Variable], values: Value, columns: list[Value]) -> None:
    """Interleave four columns by bytes and then by pairs, so that each 32-bit lane holds one output's weights."""
    x = values.load(I32).splat(isa.lanes).split(I8)
    for part in range(STRIP_VECTORS // 4):
        a, b, c, d = (column.at(part * isa.bytes).load(ir.vector(I8, isa.bytes)) for column in columns)
        halves = zip(_interleave(a, b, 1), _interleave(c, d, 1), strict=True)
        quads = [quad for left, right in halves for quad in _interleave(left, right, 2)]
        for total, quad in zip(sums[4 * part : 4 * part + 4], quads, strict=True):
            total.value = isa.dot(total.value, x, quad)


def _interleave(left: Value, right: Value, width: int) -> list[Value]:
    """As x86's unpack-low and unpack-high do: `width` bytes from each vector in turn, within each 16."""
    order = [
        source + block + start + byte
        for block in range(0, left.lanes, 16)
        for start in range(0, 8, width)
        for source in (0, left.lanes)
        for byte in range(width)
    ]
    return [left.shuffle((index + half for index in order), right) for half in (0, 8)]
