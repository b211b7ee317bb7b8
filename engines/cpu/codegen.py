"""Generate the code of one model for one instruction set: a step for each operation of its schedule."""

from dataclasses import dataclass
from functools import cached_property

from sparsegate.engines import graph as g
from sparsegate.engines.cpu import fixed_point, ir, schedule
from sparsegate.engines.cpu.abi import Status
from sparsegate.engines.cpu.data import Data, HotData
from sparsegate.engines.cpu.ir import I64, POINTER, Function, Index, Value, Variable
from sparsegate.engines.cpu.isa import Isa
from sparsegate.engines.cpu.kernels import convolution, loops, recurrent, rowwise
from sparsegate.engines.cpu.kernels.activations import NON_NEGATIVE, OFTEN_ZERO
from sparsegate.engines.cpu.kernels.gate_products import GateProducts
from sparsegate.engines.cpu.kernels.linear import PackedLayer
from sparsegate.engines.cpu.kernels.matrix import Matrix, Step
from sparsegate.engines.cpu.kernels.packing import Array
from sparsegate.engines.cpu.kernels.ranges import not_finite
from sparsegate.engines.cpu.kernels.rows import LINE
from sparsegate.engines.cpu.schedule import Schedule
from sparsegate.engines.cpu.ticks import Phases, Taps, Task
from sparsegate.engines.engine import LayerRun
from sparsegate.engines.expression import Apply, Read
from sparsegate.engines.tiers import MAIN, NearTies, ProvenRange


@dataclass(frozen=True, eq=False)
class Model:
    """One tier."""

    graph: g.Graph
    fine_rows: int | None = None  # recurrences are in fixed point, with more care over that many last rows
    name: str = MAIN
    proven_range: ProvenRange | None = None
    seldom: bool = False  # its weights stay in the file, in one layout
    near_ties: NearTies | None = None

    @cached_property
    def windows(self) -> Schedule:
        return schedule.for_windows(self.graph)

    @cached_property
    def ticks(self) -> Schedule:
        return schedule.for_ticks(self.graph)


@dataclass(frozen=True)
class Routine:
    function: Function
    memory_bytes: int


