"""The bytes and the multiplications of one call of the `cpu` engine, to set against the roofline."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sparsegate.engines import reference
from sparsegate.engines.cpu.abi import LIVE_COLUMNS
from sparsegate.engines.cpu.engine import CpuEngine
from sparsegate.engines.engine import Floats
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.graph import Dense, Recurrent
from sparsegate.engines.lowering import lower

SAMPLES = 16  # on which the share of zero activations is counted


@dataclass(frozen=True)
class Work:
    footprint: int  # bytes of weights that calls draw on
    weight_bytes: int  # those that one call reads, counted once
    macs: dict[str, float]  # by precision


def works(engine: CpuEngine, model: Path, inputs: Floats, batches: list[int]) -> dict[int, Work]:
    graph = lower(model)
    kernels = {layer.name: layer for layer in engine.layers()}
    zeros: dict[str, float] = {}
    with suppress(Unsupported):  # zeros are counted only in a plain MLP
        x = inputs[:SAMPLES].reshape(len(inputs[:SAMPLES]), -1)
        for layer in graph.chain():
            if LIVE_COLUMNS in kernels[layer.name].kernel:
                zeros[layer.name] = float(np.mean(x == 0))
            x = reference.linear(layer, x)

    def work(batch: int) -> Work:
        in_16_bits = float(engine.description.int16_multiplications * batch)
        skipped, macs = 0.0, {"fp32": -in_16_bits, "int16": in_16_bits, "int8": 0.0}
        for step in graph.operations:
            if not isinstance(step, Dense | Recurrent):
                continue
            layer, uses = step.layer, step.rows * (step.across.places if isinstance(step, Dense) else 1)
            share = 0.5 if layer.name in kernels and kernels[layer.name].sparse == "yes" else 1.0
            if batch == 1 and layer.name in zeros:
                share = 1 - zeros[layer.name]
                skipped += zeros[layer.name] * layer.weight.nbytes
            macs["int8" if layer.is_int8 else "fp32"] += share * layer.weight.size * uses * batch
        footprint = engine.weight_bytes(batch)
        return Work(footprint, round(footprint - skipped), macs)

    return {batch: work(batch) for batch in batches}
