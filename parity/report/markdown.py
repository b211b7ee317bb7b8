"""The verdict as a summary for a pull request or a CI job."""

from collections.abc import Sequence
from pathlib import Path

from sparsegate.parity.report import coverage, tables
from sparsegate.parity.report.render import as_markdown, escape
from sparsegate.parity.verdict import Verdict


def write_markdown(verdict: Verdict, path: Path) -> None:
    details = verdict.details
    heading = f"## sparsegate: {verdict.status.upper()}" + " (limits loosened)" * bool(verdict.loosened)
    blocks = [
        heading,
        escape(tables.title(verdict)),
        tables.MEANING[verdict.status],
        _items("Why", verdict.reasons),
        _items("What to try next", verdict.advice),
        _items("Loosened limits", verdict.loosened),
        as_markdown(tables.checks(verdict)),
        escape(f"{tables.scope(verdict)} {tables.paths_run(verdict)}".strip()),
        as_markdown(tables.latency(verdict)),
        escape(tables.compression(verdict)),
        as_markdown(tables.performance(details)) if details else "",
        as_markdown(tables.latency_pnl(verdict)),
        escape(verdict.edge),
        *map(as_markdown, coverage.tables(verdict)),
        as_markdown(tables.periods("period", details.periods, verdict.zone)) if details else "",
        as_markdown(tables.periods("symbol", details.symbols, verdict.zone)) if details else "",
        as_markdown(coverage.earlier(verdict)),
        _items("Notes", tables.notes(verdict)),
    ]
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")


def _items(title: str, items: Sequence[str]) -> str:
    return f"### {title}\n\n" + "\n".join(f"- {escape(item)}" for item in items) if items else ""
