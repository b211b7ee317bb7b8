"""Engines with known faults, each taken through the same paths and verdict as a real one."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Floats, Market, Rows, Samples
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.paths import Model, run_batched
from sparsegate.parity.proof.world import RULES, draw_market, logits, one_hot, runs_of_errors, train
from sparsegate.parity.verdict import PathResult, Verdict, conclude

BATCH_SIZES = (1, 256, 37)
CONTROL = "Control: an FP16 copy"

Fault = Callable[[Rows], Floats]  # the outputs for a batch of row numbers


def _faults(market: Market, weights: Floats, rng: np.random.Generator) -> dict[str, Fault]:
    rows, dense = len(market), logits(market.features, weights)
    classes = dense.argmax(1)
    move = np.diff(market.bid, append=market.bid[-1])
    against_move = np.where(move > 0, 0, 2)

    def wrong_on(chosen: NDArray[np.bool_], instead: NDArray[np.integer]) -> Floats:
        return np.where(chosen[:, None], one_hot(instead), dense)

    in_stretch = runs_of_errors(rows, 0.4, 10, rng) & (abs(np.arange(rows) / rows - 0.5) < 0.025)
    by_row = {
        CONTROL: logits(market.features, weights, np.float16),
        "Constant": one_hot(np.full(rows, np.bincount(classes).argmax())),
        "Swapped classes": dense[:, [2, 1, 0, 3]],
        "Outputs one row late": np.vstack([dense[:1], dense[:-1]]),
        "NaN on one row in 10,000": np.where(np.arange(rows)[:, None] % 10_000 == 5000, np.float32("nan"), dense),
        "Wrong on the 2% of rows before the largest moves": wrong_on(
            abs(move) > np.quantile(abs(move), 0.98), np.where(classes == against_move, 1, against_move)
        ),
        "Wrong in runs within one stretch": wrong_on(in_stretch, np.where(classes == 1, 2, 1)),
        "Never takes a rare decision": wrong_on(classes == 3, np.full(rows, 2)),
        "A retrained model": logits(market.features, train(rng)),
    }
    return {
        **{name: outputs.__getitem__ for name, outputs in by_row.items()},
        "Right only in a batch's first row": lambda batch: dense[np.full(len(batch), batch[0])],
        "Right when batched, wrong at batch 1": lambda batch: dense[batch] if len(batch) > 1 else -dense[batch],
    }


def _engine(fault: Fault) -> Model:
    return lambda features: fault(features[:, 0].astype(np.int64))


def gate_broken_engines(rows: int = 30_000, seed: int = 0) -> Iterator[tuple[str, Verdict]]:
    rng = np.random.default_rng(seed)
    market, weights, every_row = draw_market(rows, rng), train(rng), np.arange(rows)
    judge = Judge(market, every_row, logits(market.features, weights), RULES)
    # A fault must know which row it is on, so its one feature is the row's number.
    samples = Samples(replace(market, features=every_row[:, None].astype(np.float32)), every_row, 1, (1,))
    for name, fault in _faults(market, weights, rng).items():
        judged = {size: judge.judge(run_batched(_engine(fault), samples, size)) for size in BATCH_SIZES}
        paths = [PathResult(target="test", path=f"batch {size}", judgement=judged[size]) for size in BATCH_SIZES]
        yield name, conclude(paths, RULES)
