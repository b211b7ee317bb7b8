"""The terminal that the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console

from sparsegate.exporter.progress import Progress

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(stderr=True, markup=False, highlight=False, emoji=False)
LOG_SECONDS = 20  # between two lines about one stage, where there is no terminal to redraw


def say(text: str, style: str | None = None) -> None:
    """Never wrapped, so that a path or a command can be copied."""
    console.print(text, style=style, soft_wrap=True)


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
