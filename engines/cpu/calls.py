"""The functions that serve samples on one instruction set: each sample goes to its tier, in a batch or in a stream."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from sparsegate.engines.cpu import ir, ticks
from sparsegate.engines.cpu.abi import Status
from sparsegate.engines.cpu.carried import CarriedState
from sparsegate.engines.cpu.codegen import Model, ModelCode, Routine
from sparsegate.engines.cpu.data import Data, HotData
from sparsegate.engines.cpu.hand_over import Queue, QueueLayout
from sparsegate.engines.cpu.ir import F32, F64, I64, POINTER, Index, Value, Variable, round_up
from sparsegate.engines.cpu.isa import AVX2, Isa
from sparsegate.engines.cpu.kernels import decision, ranges
from sparsegate.engines.cpu.kernels.rows import LINE
from sparsegate.engines.cpu.records import OpenModel, Slot, Stream
from sparsegate.engines.cpu.schedule import why_nothing_is_cached
from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.engine import Options

DONE = Status.DONE.value
CALL = [POINTER, POINTER, POINTER, I64]
GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # multiplying by it spreads neighbouring addresses over the high bits


class Calls:
    def __init__(
        self,
        models: Sequence[Model],
        options: Options,
        rule: DecisionRule | None,
        isa: Isa,
        data: Data,
        shared: dict[tuple[Model, Isa], ModelCode],
    ) -> None:
        """`shared` holds the code of the seldom used tiers, which all the paths that have AVX2 take from that one."""
        self.isa, self.hot, self.tiers = isa, HotData(data), []
        for model in models:
            key = model, AVX2 if model.seldom and "avx2" in isa.features else isa
            self.tiers.append(shared.get(key) or shared.setdefault(key, ModelCode(*key, data, self.hot)))
        first, graph = self.tiers[0], models[0].graph
        self._window, self._features_first = options.window, options.features_first and options.window > 1
        self._inputs, self._outputs = math.prod(graph.input_shape), graph.outputs
        self._features = self._inputs // self._window
        self._ranges = [self.hot.offset(ranges.packed(model.proven_range)) for model in models if model.proven_range]

        self.stream_reason = why_nothing_is_cached(models[0].ticks, options.window)
        self._shift = 4 if self._features_first else 4 * self._features  # the bytes by which a tick moves the sample
        window_bytes = round_up(4 * self._inputs + self._window * self._shift, LINE)
        self._cache_start = Stream.size(len(models)) + window_bytes
        ticked = ticks.by_rows(graph, self._window, self._features_first)
        code = first if ticked is graph else ModelCode(replace(models[0], graph=ticked), first.isa, data, self.hot)
        self._ticks = code if code.phases.prepares_products or not self.stream_reason else None
        self.stream_bytes = self._cache_start + (code.advance.memory_bytes if self._ticks else 0)
        self.slot_bytes = Slot.size(len(models)) + max(tier.windows.memory_bytes for tier in self.tiers)
        self._near_ties, self._queue_start = models[0].near_ties, round_up(self.slot_bytes, LINE)
        if self._near_ties:
            self._queue = QueueLayout(models[1].windows.tile, self._inputs, self._outputs, isa.lanes)
            self.slot_bytes = self._queue_start + self._queue.size

        def decide(outputs: Value, previous: Value) -> Value:
            return decision.position(rule, self._outputs - options.state, outputs, previous)

        self._in_range = ir.define(isa, self._emit_in_range, [POINTER, POINTER, I64], inline=True)
        self._answer = ir.define(isa, self._emit_answer, [POINTER] * 4 + [I64] * 2, inline=True)
        run = ir.define(isa, self._run, CALL)
        push: Callable[..., Index] = self._push
        if state := options.state:
            sizes = self._inputs - state, self._outputs - state, state
            carried = CarriedState(*sizes, Stream.size(len(models)), isa.lanes)
            push, self.stream_bytes, self.stream_reason = partial(carried.push, run), carried.stream_bytes, None
            self._ticks = None  # its stream has no cache to prepare
        self._prepare = ir.define(isa, self._emit_prepare, [POINTER])
        self.functions = {
            "prepare": self._prepare,
            "run": run,
            "push": ir.define(isa, push, CALL),
            "tier_of": ir.define(isa, self._tier_of, [POINTER] * 2),
            "decide": ir.define(isa, decide, [POINTER, F64]),
        }

    def _contains(self, model: OpenModel, tier: int, x: Value, rows: int) -> Value:
        bounds = model["weights"].at(self._ranges[tier])
        return ranges.contains(self.isa.for_floats, self._features, rows, self._features_first, bounds, x).differs(0)

    def _emit_in_range(self, model: Value, sample: Value, first: Value) -> int:
        """The first tier, from `first` on, whose range holds the sample."""
        for tier in range(len(self._ranges)):
            with ir.when(first <= tier):
                ir.return_if(self._contains(OpenModel(model), tier, sample, self._window), tier)
        return len(self._ranges)

    def _tier_of(self, model: Value, sample: Value) -> Value:
        tier = Variable(self._in_range(model, sample, 0))
        if self._near_ties:
            with ir.when(tier.value.equals(0)), _claimed(OpenModel(model)) as slot:
                spare = slot.start.at(self._queue_start)
                status = self._answer(model, slot.start, sample, spare, 1, 0)
                with ir.when(status.equals(DONE) & ~self._is_clear(spare)):
                    tier.value = self._in_range(model, sample, 1)
        return tier.value

    def _is_clear(self, outputs: Value) -> Value:
        assert self._near_ties
        return decision.clear_of(self._near_ties, self._outputs, outputs)

    def _answer_one(
        self, slot: Slot, out: Value, in_range: Callable[[int], Value], answer: Callable[[Value, Value], Value]
    ) -> tuple[Value, Value]:
        """The tier that answers one sample, and its status. `answer` takes a tier and a place for the outputs."""
        tier, status = Variable(in_range(0)), Variable(DONE)
        if self._near_ties:
            with ir.when(tier.value.equals(0)):
                spare = slot.start.at(self._queue_start)  # `out` may overlap the sample, which the next tier needs
                status.value = answer(ir.as_value(0), spare)
                with ir.when(status.value.equals(DONE)), ir.either(self._is_clear(spare)) as (clear, near_tie):
                    with clear:
                        ir.copy(out, spare, self._outputs, self.isa.lanes)
                    with near_tie:
                        tier.value = in_range(1)
        with ir.when(not self._near_ties or tier.value > 0):
            status.value = answer(tier.value, out)
        return tier.value, status.value

    def _emit_answer(self, model: Value, slot: Value, x: Value, out: Value, samples: Value, tier: Value) -> Value:
        """For up to a tile of samples that belong to one tier."""
        arguments, status = (OpenModel(model)["weights"], slot.at(Slot.size(len(self.tiers)))), Variable(DONE)
        for number, code in enumerate(self.tiers):
            with ir.when(tier.equals(number)):
                status.value = code.windows.function(*arguments, x, out, samples)
        return status.value

    def _run(self, model: Value, x: Value, out: Value, rows: Value) -> Value:
        in_bytes, out_bytes, status = 4 * self._inputs, 4 * self._outputs, Variable(DONE)
        ir.return_if(rows <= 0, DONE)

        def tier_of(sample: Value, first: int = 0) -> Value:
            return self._in_range(model, x.at(sample * in_bytes), first)

        def answer(tier: Index, inputs: Value, outputs: Value, samples: Index) -> Value:
            done = self._answer(model, slot.start, inputs, outputs, samples, tier)
            _count(slot, tier, samples, done)
            return done

        def places(sample: Value) -> tuple[Value, Value]:
            return x.at(sample * in_bytes), out.at(sample * out_bytes)

        def answer_fast(first: Value, stop: Value) -> None:
            status.value = self._answer(model, slot.start, *places(first), stop - first, 0)
            with ir.loop(stop, start=first) as sample, ir.when(status.value.equals(DONE)):  # noqa: SIM117
                with ir.either(self._is_clear(places(sample)[1])) as (clear, near_tie):
                    with clear:
                        _count(slot, 0, 1, status.value)
                    with near_tie, ir.either((later := tier_of(sample, 1)).equals(1)) as (main, beyond):
                        with main:
                            queue.add(places(sample)[0], sample, status)
                        with beyond:
                            status.value = answer(later, *places(sample), 1)

        lead = out.address - x.address
        separate = (lead >= rows * in_bytes) | (lead + rows * out_bytes <= 0)
        with _claimed(OpenModel(model)) as slot, ir.either(separate) as (apart, overlapping):
            with apart:
                first, tier = Variable(0), Variable(tier_of(ir.as_value(0)))
                if self._near_ties:
                    queue = Queue(self._queue, slot.start.at(self._queue_start), out, partial(answer, 1))
                with ir.repeat(lambda: (first.value < rows) & status.value.equals(DONE)):
                    own, tile = tier.value, ir.as_value(self.tiers[0].model.windows.tile)
                    for number, code in enumerate(self.tiers[1:], 1):
                        tile = own.equals(number).select(code.model.windows.tile, tile)
                    limit = (first.value + tile).min(rows)
                    stop = Variable(first.value if self._ranges else limit)
                    with ir.repeat(lambda: (stop.value < limit) & tier.value.equals(own)):
                        stop.value += 1
                        with ir.when(stop.value < rows):
                            tier.value = tier_of(stop.value)
                    if self._near_ties:
                        with ir.when(own.equals(0)):
                            answer_fast(first.value, stop.value)
                    with ir.when(not self._near_ties or own > 0):
                        status.value = answer(own, *places(first.value), stop.value - first.value)
                    first.value = stop.value
                if self._near_ties:
                    queue.flush(status)
            # No sample may overwrite one that is still to be read. First come those whose outputs end before the next
            # sample begins, in order, and then the others from the last one back.
            with overlapping, ir.loop(2 * rows) as turn:
                sample = (turn < rows).select(turn, 2 * rows - 1 - turn)
                early = lead + (sample + 1) * (out_bytes - in_bytes) <= 0
                with ir.when(early.equals(turn < rows) & status.value.equals(DONE)):
                    inputs, outputs = places(sample)
                    answered, status.value = self._answer_one(
                        slot,
                        outputs,
                        partial(tier_of, sample),
                        lambda tier, to: self._answer(model, slot.start, inputs, to, 1, tier),
                    )
                    _count(slot, answered, 1, status.value)
        return status.value

    def _push(self, handle: Value, x: Value, out: Value, rows: Value) -> Value:
        """A row that is not finite changes nothing, and nor do those that came with it."""
        stream, rows = Stream(handle), rows.max(0)
        model, cache = OpenModel(stream["model"]), handle.at(self._cache_start)
        ir.return_if(ranges.not_finite(x, rows * self._features), Status.NOT_FINITE.value)
        with ir.loop(rows) as number:
            self._take(stream, x.at(number * (4 * self._features)), number.equals(rows - 1))
        ir.return_if(stream["tick"] < self._window, Status.FILLING.value)

        tick = stream["tick"] - 1

        def in_range(first: int) -> Value:
            tier = ir.as_value(len(self._ranges))
            for earlier in reversed(range(first, len(self._ranges))):
                tier = (tick >= stream.of_tier(earlier).load(I64)).select(earlier, tier)
            return tier

        def answer(tier: Value, to: Value) -> Value:
            status, cached = Variable(DONE), tier.equals(0) & (tick >= stream["spoiled_until"])
            if self._ticks:
                with ir.when(cached):
                    status.value = self._ticks.latest_answer(cache, to)
            with ir.when(not self._ticks or ~cached):
                status.value = self._answer(model.start, slot.start, self._sample(stream), to, 1, tier)
            return status.value

        with _claimed(model) as slot:
            tier, status = self._answer_one(slot, out, in_range, answer)
            _count(slot, tier, rows.min(1), status)
        return status

    def _take(self, stream: Stream, row: Value, is_last: Value) -> None:
        model, tick, cached_row = OpenModel(stream["model"]), stream["tick"], Variable(row)
        for tier, bounds in enumerate(self._ranges):
            with ir.when(~self._contains(model, tier, row, 1)):
                stream.of_tier(tier).store(tick + self._window)
                if tier == 0:  # No answer will read it from the cache, where it could overflow: the center stands in.
                    cached_row.value = model["weights"].at(bounds)
        self._append(stream, row)
        if code := self._ticks:
            code.take(stream.start.at(self._cache_start), cached_row.value, tick)
            with ir.when(code.model.ticks.caches or is_last & (tick + 1 >= self._window)):
                self._prepare(stream.start)
                self._run_phase(stream, code.advance)
        stream["tick"] = tick + 1

    def _emit_prepare(self, handle: Value) -> int:
        stream = Stream(handle)
        if self._ticks:
            with ir.when(stream["prepared_until"] <= stream["tick"]):
                self._run_phase(stream, self._ticks.prepare)
                stream["prepared_until"] = stream["tick"] + 1
        return DONE

    def _run_phase(self, stream: Stream, phase: Routine) -> None:
        weights, cache = OpenModel(stream["model"])["weights"], stream.start.at(self._cache_start)
        with ir.when(phase.function(weights, cache, stream["tick"]).differs(0)):
            stream["spoiled_until"] = stream["tick"] + self._window

    def _sample(self, stream: Stream) -> Value:
        return stream.start.at(stream["shifts"] * self._shift + Stream.size(len(self.tiers)))

    def _append(self, stream: Stream, row: Value) -> None:
        """In either layout, moving the sample's start moves it on in time. It is copied back once in a window."""
        stream["shifts"] += 1
        with ir.when(stream["shifts"].equals(self._window)):
            latest, stream["shifts"] = self._sample(stream), 0
            ir.call("memmove", POINTER, self._sample(stream), latest, 4 * self._inputs - self._shift)
        newest = self._sample(stream).at((self._window - 1) * self._shift)
        if self._features_first:
            with ir.loop(4 * self._features, 4) as offset:
                newest.at(offset * self._window).store(row.at(offset).load(F32))
        else:
            ir.copy(newest, row, self._features, self.isa.lanes)


@contextmanager
def _claimed(model: OpenModel) -> Iterator[Slot]:
    """Take a free slot. Each thread starts looking at a place of its own, so that they seldom touch the same flag."""
    place = (ir.call("pthread_self", I64) * GOLDEN_RATIO).unsigned_shift(32)
    number = Variable((place * model["slot_count"]).unsigned_shift(32))

    def busy() -> Value:
        return Value(ir.builder().atomic_rmw("xchg", model.slot(number.value).start.raw, I64(1), "acquire")).differs(0)

    with ir.repeat(busy):
        number.value = (number.value + 1) % model["slot_count"]
    slot = model.slot(number.value)
    yield slot
    slot.start.store_atomic(0, "release")


def _count(slot: Slot, tier: Index, samples: Index, status: Value) -> None:
    """Atomic only so that a reader sees whole numbers: these are a plain load and a plain store."""
    counter = slot.of_tier(tier)
    counter.store_atomic(counter.load_atomic("monotonic") + status.equals(DONE).select(samples, 0), "monotonic")
