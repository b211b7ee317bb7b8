"""`model_push` for a model with a state: the end of each answer is the end of the next sample."""

from dataclasses import dataclass

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.abi import Status
from sparsegate.engines.cpu.ir import Function, Value, round_up
from sparsegate.engines.cpu.kernels import ranges
from sparsegate.engines.cpu.kernels.rows import LINE
from sparsegate.engines.cpu.records import Stream


@dataclass(frozen=True)
class CarriedState:
    """After its record, a stream holds the next sample and the latest answer. A reset zeroes both."""

    features: int
    outputs: int
    state: int
    sample_start: int
    lanes: int

    @property
    def answer_start(self) -> int:
        return self.sample_start + round_up(4 * (self.features + self.state), LINE)

    @property
    def stream_bytes(self) -> int:
        return self.answer_start + round_up(4 * (self.outputs + self.state), LINE)

    def push(self, run: Function, handle: Value, x: Value, out: Value, rows: Value) -> int:
        stream, rows = Stream(handle), rows.max(0)
        sample, answer = handle.at(self.sample_start), handle.at(self.answer_start)
        ir.return_if(ranges.not_finite(x, rows * self.features), Status.NOT_FINITE.value)
        with ir.loop(rows) as number:
            ir.copy(sample, x.at(number * (4 * self.features)), self.features, self.lanes)
            status = run(stream["model"], sample, answer, 1)
            stream["tick"] = status.equals(Status.DONE.value).bits()  # whether `answer` is whole
            ir.return_if(status.differs(Status.DONE.value), status)
            ir.copy(sample.at(4 * self.features), answer.at(4 * self.outputs), self.state, self.lanes)
        ir.return_if(stream["tick"].equals(0), Status.FILLING.value)
        ir.copy(out, answer, self.outputs, self.lanes)
        return Status.DONE.value
