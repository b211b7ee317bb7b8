"""The `semi-structured` target: 2:4 INT8 layers through cuSPARSELt, tuned for each batch size, as CUDA graphs."""

from dataclasses import asdict
from pathlib import Path

from sparsegate.engines.cuda import card, stamp, with_torch
from sparsegate.engines.cuda.batches import graph_sizes
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.tiered import TieredEngine

SERVES_DENSE = False


def unavailable() -> str | None:
    return with_torch.lacks("triton")


def build(model: Path, folder: Path, options: Options) -> None:
    from sparsegate.engines.lowering import lower

    layers = lower(model).chain()
    if not any(layer.is_int8 and layer.is_two_four for layer in layers):
        raise Unsupported("no layer is both 2:4 and INT8, so cuSPARSELt has nothing to run")
    gpu = with_torch.require("triton")
    from sparsegate.engines.gpu.semi_structured.network import Network
    from sparsegate.engines.gpu.semi_structured.tuning import tune

    with card.exclusive(), with_torch.on_stream():
        network = Network(layers, with_torch.DEVICE)
        kernels = {size: [asdict(kernel) for kernel in tune(network, size)] for size in graph_sizes(options)}
    stamp.write(folder, gpu, with_torch.libraries(), kernels=kernels)


def load(model: Path, folder: Path, options: Options) -> TieredEngine:
    from sparsegate.engines.lowering import lower

    details = stamp.read(folder, with_torch.require("triton"), with_torch.libraries())
    from sparsegate.engines.gpu.semi_structured.engine import SemiStructuredEngine
    from sparsegate.engines.gpu.semi_structured.network import Kernel

    kernels = {int(size): [Kernel(**fields) for fields in row] for size, row in details["kernels"].items()}
    return SemiStructuredEngine(lower(model), kernels, options)
