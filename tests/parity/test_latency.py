"""PnL against latency, against an event-by-event simulation."""

import numpy as np
import pytest

from sparsegate.parity.data import arrays
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.pricing import Pricing
from sparsegate.parity.proof import world
from sparsegate.parity.rules import CostSettings, Rules
from sparsegate.parity.trading.latency import Server, in_force


def simulated(decisions, times, stretch, server, wire):
    found = np.zeros(len(times))
    for number in np.unique(stretch):
        rows = np.flatnonzero(stretch == number)
        waiting, now, orders = list(rows), times[rows[0]], []
        while waiting:
            now = max(now, times[waiting[0]])
            row = max(row for row in waiting if times[row] <= now) if server.skips else waiting[0]
            waiting = [later for later in waiting if later > row]
            orders.append((row, now + server.answers[row] + wire))
            now += server.busy[row]
        for row, until in zip(rows, [*times[rows[1:]], np.inf], strict=True):
            arrived = [decisions[source] for source, at in orders if source <= row and at < until]
            found[row] = arrived[-1] if arrived else 0
    return found


@pytest.mark.parametrize("seed", range(20))
def test_the_decisions_in_force_are_those_of_a_queue(seed, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_ROWS", [1000, 64][seed % 3 == 0])
    random, count = np.random.default_rng(seed), 200
    stretch = (random.random(count) < 0.03).cumsum()
    times = (random.exponential(9000, count) * (random.random(count) < 0.8)).astype(np.int64).cumsum()
    times -= times[np.searchsorted(stretch, stretch)] * (seed % 4 == 0)  # each symbol starts the day again
    answers = random.choice([0, 2000, 30_000], count)
    server = Server(answers, answers + random.choice([0, 5000], count), skips=seed % 2 == 0)
    decisions, wire = np.arange(1.0, count + 1), seed % 5 * 4000
    found = in_force(decisions, times, stretch, server, wire / 1e3)[:]
    np.testing.assert_array_equal(found, simulated(decisions, times, stretch, server, wire))


def pricing(**costs):
    random = np.random.default_rng(0)
    market, rules = world.draw_market(6000, random, days=2), Rules(world.RULES.decision, CostSettings(**costs))
    dense = world.logits(market.features, world.train(random))
    return Pricing(Judge(market, np.arange(len(market)), dense, rules)), dense, np.diff(market.times)[0] / 1e3


def test_no_latency_gives_the_gates_pnl_and_a_row_of_wire_gives_a_row_of_delay():
    instant, _, step = pricing()
    assert instant.curve()[0].net == pytest.approx(instant.judge.dense.net.sum())
    assert pricing(wire_us=step)[0].curve()[0].gross == pytest.approx(pricing(delay=1)[0].judge.dense.gross.sum())


def test_an_engine_that_is_too_slow_has_no_edge():
    priced, dense, step = pricing()
    assert "the cpu engine has an edge" in priced.of_engine("cpu", dense, Server.taking(5)).edge
    assert "no edge" in priced.of_engine("cpu", dense, Server.taking(60 * step)).edge
