"""OpenVINO as a peer: on one thread, with static shapes, and sending nothing to anyone."""

import functools
import importlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import onnx

from sparsegate.engines.baseline import Prepare
from sparsegate.engines.engine import Floats
from sparsegate.engines.onnx_calls import BOUND_BYTES, Run
from sparsegate.engines.signature import signature

SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_NUM_THREADS": 1,
    "INFERENCE_PRECISION_HINT": "f32",  # or float layers become bf16 on some CPUs
    "ENABLE_CPU_PINNING": False,  # pinning would stay with the thread when the next runner's turn comes
}
PLAIN = frozenset({"Gemm", "MatMul", "Add", "Relu", "QuantizeLinear", "DequantizeLinear"})


def import_openvino() -> Any:
    """Its model converter reports each import to Intel. The runtime does without it, so keep it from loading."""
    blocked = [name for name in ("openvino.tools.ovc", "openvino_telemetry") if name not in sys.modules]
    sys.modules.update(cast(Any, dict.fromkeys(blocked)))
    try:
        return importlib.import_module("openvino")
    finally:
        for name in blocked:
            del sys.modules[name]


def open_vino(model: Path, batches: Sequence[int]) -> Prepare:
    """Its fusion pass crashes the whole process on some graphs, so any but the plainest is tried in a child first."""
    import_openvino()
    plain = all(node.op_type in PLAIN for node in onnx.load(model).graph.node)
    for fusion in ("ENABLE", "DISABLE"):
        trial = [sys.executable, "-m", __name__, str(model), fusion, *map(str, batches)]
        if plain or subprocess.run(trial, capture_output=True, check=False).returncode >= 0:
            return _open(model, fusion)
    raise RuntimeError("it crashes on this graph")


@functools.cache
def _core() -> Any:
    """One for the process: cores that close out of order leave a freed signal stack, and Ctrl-C then crashes."""
    return import_openvino().Core()


def _open(model: Path, fusion: str) -> Prepare:
    openvino, core = import_openvino(), _core()
    network, (shape, _) = core.read_model(model), signature(model)

    def prepare(batch: int) -> Run:
        network.reshape([batch, *shape])
        request = core.compile_model(network, "CPU", SETTINGS | {"SNIPPETS_MODE": fusion}).create_infer_request()
        source = request.get_input_tensor()
        buffer, out = source.data, cast(Floats, request.get_output_tensor().data)
        infer = super(openvino.InferRequest, request).infer  # under the wrapper that converts inputs and outputs

        def copied(features: Floats) -> Floats:
            buffer[...] = features
            infer(source, True, False)
            return out

        def shared(features: Floats) -> Floats:
            infer(openvino.Tensor(features, shared_memory=True), True, False)
            return out

        return copied if buffer.nbytes <= BOUND_BYTES else shared

    return prepare


if __name__ == "__main__":
    list(map(_open(Path(sys.argv[1]), sys.argv[2]), map(int, sys.argv[3:])))
