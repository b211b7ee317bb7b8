"""The `semi-structured` target: 2:4 INT8 layers through cuSPARSELt, tuned for each batch size, as CUDA graphs."""

from dataclasses import asdict
from pathlib import Path

from sparsegate.engines.cuda import card, stamp, with_torch
from sparsegate.engines.cuda.chain import round_up
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.tiered import TieredEngine

SERVES_DENSE = False


def unavailable() -> str | None:
    return with_torch.lacks("triton")


def build(model: Path, folder: Path, options: Options, reduced: bool = False) -> None:
    """With `reduced`, float layers but for a head multiply in fp16, and quantizers stand in for ReLUs."""
    from sparsegate.engines.gpu.interpreter import batch_sizes, chains_of
    from sparsegate.engines.lowering import lower

    graph = lower(model, merged=False)
    chains = chains_of(graph)
    if not any(layer.is_int8 and layer.is_two_four for chain in chains for layer in chain.layers):
        raise Unsupported("no layer is both 2:4 and INT8, so cuSPARSELt has nothing to run")
    gpu = with_torch.require("triton")
    from sparsegate.engines.gpu.semi_structured.network import ROWS, Network
    from sparsegate.engines.gpu.semi_structured.tuning import tune

    kernels: dict[int, list[object]] = {size: [] for size in batch_sizes(graph, options)}
    with card.exclusive(), with_torch.on_stream():
        for chain in chains:
            network = Network(chain.layers, with_torch.DEVICE, reduced)
            for size, chosen in kernels.items():
                chosen += map(asdict, tune(network, round_up(size, ROWS) * chain.rows, reduced))
    stamp.write(folder, gpu, with_torch.libraries(), kernels=kernels, folded_relu=reduced)


def load(model: Path, folder: Path, options: Options) -> TieredEngine:
    from sparsegate.engines.lowering import lower

    details = stamp.read(folder, with_torch.require("triton"), with_torch.libraries())
    from sparsegate.engines.gpu.semi_structured.engine import SemiStructuredEngine
    from sparsegate.engines.gpu.semi_structured.network import Kernel

    kernels = {int(size): [Kernel(**fields) for fields in row] for size, row in details["kernels"].items()}
    folded_relu = details.get("folded_relu", False)  # format 1 has no such key
    return SemiStructuredEngine(lower(model, merged=False), kernels, options, folded_relu)
