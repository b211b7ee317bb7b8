"""Print the gate's measured error rates as Markdown tables."""

import resource
import sys
import time
from collections.abc import Callable
from itertools import chain

from sparsegate.parity.proof import rates
from sparsegate.parity.proof.broken_engines import gate_broken_engines, gate_other_strategies
from sparsegate.parity.report.render import Table, as_markdown
from sparsegate.parity.verdict import worst_checks

RUNS, WHOLE_GATE_RUNS = 1000, 300
ROWS = (3000, 30_000)


def broken() -> Table:
    rows = []
    for name, verdict in chain(gate_broken_engines(), gate_other_strategies()):
        failed = [check.name for check, _ in worst_checks(verdict.paths) if check.status == "fail"]
        agreement = f"{verdict.worst.judgement.agreement:.2%}" if verdict.worst else ""
        more = f", and {len(failed) - 1} more" * (len(failed) > 1)
        rows.append([name, agreement, verdict.status, ", ".join(failed[:1]) + more])
    return Table("Broken engines", ["Engine", "Agreement", "Verdict", "Checks that fail"], rows, (0, 2, 3))


def false_passes() -> Table:
    rows = [
        [name, f"{count:,}", *(f"{share:.1%}" for share in shares.values())]
        for count in ROWS
        for name, shares in rates.false_passes(count, RUNS).items()
    ]
    return Table("False passes", ["Check", "Rows", *(f"Runs of {length}" for length in rates.RUN_LENGTHS)], rows)


def retries() -> Table:
    shares = {length: rates.retries(ROWS[1], length, users=200, seeds=200) for length in rates.RUN_LENGTHS}
    rows = [[str(length), *(f"{share:.1%}" for share in pair)] for length, pair in shares.items()]
    return Table("Retrying 200 seeds", ["Runs of", "Through with no ledger", "Through with the ledger"], rows)


def persistent() -> Table:
    rows = [
        [f"{count:,}", *(f"{share:.1%}" for share in rates.persistent_false_passes(count, WHOLE_GATE_RUNS))]
        for count in (3000, 10_000, 15_000, 30_000)
    ]
    return Table("False passes where features persist", ["Rows", "Counting only rows", "By default"], rows, ())


def the_open() -> Table:
    found = rates.refusals_at_the_open(132_600, RUNS // 10, noises=(0.035, 0.09, 0.14, 0.2, 0.3, 1.0))
    rows = [[f"{agreement:.1%}", f"{failed:.0%}"] for agreement, failed in found]
    return Table("Wrong at the open", ["Agreement in the first five minutes", "Fails"], rows, ())


def good() -> Table:
    rows = [
        [
            *(f"{size:,}" for size in sizes),
            *(f"{share:.1%}" for share in rates.good_passes(sizes[0], WHOLE_GATE_RUNS, *sizes[1:])),
        ]
        for sizes in ((3000, 1, 1), (30_000, 1, 1), (60_000, 200, 1), (60_000, 1, 60))
    ]
    header = ["Rows", "Symbols", "Days", "FP16, classes", "FP16, a score with entry and exit", "98% agreement"]
    return Table("Good engines pass", header, rows, ())


def rankings() -> Table:
    rows = [
        [*(f"{size:,}" for size in sizes), *(f"{share:.1%}" for share in rates.good_rankings(*sizes, RUNS // 10))]
        for sizes in ((30, 1, 1000), (30, 5, 250), (300, 10, 250), (300, 50, 250))
    ]
    return Table("Good rankings pass", ["Symbols", "Top", "Days", "Overlap", "Passes", "Fails"], rows, ())


def scale() -> Table:
    rows = []
    for count in (30_000, 3_000_000, 10_000_000):
        started = time.perf_counter()
        judge, outputs = rates.good_candidate(count, seed=0)
        judgement = judge.judge(outputs)
        seconds = time.perf_counter() - started
        del judge, outputs
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        rows.append(
            [f"{count:,}", f"{judgement.agreement:.2%}", judgement.status, f"{seconds:.1f}", f"{peak / 1e9:.2f}"]
        )
    caption = "Time and memory include drawing the market and the outputs."
    return Table("More rows", ["Rows", "Agreement", "Verdict", "Seconds", "Peak GB"], rows, (2,), caption)


PARTS: dict[str, Callable[[], Table]] = {
    part.__name__: part for part in (broken, the_open, false_passes, persistent, retries, good, rankings, scale)
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(f"usage: python -m sparsegate.parity.proof [{' | '.join(PARTS)}]...")
    for part in sys.argv[1:] or PARTS:
        print(as_markdown(PARTS[part]()), end="\n\n", flush=True)
