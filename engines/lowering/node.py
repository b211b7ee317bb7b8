"""One ONNX node, with the values of its inputs."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Indices, Operation

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class View:
    """An ONNX value that depends on the features, as a rearrangement of what one operation yields.

    Reshapes, transposes and slices act on `index` alone, so they cost nothing unless a layer needs another order.
    """

    of: Operation
    index: Indices  # shaped like the ONNX value: sample * of.size + position in the operation's matrix
    batch: int
    int8_scale: float | None = None  # set once the value has been rounded to INT8 with this scale
    integers: bool = False  # between QuantizeLinear and DequantizeLinear
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))  # in ONNX. Operations hold every type as float32


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    integers: NDArray[np.int8]
    scale: Array  # broadcasts against the integers

    def dequantized(self) -> Array:
        return np.asarray(self.integers * self.scale, np.float32)


Value = View | QuantizedWeight | Array | None
Operand = View | Array | float

# By name. A node that cannot be lowered yields its error, which matters only if the output comes to depend on it:
# the Erf inside a GELU does not.
Values = dict[str, Value | Unsupported]


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    inputs: list[Value]
    opset: int
    exact: bool = False  # it must round as ONNX says
    final: bool = False  # it gives the model's outputs
    used: tuple[bool, ...] = ()  # whether anything reads each of its outputs
    label: str = ""  # names a part of it

    @property
    def name(self) -> str:
        return self.label or self.proto.name or self.proto.output[0]

    @property
    def kind(self) -> str:
        return self.proto.op_type

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.proto.attribute}
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}

    def refuse(self, reason: str) -> Unsupported:
        return Unsupported(f"node '{self.name}' ({self.kind}) {reason}")

    def require(self, **allowed: object) -> None:
        """Refuse attributes that are set to anything but these values."""
        for name, value in allowed.items():
            if self.attributes.get(name, value) != value:
                raise self.refuse(f"has {name}={self.attributes[name]}, which the native engines do not run")

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def view(self, position: int = 0, rounded: bool = False) -> View:
        """An input that depends on the features. Only a caller that applies `int8_scale` may pass `rounded`."""
        value = self.inputs[position]
        if not isinstance(value, View):
            raise self.refuse(f"takes a constant as input {position}, where the native engines need the features")
        if value.integers or (value.int8_scale is not None and not rounded):
            raise self.refuse("takes quantized values, and is not an INT8 linear layer or convolution")
        return value

    def constant(self, position: int, default: object = None) -> Array:
        value = self.inputs[position] if self.has(position) else default
        if isinstance(value, View):
            raise self.refuse(f"has an input {position} that depends on the features, and not a constant")
        return value.dequantized() if isinstance(value, QuantizedWeight) else np.asarray(value)

    def operand(self, position: int) -> View | Array:
        return self.view(position) if isinstance(self.inputs[position], View) else self.constant(position)

    def operands(self) -> list[View | Array]:
        return [self.operand(position) for position in range(len(self.inputs))]

    def type_of(self, position: int) -> np.dtype[Any]:
        value = self.inputs[position]
        return value.dtype if isinstance(value, View | np.ndarray) else np.dtype(np.float32)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type_of(0)

    def evaluate(self, replaced: dict[int, Array] | None = None) -> list[Array]:
        """Run ONNX's own implementation of the node on its constants, and on arrays in place of other inputs."""
        replaced = replaced or {}
        feeds = {
            f"input_{place}": replaced[place] if place in replaced else self.constant(place)
            for place in range(len(self.inputs))
            if self.has(place)
        }
        names = [f"input_{place}" if self.has(place) else "" for place in range(len(self.inputs))]
        alone = onnx.helper.make_node(self.kind, names, self.proto.output)
        alone.attribute.extend(self.proto.attribute)
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        # Some operators, such as Gelu, have a definition only once their inputs' types are known.
        typed = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)
            for name, value in feeds.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in alone.output]
        model = onnx.helper.make_model(onnx.helper.make_graph([alone], "node", typed, outputs), opset_imports=opsets)
        try:
            with np.errstate(all="ignore"):
                return [np.asarray(value) for value in ReferenceEvaluator(model).run(None, feeds)]
        except Exception as error:  # the evaluator passes on whatever NumPy raises
            raise self.refuse(f"cannot be worked out for every batch size: {error}") from error
