"""Where the samples of a batch that the fast tier hands over wait, so that the main tier runs on whole tiles."""

from collections.abc import Callable
from dataclasses import dataclass

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.abi import Status
from sparsegate.engines.cpu.ir import I64, Value, Variable, round_up
from sparsegate.engines.cpu.kernels.rows import LINE


@dataclass(frozen=True)
class QueueLayout:
    """For a tile of samples: their outputs, their places in the batch, and their inputs."""

    tile: int
    inputs: int  # floats in a sample
    outputs: int
    lanes: int

    @property
    def places_start(self) -> int:
        return round_up(4 * self.tile * self.outputs, LINE)

    @property
    def inputs_start(self) -> int:
        return self.places_start + round_up(8 * self.tile, LINE)

    @property
    def size(self) -> int:
        return self.inputs_start + round_up(4 * self.tile * self.inputs, LINE)


class Queue:
    """`answer` takes (inputs, outputs, samples) and gives a status. The outputs then go to their places in `out`."""

    def __init__(self, layout: QueueLayout, memory: Value, out: Value, answer: Callable[[Value, Value, Value], Value]):
        self._layout, self._outputs, self._out, self._answer = layout, memory, out, answer
        self._places, self._inputs = memory.at(layout.places_start), memory.at(layout.inputs_start)
        self._count = Variable(0)

    def add(self, sample: Value, place: Value, status: Variable) -> None:
        layout = self._layout
        ir.copy(self._inputs.at(self._count.value * (4 * layout.inputs)), sample, layout.inputs, layout.lanes)
        self._places.at(self._count.value * 8).store(place)
        self._count.value += 1
        with ir.when(self._count.value.equals(layout.tile)):
            self.flush(status)

    def flush(self, status: Variable) -> None:
        """After an error, it only empties the queue."""
        layout, size = self._layout, 4 * self._layout.outputs
        with ir.when((self._count.value > 0) & status.value.equals(Status.DONE.value)):
            status.value = self._answer(self._inputs, self._outputs, self._count.value)
            with ir.loop(status.value.equals(Status.DONE.value).select(self._count.value, 0)) as number:
                place = self._places.at(number * 8).load(I64)
                ir.copy(self._out.at(place * size), self._outputs.at(number * size), layout.outputs, layout.lanes)
        self._count.value = 0
