"""What every kernel of a linear layer is given, and how it turns sums into outputs."""

from dataclasses import dataclass

from sparsegate.engines.cpu.ir import F32, Index, Value, round_up

LINE = 64  # bytes in a cache line
OUTPUT_TERMS, OUTPUT_PADDING = ("bias", "scale", "weight_totals"), 128  # the most outputs that a kernel takes at once


def odd_lines(size: int) -> int:
    """A stride for rows of `size` bytes that spreads them over all of a cache's sets."""
    return (-(-size // LINE) | 1) * LINE


@dataclass(frozen=True)
class LayerShape:
    """The constants of a layer's code. Layers that have the same ones share their kernels."""

    inputs: int
    outputs: int
    x_stride: int  # floats from one row to the next
    out_stride: int
    slope: float  # of the outputs below zero: 0 for ReLU, and at most 1
    pauses: bool = False  # it leaves its bare sums in `out`
    resumes: bool = False  # it goes on from the sums that another left there

    @property
    def term_offsets(self) -> dict[str, int]:
        """Where the layer's vectors lie in one block, each padded with zeros. A float layer has only the first."""
        size, inputs = 4 * round_up(self.outputs, OUTPUT_PADDING) + LINE, 4 * round_up(self.inputs, 32)
        offsets = {name: number * size for number, name in enumerate((*OUTPUT_TERMS, "multiplier"))}
        return offsets | {"input_scale": 3 * size + inputs, "limits": 3 * size + inputs + 4}


@dataclass(frozen=True)
class Rows:
    layer: LayerShape
    weights: Value
    terms: Value
    x: Value
    out: Value
    scratch: Value
    count: Index = 1

    def term(self, name: str) -> Value:
        return self.terms.at(self.layer.term_offsets[name])

    @property
    def input_scale(self) -> Value:
        return self.term("input_scale").load(F32)

    def input(self, row: Index) -> Value:
        return self.x.at(row * (self.layer.x_stride * 4))

    def output(self, row: Index) -> Value:
        return self.out.at(row * (self.layer.out_stride * 4))

    def finish(self, row: Index, first: Index, sums: Value, whole: bool = False) -> None:
        """Turn the sums of the outputs from `first` on into floats, and store them. Padding may be overwritten."""
        place = self.output(row).at(first * 4)
        if self.layer.pauses:
            values = sums.convert("bitcast", F32)
        elif sums.element == F32:
            values = self.rectified(first, sums)
        else:
            sums = (sums + place.load(sums.type) if self.layer.resumes else sums).convert("sitofp", F32)
            values = self.rectified(first, sums * self.term("scale").at(first * 4).load(sums.type))
        room = min(self.layer.out_stride, round_up(self.layer.outputs, sums.lanes))
        place.store_first(sums.lanes if whole else room - first, values)

    def rectified(self, first: Index, sums: Value) -> Value:
        """Add the bias, and apply the activations that cost next to nothing."""
        values = sums + self.term("bias").at(first * 4).load(sums.type)
        return values if self.layer.slope == 1 else values.max(values.fma(self.layer.slope, 0))
