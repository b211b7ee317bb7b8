"""Everything that is timed on one model: each way to call our engines, and each stock runtime."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sparsegate.bench.peers import graphs
from sparsegate.bench.peers.open_vino import open_vino
from sparsegate.bench.peers.tensor_rt import tensorrt
from sparsegate.bench.results import Role
from sparsegate.engines.baseline import Prepare, onnx_runtime
from sparsegate.engines.cuda import gpu
from sparsegate.engines.engine import Engine, Floats, Stream
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.lowering import lower
from sparsegate.engines.onnx_calls import Run
from sparsegate.engines.timing import Setup

PEERS = ("onnxruntime", "openvino", "xnnpack", "torch", "torch-compile", "cuda-graph", "tensorrt")


@dataclass(frozen=True)
class Entrant:
    name: str
    role: Role
    precision: str
    # Opening comes late, so that one peer's failure can be noted and the rest still run.
    open: Callable[[], Prepare]
    weight_bytes: Callable[[], int]
    engine: Engine | None = None  # where the call runs a whole sample through it
    only_batch_1: bool = False
    checked_by: Run | None = None  # where the timed call cannot answer for one sample on its own
    setup: Setup | None = None


def of_engine(name: str, engine: Engine, model: Path) -> Iterator[Entrant]:
    precision = "int8" if graphs.is_quantized(model) else "fp32"
    entrant = functools.partial(Entrant, role="engine", precision=precision, weight_bytes=_size(lambda: model))
    yield entrant(name, open=lambda: lambda batch: engine, engine=engine)
    if engine.options.threads > 1:
        return
    if engine.target == "cpu":
        out = np.empty((1, engine.outputs), np.float32)
        into = lambda features: engine(features, out)  # noqa: E731
        yield entrant(f"{name} with out", open=lambda: lambda batch: into, engine=engine, only_batch_1=True)
    stream, window = engine.stream(), engine.options.window
    if engine.target != "cpu" or (window == 1 and not engine.options.state):
        return

    def rows(sample: Floats) -> Floats:
        return sample.reshape(-1, window).T if engine.options.features_first else sample.reshape(window, -1)

    def newest_row(sample: Floats) -> Floats:
        return np.ascontiguousarray(rows(sample)[-1, : engine.stream_features])

    def prepared(sample: Floats) -> Floats:
        stream.prepare()
        return newest_row(sample)

    def replay(sample: Floats) -> Floats:
        if engine.options.state:
            return engine(sample) if _carries(engine, stream, newest_row(sample)) else np.full(engine.outputs, np.nan)
        # The window arrives after other rows, so that it is the cached path that answers.
        return np.asarray([stream.push(row) for row in np.tile(rows(sample), (2, 1))][-1])[None]

    pushing = functools.partial(entrant, open=lambda: lambda batch: stream.push, only_batch_1=True, checked_by=replay)
    yield pushing(f"{name} stream", setup=newest_row)
    if window > 1:
        yield pushing(f"{name} stream, answer after prepare", setup=prepared)


def _carries(engine: Engine, stream: Stream, row: Floats) -> bool:
    """A stream cannot start from a sample's state, so it is held against the engine's own steps."""
    stream.reset()
    answer, count = np.zeros(engine.outputs, np.float32), engine.stream_outputs
    for _ in range(2):
        answer, pushed = engine(np.append(row, answer[count:])[None])[0], stream.push(row)
    return pushed is not None and np.array_equal(pushed, answer[:count])


def on_release(
    model: Path, inputs: Floats, batches: Sequence[int], peers: Sequence[str], folder: Path
) -> list[Entrant]:
    """The release's own graph, its weights in float, and each runtime's stock INT8 of those."""
    quantized = graphs.is_quantized(model)
    in_float = functools.cache(lambda: graphs.write_float(model, folder / "float.onnx") if quantized else model)
    static = functools.cache(lambda: graphs.write_static(in_float(), inputs, folder / "static.onnx"))
    dynamic = functools.cache(lambda: graphs.write_dynamic(in_float(), folder / "dynamic.onnx"))
    found = _runtimes("Q/DQ", "peer", "int8", lambda: model, batches, peers) if quantized else []
    found += _runtimes("static INT8", "peer", "int8", static, batches, [*{*peers} - {"tensorrt"}])  # not symmetric
    found += _runtimes("dynamic INT8", "peer", "int8", dynamic, batches, [*{"onnxruntime"} & {*peers}])
    found += _runtimes("fp32", "peer", "fp32", in_float, batches, peers)
    if "xnnpack" in peers:
        for form, graph in (("fp32", in_float), ("dynamic INT8", dynamic), ("static INT8", static)):
            opened = functools.partial(_xnnpack, model, form, inputs[: graphs.CALIBRATION_SAMPLES])
            found.append(Entrant(f"XNNPACK {form}", "peer", form.split()[-1].lower(), opened, _size(graph)))
    return found


def on_fused(fused: Path, batches: Sequence[int], peers: Sequence[str], folder: Path) -> list[Entrant]:
    dynamic = functools.cache(lambda: graphs.write_dynamic(fused, folder / "fused dynamic.onnx"))
    found = _runtimes("fused fp32", "peer", "fp32", lambda: fused, batches, peers)
    return found + _runtimes("fused dynamic INT8", "peer", "int8", dynamic, batches, [*{"onnxruntime"} & {*peers}])


def on_dense(dense: Path, batches: Sequence[int], peers: Sequence[str], folder: Path) -> list[Entrant]:
    """TensorRT gets it in fp16 too, which is what a user with a GPU would otherwise run."""
    half = functools.cache(lambda: graphs.write_half(dense, folder / "half.onnx"))
    found = _runtimes("dense fp32", "dense", "fp32", lambda: dense, batches, peers)
    return found + _runtimes("dense fp16", "dense", "fp16", half, batches, [*{"tensorrt"} & {*peers}])


def in_torch(module: Any, model: Path, role: Role, peers: Sequence[str]) -> list[Entrant]:
    """Without a module, one is made of the release's layers."""

    @functools.cache
    def made() -> Any:
        from sparsegate.engines.torch_chain import torch_chain

        try:
            return torch_chain(lower(model).chain()) if module is None else module
        except Unsupported:
            raise Unsupported("for a model that is no plain MLP, it needs the checkpoint") from None

    def opened(how: str) -> Prepare:
        from sparsegate.bench.peers import pytorch

        return {"eager": pytorch.eager, "compiled": pytorch.compiled}[how](made())

    def size() -> int:
        return sum(weight.nbytes for weight in made().parameters())

    label = "dense fp32" if role == "dense" else "fp32"
    ways = [how for how, peer in (("eager", "torch"), ("compiled", "torch-compile")) if peer in peers]
    found = [Entrant(f"torch {how} {label}", role, "fp32", functools.partial(opened, how), size) for how in ways]
    return [*found, *in_cuda_graphs(model, module, role)] if "cuda-graph" in peers and gpu() else found


