"""A graph as the kernel runs it: layers in turn, steps on the whole vector, and one skip connection at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sparsegate.engines import graph as g
from sparsegate.engines.engine import Floats
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.expression import Apply, Constant, Read
from sparsegate.engines.gpu.operations import ACTIVATIONS, check_known, refusal

SOFTMAXES = ("softmax", "log_softmax")


@dataclass(frozen=True, eq=False)
class VectorStep:
    kind: str  # "keep" or "add", a skip connection's ends, or "layer_norm", "affine", an activation or a softmax
    alpha: float = 0.0  # an activation's, or LayerNorm's epsilon
    vectors: tuple[Floats, ...] = ()  # an affine's scale and shift


Program = Sequence[g.Linear | VectorStep]


def program_of(graph: g.Graph) -> Program:
    """Of a graph that was lowered without merging."""
    check_known(graph)
    skips = {
        step: next((source for source in step.sources if source is not before), before)
        for before, step in pairwise(graph.operations)
        if _function(step, Read, Read) == "add"
    }
    program: list[g.Linear | VectorStep] = []
    kept = None
    for before, step in pairwise(graph.operations):
        if before in skips.values():
            kept = before
            program.append(VectorStep("keep"))
        if skips.get(step, kept) is not kept:
            raise refusal(step, "ends a skip connection that overlaps another")
        follows = before in step.sources and before.rows == step.rows == 1
        found = VectorStep("add") if step in skips else _translated(step, step is graph.operations[-1])
        if not (follows and found):
            raise refusal(step, "does not fit a chain of linear layers, residuals and LayerNorm")
        program.append(found)
    if not layers_of(program):
        raise Unsupported("the model has no linear layer")
    return program


def layers_of(program: Program) -> list[g.Linear]:
    return [step for step in program if isinstance(step, g.Linear)]


def split(program: Program) -> tuple[list[g.Linear], list[list[VectorStep]], str]:
    """The layers, the steps before each and after the last, and the softmax that ends it all, or "identity"."""
    *steps, final = program
    last = (final.activation if isinstance(final, g.Linear) else final).kind
    if last not in SOFTMAXES:
        steps, last = [*steps, final], "identity"
    elif isinstance(final, g.Linear):
        steps.append(replace(final, activation=g.Activation()))
    between: list[list[VectorStep]] = [[]]
    for step in steps:
        if isinstance(step, g.Linear):
            between.append([])
        else:
            between[-1].append(step)
    return layers_of(steps), between, last


def _translated(step: g.Operation, is_last: bool) -> g.Linear | VectorStep | None:
    match step:
        case g.Dense() if step.time == step.across == g.Slide(1) and step.channels == step.source.width:
            return step.layer
        case g.Map(expression=Apply(arguments=(_, Constant() as scale, Constant() as shift))) if (
            _function(step, Read, Constant, Constant) == "fma"
        ):
            return VectorStep("affine", vectors=tuple(np.resize(term.values, step.width) for term in (scale, shift)))
        case g.Map(expression=Apply() as root) if _function(step, Read) in ACTIVATIONS:
            return VectorStep(root.function, root.alpha)
        case g.Normalize() if step.group == step.width and (is_last or step.kind not in SOFTMAXES):
            return VectorStep(step.kind, step.epsilon)
    return None


def _function(step: g.Operation, *arguments: type) -> str | None:
    """Its name, if the step is one function of arguments of these kinds, and reads its sources in their own order."""
    if type(step) is not g.Map or not isinstance(root := step.expression, Apply):
        return None
    whole = all(np.array_equal(read.index.ravel(), range(step.sources[read.source].size)) for read in root.reads())
    return root.function if whole and tuple(map(type, root.arguments)) == arguments else None
