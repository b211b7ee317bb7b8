"""Lower an ONNX file to a graph of typed operations, or say which node stands in the way."""

import dataclasses
from pathlib import Path

import numpy as np

from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Graph, Operation
from sparsegate.engines.lowering.convert import convert
from sparsegate.engines.lowering.fuse import fuse
from sparsegate.engines.lowering.merge import as_maps, merge_loops
from sparsegate.engines.signature import read, signature_of


def lower(model: Path, window: int = 1, features_first: bool = False, merged: bool = True) -> Graph:
    """`window` says how many rows of time one sample holds, so that the graph's rows follow time.

    Unless it is `merged`, each pointwise node stays a map of its own, and a grouped convolution a linear layer.
    """
    proto = read(model)
    input_shape, outputs = signature_of(proto, model)
    if np.prod(input_shape) % window:
        raise Unsupported(f"a sample of shape {input_shape} cannot hold a window of {window} rows")
    # Shapes are worked out at a concrete batch size. A second size shows whether anything depended on the first.
    first, second = (convert(proto, (batch, *input_shape), window, features_first) for batch in (2, 3))
    for one, other in zip(first, second, strict=False):
        if len(first) != len(second) or not _same(one, other):
            raise Unsupported(f"node '{one.name}' computes something else at another batch size")
    if first[-1].width != outputs:
        raise Unsupported(f"node '{first[-1].name}' gives {first[-1].width} outputs, and the file declares {outputs}")
    operations = as_maps(fuse(first))
    return Graph(input_shape, outputs, merge_loops(operations) if merged else operations, features_first)


def _same(one: object, other: object) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one, other, equal_nan=True)
    if not dataclasses.is_dataclass(one):
        return np.array_equal(one, other)  # type: ignore[arg-type]
    if type(one) is not type(other):
        return False
    if isinstance(one, Operation) and isinstance(other, Operation) and _wiring(one) != _wiring(other):
        return False
    names = [field.name for field in dataclasses.fields(one) if field.name != "sources"]
    return all(_same(getattr(one, name), getattr(other, name)) for name in names)


def _wiring(operation: Operation) -> list[str]:
    return [source.name for source in operation.sources]
