"""Serve the tuned network: one CUDA graph for each batch size."""

import functools

import torch
from torch import Tensor

from sparsegate.engines.cuda import batches, card, with_torch
from sparsegate.engines.cuda.chain import round_up
from sparsegate.engines.engine import Floats, LayerRun, Options
from sparsegate.engines.gpu.device_tiers import DeviceTiers
from sparsegate.engines.gpu.interpreter import Interpreter, chains_of
from sparsegate.engines.gpu.semi_structured.network import ROWS, Kernel, Network
from sparsegate.engines.graph import Graph
from sparsegate.engines.tiered import TieredEngine

FLOAT_KERNELS = {
    "float": ("fp32", "Triton, three bfloat16 products"),
    "half": ("fp16", "Triton, with float32 sums"),
    "head": ("fp32", "Triton"),
}


class SemiStructuredEngine(TieredEngine):
    target = "semi-structured"

    def __init__(
        self, graph: Graph, kernels: dict[int, list[Kernel]], options: Options, folded_relu: bool = False
    ) -> None:
        super().__init__(graph.input_shape, graph.outputs, options)
        self._sizes = sorted(kernels)
        chains = chains_of(graph)
        self._runs = [
            run
            for index, layer in enumerate(layer for chain in chains for layer in chain.layers)
            for run in _layer_runs(layer.name, {size: kernels[size][index] for size in self._sizes})
        ]
        with card.exclusive(), with_torch.on_stream():
            networks = [Network(chain.layers, with_torch.DEVICE, folded_relu) for chain in chains]
            self._graphs = {}
            for size, chosen in kernels.items():
                rest = iter(chosen)
                products = [functools.partial(net, chosen=[next(rest) for _ in net.layers]) for net in networks]
                whole = Interpreter(graph, products, with_torch.DEVICE)
                features = torch.zeros(
                    (round_up(size, ROWS), graph.operations[0].size), dtype=torch.float32, device=with_torch.DEVICE
                )
                self._graphs[size] = (features, *with_torch.capture(functools.partial(whole, features)))

    def run(self, features: Floats, out: Floats) -> None:
        with card.exclusive(), with_torch.on_stream():
            for rows, _ in batches.pieces(len(features), self._sizes):
                piece = torch.tensor(features[rows], device=with_torch.DEVICE)
                out[rows] = self.replay(piece).cpu().numpy()

    def on_device(self, features: Tensor) -> Tensor:
        """Outputs for features that are already on the GPU. Only samples beyond the proven range visit the host."""
        outputs: Tensor = self._device_tiers(features)
        return outputs

    @functools.cached_property
    def _device_tiers(self) -> DeviceTiers:
        return DeviceTiers(self, self.replay, with_torch.DEVICE)

    def replay(self, features: Tensor) -> Tensor:
        """Queue the work with no checks, no tiers and no lock. It is for timing: serve through `on_device`."""
        if not self._graphs:
            raise ValueError("the semi-structured engine is closed")
        features = features.detach().flatten(1)
        outputs = torch.empty((len(features), self.outputs), dtype=torch.float32, device=with_torch.DEVICE)
        for rows, size in batches.pieces(len(features), self._sizes):
            source, graph, result = self._graphs[size]
            source[: rows.stop - rows.start] = features[rows]
            graph.replay()
            outputs[rows] = result[: rows.stop - rows.start]
        return outputs

    def layers(self) -> list[LayerRun]:
        return self._runs

    def path_sizes(self) -> tuple[int, ...]:
        return batches.path_sizes(self._sizes)

    def free(self) -> None:
        with card.exclusive():
            self._graphs.clear()


def _layer_runs(name: str, kernels: dict[int, Kernel]) -> list[LayerRun]:
    """A float layer has one kind of kernel, and an INT8 layer one for each batch size."""
    if (kind := kernels[min(kernels)].kind) not in FLOAT_KERNELS:
        return [_int8_run(f"{name} (batch {size})", kernel) for size, kernel in kernels.items()]
    times = ", ".join(f"batch {size} {kernel.note}" for size, kernel in kernels.items() if kernel.note)
    precision, how = FLOAT_KERNELS[kind]
    return [LayerRun(name, precision, "no", f"{how}. {times}".strip())]


def _int8_run(name: str, kernel: Kernel) -> LayerRun:
    if kernel.kind == "int8 head":
        return LayerRun(name, "int8", "no", f"Triton. {kernel.note}")
    if kernel.kind == "dense":
        return LayerRun(name, "int8", "no", f"cuBLAS, dense. {kernel.note or 'The weights are not 2:4'}")
    return LayerRun(name, "int8", "yes", f"cuSPARSELt algorithm {kernel.algorithm[0]}, {kernel.kind}. {kernel.note}")
