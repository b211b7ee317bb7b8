"""Markets, outputs and verdicts for the gate's tests."""

from dataclasses import replace

import numpy as np

from sparsegate.parity.data.market import Market
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.proof import world
from sparsegate.parity.rules import DecisionSettings, GateSettings, Rules
from sparsegate.parity.verdict import PathResult

THREE_WAY = Rules(DecisionSettings(positions=(-1, 0, 1)))


def market_of(mid, spread=0.02, **fields) -> Market:
    mid, zeros = np.asarray(mid, float), np.zeros(len(mid), np.int32)
    features = np.arange(len(mid), dtype=np.float32)[:, None]
    half = np.asarray(spread) / 2
    market = Market("book.csv", np.arange(len(mid)) * 10**9, mid - half, mid + half, features, ("f",), zeros, zeros)
    return replace(market, **fields)


def outputs_for(positions):
    """Each position wins narrowly, so that another decision is a small error in the outputs."""
    level = np.resize(np.float32([-3, 3]), len(positions))[:, None]
    return np.eye(3, dtype=np.float32)[np.asarray(positions, int) + 1] / 2 + level


def rounded(outputs):
    """The same decisions, from outputs that are not an exact copy."""
    return outputs + np.float32(0.01)


def trading(rows=6000, seed=0):
    """A market, and positions that earn on it before costs."""
    market = world.draw_market(rows, np.random.default_rng(seed))
    score = market.features @ world.SIGNAL
    return market, (np.sign(score) * (abs(score) > 0.4)).astype(int)


def with_limits(**limits) -> Rules:
    return replace(THREE_WAY, gate=GateSettings(**limits))


def judge_of(market, positions, rules=THREE_WAY, **options) -> Judge:
    return Judge(market, np.arange(len(market)), outputs_for(positions), rules, **options)


def spoiled(positions, wrong):
    """Outputs that are flat where they should trade, and long where they should be flat, on the rows of `wrong`."""
    changed = positions.copy()
    changed[wrong] = positions[wrong] == 0
    return rounded(outputs_for(changed))


def scattered(rows, share, seed=0):
    return np.random.default_rng(seed).random(rows) < share


def named(judgement, name):
    return next(check for check in judgement.checks if check.name == name)


def path_results(shares, rules=THREE_WAY, **options):
    """One path for each (target, path) in `shares`, wrong on that share of its rows."""
    market, positions = trading()
    judge = judge_of(market, positions, rules, **options)
    return [
        PathResult(target=target, path=path, judgement=judge.judge(spoiled(positions, scattered(len(market), share))))
        for (target, path), share in shares.items()
    ]
