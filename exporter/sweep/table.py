"""A sweep as Markdown, and its points as CSV."""

import csv
import io
from collections.abc import Sequence

from sparsegate.exporter.sweep.intervals import CONFIDENCE
from sparsegate.exporter.sweep.results import BATCHES, Latency, Point, Sweep
from sparsegate.parity.gate.results import figure
from sparsegate.parity.report.render import Table, as_markdown, as_text, escape


def _curve(sweep: Sweep) -> Table:
    """A row for each point. There are latency columns only after the timing step."""
    batches = BATCHES if sweep.timed else ()
    heading = ["Recipe", "Target", "Sparsity", "Accuracy", "Agreement", "Checks", "PnL gross", "PnL net"]
    heading += ["Deflated Sharpe", "Bytes", *(f"Batch {batch}, µs p50 / p95 / p99" for batch in batches)]
    return Table("", heading, [_cells(point, batches) for point in sweep.points], (0, 1, 5))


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
    lines = ["# Sparsity sweep", "", "![The sparsity curve](sweep.png)", "", as_markdown(_curve(sweep)), ""]
    lines += [f"- {escape(note)}" for note in sweep.remarks()]
    for answer in sweep.answers:
        lines += ["", f"## {answer.question}", "", answer.answer]
        heading = ["Difference", f"Loss [{CONFIDENCE:.0%} interval]", "Accuracy"]
        rows = [[c.name, f"{c.loss:+.4f}", f"{c.accuracy:+.2%}" if c.accuracy else ""] for c in answer.comparisons]
        if rows:
            lines += ["", as_markdown(Table("", heading, rows))]
    return "\n".join(lines) + "\n"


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
    """For a terminal."""
    lines = [as_text(_curve(sweep)), "", *sweep.remarks()]
    return "\n".join([*lines, *(f"\n{answer.question}\n  {answer.answer}" for answer in sweep.answers)])
