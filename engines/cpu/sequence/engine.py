"""The engine for a graph."""

import functools
from pathlib import Path

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu.compiler import routine
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.layer import check
from sparsegate.engines.cpu.native import NativeEngine
from sparsegate.engines.cpu.sequence import driver, fixed_point, schedule
from sparsegate.engines.cpu.sequence.gate_products import FLOAT_ROWS
from sparsegate.engines.cpu.sequence.program import Program, assemble, shared_buffers
from sparsegate.engines.cpu.sequence.steps import Steps
from sparsegate.engines.cpu.sequence.stored import read_graph, write_graph
from sparsegate.engines.cpu.sequence.stream import NativeStream, caching, whole_windows
from sparsegate.engines.engine import LayerRun, Options

MOST_SAMPLES = 72
TILE_BYTES = 384 << 10  # the samples that run together should leave room for weights in the L2 cache


class GraphEngine(NativeEngine):
    def __init__(self, graph: g.Graph, options: Options, isa: Isa | None = None, fine_rows: int | None = None) -> None:
        """Without `fine_rows`, recurrent layers are all float."""
        super().__init__(graph.input_shape, graph.outputs, options, isa)
        self._graph, self._needed, self._tile = graph, schedule.needed_rows(graph), _tile(graph)
        self._steps = Steps(graph, self._tile, self.isa, fine_rows)
        self._layers, self.int16_multiplications = self._steps.packed, self._steps.int16_multiplications
        program = assemble(graph, self._steps, self._needed, {}, self._tile)
        plan = np.array([(program.address, *self._reserve_slots(program.memory_bytes), self._tile)], driver.BATCHES)
        multiplications = sum(step.size * step.layer.weight.shape[1] for step in _weighted(graph))
        self._serve(routine("sequence batches", driver.emit_batches), self._steps.arena.place(plan), multiplications)

    def layers(self) -> list[LayerRun]:
        return self._steps.descriptions

    def weight_bytes(self, batch: int) -> int:
        return super().weight_bytes(batch) + self._steps.gate_bytes

    def path_sizes(self) -> tuple[int, ...]:
        return self._sizes_with(2 * self._tile - 1)  # a whole tile, and one with every kind of remainder

    def stream(self) -> NativeStream:
        if reason := schedule.why_nothing_is_cached(self._graph, self._reuse):
            return whole_windows(self, reason)
        return caching(self, self._sliding, self._graph.operations[0].width)

    @functools.cached_property
    def _reuse(self) -> dict[g.Operation, schedule.Reuse]:
        return schedule.reusable_rows(self._graph, self._needed)

    @functools.cached_property
    def _sliding(self) -> Program:
        return assemble(self._graph, self._steps, self._needed, self._reuse, 1)


def build(graph: g.Graph, folder: Path) -> None:
    for step in _weighted(graph):
        check(step.layer)
    fine_rows = fixed_point.fewest_fine_rows(graph, lambda tried, rows: GraphEngine(tried, Options(), fine_rows=rows))
    write_graph(graph, fine_rows, folder)


def load(folder: Path, options: Options) -> GraphEngine:
    graph, fine_rows = read_graph(folder)
    return GraphEngine(graph, options, fine_rows=fine_rows)


def _weighted(graph: g.Graph) -> list[g.Dense | g.Recurrent]:
    return [step for step in graph.operations if isinstance(step, g.Dense | g.Recurrent)]


def _tile(graph: g.Graph) -> int:
    """How many samples run together: as many as stay in cache, or more where it is the weights that do not."""
    fit = TILE_BYTES // (4 * sum(shared_buffers(graph, {})[1]))
    fetched = 0
    for step in _weighted(graph):
        every_row = isinstance(step, g.Recurrent) and step.layer.weight.nbytes > TILE_BYTES // 2
        fetched += step.layer.weight.nbytes * (step.rows if every_row else 1)
    tile = min(MOST_SAMPLES, max(1, fit, fetched // sum(step.size for step in graph.operations)))
    # Linear layers take four or eight rows at once, and recurrent ones three.
    return next(tile - tile % multiple for multiple in (24, 12, FLOAT_ROWS, 1) if tile >= multiple)
