"""The terminal that the commands share."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from sparsegate.exporter.progress import Progress

# All that a terminal acts on but tabs and line breaks, and the marks that reverse the direction of text.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LOG_SECONDS = 20  # between two lines about one stage, where there is no terminal to redraw


class PlainConsole(Console):
    """Names and cells from users' files stay text: neither rich nor the terminal acts on them."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=CONTROLS.sub("?", segment.text))


console, errors = PlainConsole(), PlainConsole(stderr=True)


def say(text: str, style: str | None = None) -> None:
    """Never wrapped, so that a path or a command can be copied."""
    console.print(text, style=style, soft_wrap=True)


def say_json(text: str) -> None:
    """Control characters are escaped, so that a program still reads the same strings."""
    print(CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """One bar for the running stage on a terminal, and plain lines in a log."""
    from rich import progress

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    started = logged = monotonic()
    running = ""
    with progress.Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bars:
        bar = bars.add_task("")

        def report(stage: str, done: float) -> None:
            nonlocal running, logged
            now, new = monotonic(), stage != running
            if new:
                bars.reset(bar)
            bars.update(bar, description=stage, completed=100 * done)
            if not errors.is_terminal and (new or now - logged > LOG_SECONDS):
                errors.print(f"[{now - started:4.0f} s] {stage}" + ("" if new else f": {done:.0%}"), soft_wrap=True)
                logged = now
            running = stage

        yield report
