"""Split a stream's tick into the work that must wait for the newest row, and the work that `prepare` can do."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.cpu.kernels.linear import is_head
from sparsegate.engines.cpu.schedule import Schedule, is_plain_layer

FEWEST_EARLY_PRODUCTS = 4096  # under this, a second call of a layer's kernel costs more than the answer gains

Task = tuple[g.Operation, range]


@dataclass(eq=False, kw_only=True)
class Taps(g.Dense):
    """Some of a layer's taps in time. The older ones leave their sums in its result, and the newer ones resume them."""

    whole: g.Dense
    resumes: bool


@dataclass
class Phases:
    catch_up: list[Task] = field(default_factory=list)  # the last row's step of the windows that it did not end
    ahead: list[Task] = field(default_factory=list)  # what the next window takes from the rows that are known
    answer: list[Task] = field(default_factory=list)

    @classmethod
    def of(cls, plan: Schedule, splittable: set[g.Operation]) -> Self:
        phases = cls()
        for op in plan.graph.operations[1:]:
            waiting = plan.first_waiting[op]
            for rows in plan.computed(op):
                early, late = range(rows.start, min(waiting, rows.stop)), range(max(waiting, rows.start), rows.stop)
                if early:
                    (phases.catch_up if op in plan.by_age else phases.ahead).append((op, early))
                if op in splittable and isinstance(op, g.Dense) and (known := _known_taps(plan, op, late)):
                    phases.ahead.append((_taps(op, range(known), resumes=False), late))
                    phases.answer.append((_taps(op, range(known, op.time.taps), resumes=True), late))
                elif late:
                    phases.answer.append((op, late))
        return phases

    @property
    def prepares_products(self) -> bool:
        return any(isinstance(op, g.Dense | g.Recurrent) for op, _ in self.catch_up + self.ahead)


def _known_taps(plan: Schedule, op: g.Dense, rows: range) -> int:
    """How many taps of the one row that waits can be summed early. A head adds its inputs in another order."""
    if len(rows) != 1 or op is plan.graph.operations[-1] or op.source in plan.by_age or is_head(op.layer):
        return 0
    known = int((op.time.reads()[rows.start] < plan.first_waiting[op.source]).sum())
    products = op.layer.weight.size * op.across.places * known // op.time.taps
    return known if known < op.time.taps and products >= FEWEST_EARLY_PRODUCTS else 0


def _taps(op: g.Dense, taps: range, resumes: bool) -> Taps:
    layer, inputs = op.layer, op.across.taps * op.channels
    own = slice(taps.start * inputs, taps.stop * inputs)
    multiplier = None if layer.input_multiplier is None else layer.input_multiplier[own]
    layer = replace(layer, weight=np.ascontiguousarray(layer.weight[:, own]), input_multiplier=multiplier)
    time = replace(op.time, taps=len(taps), padding=op.time.padding - taps.start * op.time.dilation)
    part = replace(op, time=time, layer=layer if resumes else replace(layer, activation=g.Activation()))
    return Taps(**vars(part), whole=op, resumes=resumes)


def by_rows(graph: g.Graph, window: int, features_first: bool) -> g.Graph:
    """The same model, where a layer on flattened rows has a tap for each of them. It gives the same bits."""
    sample, *steps = graph.operations
    new: dict[g.Operation, g.Operation] = {sample: sample}
    unflattened: dict[g.Operation, g.Operation] = {}
    readers = [op for op in steps if sample in op.sources]
    if sample.rows < window and not features_first and all(map(is_plain_layer, readers)):
        new[sample] = unflattened[sample] = replace(sample, rows=window, width=sample.width // window)
    for op in steps:
        new[op] = replace(op, sources=tuple(new[source] for source in op.sources))
        if isinstance(op, g.Gather) and op.rows == 1 and np.array_equal(op.index[0], range(op.source.size)):
            unflattened[op] = new[op.source]
        elif isinstance(op, g.Dense) and is_plain_layer(op) and (rows := unflattened.get(op.source)):
            new[op] = replace(op, sources=(rows,), time=g.Slide(1, rows.rows), channels=rows.width)
    return replace(graph, operations=list(new.values())) if unflattened else graph
