"""The verdict in short, in 80 columns."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sparsegate.parity.report import coverage, tables
from sparsegate.parity.report.render import STYLES, print_table, printable
from sparsegate.parity.verdict import Verdict


def show(verdict: Verdict, console: Console) -> None:
    """The verdict comes last, where the eye lands."""
    details = verdict.details
    console.print()
    _lines(console, [tables.title(verdict)], "bold")
    print_table(console, tables.checks(verdict))
    _lines(console, [tables.scope(verdict), tables.paths_run(verdict)], "dim")
    print_table(console, tables.latency(verdict))
    _lines(console, [tables.compression(verdict)])
    if details:
        print_table(console, tables.performance(details))
    print_table(console, tables.latency_pnl(verdict))
    console.print()
    _labelled(console, coverage.summary(verdict))
    _items(console, "Note", [verdict.edge, *tables.notes(verdict)])
    _items(console, "Loosened", verdict.loosened, "yellow")
    meaning = tables.MEANING[verdict.status] + " Limits were loosened." * bool(verdict.loosened)
    console.print(Text.assemble("\n", (verdict.status.upper(), f"bold {STYLES[verdict.status]}"), "  ", meaning))
    _items(console, "Why", verdict.reasons)
    _items(console, "Next", verdict.advice)


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def _lines(console: Console, lines: Iterable[str], style: str = "") -> None:
    for line in filter(None, lines):
        console.print(_text(line, style))


def _items(console: Console, label: str, items: Iterable[str], style: str = "") -> None:
    labelled = [("" if index else label.ljust(4), "-", item) for index, item in enumerate(filter(None, items))]
    _labelled(console, labelled, style)


def _labelled(console: Console, lines: Sequence[Sequence[str]], style: str = "") -> None:
    """Only the last cell of each line wraps."""
    if not lines:
        return
    marks = (Column(no_wrap=True) for _ in lines[0][2:])
    grid = Table.grid(Column(style="bold", no_wrap=True), *marks, Column(overflow="fold"), padding=(0, 1))
    for line in lines:
        grid.add_row(*map(_text, line), style=style)
    console.print(grid)
