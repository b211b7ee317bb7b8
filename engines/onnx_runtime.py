"""The `onnxruntime` target: any model, on CUDA where the host has a GPU and otherwise on the CPU."""

import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from sparsegate.engines import cuda
from sparsegate.engines.cuda import card
from sparsegate.engines.engine import Floats, LayerRun, Options, non_finite
from sparsegate.engines.errors import BadRelease, HostLacks, Unsupported
from sparsegate.engines.onnx_calls import BoundSession, Run
from sparsegate.engines.signature import read, signature_of
from sparsegate.engines.tiered import TieredEngine, quick_test

SERVES_DENSE = True
FILE = "engine.json"
FORMAT_VERSION = 1
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# A batch runs on the CPU in pieces of this many features. Whole, 4,096 of DeepLOB's windows take 5 GB.
PIECE_VALUES = 1 << 18

# The first would undo `_prepared`. The second quantizes float weights and biases, which changes the model.
HARMFUL_PASSES = {"ConstantSharing", "WeightBiasQuantization"}

INTEGER_KERNELS = frozenset(
    {"QGemm", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
    | {"QLinearConv", "ConvInteger", "DynamicQuantizeLSTM"}
)
FLOAT_KERNELS = frozenset(
    {"Gemm", "FusedGemm", "MatMul", "FusedMatMul", "Conv", "FusedConv", "NhwcFusedConv", "LSTM", "GRU", "RNN"}
)


class OnnxRuntime(TieredEngine):
    target = "onnxruntime"

    def __init__(self, model: Path, provider: str, options: Options) -> None:
        proto = read(model)
        super().__init__(*signature_of(proto, model), options)
        self.provider = provider
        self._model = _prepared(proto, provider)
        # A resident kernel that spins on the card has to step aside for other CUDA work.
        self._turn = card.exclusive if provider == CUDA else contextlib.nullcontext
        self._calls = BoundSession(self._open(), self.input_shape, self.outputs)
        self._piece = max(PIECE_VALUES // math.prod(self.input_shape), 1) if provider == CPU else sys.maxsize

    def _open(self, optimized: Path | None = None) -> Any:
        onnxruntime = library()
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.options.threads
        settings.log_severity_level = 3
        settings.optimized_model_filepath = str(optimized or "")
        # Without VNNI the default kernel saturates its 16-bit pair sums. Where there is VNNI, this changes nothing.
        settings.add_session_config_entry("session.x64quantprecision", "1")
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self.provider == CUDA:
            onnxruntime.preload_dlls()
        providers = [(CUDA, {"use_tf32": "0"})] if self.provider == CUDA else [CPU]
        try:
            with self._turn():
                session = onnxruntime.InferenceSession(
                    self._model, settings, providers, enable_fallback=0, disabled_optimizers=HARMFUL_PASSES
                )
        except Exception as error:  # its errors share no base class
            raise Unsupported(f"ONNX Runtime cannot open the model with {self.provider}: {error}") from error
        if self.provider == CUDA:
            _require_cuda(session)
        return session

    def __call__(self, features: Floats, out: Floats | None = None) -> Floats:
        # The general route takes twice as long as a small model, so plain arrays that make one piece go round it.
        run = self._surely_own(features) and (self._calls.bound.get(features.shape) or self._in_one_piece(features))
        if not run:
            return super().__call__(features, out)
        result = run(features)
        if not self._finite(result):
            raise non_finite(features)
        if out is None:
            out = result.copy()
        else:
            self.checked(features, out)[1][...] = result
        self.count(len(out))
        return out

    @cached_property
    def _finite(self) -> Callable[[Floats], bool]:
        return quick_test(None, self.options, (self.outputs,))

    def _in_one_piece(self, features: Floats) -> Run | None:
        fits = self.provider == CPU and 0 < len(features) <= self._piece
        return self._calls.of(len(features)) if fits else None

    def run(self, features: Floats, out: Floats) -> None:
        with self._turn():
            for start in range(0, len(features), self._piece):
                piece = features[start : start + self._piece]
                out[start : start + self._piece] = self._calls.of(len(piece))(piece)

    def layers(self) -> list[LayerRun]:
        """Read from the graph that ONNX Runtime makes of the model on this host."""
        with tempfile.TemporaryDirectory() as folder:
            self._open(Path(folder) / "optimized.onnx")
            nodes = onnx.load(Path(folder) / "optimized.onnx").graph.node
        device = "cuda" if self.provider == CUDA else "cpu"
        return [
            LayerRun(
                node.name, "int8" if node.op_type in INTEGER_KERNELS else "fp32", "no", f"{device}: {node.op_type}"
            )
            for node in nodes
            if node.op_type in INTEGER_KERNELS | FLOAT_KERNELS
        ]


def unavailable() -> str | None:
    if find_spec("onnxruntime") is None:
        return "onnxruntime must be installed: install sparsegate with its `build` or `gpu` extra"
    return None


def build(model: Path, folder: Path, options: Options) -> None:
    provider = CUDA if cuda.gpu() else CPU
    if provider not in _installed():
        raise Unsupported(
            "this host has a GPU, and its onnxruntime has no CUDA provider. Install sparsegate with its `gpu` extra, "
            "or set CUDA_VISIBLE_DEVICES to nothing to build for the CPU"
        )
    OnnxRuntime(model, provider, options)
    (folder / FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "provider": provider}, indent=2))