class ModelCode:
    """Its functions take a pointer to the copy of `hot`, and one to working memory."""

    _weights: Value  # that pointer, in the function that is being defined

    def __init__(self, model: Model, isa: Isa, data: Data, hot: HotData) -> None:
        self.model, self.isa, self._data, self._hot = model, isa, data, hot
        self.layers: list[LayerRun] = []
        self.weight_bytes, self.int16_multiplications = [0, 0], 0
        self._packed: dict[g.Operation, PackedLayer] = {}
        self._products: dict[g.Operation, recurrent.Products] = {}
        in_fixed_point = fixed_point.readers_of_states(model.graph) if model.fine_rows else {}
        for op in model.graph.operations:
            if isinstance(op, g.Dense) and op not in in_fixed_point:
                self._pack(op)
            elif isinstance(op, g.Dense | g.Recurrent):
                self._pack_gates(op, in_fixed_point.get(op))
            elif isinstance(op, g.Reduce) and op.layer:
                size = 4 * op.width * op.terms
                self._note(LayerRun(op.layer.name, "fp32", "no", f"{isa.name}: grouped convolution"), size, size)

    @cached_property
    def windows(self) -> Routine:
        """(weights, memory, features, out, samples) -> status, for up to a tile. It writes `out` last, if at all."""
        plan, graph = self.model.windows, self.model.graph

        def windows(weights: Value, memory: Value, x: Value, out: Value, count: Value) -> Value:
            sample, samples = graph.operations[0], count if plan.tile > 1 else 1
            if self.model.proven_range is None:
                ir.return_if(not_finite(x, samples * sample.size), Status.NOT_FINITE.value)
            matrices = _matrices(plan, memory, samples, 0)
            if sample.rows == 1:
                matrices[sample] = Matrix(x, 1, sample.width, sample.width, samples, 0, 0)
            else:
                rowwise.load_samples(matrices[sample], x, samples, graph.features_first, self.isa.lanes)
            tasks = [(op, rows) for op in graph.operations[1:] for rows in plan.computed(op)]
            met_nan = self._steps(plan, tasks, weights, memory, matrices, samples)
            return self._answer(out, matrices[graph.operations[-1]], samples, met_nan.differs(0))

        return self._routine(plan, ir.define(self.isa, windows, [POINTER] * 4 + [I64]))

    @cached_property
    def phases(self) -> Phases:
        return Phases.of(self.model.ticks, set(self._packed))

    @cached_property
    def prepare(self) -> Routine:
        """(weights, memory, tick) -> whether a quantizer met a NaN, or an index was out of range.

        It runs while the window fills too. What it makes of the missing rows has slid out by the first answer.
        """
        plan = self.model.ticks

        def prepare(weights: Value, memory: Value, tick: Value) -> Value:
            before, now = (_matrices(plan, memory, 1, when) for when in ((tick - 1).max(0), tick))
            met_nan = self._steps(plan, self.phases.catch_up, weights, memory, before, 1)
            return met_nan | self._steps(plan, self.phases.ahead, weights, memory, now, 1)

        return self._routine(plan, ir.define(self.isa, prepare, [POINTER, POINTER, I64]))

    @cached_property
    def advance(self) -> Routine:
        """Likewise, for the rest of the tick, after `take`."""
        plan = self.model.ticks

        def advance(weights: Value, memory: Value, tick: Value) -> Value:
            return self._steps(plan, self.phases.answer, weights, memory, _matrices(plan, memory, 1, tick), 1)

        return self._routine(plan, ir.define(self.isa, advance, [POINTER, POINTER, I64]))

    def take(self, memory: Value, row: Value, tick: Value) -> None:
        sample = self.model.graph.operations[0]
        newest = _matrix(self.model.ticks, sample, memory, 1, tick).row(sample.rows - 1)
        ir.copy(newest, row, sample.width, self.isa.lanes)

    def latest_answer(self, memory: Value, out: Value) -> Value:
        """Of a stream after `advance`."""
        last = self.model.graph.operations[-1]
        return self._answer(out, _matrix(self.model.ticks, last, memory, 1, 0), 1, ir.constant(ir.I1, 0))

    def _answer(self, out: Value, result: Matrix, samples: Index, spoiled: Value) -> Value:
        failed, size = spoiled | not_finite(result.row(0), samples * result.width), result.width * 4
        with ir.loop(failed.select(0, samples * size), size) as offset:
            ir.copy(out.at(offset), result.row(0).at(offset), result.width, self.isa.lanes)
        return failed.select(Status.OVERFLOW.value, Status.DONE.value)

    def _routine(self, plan: Schedule, function: Function) -> Routine:
        needs = [0]
        for op in plan.needed:
            if isinstance(op, g.Recurrent):
                needs.append(
                    4 * recurrent.state_floats(op, plan.tile) + recurrent.scratch_bytes(op.width, op.source.width)
                )
            elif op in self._products:
                needs.append(recurrent.scratch_bytes(op.source.width, 0))
            elif isinstance(op, g.Dense):
                needs.append(convolution.scratch_bytes(op, self._packed[op], plan.tile))
        return Routine(function, plan.scratch + (max(needs) // LINE + 3) * LINE)

    def _steps(
        self,
        plan: Schedule,
        tasks: list[Task],
        weights: Value,
        memory: Value,
        matrices: dict[g.Operation, Matrix],
        samples: Index,
    ) -> Value:
        """Gives nonzero if a quantizer met a NaN, or an index was out of range."""
        self._weights, met_nan = weights, Variable(0)
        for op, rows in tasks:
            target = matrices[op.whole if isinstance(op, Taps) else op]
            sources = [matrices[source] for source in op.sources]
            step = Step(self.isa, target, sources, memory.at(plan.scratch), samples, rows.start, rows.stop)
            met_nan.value |= self._step(plan, memory, op, step)
        return met_nan.value

    def _step(self, plan: Schedule, memory: Value, op: g.Operation, step: Step) -> Index:
        match op:
            case Taps():
                return convolution.dense(op, self._layer(op, pauses=not op.resumes, resumes=op.resumes), 1, step)
            case g.Dense() if op in self._packed:
                return convolution.dense(op, self._packed[op], plan.tile, step)
            case g.Dense():
                recurrent.from_states(self._products[op], step)
            case g.Recurrent() if op in plan.by_age:
                recurrent.in_flight(op, self._products[op], memory.at(plan.states[op]), self._place, step)
            case g.Recurrent():
                state = memory.at(plan.states[op]) if op in plan.states else None
                recurrent.along_time(op, self._products[op], state, self._place, step)
            case g.Pool():
                convolution.pool(op, step)
            case g.Gather() if loops.is_strided(op):
                loops.compute(g.Map(op.name, op.sources, op.rows, op.width, Read.at(0, op.index)), self._place, step)
            case g.Gather():
                rowwise.gather(op.index, self._place, step)
            case g.Concat():
                rowwise.concat(step)
            case g.Map():
                loops.compute(op, self._place, step)
            case g.Lookup():
                return rowwise.lookup(op, self._place, step)
            case g.Normalize(kind="layer_norm"):
                rowwise.layer_norm(op, step)
            case g.Normalize():
                rowwise.activate(g.Activation(op.kind), op.group, step)
            case _:
                raise schedule.unknown(op)
        return 0

    def _place(self, array: Array) -> Value:
        return self._data.place(array) if self.model.seldom else self._weights.at(self._hot.offset(array))

    def _pack(self, op: g.Dense) -> None:
        self._packed[op] = layer = self._layer(op)
        self._note(layer.description, *layer.weight_bytes)

    def _layer(self, op: g.Dense, pauses: bool = False, resumes: bool = False) -> PackedLayer:
        by_columns = op.rows == op.across.places == 1 and not (self.model.seldom or resumes)
        signs = _comes_from(NON_NEGATIVE, op.source), by_columns and _comes_from(OFTEN_ZERO, op.source)
        return PackedLayer(op.layer, self.isa, self._place, *signs, pauses=pauses, resumes=resumes)

    def _pack_gates(self, op: g.Dense | g.Recurrent, cell: g.Recurrent | None) -> None:
        """`cell` is the layer whose gates they are, where they are in fixed point."""
        outputs = len(op.layer.weight)
        precision, sigmoids = ("int16", outputs - cell.width) if cell else ("fp32", 0)  # the candidate is last
        rows = max(op.rows - (self.model.fine_rows or 0), 0) if cell and not cell.backwards else 0
        fine = GateProducts(op.layer, sigmoids, fixed_point.FINE_GROUP, self.isa, self._place)
        coarse = GateProducts(op.layer, outputs, fixed_point.COARSE_GROUP, self.isa, self._place) if rows else None
        self._products[op] = recurrent.Products(fine, coarse, rows)
        self.int16_multiplications += fine.int16_weights * (op.rows - rows) + (
            coarse.int16_weights * rows if coarse else 0
        )
        kernel = f"fused {op.kind}" if isinstance(op, g.Recurrent) else "gate products"
        size = fine.weight_bytes + (coarse.weight_bytes if coarse else 0)
        self._note(LayerRun(op.layer.name, precision, "no", f"{self.isa.name}: {kernel}"), size, size)

    def _note(self, layer: LayerRun, *sizes: int) -> None:
        self.layers.append(layer)
        self.weight_bytes = [before + size for before, size in zip(self.weight_bytes, sizes, strict=True)]


def _matrices(plan: Schedule, memory: Value, samples: Index, tick: Index) -> dict[g.Operation, Matrix]:
    return {op: _matrix(plan, op, memory, samples, tick) for op in plan.needed}


def _matrix(plan: Schedule, op: g.Operation, memory: Value, samples: Index, tick: Index) -> Matrix:
    period = plan.reuse.get(op, schedule.NOTHING).period
    return Matrix(memory.at(plan.offsets[op]), op.rows, op.width, plan.strides[op], samples, period, tick)


def _comes_from(activations: frozenset[str], op: g.Operation) -> bool:
    """Whether every value comes from one of these, with at most copying and pooling in between."""
    if isinstance(op, g.Dense):
        return op.layer.activation.kind in activations
    if isinstance(op, g.Map) and isinstance(op.expression, Apply):
        return op.expression.function in activations
    copies = isinstance(op, g.Gather | g.Concat | g.Pool) or (isinstance(op, g.Map) and isinstance(op.expression, Read))
    return copies and all(_comes_from(activations, source) for source in op.sources)
