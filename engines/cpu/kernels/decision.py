"""A position from one row of outputs, as `engines.decisions` gives it in NumPy, and whether that is a near tie."""

import math
from functools import reduce
from operator import add, and_

import numpy as np

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.ir import F32, F64, Value, Variable
from sparsegate.engines.cpu.kernels.activations import exp
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.tiers import Face, NearTies


def position(rule: DecisionRule | None, width: int, outputs: Value, previous: Value) -> Value:
    """A double. It is NaN where the rule is the user's own function, or a ranking, which one row cannot settle."""
    if rule is None or rule.top:
        return ir.constant(F64, math.nan)
    if rule.positions is not None:
        return _by_class(rule, rule.positions, width, outputs)
    entry, score = rule.entry or 0.0, outputs.at(4 * (rule.score_output or 0)).load(F32)
    long, short = (
        (score * side > entry) | ((previous * side > 0) & (score * side > (entry if rule.exit is None else rule.exit)))
        for side in (1, -1)
    )
    return (long.bits() - short.bits()).convert("sitofp", F64)


def _by_class(rule: DecisionRule, positions: tuple[float, ...], width: int, outputs: Value) -> Value:
    probabilities = rule.outputs == "probabilities"

    def score(number: Value) -> Value:
        if width > 1:
            return outputs.at(number * 4).load(F32)
        second = outputs.load(F32)  # a binary model's single output stands for its second class
        return number.equals(1).select(second, 1 - second if probabilities else 0)

    best = Variable(0)
    with ir.loop(len(positions), start=1) as number:
        best.value = (score(number) > score(best.value)).select(number, best.value)
    taken = ir.table("positions", np.array(positions, np.float64).tobytes()).at(best.value * 8).load(F64)
    if rule.min_confidence is None:
        return taken
    confidence = score(best.value)
    if not probabilities:
        total = Variable(ir.constant(F32, 0))
        with ir.loop(len(positions)) as number:
            total.value += exp(score(number) - confidence)
        confidence = confidence.like(1) / total.value
    needed = ir.table("needed", np.array(rule.min_confidence, np.float32).tobytes()).at(best.value * 4).load(F32)
    return (confidence < needed).select(0, taken)


def clear_of(ties: NearTies, width: int, outputs: Value) -> Value:
    """Whether the outputs are no near tie. Scalars in one order, so that every instruction set rounds alike."""
    values = [outputs.at(4 * number).load(F32) for number in range(width)]
    if ties.softmax:
        largest = reduce(Value.max, values)
        powers = [exp(value - largest) for value in values]
        total = reduce(add, powers)
        values = [power / total for power in powers]

    def depth(face: Face) -> Value:
        *weights, offset = np.array(face, np.float32).tolist()
        terms = (value * weight for value, weight in zip(values, weights, strict=True) if weight)
        return reduce(add, terms, ir.constant(F32, offset))

    margin = float(np.float32(ties.margin))
    depths = [reduce(Value.min, map(depth, region)) for region in ties.regions]
    return reduce(and_, (abs(deep) >= margin for deep in depths))
