"""The functions of model.h, which run on any CPU. Opening a model picks the instruction set that the calls go to."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from sparsegate.engines.cpu import abi, cpuid, ir
from sparsegate.engines.cpu.abi import Description, Status
from sparsegate.engines.cpu.calls import CALL, Calls
from sparsegate.engines.cpu.data import SYMBOL, Data
from sparsegate.engines.cpu.ir import (
    F64,
    I8,
    I32,
    I64,
    POINTER,
    Baseline,
    Function,
    Index,
    Type,
    Value,
    Variable,
    round_up,
)
from sparsegate.engines.cpu.kernels.python_entry import python_entry
from sparsegate.engines.cpu.records import OpenModel, Stream
from sparsegate.engines.engine import Floats, Options, rows_of

HUGE_PAGE = 2 << 20
SLOTS_PER_CPU, SPARE_SLOTS = 2, 16  # with more callers than slots, the rest spin
# Linux's numbers, the same on x86-64 and ARM64.
PROT_READ, PROT_WRITE, MAP_PRIVATE, MAP_ANONYMOUS, MAP_NORESERVE = 1, 2, 0x2, 0x20, 0x4000
MADV_DONTNEED, MADV_HUGEPAGE, MADV_WIPEONFORK, SC_NPROCESSORS_CONF = 4, 14, 18, 83


@dataclass(frozen=True)
class SelfTest:
    """Room in the library's data: a count, samples, their outputs, and the first sample's rows for a stream."""

    offset: int
    capacity: int
    inputs: int
    outputs: int

    def starts(self) -> list[int]:
        """Of the last three parts, and their end."""
        sizes = 4 * self.capacity * self.inputs, 4 * self.capacity * self.outputs, 4 * self.inputs
        return list(map(int, self.offset + np.cumsum([8, *sizes])))

    def record(self, data: Data, samples: Floats, outputs: Floats, options: Options) -> None:
        parts = np.int64(len(samples)), samples, outputs, rows_of(samples[:1], options)
        for start, part in zip([self.offset, *self.starts()], parts, strict=False):
            data.content[start : start + part.nbytes] = part.tobytes()


class Exports:
    def __init__(
        self,
        paths: Sequence[Calls],
        description: Description,
        identity: str,
        feature_names: Sequence[str],
        options: Options,
        test_samples: int,
        data: Data,
    ) -> None:
        self._paths, self._data, self._tiers = paths, data, len(description.tiers)
        self._window, self._state = window, state = options.window, options.state
        inputs, outputs = int(np.prod(description.input_shape)), description.outputs
        self.self_test = SelfTest(len(data.content), test_samples, inputs, outputs)
        data.append(bytes(self.self_test.starts()[-1] - len(data.content)))
        self._copies = {path: data.offset(path.hot.copies) for path in paths}
        self._weight_bytes, self.functions = len(data.content), [python_entry()]

        numbers = {"abi": abi.VERSION, "window": window, "features": inputs // window - state, "state": state}
        for name, number in (numbers | {"outputs": outputs - state, "tiers": self._tiers}).items():
            self._export(f"model_{name}", partial(ir.as_value, number))
        self._export("model_identity", partial(data.text, identity))
        self._export("model_feature_name", partial(self._name, feature_names), I64)
        self._export("model_tier_name", partial(self._name, description.tiers), I64)
        self._export("model_instruction_set", lambda model: OpenModel(model)["path"], POINTER)
        self._export("model_run", lambda model, *rest: OpenModel(model)["run"].invoke(model, *rest), *CALL)
        self._export("model_push", lambda own, *rest: OpenModel(Stream(own)["model"])["push"].invoke(own, *rest), *CALL)
        self._export("model_prepare", lambda own: OpenModel(Stream(own)["model"])["prepare"].invoke(own), POINTER)
        self._export("model_tier_of", lambda model, x: OpenModel(model)["tier_of"].invoke(model, x), POINTER, POINTER)
        self._export("model_decide", _decide, POINTER, POINTER, F64)
        self._export("model_tier_count", self._tier_count, POINTER, I64)
        self._export("sparsegate_description", partial(data.text, json.dumps(asdict(description))))
        self._close = self._export("model_close", partial(_unmap, OpenModel), POINTER)
        self._reset = self._export("model_reset", _reset, POINTER)
        self._open_stream = self._export("model_stream_open", self._emit_open_stream, POINTER)
        self._close_stream = self._export("model_stream_close", partial(_unmap, Stream), POINTER)
        self._reset_counts = self._export("sparsegate_reset_counts", self._emit_reset_counts, POINTER)
        self._runnable = self._export("sparsegate_runnable", partial(cpuid.runnable, [path.isa for path in paths]))
        self._export("model_open", self._open, POINTER, POINTER)

    def _export(self, name: str, emit: Callable[..., Index | None], *kinds: Type) -> Function:
        self.functions.append(ir.define(Baseline(), emit, kinds, name))
        return self.functions[-1]

    def _name(self, names: Sequence[str], number: Value) -> Value:
        ir.return_if((number < 0) | (number >= len(names)), 0)
        offsets = np.array([self._data.text_offset(name) for name in names], np.int64)
        return ir.linked(SYMBOL).at(self._data.place(offsets).at(number * 8).load(I64)).address

    def _tier_count(self, handle: Value, tier: Value) -> Value:
        model, total = OpenModel(handle), Variable(0)
        ir.return_if((tier < 0) | (tier >= self._tiers), 0)
        with ir.loop(model["slot_count"]) as number:
            total.value += model.slot(number).of_tier(tier).load_atomic("monotonic")
        return total.value

    def _emit_reset_counts(self, handle: Value) -> None:
        """After a test, whose samples should leave no trace: the file's pages leave resident memory too."""
        model = OpenModel(handle)
        with ir.loop(model["slot_count"]) as number, ir.loop(self._tiers) as tier:
            counter = model.slot(number).of_tier(tier)
            with ir.when(counter.load_atomic("monotonic").differs(0)):  # a store would make an unused slot resident
                counter.store_atomic(0, "monotonic")
        _advise(ir.linked(SYMBOL), self._weight_bytes, MADV_DONTNEED)

    def _emit_open_stream(self, model: Value) -> Value:
        size = OpenModel(model)["stream_bytes"]
        stream = Stream(_map(size, on_failure=0))
        stream["model"], stream["mapped_bytes"] = model, size
        self._reset(stream.start)  # touches every page now, and not on a tick
        return stream.start.address

    def _open(self, opened: Value, given: Value) -> Index:
        opened.store(0)
        name = given.address.differs(0).select(given, ir.call("getenv", POINTER, self._data.text(abi.CHOICE)))
        name, runnable = name.address.differs(0).select(name, self._data.text("")), self._runnable()
        for number, path in enumerate(self._paths):
            wanted = name.load(I8).equals(0) | ir.call("strcmp", I32, name, self._data.text(path.isa.name)).equals(0)
            with ir.when(wanted & (runnable & 1 << number).differs(0)):
                ir.return_if(True, self._start(path, opened))
        return Status.NO_SUCH_PATH.value

    def _start(self, path: Calls, opened: Value) -> Value:
        """One mapping holds the record and the self-test's outputs, the weights on huge pages, and then the slots."""
        head = OpenModel.size(0) + 4 * self.self_test.capacity * self.self_test.outputs
        weight_bytes = round_up(path.hot.size, HUGE_PAGE)
        slots = ir.call("sysconf", I64, ir.constant(I32, SC_NPROCESSORS_CONF)).max(1) * SLOTS_PER_CPU + SPARE_SLOTS
        size = slots * path.slot_bytes + (head + HUGE_PAGE + weight_bytes)
        model = OpenModel(_map(size, Status.NO_MEMORY.value))
        weights = model.start.at(round_up(model.start.address + head, HUGE_PAGE) - model.start.address)
        model["weights"], model["path"], model["mapped_bytes"] = weights, self._data.text(path.isa.name), size
        model["slots"], model["slot_count"] = weights.at(weight_bytes), slots
        model["slot_bytes"], model["stream_bytes"] = path.slot_bytes, path.stream_bytes
        for name, function in path.functions.items():
            model[name] = function.address
        # Contiguous memory spreads evenly over the L2 cache's sets, and needs few TLB entries.
        _advise(weights, weight_bytes, MADV_HUGEPAGE)
        with ir.loop(path.hot.copies.nbytes, 24) as entry:
            to, source, count = (ir.linked(SYMBOL).at(entry + self._copies[path] + 8 * n).load(I64) for n in range(3))
            ir.call("memcpy", POINTER, weights.at(to), ir.linked(SYMBOL).at(source), count)
        ir.call("mprotect", I32, weights, weight_bytes, ir.constant(I32, PROT_READ))
        # The threads that hold slots do not live on in a forked child, so it must find them all free.
        _advise(model["slots"], slots * path.slot_bytes, MADV_WIPEONFORK)
        return ir.define(Baseline(), self._test, [POINTER] * 2)(model.start, opened)

    def _test(self, handle: Value, opened: Value) -> Value:
        """The recorded samples must give their recorded bits: as a batch, one by one, and through a stream."""
        model, test, data, wrong = OpenModel(handle), self.self_test, ir.linked(SYMBOL), Variable(0)
        count, out = data.at(test.offset).load(I64), handle.at(OpenModel.size(0))
        samples, expected, rows, _ = map(data.at, test.starts())

        def check(status: Value, first: Index, floats: Index) -> None:
            differs = ir.call("memcmp", I32, out, expected.at(first * test.outputs * 4), floats * 4)
            wrong.value |= status | differs.differs(0).bits()

        check(model["run"].invoke(handle, samples, out, count), 0, count * test.outputs)
        with ir.loop(count) as number:
            check(model["run"].invoke(handle, samples.at(number * test.inputs * 4), out, 1), number, test.outputs)
        stream = self._open_stream(handle)
        with ir.when(stream.differs(0) & (count > 0)):
            check(model["push"].invoke(stream, rows, out, self._window), 0, test.outputs - self._state)
        self._close_stream(stream.convert("inttoptr", POINTER))
        self._reset_counts(handle)
        status = wrong.value.differs(0).select(Status.SELF_TEST_FAILED.value, Status.DONE.value)
        status = stream.equals(0).select(Status.NO_MEMORY.value, status)
        opened.store(status.equals(0).select(handle.address, 0))
        with ir.when(status.differs(0)):
            self._close(handle)
        return status


def _decide(model: Value, outputs: Value, previous: Value) -> Value:
    return OpenModel(model)["decide"].invoke(outputs, previous, result=F64)


def _reset(handle: Value) -> None:
    kept = 16  # the model and the size
    ir.call("memset", POINTER, handle.at(kept), ir.constant(I32, 0), Stream(handle)["mapped_bytes"] - kept)


def _map(size: Value, on_failure: int) -> Value:
    """Zeroed pages, which cost nothing until they are touched."""
    flags = PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1
    start = ir.call("mmap", POINTER, ir.constant(POINTER, 0), size, *(ir.constant(I32, flag) for flag in flags), 0)
    ir.return_if(start.address.equals(-1), on_failure)
    return start


def _unmap(record: type[OpenModel | Stream], handle: Value) -> None:
    with ir.when(handle.address.differs(0)):
        ir.call("munmap", I32, handle, record(handle)["mapped_bytes"])


def _advise(start: Value, size: Index, advice: int) -> None:
    ir.call("madvise", I32, start, size, ir.constant(I32, advice))
