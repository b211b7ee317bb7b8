"""The functions of model.h, which run on any CPU. Opening a model picks the instruction set that the calls go to."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from sparsegate.engines.cpu import abi, cpuid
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
    as_value,
    call,
    constant,
    define,
    linked,
    loop,
    return_if,
    round_up,
    when,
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
        window: int,
        test_samples: int,
        data: Data,
    ) -> None:
        self._paths, self._data, self._tiers, self._window = paths, data, len(description.tiers), window
        inputs, outputs = int(np.prod(description.input_shape)), description.outputs
        self.self_test = SelfTest(len(data.content), test_samples, inputs, outputs)
        data.append(bytes(self.self_test.starts()[-1] - len(data.content)))
        self._copies = {path: data.offset(path.hot.copies) for path in paths}
        self._weight_bytes, self.functions = len(data.content), [python_entry()]

        numbers = {"abi": abi.VERSION, "window": window, "features": inputs // window, "outputs": outputs}
        for name, number in (numbers | {"tiers": self._tiers}).items():
            self._export(f"model_{name}", partial(as_value, number))
        self._export("model_identity", partial(data.text, identity))
        self._export("model_feature_name", partial(self._name, feature_names), I64)
        self._export("model_tier_name", partial(self._name, description.tiers), I64)
        self._export("model_instruction_set", lambda model: OpenModel(model)["path"], POINTER)
        self._export("model_run", lambda model, *rest: OpenModel(model)["run"].invoke(model, *rest), *CALL)
        self._export("model_push", lambda own, *rest: OpenModel(Stream(own)["model"])["push"].invoke(own, *rest), *CALL)
        self._export("model_tier_of", lambda model, x: OpenModel(model)["tier_of"].invoke(model, x), POINTER, POINTER)
        self._export(
            "model_decide",
            lambda model, *rest: OpenModel(model)["decide"].invoke(*rest, result=F64),
            POINTER,
            POINTER,
            F64,
        )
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
        self.functions.append(define(Baseline(), emit, kinds, name))
        return self.functions[-1]

    def _name(self, names: Sequence[str], number: Value) -> Value:
        return_if((number < 0) | (number >= len(names)), 0)
        offsets = np.array(
            [self._data.offset(np.frombuffer(f"{name}\0".encode(), np.uint8)) for name in names], np.int64
        )
        return linked(SYMBOL).at(self._data.place(offsets).at(number * 8).load(I64)).address

    def _tier_count(self, handle: Value, tier: Value) -> Value:
        model, total = OpenModel(handle), Variable(0)
        return_if((tier < 0) | (tier >= self._tiers), 0)
        with loop(model["slot_count"]) as number:
            total.value += model.slot(number).of_tier(tier).load_atomic("monotonic")
        return total.value

    def _emit_reset_counts(self, handle: Value) -> None:
        """After a test, whose samples should leave no trace: the file's pages leave resident memory too."""
        model = OpenModel(handle)
        with loop(model["slot_count"]) as number, loop(self._tiers) as tier:
            counter = model.slot(number).of_tier(tier)
            with when(counter.load_atomic("monotonic").differs(0)):  # a store would make an unused slot resident
                counter.store_atomic(0, "monotonic")
        _advise(linked(SYMBOL), self._weight_bytes, MADV_DONTNEED)

    def _emit_open_stream(self, model: Value) -> Value:
        size = OpenModel(model)["stream_bytes"]
        stream = Stream(_map(size, on_failure=0))
        stream["model"], stream["mapped_bytes"] = model, size
        self._reset(stream.start)  # touches every page now, and not on a tick
        return stream.start.address

    def _open(self, opened: Value, given: Value) -> Index:
        opened.store(0)
        name = given.address.differs(0).select(given, call("getenv", POINTER, self._data.text(abi.CHOICE)))
        name, runnable = name.address.differs(0).select(name, self._data.text("")), self._runnable()
        for number, path in enumerate(self._paths):
            wanted = name.load(I8).equals(0) | call("strcmp", I32, name, self._data.text(path.isa.name)).equals(0)
            with when(wanted & (runnable & 1 << number).differs(0)):
                return_if(True, self._start(path, opened))
        return Status.NO_SUCH_PATH.value

    def _start(self, path: Calls, opened: Value) -> Value:
        """One mapping holds the record and the self-test's outputs, the weights on huge pages, and then the slots."""
        head, weight_bytes = (
            OpenModel.size(0) + 4 * self.self_test.capacity * self.self_test.outputs,
            round_up(path.hot.size, HUGE_PAGE),
        )
        slots = call("sysconf", I64, constant(I32, SC_NPROCESSORS_CONF)).max(1) * SLOTS_PER_CPU + SPARE_SLOTS
        size = slots * path.slot_bytes + (head + HUGE_PAGE + weight_bytes)
        model = OpenModel(_map(size, Status.NO_MEMORY.value))
        weights = model.start.at(round_up(model.start.address + head, HUGE_PAGE) - model.start.address)
        fields = {"weights": weights, "slots": weights.at(weight_bytes), "path": self._data.text(path.isa.name)}
        sizes = {
            "slot_count": slots,
            "slot_bytes": path.slot_bytes,
            "stream_bytes": path.stream_bytes,
            "mapped_bytes": size,
        }
        for name, value in (fields | {name: own.address for name, own in path.functions.items()} | sizes).items():
            model[name] = value
        # Contiguous memory spreads evenly over the L2 cache's sets, and needs few TLB entries.
        _advise(weights, weight_bytes, MADV_HUGEPAGE)
        with loop(path.hot.copies.nbytes, 24) as entry:
            to, source, count = (linked(SYMBOL).at(entry + self._copies[path] + 8 * n).load(I64) for n in range(3))
            call("memcpy", POINTER, weights.at(to), linked(SYMBOL).at(source), count)
        call("mprotect", I32, weights, weight_bytes, constant(I32, PROT_READ))
        # The threads that hold slots do not live on in a forked child, so it must find them all free.
        _advise(model["slots"], slots * path.slot_bytes, MADV_WIPEONFORK)
        return define(Baseline(), self._test, [POINTER] * 2)(model.start, opened)

    def _test(self, handle: Value, opened: Value) -> Value:
        """The recorded samples must give their recorded bits: as a batch, one by one, and through a stream."""
        model, test, data, wrong = OpenModel(handle), self.self_test, linked(SYMBOL), Variable(0)
        count, out = data.at(test.offset).load(I64), handle.at(OpenModel.size(0))
        samples, expected, rows, _ = map(data.at, test.starts())

        def check(status: Value, first: Index, answers: Index) -> None:
            differs = call("memcmp", I32, out, expected.at(first * test.outputs * 4), answers * test.outputs * 4)
            wrong.value |= status | differs.differs(0).bits()

        check(model["run"].invoke(handle, samples, out, count), 0, count)
        with loop(count) as number:
            check(model["run"].invoke(handle, samples.at(number * test.inputs * 4), out, 1), number, 1)
        stream = self._open_stream(handle)
        with when(stream.differs(0) & (count > 0)):
            check(model["push"].invoke(stream, rows, out, self._window), 0, 1)
        self._close_stream(stream.convert("inttoptr", POINTER))
        self._reset_counts(handle)
        status = stream.equals(0).select(
            Status.NO_MEMORY.value, wrong.value.differs(0).select(Status.SELF_TEST_FAILED.value, 0)
        )
        opened.store(status.equals(0).select(handle.address, 0))
        with when(status.differs(0)):
            self._close(handle)
        return status


def _reset(handle: Value) -> None:
    kept = 16  # the model and the size
    call("memset", POINTER, handle.at(kept), constant(I32, 0), Stream(handle)["mapped_bytes"] - kept)


def _map(size: Value, on_failure: int) -> Value:
    """Zeroed pages, which cost nothing until they are touched."""
    flags = (constant(I32, flag) for flag in (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1))
    start = call("mmap", POINTER, constant(POINTER, 0), size, *flags, 0)
    return_if(start.address.equals(-1), on_failure)
    return start


def _unmap(record: type[OpenModel | Stream], handle: Value) -> None:
    with when(handle.address.differs(0)):
        call("munmap", I32, handle, record(handle)["mapped_bytes"])


def _advise(start: Value, size: Index, advice: int) -> None:
    call("madvise", I32, start, size, constant(I32, advice))
