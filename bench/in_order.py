"""Whole engines side by side on real rows in order, where a row's time depends on the tier that answers it."""

from collections.abc import Mapping

from sparsegate.engines.engine import Engine, Floats
from sparsegate.engines.timing import batches_of, replay, summarize
from sparsegate.parity.report.render import Table

SECONDS = 30  # for each engine at most: a slower one meets only the first rows


def in_order(engines: Mapping[str, Engine], samples: Floats, batch: int) -> Table:
    """Every call counts, stalls included. The gains are over the last engine."""
    for engine in engines.values():
        engine.reset_tier_counts()
    timed = replay(engines, batches_of(samples, batch, len(samples)), SECONDS)
    figures = {name: ((took := summarize(rounds)).p50, took.mean, took.p99) for name, rounds in timed.items()}
    rows, (*_, baseline) = [], figures.values()
    for name, own in figures.items():
        counts = engines[name].tier_counts()
        shares = ", ".join(f"{tier} {count / sum(counts.values()):.1%}" for tier, count in counts.items())
        gains = (f"{theirs / ours:.2f}×" for ours, theirs in zip(own, baseline, strict=True))
        rows.append([name, *(f"{time:,.2f}" for time in own), *gains, shares])
    header = ["Engine", "p50 µs", "Mean µs", "p99 µs", "p50 gain", "Mean gain", "p99 gain", "Tiers"]
    calls = len(next(iter(timed.values()))[0])
    return Table("In order", header, rows, (0, 7), f"Batch {batch}, on {calls * batch:,} consecutive selection rows.")
