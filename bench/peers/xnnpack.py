"""XNNPACK as a peer, through LiteRT on one thread. A plain MLP is written straight to LiteRT's format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from sparsegate.engines.baseline import Prepare
from sparsegate.engines.engine import Floats
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Linear
from sparsegate.engines.lowering import lower
from sparsegate.engines.onnx_calls import Run
from sparsegate.engines.reference import activate

Form = Literal["fp32", "dynamic INT8", "static INT8"]
Operator, Type = schema.BuiltinOperator, schema.TensorType

TYPES = {"float32": Type.FLOAT32, "int8": Type.INT8, "int32": Type.INT32}
FUSED = {"identity": schema.ActivationFunctionType.NONE, "relu": schema.ActivationFunctionType.RELU}
SEPARATE = {"tanh": Operator.TANH, "sigmoid": Operator.LOGISTIC, "gelu": Operator.GELU}
FIXED_RANGES = {"tanh": (1 / 128, 0), "sigmoid": (1 / 256, -128)}  # LiteRT's scale and zero point for their results


def xnnpack(model: Path, form: Form, calibration: Floats) -> Prepare:
    layers = lower(model).chain()
    if unknown := {layer.activation.kind for layer in layers} - {*FUSED, *SEPARATE}:
        raise Unsupported(f"this peer is not written for {unknown.pop()}")

    def prepare(batch: int) -> Run:
        content = _Network(batch, form).write(layers, calibration.reshape(len(calibration), -1))
        interpreter = Interpreter(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
        source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
        inner = interpreter._interpreter  # under the wrapper that counts references on each call
        put, invoke, get = inner.SetTensor, inner.Invoke, inner.GetTensor

        def run(features: Floats) -> Floats:
            put(source, features.reshape(batch, -1) if features.ndim > 2 else features)
            invoke()
            return get(result)  # type: ignore[no-any-return]

        return run

    return prepare


class _Network:
    def __init__(self, batch: int, form: Form) -> None:
        self.batch, self.form = batch, form
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])

    def write(self, layers: Sequence[Linear], values: Floats) -> bytes:
        """In the static form every tensor between the ends is INT8, with the range that `values` give it."""
        x = self._activations(values)
        self.graph.inputs = [x]
        if static := self.form == "static INT8":
            x = self._apply(Operator.QUANTIZE, [x], self._activations(values, _range(values)))
        for layer in layers:
            sums, kind = values @ layer.float_weight.T + layer.bias, layer.activation.kind
            values = activate(layer.activation, sums)
            kept = values if kind in FUSED else sums
            options = schema.FullyConnectedOptionsT(FUSED.get(kind, FUSED["identity"]))
            result = self._activations(kept, _range(kept) if static else None)
            x = self._apply(Operator.FULLY_CONNECTED, [x, *self._weights(layer, x)], result, options)
            if kind in SEPARATE:
                result = self._activations(values, FIXED_RANGES.get(kind, _range(values)) if static else None)
                x = self._apply(SEPARATE[kind], [x], result)
        self.graph.outputs = [self._apply(Operator.DEQUANTIZE, [x], self._activations(values)) if static else x]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _weights(self, layer: Linear, x: int) -> tuple[int, int]:
        weight, bias = layer.float_weight, layer.bias.astype(np.float32)
        if self.form == "fp32":
            return self._constant(weight), self._constant(bias)
        scales = np.maximum(abs(weight).max(1), 1e-12) / 127
        codes = self._constant(np.rint(weight / scales[:, None]).astype(np.int8), scales)
        if self.form == "dynamic INT8":
            return codes, self._constant(bias)
        scales = scales * self.graph.tensors[x].quantization.scale[0]
        return codes, self._constant(np.rint(bias / scales).clip(-(2**30), 2**30).astype(np.int32), scales)

    def _constant(self, values: NDArray[Any], scales: Floats | None = None) -> int:
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        tensor = schema.TensorT(list(values.shape), TYPES[values.dtype.name], len(self.model.buffers) - 1)
        return self._add(tensor, [] if scales is None else scales.tolist(), 0)

    def _activations(self, like: Floats, quantized: tuple[float, int] | None = None) -> int:
        tensor = schema.TensorT([self.batch, like.shape[1]], Type.INT8 if quantized else Type.FLOAT32)
        return self._add(tensor, [quantized[0]], quantized[1]) if quantized else self._add(tensor, [], 0)

    def _add(self, tensor: Any, scales: list[float], zero_point: int) -> int:
        tensor.name = str(len(self.graph.tensors))
        if scales:
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[zero_point] * len(scales))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def _apply(self, code: int, inputs: list[int], result: int, options: Any = None) -> int:
        kind = schema.BuiltinOptions.FullyConnectedOptions if options else schema.BuiltinOptions.NONE
        self.graph.operators.append(schema.OperatorT(len(self.model.operatorCodes), inputs, [result], kind, options))
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        return result


def _range(values: Floats) -> tuple[float, int]:
    low, high = min(float(values.min()), 0), max(float(values.max()), 1e-12)
    return (high - low) / 255, round(-128 - 255 * low / (high - low))
