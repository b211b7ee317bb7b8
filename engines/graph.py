"""The typed operations that ONNX is lowered to, and that every native back end reads.

For one sample, every operation yields a float32 matrix of `rows` by `width`. In a window model the rows are time.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.engine import Floats
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.expression import Expression

Indices = NDArray[np.int64]
Reduction = Literal["sum", "dot", "product", "max", "min"]  # "dot" sums products that are not rounded on their own

POINTWISE = (
    "identity", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "gelu_tanh",
    "silu", "elu", "relu6", "softplus", "hardswish", "mish", "selu",
)  # fmt: skip


@dataclass(frozen=True)
class Activation:
    kind: str = "identity"  # one of POINTWISE or, on a chain's last layer, "softmax" or "log_softmax"
    alpha: float = 0.0  # the slope of leaky_relu, and the scale of elu


@dataclass(frozen=True, eq=False)
class Linear:
    """Float: y = activation(x @ weight.T + bias), with no scales and no multiplier.

    INT8: q = saturate(rint(x * input_multiplier / input_scale)), and
    y = activation(int32(q @ weight.T) * (input_scale * weight_scale) + bias).
    """

    name: str
    weight: NDArray[Any]  # (out, in): float32, or int8 in [-127, 127]
    weight_scale: Floats | None  # (out,)
    bias: Floats  # (out,)
    input_multiplier: Floats | None = None  # (in,)
    input_scale: float | None = None
    activation: Activation = field(default_factory=Activation)

    @property
    def is_int8(self) -> bool:
        return bool(self.weight.dtype == np.int8)

    @property
    def float_weight(self) -> Floats:
        """The weights of the same layer with its inputs left unquantized."""
        weight = self.weight if self.weight_scale is None else self.weight * self.weight_scale[:, None]
        return np.asarray(weight if self.input_multiplier is None else weight * self.input_multiplier, np.float32)

    @property
    def is_two_four(self) -> bool:
        """Whether each row has at most two weights in every four inputs. Its last group may be short."""
        inputs = self.weight.shape[1]
        flags = np.ascontiguousarray(np.pad(self.weight != 0, [(0, 0), (0, -inputs % 4)]))
        return inputs >= 4 and bool(np.bitwise_count(flags.view(np.uint32)).max() <= 2)


@dataclass(frozen=True)
class Slide:
    """How a kernel moves along one axis. Place `i` reads `i * stride + tap * dilation - padding` for each tap."""

    places: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def reads(self) -> Indices:
        """(places, taps) positions in the source. Those outside it are padding."""
        starts = np.arange(self.places, dtype=np.int64) * self.stride - self.padding
        return starts[:, None] + np.arange(self.taps) * self.dilation


@dataclass(eq=False)
class Operation:
    name: str
    sources: tuple["Operation", ...]
    rows: int
    width: int

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def source(self) -> "Operation":
        return self.sources[0]


@dataclass(eq=False)
class Input(Operation):
    """The sample, oldest row first."""


@dataclass(eq=False)
class Gather(Operation):
    index: Indices  # (rows, width) positions in the flattened source; -1 stands for zero


@dataclass(eq=False)
class Concat(Operation):
    """The sources' rows, side by side."""


@dataclass(eq=False)
class Map(Operation):
    """One expression for every place."""

    expression: Expression


@dataclass(eq=False)
class Reduce(Map):
    """The expression's terms, combined for each place."""

    kind: Reduction
    terms: int
    partials: int = 1  # terms are dealt out to this many partial results, which are then combined by halves
    layer: Linear | None = None  # the grouped convolution whose sums these are


@dataclass(eq=False)
class Lookup(Operation):
    """For each value of the source, that row of the table. One that is not the number of a row is an error."""

    table: Floats


@dataclass(eq=False)
class Normalize(Operation):
    kind: Literal["layer_norm", "softmax", "log_softmax"]
    group: int  # consecutive values that are normalized together
    epsilon: float = 0.0


@dataclass(eq=False)
class Patches(Operation):
    """Reads source rows laid out as (position, channel), in patches laid out as (time tap, across tap, channel)."""

    time: Slide
    across: Slide
    channels: int

    @property
    def is_padded(self) -> bool:
        limits = ((self.time, self.source.rows), (self.across, self.source.width // self.channels))
        return any(slide.reads().min() < 0 or slide.reads().max() >= limit for slide, limit in limits)


@dataclass(eq=False)
class Dense(Patches):
    """A linear layer on every patch: a convolution or, with one tap, a plain linear layer."""

    layer: Linear
    groups: int = 1  # the weights between two groups of channels are zeros


@dataclass(eq=False)
class Pool(Patches):
    kind: Literal["max", "sum"]


@dataclass(eq=False)
class Recurrent(Operation):
    """The hidden state after each row. The source holds the input products, gates in ONNX's order."""

    kind: Literal["lstm", "gru"]
    layer: Linear  # from the hidden state to the gates
    backwards: bool
    start: Floats | None = None  # (2, width): the hidden and the cell state before the first row, if not zeros


@dataclass(frozen=True, eq=False)
class Graph:
    input_shape: tuple[int, ...]
    outputs: int
    operations: list[Operation]  # sources first: the Input, and last of all one row of outputs
    features_first: bool = False  # a sample is the transpose of the Input's matrix

    def chain(self) -> list[Linear]:
        """The layers of a plain MLP over the flattened sample."""
        layers: list[Linear] = []
        for before, step in zip(self.operations, self.operations[1:], strict=False):
            follows = step.sources == (before,) and before.rows == 1
            if follows and isinstance(step, Dense) and reads_whole_row(step):
                layers.append(step.layer)
            elif follows and layers and step is self.operations[-1] and (kind := _softmax_of(layers[-1], step)):
                layers[-1] = replace(layers[-1], activation=Activation(kind))
            else:
                kind = "convolution" if isinstance(step, Dense) and follows else type(step).__name__.lower()
                raise Unsupported(f"node '{step.name}' ({kind}) does not fit a plain chain of linear layers")
        if not layers:
            raise Unsupported("the model has no linear layer")
        return layers


def reads_whole_row(step: Dense) -> bool:
    return step.time == step.across == Slide(1) and step.channels == step.source.width


def _softmax_of(layer: Linear, step: Operation) -> str | None:
    if isinstance(step, Normalize) and step.kind != "layer_norm" and step.group == step.width:
        return step.kind if layer.activation.kind == "identity" else None
    return None