def load(model: Path, folder: Path, options: Options) -> OnnxRuntime:
    fields = json.loads((folder / FILE).read_text())
    if fields["format_version"] != FORMAT_VERSION:
        raise BadRelease(f"{folder / FILE} has format {fields['format_version']}, and this reads {FORMAT_VERSION}")
    if fields["provider"] == CUDA and not (cuda.gpu() and CUDA in _installed()):
        raise HostLacks("it was gated on CUDA, so it needs an NVIDIA GPU and onnxruntime-gpu")
    return OnnxRuntime(model, fields["provider"], options)


def library() -> Any:
    """ONNX Runtime, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _installed() -> list[str]:
    return list(library().get_available_providers())


def _prepared(proto: onnx.ModelProto, provider: str) -> bytes:
    """The same model, with its INT8 weights stored as ONNX Runtime needs them."""
    graph = proto.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    filters = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for node in [node for node in graph.node if node.op_type == "DequantizeLinear" and set(node.input) <= set(stored)]:
        arrays = [onnx.numpy_helper.to_array(stored[name]) for name in node.input]
        if provider == CUDA or node.output[0] in filters:
            # It has no integer kernel for these, and would dequantize their weights on every call.
            (weights,) = ReferenceEvaluator(node).run(None, dict(zip(node.input, arrays, strict=True)))
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weights), node.output[0]))
            graph.node.remove(node)
        else:
            # Its cure for saturation fails on layers that share a tensor, as exporters make equal zero points do.
            own = [*arrays, np.zeros(arrays[1].shape, arrays[0].dtype)][:3]
            node.input[:] = [f"{node.output[0]}.{part}" for part in ("integers", "scale", "zero_point")]
            graph.initializer.extend(map(onnx.numpy_helper.from_array, own, node.input))
    return bytes(proto.SerializeToString())


def _require_cuda(session: Any) -> None:
    """ONNX Runtime only warns when it leaves the model or a layer on the CPU, where only shape arithmetic belongs."""
    if CUDA not in session.get_providers():
        raise HostLacks("ONNX Runtime could not start CUDA: check that CUDA and cuDNN match this onnxruntime-gpu")
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            if part.ep_name != CUDA and node.op_type in INTEGER_KERNELS | FLOAT_KERNELS:
                raise Unsupported(f"ONNX Runtime would run node '{node.name}' ({node.op_type}) on the CPU, not on CUDA")
