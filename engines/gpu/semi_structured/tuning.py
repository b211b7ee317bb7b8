"""Choose each layer's kernel by running them all on this GPU: the fastest whose answers match the dense kernel's."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsegate.engines.cuda import with_torch
from sparsegate.engines.cuda.chain import round_up
from sparsegate.engines.gpu.semi_structured.network import ROWS, TILINGS, DeviceLayer, Kernel, Network, Values
from sparsegate.engines.graph import Activation

MOST_STEPS_OFF = 1e-3  # the share of INT8 results that may round the other way
HALF_ERROR = 1e-3  # of the largest result


def tune(network: Network, batch: int, reduced: bool = False) -> list[Kernel]:
    """Needs `with_torch.on_stream`. With `reduced`, float layers multiply in fp16."""
    random = torch.Generator().manual_seed(0)
    rows, chosen = round_up(batch, ROWS), []
    values = Values(torch.randn(rows, network.inputs, generator=random).to(network.device))
    for layer in network.layers:
        plain, *others = layer.kinds()
        if plain == "float":
            chosen.append(_tiled(layer, values, "half" if reduced else plain))
        elif others:
            # Inputs over the whole range make the results saturate too, which kernels must agree on.
            x = torch.randint(-128, 128, (rows, layer.inputs), generator=random, dtype=torch.int8)
            x[::2] //= 8
            owed = values.activation if "int8 head" in others and values.scale is None else Activation()
            chosen.append(_fastest(layer, Values(x.to(network.device), activation=owed), others))
        else:
            chosen.append(Kernel(plain))
        values = layer(values, chosen[-1])
    return chosen


def _tiled(layer: DeviceLayer, x: Values, kind: str) -> Kernel:
    choices = [Kernel(kind, tiling=tiling) for tiling in TILINGS if len(x.tensor) % tiling[0] == 0]
    times = {kernel: _time(layer, x, kernel) for kernel in choices}
    fastest = min(times, key=times.__getitem__)
    return replace(fastest, note=f"{times[fastest]:.1f} µs")


def _fastest(layer: DeviceLayer, x: Values, kinds: list[str]) -> Kernel:
    dense = Kernel("dense")
    own = replace(x, tensor=x.tensor.clone())  # a ReLU that is owed is applied in place
    expected, times, faults = _result(layer, own, dense), {dense: _time(layer, own, dense)}, []
    for kind in kinds:
        try:
            kernel = (
                Kernel(kind) if kind == "int8 head" else Kernel(kind, search(*layer.sparse_arguments(kind, x.tensor)))
            )
            if matches(_result(layer, x, kernel), expected):
                times[kernel] = _time(layer, x, kernel)
            else:
                faults.append(f"{kind} gave other answers")
        except RuntimeError as error:  # each cuSPARSELt has its own set of types and shapes
            if with_torch.remedy(error):
                raise
            faults.append(f"{kind} failed: {str(error).splitlines()[0]}")
    measured = [f"{kernel.kind} {time:.1f} µs" for kernel, time in times.items()]
    return replace(min(times, key=times.__getitem__), note=", ".join(measured + faults))


def search(*arguments: object) -> tuple[int, int, int]:
    algorithm, split_k, split_k_mode, _ = torch._C._cusparselt.mm_search(*arguments)  # type: ignore[attr-defined]
    return algorithm, split_k, split_k_mode


def matches(result: Tensor, expected: Tensor) -> bool:
    error = (result.float() - expected.float()).abs()
    if expected.dtype == torch.int8:
        return bool(error.max() <= 1 and error.mean() <= MOST_STEPS_OFF)
    return bool(error.max() <= HALF_ERROR * expected.abs().max())


def _result(layer: DeviceLayer, x: Values, kernel: Kernel) -> Tensor:
    return layer.finished(layer(x, kernel))


def _time(layer: DeviceLayer, x: Values, kernel: Kernel) -> float:
    """With the pass that finishes the result, and as a graph: torch spends far longer planning a product than on it."""
    graph, _ = with_torch.capture(lambda: [_result(layer, x, kernel) for _ in range(4)])
    return with_torch.microseconds(graph.replay) / 4
