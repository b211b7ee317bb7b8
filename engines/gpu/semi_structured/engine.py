"""Serve the tuned network: one CUDA graph for each batch size."""

import functools

import torch
from torch import Tensor

from sparsegate.engines.cuda import batches, card, with_torch
from sparsegate.engines.cuda.chain import round_up
from sparsegate.engines.engine import Floats, LayerRun, Options
from sparsegate.engines.gpu.device_tiers import DeviceTiers
from sparsegate.engines.gpu.semi_structured.network import ROWS, Kernel, Network
from sparsegate.engines.graph import Graph
from sparsegate.engines.tiered import TieredEngine


class SemiStructuredEngine(TieredEngine):
    target = "semi-structured"

    def __init__(self, graph: Graph, kernels: dict[int, list[Kernel]], options: Options) -> None:
        super().__init__(graph.input_shape, graph.outputs, options)
        self._sizes = sorted(kernels)
        self._runs = [
            _layer_run(f"{layer.name} (batch {size})", kernels[size][index])
            for index, layer in enumerate(graph.chain())
            for size in self._sizes
        ]
        with card.exclusive(), with_torch.on_stream():
            network = Network(graph.chain(), with_torch.DEVICE)
            self._graphs = {}
            for size, chosen in kernels.items():
                features = torch.zeros(
                    (round_up(size, ROWS), network.inputs), dtype=torch.float32, device=network.device
                )
                self._graphs[size] = (features, *with_torch.capture(functools.partial(network, features, chosen)))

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


def _layer_run(name: str, kernel: Kernel) -> LayerRun:
    if kernel.kind == "float":
        return LayerRun(name, "fp32", "no", f"Triton, three bfloat16 products. {kernel.note}")
    if kernel.kind == "head":
        return LayerRun(name, "fp32", "no", "Triton")
    if kernel.kind == "dense":
        return LayerRun(name, "int8", "no", f"cuBLAS, dense. {kernel.note or 'The weights are not 2:4'}")
    return LayerRun(name, "int8", "yes", f"cuSPARSELt algorithm {kernel.algorithm[0]}, {kernel.kind}. {kernel.note}")
