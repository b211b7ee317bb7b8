"""What latency is worth on the gate's rows. It rests on timings, so it decides no check."""

import numpy as np

from sparsegate.parity.data.arrays import Array, computed, total
from sparsegate.parity.gate import breakdown
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.limits import BLOCKS
from sparsegate.parity.records import LatencyPnl
from sparsegate.parity.trading.latency import Server, in_force

CURVE = (0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)  # microseconds


class Pricing:
    def __init__(self, judge: Judge) -> None:
        self.judge, self.times = judge, computed(judge.market.times.__getitem__, judge.rows)

    def curve(self) -> list[LatencyPnl]:
        """The dense model's decisions, at each latency."""
        return [self.of_dense("", microseconds) for microseconds in CURVE]

    def of_dense(self, name: str, microseconds: float) -> LatencyPnl:
        return self._priced(name, self.judge.dense.positions, Server.taking(microseconds), claims=False)

    def of_engine(self, target: str, outputs: Array, server: Server) -> LatencyPnl:
        return self._priced(target, self.judge.pair(outputs).candidate.positions, server, self.judge.unseen)

    def _priced(self, name: str, decisions: Array, server: Server, claims: bool) -> LatencyPnl:
        judge, edge = self.judge, ""
        trades = judge.backtest.run(
            in_force(decisions, self.times, judge.decider.stretch, server, judge.rules.costs.wire_us)
        )
        gross = float(total(trades.gross))
        if claims:
            blocks = judge.timeline.sums(trades.net, judge.timeline.edges(BLOCKS))
            edge = breakdown.edge(f"At its latency, the {name} engine", gross, blocks, judge.bars.ratios(trades.net)[1])
        median, mean = (float(average(server.answers)) / 1e3 for average in (np.median, np.mean))
        return LatencyPnl(name, median, mean, gross, float(total(trades.net)), edge)
