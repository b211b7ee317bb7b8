"""Which block holds which weights. The whole plan is a compile-time constant of the kernel.

Block 0 talks to the host and holds the last layers, as many as fit in its registers. If that is not all of them,
the other blocks, the workers, each hold some rows of each earlier layer. A word is 32 bits: a float, or four int8.
"""

import itertools
from dataclasses import dataclass

from sparsegate.engines.cuda.chain import power_of_two, round_up
from sparsegate.engines.gpu.resident.program import Program, layers_of, split

SPARE_REGISTERS = 30  # no kernel works with fewer, so a plan that leaves less is not worth compiling
FEWEST_ROWS = (16, 4)  # for a worker. Every worker polls, so more of them are used only when the weights need it
GROUP = 32  # inputs that share one word of 2:4 positions, and so the narrowest layer input
VECTORS = 3  # scale, bias, and the next layer's multiplier


@dataclass(frozen=True)
class Team:
    """One way to share a multiprocessor's 65,536 registers, which every chip since Ampere has."""

    warps: int  # in a block
    blocks: int
    registers: int  # for each thread


# Four warps answer soonest, and eight hold twice as much. A block's rows are a power of two, and three blocks to a
# multiprocessor serve the cards that fall between two powers.
TEAMS = (Team(4, 1, 255), Team(8, 1, 255), Team(4, 3, 168))


@dataclass(frozen=True)
class Stage:
    """One block's share of a layer. Each of its `tiles` is laid out as (chunks, rows, span)."""

    int8: bool
    tiles: int  # 1, or 5 when packed: four of 2:4 weights and one of their positions
    chunks: int
    rows: int
    span: int
    blocks: int
    activation: str
    alpha: float
    quantizes: bool  # whether the next layer takes INT8, with no steps before it
    at: int  # where the first block's share starts, in words

    @property
    def tile_words(self) -> int:
        return self.chunks * self.rows * self.span

    @property
    def words(self) -> int:
        return self.tiles * self.tile_words + VECTORS * self.rows

    @property
    def words_out(self) -> int:
        return self.rows // 4 if self.quantizes else self.rows


@dataclass(frozen=True)
class Box:
    """A vector in transit: `count` words, padded to the power of two `size`."""

    at: int
    count: int
    size: int


@dataclass(frozen=True)
class VectorWork:
    """The steps before a layer. They need its whole input as floats, so every block that reads it repeats them."""

    kinds: tuple[str, ...]
    alphas: tuple[float, ...]
    count: int
    size: int
    quantizes: bool
    at: int  # where its vectors start: a multiplier, then a scale and a shift for each step


@dataclass(frozen=True)
class Launch:
    """All that a program in any language needs to start the kernel and talk to it. Mailbox words are 64 bits."""

    kernel: str
    parameters: int
    blocks: int
    threads: int
    shared_memory: int
    inputs: int
    outputs: int
    outbox_words: int
    mail_words: int


@dataclass(frozen=True)
class KernelPlan:
    team: Team
    inbox: Box
    quantizes: bool  # as a stage's, for the first layer. The features' multiplier opens the weights
    spread: tuple[Stage, ...]
    boxes: tuple[Box, ...]  # the input of each spread stage, then the output of the last
    local: tuple[Stage, ...]
    outbox: Box
    last: str  # "softmax", "log_softmax" or "identity"
    between: tuple[VectorWork, ...]  # before each layer, and after the last

    @property
    def threads(self) -> int:
        return 32 * self.team.warps

    @property
    def blocks(self) -> int:
        return 1 + max((stage.blocks for stage in self.spread), default=0)

    @property
    def mail_words(self) -> int:
        return self.boxes[-1].at + self.boxes[-1].size if self.boxes else 1

    @property
    def readers(self) -> tuple[int, ...]:
        """The workers that do the steps before each spread stage: all that may need its skip connection later."""
        return tuple(max(stage.blocks for stage in self.spread[index:]) for index in range(len(self.spread)))

    @property
    def front_follows(self) -> bool:
        """Whether block 0 ends a skip connection that starts among the workers, and so must do their steps too."""
        ends = [kind for work in self.between[len(self.spread) :] for kind in work.kinds if kind in ("keep", "add")]
        return ends[:1] == ["add"]

    @property
    def is_packed(self) -> bool:
        return any(stage.tiles > 1 for stage in self.spread + self.local)

    @property
    def registers(self) -> int:
        """The fewest that a thread needs: the weights, and the widest vector that it polls."""
        held = max(sum(stage.words for stage in stages) for stages in (self.spread, self.local))
        polled = max(box.size for box in (self.inbox, self.outbox, *self.boxes))
        return (held + polled) // self.threads


