"""Look inside an ONNX model as it runs: which units are active, and which INT8 inputs are clipped."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from sparsegate.engines.signature import fed_inputs, read
from sparsegate.exporter.monitor.served import portable_session
from sparsegate.parity.data.market import Floats
from sparsegate.parity.drift.baselines import Key

ACTIVATIONS = {
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Elu", "Selu", "Celu", "Gelu", "Erf", "Softplus", "Mish"),
    *("Sigmoid", "Tanh", "HardSigmoid", "HardSwish"),
}
RECURRENT = {"LSTM", "GRU", "RNN"}
WEIGHTED = {"Gemm", "MatMul", "Conv", *RECURRENT}
INT8_EDGE = 127.5  # in steps of the scale: anything larger is clipped
VALUES_IN_A_BATCH = 1 << 15  # of input; a convolution's activations are a hundred times as many


@dataclass(frozen=True)
class _Units:
    layer: str
    tensor: str  # before the activation, so that "not above zero" means inactive for every kind
    axis: int


@dataclass(frozen=True)
class _Quantizer:
    layer: str
    tensor: str
    scale: float


class Activations:
    def __init__(self, model: Path) -> None:
        proto = read(model)
        self._input, self._output = fed_inputs(proto)[0].name, proto.graph.output[0].name
        graph = _Graph(proto.graph)
        self._units, self._quantizers = graph.units(), graph.quantizers()
        watched = {point.tensor for point in self._units} | {point.tensor for point in self._quantizers}
        self._extra = sorted(watched - {self._input, self._output})
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._extra)
        self._session = portable_session(proto)

    def __call__(self, inputs: Floats) -> tuple[Floats, dict[Key, float]]:
        """The outputs, and each layer's measures over these inputs."""
        outputs, names = [], [self._output, *self._extra]
        active: dict[str, NDArray[np.float64] | float] = defaultdict(float)  # each unit's share of positive values
        clipped: dict[str, float] = defaultdict(float)
        size = max(VALUES_IN_A_BATCH // inputs[0].size, 1)
        for start in range(0, len(inputs), size):
            batch = inputs[start : start + size]
            values = dict(zip(names, self._session.run(names, {self._input: batch}), strict=True)) | {
                self._input: batch
            }
            outputs.append(values[self._output].reshape(len(batch), -1))
            share = len(batch) / len(inputs)
            for units in self._units:
                positive = np.moveaxis(values[units.tensor] > 0, units.axis, 0)
                active[units.layer] += share * positive.mean(axis=tuple(range(1, positive.ndim)))
            for quantizer in self._quantizers:
                clipped[quantizer.layer] += share * np.mean(
                    np.abs(values[quantizer.tensor]) > INT8_EDGE * quantizer.scale
                )
        measures = {("activation sparsity", layer): float(1 - np.mean(shares)) for layer, shares in active.items()}
        measures |= {("dead units", layer): float(np.mean(shares == 0)) for layer, shares in active.items()}
        measures |= {("INT8 saturation", layer): float(share) for layer, share in clipped.items()}
        return np.concatenate(outputs), measures


class _Graph:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(graph.node)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.producer = {output: node for node in self.nodes for output in node.output}
        self.consumer = {name: node for node in reversed(self.nodes) for name in node.input}

    def units(self) -> list[_Units]:
        """The first activation after each weighted layer, and each recurrent layer's state."""
        found: dict[int, _Units] = {}
        for node in self.nodes:
            layer = node if node.op_type in RECURRENT else self._layer_before(node)
            if layer is not None and (layer is node or node.op_type in ACTIVATIONS) and id(layer) not in found:
                tensor = next(filter(None, node.output)) if layer is node else node.input[0]
                name = self._name(layer, [units.layer for units in found.values()])
                found[id(layer)] = _Units(name, tensor, 1 if layer.op_type == "Conv" else -1)
        return list(found.values())

    def quantizers(self) -> list[_Quantizer]:
        found: list[_Quantizer] = []
        for node in self.nodes:
            if (
                node.op_type == "QuantizeLinear"
                and node.input[0] not in self.constants
                and node.input[1] in self.constants
            ):
                layer = node
                while layer.op_type not in WEIGHTED and layer.output[0] in self.consumer:
                    layer = self.consumer[layer.output[0]]
                scale = float(onnx.numpy_helper.to_array(self.constants[node.input[1]]).max())
                found.append(_Quantizer(self._name(layer, [q.layer for q in found]), node.input[0], scale))
        return found

    def _layer_before(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        while sources := [self.producer[name] for name in node.input if name in self.producer]:
            node = sources[0]
            if node.op_type in WEIGHTED:
                return node
        return None

    def _name(self, layer: onnx.NodeProto, taken: list[str]) -> str:
        """The user's name for the layer, which survives in the name of its weight or its bias."""
        nearby = [layer, *(self.producer.get(name) for name in layer.input[1:2]), self.consumer.get(layer.output[0])]
        stored = [name for node in nearby if node for name in node.input if name in self.constants and "." in name]
        name = stored[0].rpartition(".")[0] if stored else layer.name or layer.op_type
        return f"{name} ({len(taken) + 1})" if name in taken else name
