"""`sparsegate monitor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sparsegate.exporter.cli.options import RayAddress

if TYPE_CHECKING:
    from sparsegate.parity.drift.report import DriftReport


def monitor(
    release: Annotated[Path, typer.Argument(help="The output folder, or one release's own folder.")],
    data: Annotated[Path | None, typer.Option(help="New market data: a file, a folder or a pattern.")] = None,
    log: Annotated[Path | None, typer.Option(help="The features that a live program fed to the engine.")] = None,
    outputs: Annotated[list[str] | None, typer.Option(help="The log's columns of outputs, or a pattern.")] = None,
    log_config: Annotated[Path | None, typer.Option(help="A config that says how to read the log.")] = None,
    model: Annotated[Path | None, typer.Option(help="The dense checkpoint, in place of the release's copy.")] = None,
    config: Annotated[Path | None, typer.Option(help="The build's config, where it names your own code.")] = None,
    ray: RayAddress = None,
    target: Annotated[str | None, typer.Option(help="The engine that serves, if not the release's default.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, and nothing else.")] = False,
) -> None:
    """Hold new market data, or a live program's log, against a release. The exit code is 1 if there is an alert."""
    from sparsegate.exporter.cli.terminal import say_json
    from sparsegate.exporter.monitor import LiveLog, monitor_release

    if log is None and (outputs or log_config):
        raise typer.BadParameter("--outputs and --log-config need --log")
    live = LiveLog(log, outputs or (), log_config) if log else None
    report = monitor_release(release, data, model, config, live, address=ray, target=target)
    if json:
        say_json(report.model_dump_json(indent=2))
    else:
        _show(report)
    if report.alerts:
        raise typer.Exit(1)


def _show(report: "DriftReport") -> None:
    from sparsegate.exporter.cli.terminal import console, say
    from sparsegate.parity.report.render import Table, print_table

    rows = [
        [
            measure.name,
            "" if measure.baseline is None else f"{measure.baseline:.3f}",
            f"{measure.overall.value:.3f}",
            measure.overall.limits(3),
            f"{measure.latest.value:.3f}",
            "ALERT" if measure.alert else "",
        ]
        for measure in report.measures
    ]
    for check in report.checks:
        alert = "ALERT" if check.status == "fail" else ""
        rows.append([check.name, "", check.text(check.estimate), check.limit_text, "", alert])
    say(f"{report.source}: {report.rows:,} rows, from {report.time_range[0]} to {report.time_range[1]}")
    table = Table("", ["Measure", "Baseline", "New", "Normal", "Latest", ""], rows, (0, 5))
    print_table(console, table, {"ALERT": "bold red"})
    if report.live and report.live.matched_rows:
        say(f"{report.live.source}: {report.live.matched_rows:,} of {report.live.rows:,} rows are in the book")
    for line in [*(f"{kind.capitalize()}: {count:,}" for kind, count in report.counts.items()), *report.notes]:
        say(line)
    for alert in report.alerts:
        say(f"ALERT {alert}", "bold red")
    if not report.alerts:
        say("No alerts.", "bold green")
