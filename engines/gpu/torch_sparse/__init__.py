"""The `torch-sparse` target: the compressed model as a torch module on semi-structured tensors."""

from pathlib import Path

from sparsegate.engines.cuda import stamp, with_torch
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.tiered import TieredEngine

SERVES_DENSE = False


def unavailable() -> str | None:
    return with_torch.lacks()


def build(model: Path, folder: Path, options: Options) -> None:
    """The module is made from the ONNX file at each load."""
    from sparsegate.engines.gpu.interpreter import chains_of
    from sparsegate.engines.lowering import lower

    if not any(layer.is_two_four for chain in chains_of(lower(model, merged=False)) for layer in chain.layers):
        raise Unsupported("no layer is 2:4, so the module would hold no semi-structured tensor")
    stamp.write(folder, with_torch.require(), {})


def load(model: Path, folder: Path, options: Options) -> TieredEngine:
    from sparsegate.engines.lowering import lower

    stamp.read(folder, with_torch.require(), {})
    from sparsegate.engines.gpu.torch_sparse.module import TorchSparseEngine

    return TorchSparseEngine(lower(model, merged=False), options)
