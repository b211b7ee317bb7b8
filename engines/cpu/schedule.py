"""Work out which rows of each operation matter, which survive when the window slides, and where they lie in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines import graph as g
from sparsegate.engines.cpu.kernels.gate_products import FLOAT_ROWS
from sparsegate.engines.cpu.kernels.recurrent import state_floats
from sparsegate.engines.cpu.kernels.rows import LINE, odd_lines
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.expression import Constant

MOST_SAMPLES = 72
TILE_BYTES = 384 << 10  # the samples that run together should leave room for weights in the L2 cache
ROW_BY_ROW = g.Normalize | g.Lookup | g.Concat | g.Recurrent  # each row reads the same row of the sources


@dataclass(frozen=True)
class Reuse:
    """Each row `i` of `rows` equals row `i + 1` of the window `period` ticks before.

    A stride of two in time doubles the period: odd and even ticks then see different rows.
    """

    period: int
    rows: range


NOTHING = Reuse(0, range(0))


@dataclass(frozen=True)
class Schedule:
    graph: g.Graph
    tile: int  # the most samples that run together
    needed: dict[g.Operation, range]
    reuse: dict[g.Operation, Reuse]  # empty for whole windows
    first_waiting: dict[g.Operation, int]  # likewise. Earlier rows are not needed for the answer, or known before it
    by_age: frozenset[g.Operation]
    strides: dict[g.Operation, int]  # floats from one sample's row to the next one's
    # In bytes from the start of the working memory:
    offsets: dict[g.Operation, int]
    states: dict[g.Operation, int]  # what a stream's recurrent layers keep between calls
    scratch: int

    @property
    def caches(self) -> bool:
        """Whether a tick reads what earlier ones computed."""
        return any(self.reuse[op].rows for op in self.graph.operations[1:])

    def computed(self, op: g.Operation) -> list[range]:
        """The rows that are needed and not kept from an earlier tick."""
        rows = self.needed[op]
        kept = self.reuse.get(op, NOTHING).rows or range(rows.stop, rows.stop)
        return [part for part in (range(rows.start, kept.start), range(kept.stop, rows.stop)) if part]


def for_windows(graph: g.Graph) -> Schedule:
    return _laid_out(graph, _tile(graph), needed_rows(graph), {})


def for_ticks(graph: g.Graph) -> Schedule:
    needed = needed_rows(graph)
    return _laid_out(graph, 1, needed, reusable_rows(graph, needed))


def unknown(op: g.Operation) -> Unsupported:
    return Unsupported(f"node '{op.name}' is a {type(op).__name__}, which the cpu compiler does not know")


def needed_rows(graph: g.Graph) -> dict[g.Operation, range]:
    """The rows that the outputs depend on. Under a last-step head, a causal convolution needs only the last few."""
    marks = {step: np.zeros(step.rows, bool) for step in graph.operations}
    marks[graph.operations[-1]][:] = True
    needed = {}
    for step in reversed(graph.operations):
        used = np.flatnonzero(marks[step])
        first, stop = (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 0)
        if isinstance(step, g.Recurrent):
            first, stop = (first, step.rows) if step.backwards else (0, stop)
        needed[step] = range(first, stop)
        for source in step.sources:
            read = _rows_read(step, source)[first:stop]
            marks[source][read[(read >= 0) & (read < source.rows)]] = True
    return needed


def reusable_rows(graph: g.Graph, needed: dict[g.Operation, range]) -> dict[g.Operation, Reuse]:
    sample, *steps = graph.operations
    equal = {sample: Reuse(1, range(sample.rows - 1))}
    for step in steps:
        equal[step] = _reuse(step, [equal[source] for source in step.sources])
    # Only a row that was computed on an earlier tick can be kept.
    kept = {step: _overlap([equal[step].rows, needed[step][:-1]]) for step in steps}
    return equal | {step: Reuse(equal[step].period, rows) if rows else NOTHING for step, rows in kept.items()}


def in_flight(graph: g.Graph, needed: dict[g.Operation, range], reuse: dict[g.Operation, Reuse]) -> set[g.Operation]:
    """The operations that can advance all the windows that have begun together, a step on each tick.

    Their rows are then windows by age. Only the last one holds what it does in a single window, so whatever follows
    must work row by row until it takes the last row alone.
    """
    by_age: set[g.Operation] = set()
    for step in graph.operations[1:]:
        aged = {source: _rows_read(step, source)[needed[step]] for source in step.sources if source in by_age}
        forwards = isinstance(step, g.Recurrent) and not step.backwards and len(needed[step]) == step.rows
        if not aged:
            if forwards and reuse[step.source] == Reuse(1, range(step.rows - 1)):
                by_age.add(step)
        elif not all((read == source.rows - 1).all() for source, read in aged.items()):
            own = np.array(needed[step])[:, None]
            own_row = all(step.rows == source.rows and (read == own).all() for source, read in aged.items())
            if not (aged.keys() == set(step.sources) and own_row and (forwards or not isinstance(step, g.Recurrent))):
                return set()
            by_age.add(step)
    return by_age


def first_waiting_rows(graph: g.Graph, by_age: set[g.Operation]) -> dict[g.Operation, int]:
    """For each operation, the first row that cannot be computed before the newest row of the window arrives."""
    sample, *steps = graph.operations
    first = {sample: sample.rows - 1}
    for step in steps:
        reads = ((_rows_read(step, source), source) for source in step.sources)
        waits = np.any([((read >= first[source]) & (read < source.rows)).any(1) for read, source in reads], 0)
        first[step] = int(np.append(waits, True).argmax())
        if step in by_age:
            first[step] = step.rows - 1
        elif step is steps[-1] or (isinstance(step, g.Recurrent) and step.backwards):
            first[step] = 0
    return first


def why_nothing_is_cached(plan: Schedule, window: int) -> str | None:
    """None when the work of some linear layer or convolution survives the slide."""
    graph, reuse = plan.graph, plan.reuse
    if window == 1:
        return "a sample is one row, so no work is repeated"
    if graph.operations[0].rows == 1:
        return "the first layer has other weights for each row of the window, so no result recurs"
    if any(isinstance(step, g.Dense | g.Reduce) and step.layer and reuse[step].rows for step in graph.operations):
        return None
    first = next((step for step in graph.operations if not reuse[step].rows), graph.operations[-1])
    return f"node '{first.name}' depends on where a row lies in the window, so all its results change on every tick"


def _laid_out(graph: g.Graph, tile: int, needed: dict[g.Operation, range], reuse: dict[g.Operation, Reuse]) -> Schedule:
    strides = _strides(graph)
    by_age = in_flight(graph, needed, reuse) if reuse else set()
    waiting = first_waiting_rows(graph, by_age) if reuse else {}
    lasting = {op for op, kept in reuse.items() if kept.period} | (_prepared(graph, waiting) if reuse else set())
    buffers, sizes = _shared_buffers(graph, strides, reuse, lasting)
    cells = [op for op in waiting if isinstance(op, g.Recurrent)]
    sizes += [state_floats(cell, cell.rows + 2 if cell in by_age else 1) for cell in cells]
    # The spare lines let a kernel read two whole vectors from the last value on.
    *starts, end = map(int, np.cumsum([0, *((4 * tile * size // LINE + 3) * LINE for size in sizes)]))
    offsets = {op: starts[buffer] for op, buffer in buffers.items()}
    states: dict[g.Operation, int] = dict(zip(cells, starts[len(starts) - len(cells) :], strict=True))
    return Schedule(graph, tile, needed, reuse, waiting, frozenset(by_age), strides, offsets, states, end)


def _prepared(graph: g.Graph, first_waiting: dict[g.Operation, int]) -> set[g.Operation]:
    """The results that must last from before a row arrives until its answer, and the answer itself."""
    waiting = [op for op in graph.operations[1:] if first_waiting[op] < op.rows]
    begun = {op for op in waiting if isinstance(op, g.Dense) and op.time.taps > 1}
    read = {source for op in waiting for source in (op, *op.sources) if first_waiting[source]}
    return begun | read | {graph.operations[-1]}


def is_plain_layer(op: g.Operation) -> bool:
    """Whether it is a linear layer on all of a source of one row."""
    return isinstance(op, g.Dense) and op.source.rows == 1 and g.reads_whole_row(op)


def _strides(graph: g.Graph) -> dict[g.Operation, int]:
    """Between plain linear layers, rows are padded: they spread over the cache's sets, and need no partial store."""
    read_otherwise = {source for op in graph.operations if not is_plain_layer(op) for source in op.sources}
    padded = {op for op in graph.operations[:-1] if is_plain_layer(op)} - read_otherwise
    return {op: odd_lines(4 * op.width) // 4 if op in padded else op.width for op in graph.operations}


def _shared_buffers(
    graph: g.Graph, strides: dict[g.Operation, int], reuse: dict[g.Operation, Reuse], lasting: set[g.Operation]
) -> tuple[dict[g.Operation, int], list[int]]:
    """Each operation's buffer, and the floats in each for one sample. Few buffers stay in cache.

    Those of `lasting` live from call to call, and are never shared.
    """
    last_use = {source: step for step in graph.operations for source in step.sources}
    buffers: dict[g.Operation, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for step in graph.operations:
        period = reuse.get(step, NOTHING).period
        ending = [source for source in dict.fromkeys(step.sources) if last_use[source] is step]
        freed = [buffers[source] for source in ending if source not in lasting]
        if isinstance(step, g.Normalize):  # it can overwrite its source
            free, freed = free + freed, []
        if step in lasting or not free:
            free.append(len(sizes))
            sizes.append(0)
        buffers[step] = free.pop()
        sizes[buffers[step]] = max(sizes[buffers[step]], step.rows * strides[step] * max(period, 1))
        free += freed
    return buffers, sizes


def _tile(graph: g.Graph) -> int:
    """How many samples run together: as many as stay in cache, or more where it is the weights that do not."""
    fit, fetched = TILE_BYTES // (4 * sum(_shared_buffers(graph, _strides(graph), {}, set())[1])), 0
    for step in graph.operations:
        if isinstance(step, g.Dense | g.Recurrent):
            every_row = isinstance(step, g.Recurrent) and step.layer.weight.nbytes > TILE_BYTES // 2
            fetched += step.layer.weight.nbytes * (step.rows if every_row else 1)
    tile = min(MOST_SAMPLES, max(1, fit, fetched // sum(step.size for step in graph.operations)))
    # Linear layers take four or eight rows at once, and recurrent ones three.
    return next(tile - tile % multiple for multiple in (24, 12, FLOAT_ROWS, 1) if tile >= multiple)


def _rows_read(step: g.Operation, source: g.Operation) -> g.Indices:
    """For each row of the operation, rows of the source that span all it reads. Those out of range are padding."""
    if isinstance(step, g.Patches):
        return step.time.reads()
    if isinstance(step, g.Gather):
        return step.index // source.width
    if isinstance(step, g.Map):
        reads = [read for read in step.expression.reads() if step.sources[read.source] is source]
        spans = [(read.index // source.width, read.moves(source.width)[0]) for read in reads]
        return np.stack([end(rows, 1) + end(moves) for rows, moves in spans for end in (np.min, np.max)], 1)
    if isinstance(step, ROW_BY_ROW):
        return np.arange(step.rows, dtype=np.int64)[:, None]
    raise unknown(step)


def _reuse(step: g.Operation, sources: list[Reuse]) -> Reuse:
    nodes = step.expression.nodes() if isinstance(step, g.Map) else []
    by_position = isinstance(step, g.Recurrent) or any(isinstance(n, Constant) and len(n.values) > 1 for n in nodes)
    reads = [_rows_read(step, source) for source in step.sources]
    moves = np.diff(reads[0].max(axis=1))
    if by_position or not all(source.rows for source in sources) or not (moves > 0).any():
        return NOTHING
    if len({source.period for source in sources}) > 1:
        return NOTHING
    stride, kept = int(np.median(moves[moves > 0])), [source.rows for source in sources]
    same = [
        (read[:-1] >= rows.start) & (read[:-1] + stride <= rows.stop) for read, rows in zip(reads, kept, strict=True)
    ]
    if isinstance(step, g.Gather):
        zeros = (step.index[:-1] < 0) & (step.index[1:] < 0)
        same[0] &= np.diff(step.index, axis=0) == stride * step.source.width
        same[0] |= zeros & ~zeros.all(axis=1, keepdims=True)  # padding beside the values slides with them
    for read in step.expression.reads() if isinstance(step, g.Map) else ():
        same.append(np.diff(read.index, axis=0) == stride * step.sources[read.source].width)
    return Reuse(sources[0].period * stride, _longest_run(np.asarray(np.hstack(same).all(axis=1))))


def _overlap(ranges: list[range]) -> range:
    return range(max(rows.start for rows in ranges), min(rows.stop for rows in ranges))


def _longest_run(flags: NDArray[np.bool_]) -> range:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return max((range(start, stop) for start, stop in edges), key=len, default=range(0))
