"""Time an engine on each row in turn, as a quote loop calls it."""

from dataclasses import dataclass, field
from time import perf_counter_ns

import numpy as np

from sparsegate.engines.engine import Engine, Stream
from sparsegate.parity.data.market import Floats, Samples
from sparsegate.parity.gate.carried import stream_carried
from sparsegate.parity.gate.paths import run_batched, run_streamed
from sparsegate.parity.trading.latency import Server


def server_of(engine: Engine, samples: Samples) -> Server:
    stream = engine.stream()
    timed = _Timed(engine, stream)
    if engine.options.state:
        stream_carried(timed, samples.market, samples.rows, lambda done: None)
    elif stream.reason is None or (engine.target == "cpu" and engine.options.window > 1):
        run_streamed(timed, samples)
    else:
        run_batched(timed, samples, 1)
    return Server(np.array(timed.answers), np.array(timed.busy or timed.answers), skips=stream.reason is not None)


@dataclass
class _Timed:
    engine: Engine
    stream: Stream
    answers: list[int] = field(default_factory=list)
    busy: list[int] = field(default_factory=list)

    def __call__(self, features: Floats) -> Floats:
        start = perf_counter_ns()
        outputs = self.engine(features)
        self.answers.append(perf_counter_ns() - start)
        return outputs

    def push(self, row: Floats) -> Floats | None:
        start = perf_counter_ns()
        outputs = self.stream.push(row)
        answered = perf_counter_ns()
        self.stream.prepare()
        if outputs is not None:
            self.busy.append(perf_counter_ns() - start)
            self.answers.append(answered - start)
        return outputs

    def reset(self) -> None:
        self.stream.reset()
