"""Run a whole `Graph` in torch. The target supplies the products, a chain of linear layers at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.engines import graph as g
from sparsegate.engines.cuda.batches import graph_sizes
from sparsegate.engines.engine import Options
from sparsegate.engines.expression import Apply, Constant, Read
from sparsegate.engines.gpu.operations import ACTIVATIONS, check_known
from sparsegate.engines.torch_chain import TorchActivation

MOST_VALUES = 1 << 27  # in one tensor of a batch. A window's patches can be thousands of times its features
PADDED_WIDTH = 128  # the most that a target pads a narrow layer to

# The other functions of an expression have torch's names.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    "rint": torch.round,
    "fma": lambda x, factor, addend: torch.addcmul(addend, x, factor),
    "where": lambda condition, if_true, if_false: torch.where(condition != 0, if_true, if_false),
}
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "dot": torch.sum,
    "product": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}

Product = Callable[[Tensor], Tensor]  # contiguous float32 (rows, inputs) in, (rows, outputs) out


@dataclass(frozen=True)
class Chain:
    """Layers of which each alone reads the one before, so that a target can fuse them."""

    steps: list[g.Dense | g.Recurrent]

    @property
    def layers(self) -> list[g.Linear]:
        return [step.layer for step in self.steps]

    @property
    def rows(self) -> int:
        """That one product multiplies for each sample."""
        first = self.steps[0]
        return first.size // len(first.layer.weight) if isinstance(first, g.Dense) else 1


def chains_of(graph: g.Graph) -> list[Chain]:
    """Or Unsupported, which names an operation that cannot be interpreted."""
    check_known(graph)
    readers = Counter(source for step in graph.operations for source in step.sources)
    ending_at: dict[g.Operation, Chain] = {}
    chains = []
    for step in graph.operations:
        if isinstance(step, g.Dense) and readers[step.source] == 1 and _continues(step):
            ending_at[step] = ending_at[step.source]
            ending_at[step].steps.append(step)
        elif isinstance(step, g.Dense | g.Recurrent):
            chains.append(ending_at.setdefault(step, Chain([step])))
    return chains


def batch_sizes(graph: g.Graph, options: Options) -> list[int]:
    """The sizes that were asked for, cut down to what a card's memory holds."""
    sizes = [step.size * (step.terms if isinstance(step, g.Reduce) else 1) for step in graph.operations]
    for chain in chains_of(graph):
        sizes += [chain.rows * max(PADDED_WIDTH, layer.weight.shape[1]) for layer in chain.layers]
    return sorted({min(size, max(MOST_VALUES // max(sizes), 1)) for size in graph_sizes(options)})


class Interpreter(nn.Module):
    """float32 (batch, *input_shape) in, (batch, outputs) out. It never waits for the GPU, so it can be captured."""

    def __init__(self, graph: g.Graph, products: Sequence[Product] | nn.ModuleList, device: str) -> None:
        """`products` has one entry for each of `chains_of(graph)`."""
        super().__init__()
        self.products, self._graph = products, graph
        self._chains = {chain.steps[0]: (place, chain) for place, chain in enumerate(chains_of(graph))}
        fused = {step for _, chain in self._chains.values() for step in chain.steps[1:]}
        self._steps = [step for step in graph.operations[1:] if step not in fused]
        self._last_reader = {source: step for step in self._steps for source in step.sources}
        self._constants = {
            step: [torch.tensor(array, device=device) for array in _arrays(step)] for step in self._steps
        }

    def forward(self, features: Tensor) -> Tensor:
        batch, first = len(features), self._graph.operations[0]
        if self._graph.features_first:
            features = features.reshape(batch, first.width, first.rows).mT
        values = {first: features.reshape(batch, first.rows, first.width)}
        looked_up = []
        for step in self._steps:
            last = self._chains[step][1].steps[-1] if step in self._chains else step
            result = self._run(step, *(values[source] for source in step.sources))
            values[last] = result.reshape(batch, last.rows, last.width)
            if isinstance(step, g.Lookup):
                looked_up.append(result.reshape(batch, step.size))
            for source in {source for source in step.sources if self._last_reader[source] is step}:
                del values[source]
        outputs = values[self._graph.operations[-1]][:, 0]
        for found in looked_up:  # a row that the table lacks is NaN, which a quantizer would hide
            outputs = outputs + (0 * found).sum(1, keepdim=True)
        return outputs

    def _run(self, step: g.Operation, x: Tensor, *others: Tensor) -> Tensor:
        constants = self._constants[step]
        match step:
            case g.Gather():
                return _gather(x, constants, 0.0)
            case g.Concat():
                return torch.cat([x, *others], 2)
            case g.Map():
                return _evaluate(step, [x, *others], iter(constants))
            case g.Lookup():
                rows = torch.where((x >= 0) & (x < len(step.table)), x, len(step.table))
                return constants[0].index_select(0, rows.long().flatten())
            case g.Normalize(kind="layer_norm"):
                return functional.layer_norm(x.reshape(-1, step.group), (step.group,), eps=step.epsilon)
            case g.Normalize():
                return TorchActivation(g.Activation(step.kind)).forward(x.reshape(-1, step.group))
            case g.Pool():
                patches = _gather(x, constants, -torch.inf if step.kind == "max" else 0.0)
                patches = patches.reshape(-1, step.time.taps * step.across.taps, step.channels)
                return patches.amax(1) if step.kind == "max" else patches.sum(1)
        assert isinstance(step, g.Dense | g.Recurrent)
        product: Product = self.products[self._chains[step][0]]
        if isinstance(step, g.Recurrent):
            states = _recur(step, product, x.flip(1) if step.backwards else x, constants[0])
            return states.flip(1) if step.backwards else states
        return product(_gather(x, constants, 0.0).reshape(-1, step.layer.weight.shape[1]).contiguous())


def _continues(step: g.Dense) -> bool:
    before = step.source
    return isinstance(before, g.Dense) and _reads_in_place(step) and step.channels == len(before.layer.weight)


def _reads_in_place(step: g.Patches) -> bool:
    return (step.time, step.across) == (g.Slide(step.source.rows), g.Slide(step.source.width // step.channels))


def _arrays(step: g.Operation) -> list[np.ndarray]:
    """A step's constants, or the places that it reads in its flattened source, where one past the end is padding."""
    if isinstance(step, g.Map):
        leaves = [node for node in step.expression.nodes() if isinstance(node, Read | Constant)]
        return [leaf.values if isinstance(leaf, Constant) else _places(step, leaf) for leaf in leaves]
    if isinstance(step, g.Lookup):
        return [np.concatenate([step.table, np.full_like(step.table[:1], np.nan)])]
    if isinstance(step, g.Recurrent):
        return [np.zeros((2, step.width), np.float32) if step.start is None else step.start]
    if isinstance(step, g.Gather):
        return [np.where(step.index < 0, step.source.size, step.index).ravel()]
    if not isinstance(step, g.Patches) or _reads_in_place(step):
        return []
    source = step.source
    rows, columns = step.time.reads()[:, None, :, None, None], step.across.reads()[None, :, None, :, None]
    inside = (rows >= 0) & (rows < source.rows) & (columns >= 0) & (columns * step.channels < source.width)
    places = rows * source.width + columns * step.channels + np.arange(step.channels)
    return [np.where(inside, places, source.size).ravel()]


def _places(step: g.Map, read: Read) -> np.ndarray:
    """None at all, if it reads the whole source in order."""
    positions = read.positions
    return positions[:0] if np.array_equal(positions.ravel(), range(step.sources[read.source].size)) else positions


def _evaluate(step: g.Map, sources: list[Tensor], arrays: Iterator[Tensor]) -> Tensor:
    def leaf(node: Read | Constant) -> Tensor:
        array = next(arrays)
        if isinstance(node, Constant):
            return array
        source = sources[node.source].flatten(1)
        return (source.index_select(1, array.flatten()) if len(array) else source).reshape(
            -1, *node.index.shape, len(node.offsets)
        )

    def combine(node: Apply, arguments: list[Tensor]) -> Tensor:
        if node.function in ACTIVATIONS:
            return TorchActivation(g.Activation(node.function, node.alpha)).forward(*arguments)
        function: Callable[..., Tensor] = FUNCTIONS.get(node.function) or getattr(torch, node.function)
        return function(*arguments).float()

    values = step.expression.fold(leaf, combine)
    return REDUCTIONS[step.kind](values, -1) if isinstance(step, g.Reduce) else values


def _gather(x: Tensor, places: list[Tensor], fill: float) -> Tensor:
    return functional.pad(x.flatten(1), (0, 1), value=fill).index_select(1, places[0]) if places else x


def _recur(step: g.Recurrent, product: Product, inputs: Tensor, start: Tensor) -> Tensor:
    hidden, cell = start[:, None].repeat(1, len(inputs), 1)
    states = []
    for row in inputs.unbind(1):
        recurrent = product(hidden.contiguous())
        gates = (row + recurrent).split(step.width, 1)
        if step.kind == "lstm":
            input_gate, output_gate, forget_gate, candidate = gates
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
        else:
            candidate = (row[:, -step.width :] + gates[1].sigmoid() * recurrent[:, -step.width :]).tanh()
            hidden = candidate.lerp(hidden, gates[0].sigmoid())
        states.append(hidden)
    return torch.stack(states, 1)
