"""How often the gate passes a candidate that it should refuse, and refuses one that it should pass."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from sparsegate.parity.data.market import Floats
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.gate.bounds import Errors
from sparsegate.parity.gate.judge import Judge
from sparsegate.parity.gate.results import Check
from sparsegate.parity.limits import BLOCKS
from sparsegate.parity.proof.world import (
    RULES,
    SCORE_RULES,
    SIGNAL,
    at_the_open,
    compressed,
    draw_bars,
    draw_market,
    logits,
    one_hot,
    overruled,
    runs_of_errors,
    train,
)
from sparsegate.parity.rules import DecisionSettings, Rules

RUN_LENGTHS = (1, 20, 100)
# Such a candidate cannot be told from the dense model, so no gate could do better than this on the last three checks.
NO_ERROR_SEEN = "(no error falls in the rows)"
# The share of rows in error that puts a candidate at a default limit, whether those are reversals, and what to watch.
_AT_THE_LIMIT = (
    (0.05, False, (checks.AGREEMENT,)),
    (0.0526, False, (checks.KAPPA,)),
    (0.02, True, (checks.REVERSALS, checks.GROSS, checks.NET)),
)


def false_passes(rows: int, runs: int, lengths: tuple[int, ...] = RUN_LENGTHS) -> dict[str, dict[int, float]]:
    """For each check and length of run, how often that check alone passes a candidate just outside its limit.

    The limit is put at the candidate's true value, its mean over the runs, which is the hardest case of "outside".
    """
    seen: dict[str, dict[int, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for run in range(runs):
        rng = np.random.default_rng([rows, run])
        market = draw_market(rows, rng)
        dense = np.where(market.features @ SIGNAL > 0, 2, 0)
        judge = Judge(market, np.arange(rows), one_hot(dense), RULES)
        for length in lengths:
            for share, reverses, watched in _AT_THE_LIMIT:
                classes = np.where(runs_of_errors(rows, share, length, rng), 2 - dense if reverses else 1, dense)
                for found in judge.pair(one_hot(classes)).totals(RULES.gate, judge.margins):
                    if found.name in watched:
                        seen[found.name][length].append(found)
    shares = {name: {length: _passed(found) for length, found in results.items()} for name, results in seen.items()}
    flawless = {
        length: float(np.mean([not c.estimate for c in found])) for length, found in seen[checks.REVERSALS].items()
    }
    return shares | {NO_ERROR_SEEN: flawless}


def _passed(results: list[Check]) -> float:
    at_truth = results[0].model_copy(update={"limit": abs(np.mean([found.estimate for found in results]))})
    return float(np.mean([at_truth.room(found.bound) > 0 for found in results]))


def retries(rows: int, length: int, users: int, seeds: int) -> tuple[float, float]:
    """How many users get a candidate at the agreement limit through by trying seeds: with no ledger, and with it."""
    allowed, rng = 1 - RULES.gate.min_agreement, np.random.default_rng([rows, length])
    edges = np.arange(BLOCKS + 1) * rows // BLOCKS
    through = np.zeros((users, 2), bool)
    for user in through:
        for look in range(1, seeds + 1):
            wrong = runs_of_errors(rows, allowed, length, rng)
            counts = np.add.reduceat(wrong, edges[:-1], dtype=np.float64)
            if counts.sum() < allowed * rows:
                user |= [Errors.of(wrong, counts, np.diff(edges), k).rate().high < allowed for k in (1, look)]
    without, with_ledger = through.mean(0)
    return float(without), float(with_ledger)


def persistent_false_passes(rows: int, runs: int) -> tuple[float, float]:
    """How often every check passes an FP16 copy that is reversed on 2% of rows, in runs of 100, as long as the features
    persist: with no least number of independent stretches, and with the default.
    """
    passed = []
    for run in range(runs):
        rng = np.random.default_rng([100, rows, run])
        market, weights = draw_market(rows, rng, persistence=0.5 ** (2 / 100)), train(rng)
        dense, half = logits(market.features, weights), logits(market.features, weights, np.float16)
        outputs = overruled(half, runs_of_errors(rows, 0.02, 100, rng), np.where(dense.argmax(1) > 0, 0, 2))
        missed = _missed(Judge(market, np.arange(rows), dense, RULES), outputs)
        passed.append([missed <= {checks.STRETCHES}, not missed])
    without, by_default = np.mean(passed, 0)
    return float(without), float(by_default)


def good_passes(rows: int, runs: int, symbols: int = 1, days: int = 1) -> tuple[float, float, float]:
    """How often every check passes an FP16 copy as classes, the same as a score with entry and exit thresholds, and a
    compressed model that matches 98% of decisions.
    """
    passed = []
    for run in range(runs):
        rng = np.random.default_rng([16, rows, run])
        market, weights = draw_market(rows, rng, symbols=symbols, days=days), train(rng)
        dense, half = logits(market.features, weights), logits(market.features, weights, np.float16)
        classes, score = (Judge(market, np.arange(rows), dense, rules) for rules in (RULES, SCORE_RULES))
        tried = (classes, half), (score, half), (classes, compressed(dense, rng))
        passed.append([not _missed(judge, outputs) for judge, outputs in tried])
    as_classes, as_score, good = np.mean(passed, 0)
    return float(as_classes), float(as_score), float(good)


def good_rankings(symbols: int, top: int, days: int, runs: int) -> tuple[float, float, float]:
    """For a ranking with slight noise: its mean basket overlap, how often it passes, and how often it fails."""
    seen, rules = [], Rules(DecisionSettings(top=top))
    for run in range(runs):
        rng = np.random.default_rng([top, days, run])
        market = draw_bars(symbols, days, rng)
        dense = market.features @ train(rng)[:, None]
        outputs = dense + 0.01 * rng.standard_normal(dense.shape, np.float32)
        found = Judge(market, np.arange(len(market)), dense, rules).judge(outputs)
        seen.append([found.agreement, found.status == "pass", found.status == "fail"])
    overlap, passed, failed = np.mean(seen, 0)
    return float(overlap), float(passed), float(failed)


def refusals_at_the_open(rows: int, runs: int, noises: Sequence[float]) -> list[tuple[float, float]]:
    """For a model that matches 98% of a day's decisions, and has each of these noises in its first five minutes: its
    mean agreement there, and how often an audit fails it.
    """
    seen = []
    for run in range(runs):
        rng = np.random.default_rng([5, rows, run])
        market, weights = draw_market(rows, rng), train(rng)
        dense, first = logits(market.features, weights), at_the_open(market)
        audit, usual = Audit(market, np.arange(rows), dense, RULES), compressed(dense, rng)
        for noise in noises:
            outputs = usual.copy()
            outputs[first] = compressed(dense[first], rng, noise)
            agreement = np.mean(outputs[first].argmax(1) == dense[first].argmax(1))
            seen.append((agreement, audit.judge(outputs).status == "fail"))
    return [(agreement, failed) for agreement, failed in np.reshape(seen, (runs, -1, 2)).mean(0).tolist()]


def good_candidate(rows: int, seed: int) -> tuple[Judge, Floats]:
    rng = np.random.default_rng([seed, 1])
    weights = train(rng)
    market = draw_market(rows, rng)
    dense = logits(market.features, weights)
    outputs = compressed(dense, rng)
    return Judge(market, np.arange(rows), dense, RULES), outputs


def _missed(judge: Judge, outputs: Floats) -> set[str]:
    found, _ = judge.checks(judge.pair(outputs), outputs)
    return {check.name for check in found if check.status != "pass"}
