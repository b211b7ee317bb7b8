"""Engines with known faults, each taken through the same paths and verdict as a real one."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sparsegate.parity.data.arrays import total
from sparsegate.parity.data.market import Floats, Market, Rows, Samples
from sparsegate.parity.gate.bounds import standard_error
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.paths import Model, run_batched
from sparsegate.parity.limits import BLOCKS
from sparsegate.parity.proof import world
from sparsegate.parity.proof.strategies import strategies
from sparsegate.parity.proof.world import RULES, SCORE_RULES, logits, one_hot, overruled
from sparsegate.parity.rules import CostSettings, Rules
from sparsegate.parity.verdict import PathResult, Verdict, conclude

BATCH_SIZES = (1, 256, 37)
CONTROL = "Control: an FP16 copy"
THIN_ROWS = 240
THIN_EDGE = 3.3  # standard errors, at which a quarter of the profit is less than one of them

Fault = Callable[[Rows], Floats]  # the outputs for a batch of row numbers


def _faults(market: Market, weights: Floats, rng: np.random.Generator) -> dict[str, Fault]:
    rows, dense = len(market), logits(market.features, weights)
    classes = dense.argmax(1)
    move = np.diff(market.bid, append=market.bid[-1])
    against_move, another = np.where(move > 0, 0, 2), np.where(classes == 1, 2, 1)
    in_stretch = world.runs_of_errors(rows, 0.4, 10, rng) & (abs(np.arange(rows) / rows - 0.5) < 0.025)
    by_row = {
        CONTROL: logits(market.features, weights, np.float16),
        "Constant": one_hot(np.full(rows, np.bincount(classes).argmax())),
        "Swapped classes": dense[:, [2, 1, 0, 3]],
        "Outputs one row late": np.vstack([dense[:1], dense[:-1]]),
        "NaN on one row in 10,000": np.where(np.arange(rows)[:, None] % 10_000 == 5000, np.float32("nan"), dense),
        "Wrong on the 2% of rows before the largest moves": overruled(
            dense, abs(move) > np.quantile(abs(move), 0.98), np.where(classes == against_move, 1, against_move)
        ),
        "Wrong in runs within one stretch": overruled(dense, in_stretch, another),
        "Never takes a rare decision": overruled(dense, classes == 3, np.full(rows, 2)),
        "A retrained model": logits(market.features, world.train(rng)),
        "Wrong on a fifth of the rows at each open": overruled(
            dense, world.at_the_open(market) & (rng.random(rows) < 0.2), another
        ),
        f"Reversed on a symbol of {THIN_ROWS} rows": np.where(market.symbol[:, None], dense[:, [2, 1, 0, 3]], dense),
    }
    return {
        **{name: outputs.__getitem__ for name, outputs in by_row.items()},
        "Right only in a batch's first row": lambda batch: dense[np.full(len(batch), batch[0])],
        "Right when batched, wrong at batch 1": lambda batch: dense[batch] if len(batch) > 1 else -dense[batch],
    }


def _unread_faults(dense: Floats) -> dict[str, Fault]:
    """For a rule that does not read the first output."""
    halved, wild = dense.copy(), dense.copy()
    halved[:, 0] /= 2
    wild[5000::10_000, 0] *= -1000
    return {
        "An unread output is halved": halved.__getitem__,
        "An unread output is wild on one row in 10,000": wild.__getitem__,
    }


def _thin_edge(market: Market, dense: Floats) -> tuple[Rules, dict[str, Fault]]:
    """A fee that leaves the dense model a slight edge, and an engine that sits out a few of its gains."""
    every_row = np.arange(len(market))
    free = Judge(market, every_row, dense, RULES)
    error = standard_error(free.timeline.sums(free.dense.net, free.timeline.edges(BLOCKS)))
    fee = (float(total(free.dense.net)) - THIN_EDGE * error) / free.dense.turnover
    rules = replace(RULES, costs=CostSettings(fee=fee))
    judge = Judge(market, every_row, dense, rules)
    gains = np.random.default_rng(0).permutation(np.flatnonzero(judge.dense.gross[:] > 0))

    def sitting_out(count: int) -> Floats:
        return overruled(dense, np.isin(every_row, gains[:count]), np.ones(len(market), np.int64))

    def lost(count: int) -> float:
        return float(1 - total(judge.pair(sitting_out(count)).candidate.net) / total(judge.dense.net))

    count = bisect_left(range(len(gains)), 0.25, key=lost)
    return rules, {"Loses a quarter of a slight profit": sitting_out(count).__getitem__}


def _engine(fault: Fault) -> Model:
    return lambda features: fault(features[:, 0].astype(np.int64))


def _with_a_thin_symbol(market: Market) -> Market:
    symbol = (np.arange(len(market)) >= len(market) - THIN_ROWS).astype(np.int32)
    return replace(market, symbol=symbol, segment=market.segment + symbol, symbols=("MAIN", "THIN"))


def gate_broken_engines(rows: int = 30_000, seed: int = 0) -> Iterator[tuple[str, Verdict]]:
    rng = np.random.default_rng(seed)
    market, weights = _with_a_thin_symbol(world.draw_market(rows, rng, days=3)), world.train(rng)
    dense = logits(market.features, weights)
    for rules, faults in (
        (RULES, _faults(market, weights, rng)),
        (SCORE_RULES, _unread_faults(dense)),
        _thin_edge(market, dense),
    ):
        yield from _gated(market, dense, rules, faults, BATCH_SIZES)


def gate_other_strategies(rows: int = 30_000, seed: int = 0) -> Iterator[tuple[str, Verdict]]:
    for own in strategies(rows, np.random.default_rng(seed)):
        faults: dict[str, Fault] = {name: outputs.__getitem__ for name, outputs in own.engines.items()}
        yield from _gated(own.market, own.dense, own.rules, faults, [max(BATCH_SIZES)])


def _gated(
    market: Market, dense: Floats, rules: Rules, faults: dict[str, Fault], sizes: Sequence[int]
) -> Iterator[tuple[str, Verdict]]:
    every_row = np.arange(len(market))
    # A fault must know which row it is on, so its one feature is the row's number.
    samples = Samples(replace(market, features=every_row[:, None].astype(np.float32)), every_row, 1, (1,))
    judge = Judge(market, every_row, dense, rules)
    for name, fault in faults.items():
        judged = {size: judge.judge(run_batched(_engine(fault), samples, size)) for size in sizes}
        paths = [PathResult(target="test", path=f"batch {size}", judgement=judged[size]) for size in sizes]
        yield name, conclude(paths, rules)
