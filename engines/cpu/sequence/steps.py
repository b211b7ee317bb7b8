"""Turn each operation into steps: a compiled routine, its packed weights and its settings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu.activations import NON_NEGATIVE, OFTEN_ZERO
from sparsegate.engines.cpu.compiler import routine
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.layer import HEAD_OUTPUTS, PackedActivation, PackedLayer
from sparsegate.engines.cpu.memory import LINE, Arena
from sparsegate.engines.cpu.sequence import fixed_point, patches, recurrence, rowwise
from sparsegate.engines.cpu.sequence.float_patches import SHORTEST_RUN, convolve_floats
from sparsegate.engines.cpu.sequence.gate_products import GateProducts
from sparsegate.engines.cpu.sequence.records import Call, as_routine
from sparsegate.engines.cpu.vector import Value
from sparsegate.engines.engine import LayerRun


@dataclass(frozen=True)
class Step:
    operation: g.Operation
    sources: tuple[g.Operation, ...]
    fields: dict[str, float]  # of its record
    whole_windows: dict[str, float] = field(default_factory=dict)  # fields that differ outside a stream


class Steps:
    """Owns the memory that the steps point at. `tile` is the most samples that run together.

    With `fine_rows`, recurrent layers multiply in fixed point, and take more care over that many last rows.
    """

    def __init__(self, graph: g.Graph, tile: int, isa: Isa, fine_rows: int | None) -> None:
        self.arena, self.tile, self.isa = Arena(huge=True), tile, isa
        self.packed: list[PackedLayer] = []
        self.descriptions: list[LayerRun] = []
        self.scratch_bytes = self.gate_bytes = self.int16_multiplications = 0
        self._fine_rows = fine_rows or 0
        self._in_fixed_point = fixed_point.readers_of_states(graph) if fine_rows else {}
        self._activations: list[PackedActivation] = []
        self.steps: list[Step] = []
        for operation in graph.operations[1:]:
            self._add(operation)

    def _add(self, op: g.Operation) -> None:
        match op:
            case g.Gather():
                self._gather(op, op.source, op.index, 0)
            case g.Concat():
                starts = np.cumsum([0, *(source.width for source in op.sources)])
                for source, start in zip(op.sources, starts, strict=False):
                    self._gather(op, source, np.arange(source.size).reshape(op.rows, -1), start)
            case g.Affine():
                scales, shifts = (self.arena.place(np.pad(x.ravel(), (0, LINE))) for x in (op.scale, op.shift))
                stride = 4 * op.width if len(op.scale) > 1 else 0
                self._step(op, "affine", rowwise.affine, table=scales, entries=shifts, table_stride=stride)
            case g.Combine():
                self._step(op, op.kind, partial(rowwise.combine, op.kind))
            case g.Normalize(kind="layer_norm"):
                self._step(op, "layer norm", rowwise.layer_norm, inputs=op.group, epsilon=op.epsilon)
            case g.Normalize():
                self._activate(op, g.Activation(op.kind), op.group)
            case g.Activate():
                self._activate(op, op.activation, op.width)
            case g.Dense() if op in self._in_fixed_point:
                self._reserve(recurrence.scratch_bytes(op.source.width, 0))
                self._step(op, "from states", recurrence.from_states, **self._gate_products(op, "gate products"))
            case g.Dense():
                self._dense(op)
            case g.Pool():
                self._step(op, f"{op.kind} pool", partial(patches.pool, op.kind), **_geometry(op))
            case g.Recurrent():
                self._recurrent(op)

    def _step(self, op: g.Operation, name: str, body: Callable[[Call], Value | None], **fields: float) -> None:
        self.steps.append(Step(op, op.sources, {"routine": self._routine(name, body), **fields}))

    def _routine(self, name: str, body: Callable[[Call], Value | None]) -> int:
        return routine(f"{self.isa.name} sequence {name}", as_routine(body, self.isa.lanes))

    def _gather(self, op: g.Operation, source: g.Operation, index: g.Indices, start: int) -> None:
        rows, columns = np.divmod(index, source.width)
        begins = np.ones(index.shape, bool)
        begins[:, 1:] = (np.diff(rows) != 0) | ((np.diff(columns) != 1) & (rows[:, 1:] >= 0))
        firsts = np.flatnonzero(begins)
        runs = [start + firsts % index.shape[1], rows[begins], columns[begins], np.diff(firsts, append=index.size)]
        table = np.cumsum([0, *begins.sum(axis=1)])
        self._step(
            op, "gather", rowwise.gather, table=self.arena.place(table), entries=self.arena.place(np.stack(runs, 1))
        )
        self.steps[-1] = replace(self.steps[-1], sources=(source,))

    def _activate(self, op: g.Operation, activation: g.Activation, size: int) -> None:
        self._activations.append(packed := PackedActivation(activation, size, self.isa))
        fields = {"across_stride": size, "outputs": size, "places": op.width // size}
        self._step(op, "layer", patches.in_place, layer=packed.address, **fields)

    def _dense(self, op: g.Dense) -> None:
        non_negative, often_zero = _is(NON_NEGATIVE, op.source), op.rows == 1 and _is(OFTEN_ZERO, op.source)
        layer = PackedLayer(op.layer, non_negative, often_zero=often_zero, isa=self.isa, arena=self.arena)
        self.packed.append(layer)
        self.descriptions.append(layer.description)
        most = max(patches.CHUNK, self.tile * op.across.places)
        self._reserve(most * layer.inputs * 4 + layer.scratch_bytes(most))
        fields = _geometry(op) | {"layer": layer.address, "inputs": layer.inputs, "outputs": layer.outputs}
        unbroken = op.across.dilation == 1 and not op.is_padded
        if unbroken:
            fields |= {"across_taps": 1, "run": op.across.taps * op.channels}
        if op.across.places == 1:
            fields["across_stride"] = op.source.width
        evenly = op.across.places * fields["across_stride"] == op.source.width
        if unbroken and evenly and op.time.taps == op.time.stride == 1:
            self._step(op, "layer", patches.in_place, **fields)
        elif not op.layer.is_int8 and layer.outputs > HEAD_OUTPUTS and fields["run"] >= SHORTEST_RUN:
            zeros = self.arena.place(np.zeros(int(fields["run"]), np.float32))
            self._step(op, "convolve floats", partial(convolve_floats, self.isa), table=zeros, **fields)
        else:
            self._step(op, "convolve", patches.convolve, **fields)
            overlapping = op.time.places * op.across.places * layer.inputs > op.source.size
            if op.layer.is_int8 and overlapping and not often_zero and op.channels % 4 == 0:  # bytes move in fours
                self._quantize_once(op, layer, layer.scratch_bytes(most))

    def _quantize_once(self, op: g.Dense, layer: PackedLayer, start: int) -> None:
        multiplier = np.ones(1) if op.layer.input_multiplier is None else op.layer.input_multiplier
        table = self.arena.place(np.resize(multiplier, self.tile * op.source.width + LINE).astype(np.float32))
        address = self._routine(f"convolve {layer.coding.value}", partial(patches.convolve_codes, layer.coding))
        self.steps[-1].whole_windows.update(routine=address, table=table, codes=start)
        self._reserve(start + 2 * self.tile * op.source.size)

    def _recurrent(self, op: g.Recurrent) -> None:
        states = 4 * recurrence.state_floats(op, self.tile, self.isa.lanes)
        self._reserve(states + recurrence.scratch_bytes(op.width, op.source.width))
        fields = self._gate_products(op, f"fused {op.kind}")
        self._step(op, op.kind, partial(recurrence.along_time, op.kind), backwards=op.backwards, **fields)

    def _gate_products(self, op: g.Dense | g.Recurrent, kernel: str) -> dict[str, float]:
        def packed(fixed: int, span: int, rows: int) -> int:
            products = GateProducts(op.layer, fixed, span, self.isa, self.arena)
            self.gate_bytes += products.weight_bytes
            self.int16_multiplications += products.int16_weights * rows
            return products.address

        cell, outputs = self._in_fixed_point.get(op), len(op.layer.weight)
        precision, sigmoids = ("int16", outputs - cell.width) if cell else ("fp32", 0)  # the candidate is last
        self.descriptions.append(LayerRun(op.layer.name, precision, "no", f"{self.isa.name}: {kernel}"))
        coarse = max(op.rows - self._fine_rows, 0) if cell and not cell.backwards else 0
        fields: dict[str, float] = {"table": packed(sigmoids, fixed_point.FINE_SPAN, op.rows - coarse)}
        if coarse:
            fields |= {"entries": packed(outputs, fixed_point.COARSE_SPAN, coarse), "coarse": coarse}
        return fields

    def in_flight(self, op: g.Recurrent) -> int:
        """The routine that takes the place of a recurrent step's own in a stream."""
        return self._routine(f"{op.kind} in flight", partial(recurrence.in_flight, op.kind))

    def _reserve(self, size: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, size + -size % LINE + 2 * LINE)


def _geometry(op: g.Patches) -> dict[str, float]:
    along_time = {name: getattr(op.time, name) for name in ("taps", "stride", "dilation", "padding")}
    across = {f"across_{name}": getattr(op.across, name) * op.channels for name in ("stride", "dilation", "padding")}
    return {**along_time, **across, "across_taps": op.across.taps, "places": op.across.places, "run": op.channels}


def _is(kinds: frozenset[str], op: g.Operation) -> bool:
    """Whether every value comes from one of these activations, with at most copying and pooling in between."""
    if isinstance(op, g.Dense | g.Activate):
        return (op.layer.activation if isinstance(op, g.Dense) else op.activation).kind in kinds
    return isinstance(op, g.Gather | g.Concat | g.Pool) and all(_is(kinds, source) for source in op.sources)