def in_cuda_graphs(model: Path, module: Any = None, role: Role = "peer") -> Iterator[Entrant]:
    """Without a module, one is made of the release's layers."""
    from sparsegate.bench.peers.cuda_graphs import TYPES, CublasChain, cuda_graph

    made = functools.cache(lambda: CublasChain(lower(model).chain()) if module is None else module)

    def opened(precision: str) -> Prepare:
        return cuda_graph(made(), model, precision)

    def size(precision: str) -> int:
        return sum(weight.numel() for weight in made().parameters()) * TYPES[precision].itemsize

    for precision in TYPES:
        name = f"CUDA graph {'dense ' if role == 'dense' else ''}{precision}"
        yield Entrant(name, role, precision, functools.partial(opened, precision), functools.partial(size, precision))


def _runtimes(
    form: str, role: Role, precision: str, graph: Callable[[], Path], batches: Sequence[int], peers: Sequence[str]
) -> list[Entrant]:
    runtimes = {
        "onnxruntime": ("ONNX Runtime", lambda: onnx_runtime(graph())),
        "openvino": ("OpenVINO", lambda: open_vino(graph(), batches)),
    }
    if gpu():
        runtimes["tensorrt"] = ("TensorRT", lambda: tensorrt(graph(), batches))
    chosen = [runtime for peer, runtime in runtimes.items() if peer in peers]
    return [Entrant(f"{name} {form}", role, precision, opened, _size(graph)) for name, opened in chosen]


def _xnnpack(model: Path, form: Any, calibration: Floats) -> Prepare:
    from sparsegate.bench.peers.xnnpack import xnnpack

    return xnnpack(model, form, calibration)


def _size(graph: Callable[[], Path]) -> Callable[[], int]:
    return lambda: graph().stat().st_size