def candidates(program: Program, multiprocessors: int) -> list[KernelPlan]:
    """Plans that may fit, likely fastest first. Only the compiler can say which really do."""
    choices = itertools.product(TEAMS, FEWEST_ROWS, (False, True), range(len(layers_of(program)) + 1))
    plans = dict.fromkeys(lay_out(program, multiprocessors, *choice) for choice in choices)
    possible = [
        plan
        for plan in plans
        if plan.registers <= plan.team.registers - SPARE_REGISTERS and plan.blocks <= multiprocessors * plan.team.blocks
    ]
    # Each spread layer costs a trip through the L2 cache, and packing costs only a few instructions.
    return sorted(possible, key=lambda plan: (bool(plan.spread), plan.is_packed, len(plan.spread)))


def lay_out(program: Program, multiprocessors: int, team: Team, fewest: int, pack: bool, spread: int) -> KernelPlan:
    """The first `spread` layers go to workers, which get as few rows each as the card allows."""
    layers, between, last = split(program)
    counts = [layers[0].weight.shape[1], *(len(layer.weight) for layer in layers)]
    widths = [
        *(power_of_two(count, GROUP) for count in counts[:-1]),
        power_of_two(counts[-1], GROUP if between[-1] else 4),
    ]
    quantizes = [*(layer.is_int8 for layer in layers), False]
    int8 = [is_int8 and not steps for is_int8, steps in zip(quantizes, between, strict=True)]  # in transit

    stages, at = [], widths[0]
    for index, layer in enumerate(layers):
        count, rows = counts[index + 1], widths[index + 1]
        if index < spread:
            rows = min(rows, power_of_two(-(-count // max(multiprocessors * team.blocks - 1, 1)), fewest))
        packed = pack and layer.is_int8 and layer.is_two_four
        columns = widths[index] // (GROUP if packed else 4 if layer.is_int8 else 1)
        # A thread loads four adjacent words. This span gives a row just enough lanes to fill the block, and keeps
        # them in one warp, so that a row's sum needs no barrier and a thread holds few scales and biases.
        # A packed column meets eight input words, so there a row gets more lanes, and each lane fewer inputs.
        lanes = max(1, 32 * team.warps // rows) * (4 if packed else 1)
        span = min(columns, 4 * min(32, lanes))
        shape = (5 if packed else 1, columns // span, rows, span, round_up(count, rows) // rows)
        stages.append(Stage(layer.is_int8, *shape, layer.activation.kind, layer.activation.alpha, int8[index + 1], at))
        at += stages[-1].blocks * stages[-1].words

    works = []
    for steps, count, width, is_int8 in zip(between, counts, widths, quantizes, strict=True):
        kinds, alphas = tuple(step.kind for step in steps), tuple(step.alpha for step in steps)
        works.append(VectorWork(kinds, alphas, count, width, is_int8, at))
        at += width * (1 + 2 * len(steps)) if steps else 0

    boxes, at = [], 0
    for count, width, is_int8 in list(zip(counts, widths, int8, strict=True))[: spread + 1 if spread else 0]:
        boxes.append(Box(at, round_up(count, 4) // 4, width // 4) if is_int8 else Box(at, count, width))
        at += round_up(boxes[-1].size, 16)  # a cache line is 16 mailbox words

    inbox, outbox = Box(0, counts[0], widths[0]), Box(0, counts[-1], widths[-1])
    shared, local = tuple(stages[:spread]), tuple(stages[spread:])
    return KernelPlan(team, inbox, int8[0], shared, tuple(boxes), local, outbox, last, tuple(works))
