"""A sweep as Markdown, and its points as CSV."""

import csv
import io
from collections.abc import Sequence

from sparsegate.exporter.sweep.intervals import CONFIDENCE
from sparsegate.exporter.sweep.results import BATCHES, Latency, Point, Sweep
from sparsegate.parity.gate.results import figure
from sparsegate.parity.report.markdown import escape


def curve_rows(sweep: Sweep) -> list[list[str]]:
    """The heading, then a row for each point. There are latency columns only after the timing step."""
    batches = BATCHES if sweep.timed else ()
    heading = ["Recipe", "Target", "Sparsity", "Accuracy", "Agreement", "Checks", "PnL gross", "PnL net"]
    heading += ["Deflated Sharpe", "Bytes", *(f"Batch {batch}, µs p50 / p95 / p99" for batch in batches)]
    return [heading, *(_cells(point, batches) for point in sweep.points)]


def _cells(point: Point, batches: Sequence[int]) -> list[str]:
    return [
        point.recipe,
        point.target,
        f"{point.sparsity:.1%}",
        "" if point.accuracy is None else f"{point.accuracy:.2%}",
        f"{point.agreement:.2%}",
        point.status,
        figure(point.pnl_gross, "money"),
        figure(point.pnl_net, "money"),
        "" if point.deflated_sharpe is None else f"{point.deflated_sharpe:.3f}",
        f"{point.bytes:,}",
        *(" / ".join(f"{value:,.1f}" for _, value in point.latency.get(batch, ())) for batch in batches),
    ]


def markdown(sweep: Sweep) -> str:
    lines = ["# Sparsity sweep", "", "![The sparsity curve](sweep.png)", "", *_table(curve_rows(sweep)), ""]
    lines += [f"- {escape(note)}" for note in sweep.remarks()]
    for answer in sweep.answers:
        lines += ["", f"## {answer.question}", "", answer.answer]
        heading = ["Difference", f"Loss [{CONFIDENCE:.0%} interval]", "Accuracy"]
        rows = [[c.name, f"{c.loss:+.4f}", f"{c.accuracy:+.2%}" if c.accuracy else ""] for c in answer.comparisons]
        if rows:
            lines += ["", *_table([heading, *rows])]
    return "\n".join(lines) + "\n"


def _table(rows: list[list[str]]) -> list[str]:
    heading, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return [heading, "|" + "---|" * len(rows[0]), *body]


def as_csv(sweep: Sweep) -> str:
    names = [name for name in Point.model_fields if name != "latency"]
    names += [f"batch_{batch}_{percentile}_us" for batch in BATCHES for percentile in Latency.model_fields]
    text = io.StringIO()
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    for point in sweep.points:
        times = {
            f"batch_{batch}_{name}_us": value for batch, latency in point.latency.items() for name, value in latency
        }
        writer.writerow(point.model_dump(exclude={"latency"}) | times)
    return text.getvalue()


def plain(sweep: Sweep) -> str:
    """For a terminal. The columns are padded and never wrapped, which would make figures unreadable."""
    rows = curve_rows(sweep)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows]
    lines += ["", *sweep.remarks()]
    return "\n".join([*lines, *(f"\n{answer.question}\n  {answer.answer}" for answer in sweep.answers)])
