"""The project's one kind of table, and how it is laid out for a terminal and in Markdown. Cells are always inert."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rich import box, table
from rich.console import Console
from rich.text import Text

STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "bold yellow"}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: list[list[str]]
    words: Sequence[int] = (0,)  # the columns that hold words, not figures
    caption: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows)

    def only(self, *names: str) -> "Table":
        """With just those columns."""
        kept = [self.header.index(name) for name in names]
        words = [place for place, index in enumerate(kept) if index in self.words]
        return replace(self, header=names, rows=[[row[index] for index in kept] for row in self.rows], words=words)


def printable(text: object) -> str:
    """One line with no control characters, which a terminal would obey and XML cannot hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in re.sub(r"[\t\n\r]+", " ", str(text)))


def escape(text: str) -> str:
    """For Markdown: markup, links and mentions are made inert. An underscore inside a word already is."""
    inline = r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    escaped = re.sub(inline, r"\\\g<0>", printable(text).strip())
    return re.sub(r"^(\d*)([-+.)])(?=\s|-|$)", r"\1\\\2", escaped)


def as_markdown(content: Table) -> str:
    if not content:
        return ""
    rule = ["---" if index in content.words else "---:" for index in range(len(content.header))]
    rows = [list(map(escape, content.header)), rule, *(list(map(escape, row)) for row in content.rows)]
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, [content.title and f"### {escape(content.title)}", body, escape(content.caption)]))


def print_table(console: Console, content: Table, styles: Mapping[str, str] = STYLES) -> None:
    """After an empty line, and with no title. `styles` are for the cells that hold just those words."""
    if not content:
        return
    drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(content.header):
        words = index in content.words
        # Only names give way on a narrow screen.
        wraps = words and not any(row[index] in styles for row in content.rows)
        drawn.add_column(
            Text(printable(name)), justify="left" if words else "right", no_wrap=not wraps, overflow="fold"
        )
    for row in content.rows:
        drawn.add_row(*(Text(printable(cell), styles.get(cell, "")) for cell in row))
    console.print()
    console.print(drawn)
    if content.caption:
        console.print(Text(printable(content.caption), "dim"))


def as_text(content: Table) -> str:
    """As wide as it needs to be, for figures that wrapping would make unreadable."""
    console = Console(width=10_000, color_system=None)
    with console.capture() as captured:
        print_table(console, content)
    return captured.get().strip("\n")
