"""The report's plots, as SVG. They hold only figures and our own words, never text from a user's file."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sparsegate.parity.data.timeline import clock
from sparsegate.parity.gate import checks
from sparsegate.parity.gate.results import Check, Confidence, Series
from sparsegate.parity.records import CandidateRecord, LatencyPnl, TrainingRecord
from sparsegate.parity.verdict import Verdict

DENSE, CANDIDATE, LIMIT = "#57606a", "#0969da", "#cf222e"
RESULTS = {"pass": "#1a7f37", "fail": LIMIT, "inconclusive": "#9a6700"}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sparsegate",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8c959f",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eaeef2",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    source: str  # a data URL


def draw(verdict: Verdict) -> dict[str, list[Plot]]:
    """The plots of each section of the page."""
    with style.context(["default", STYLE]):
        limit = verdict.rules.get("gate", {}).get("min_agreement")
        sections = {"search": list(_search(verdict.candidates, limit)), "training": list(_training(verdict.training))}
        if verdict.worst and (details := verdict.details):
            found = {check.name: check for check in verdict.worst.judgement.checks}
            sections["pnl"] = [
                *_pnl(details.series, found.get(checks.NET), verdict.zone),
                *_latency(verdict.latency_pnl),
            ]
            sections["disagreement"] = [
                _over_time(details.series, found[checks.AGREEMENT], verdict.zone),
                _by_confidence(details.confidence),
            ]
    return sections


def _axes(x_label: str, y_label: str) -> Axes:
    # Fixed margins, because automatic layout would draw every figure twice.
    axes = Figure(figsize=(4.6, 2.8)).add_axes((0.16, 0.16, 0.79, 0.73))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params(nbins=5)
    return axes


def _time_axes(series: Series, zone: str, y_label: str) -> Axes:
    """Rows are evenly spaced, so that nights and gaps take no room."""
    one_day = clock(series.times[0], zone)[:10] == clock(series.times[-1], zone)[:10]
    axes = _axes(f"gate rows, by time ({zone})", y_label)
    ticks = np.linspace(0.06, 0.94, 4) * (len(series.times) - 1)
    axes.set_xticks(
        ticks, [clock(series.times[round(tick)], zone)[slice(11, 19) if one_day else slice(5, 16)] for tick in ticks]
    )
    axes.margins(x=0)
    return axes


def _finish(axes: Axes, title: str, caption: str) -> Plot:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, columnspacing=1, handlelength=1.5
        )
    drawn, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(drawn, format="svg", metadata={"Date": None})
    return Plot(title, caption, "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode())


def _pnl(series: Series, check: Check | None, zone: str) -> Iterator[Plot]:
    for when, dense, candidate in (
        ("before", series.dense_gross, series.gross),
        ("after", series.dense_net, series.net),
    ):
        axes = _time_axes(series, zone, "cumulative PnL")
        axes.plot(dense, color=DENSE, linewidth=2.6, alpha=0.55, label="dense")
        axes.plot(candidate, color=CANDIDATE, label="candidate")
        yield _finish(axes, f"PnL {when} costs", "In the prices' currency, for one unit of each symbol.")
    if check is None:  # exact outputs meet no margin
        return
    axes = _time_axes(series, zone, "candidate − dense")
    axes.plot(np.subtract(series.net, series.dense_net), color=CANDIDATE, label="difference")
    slices = range(len(series.times))
    axes.fill_between(slices, series.delta_low, series.delta_high, color=CANDIDATE, alpha=0.15, lw=0, label="bounds")
    axes.hlines([-check.limit, check.limit], 0, slices[-1], color=LIMIT, linestyle="--", linewidth=1, label="margin")
    yield _finish(axes, "Difference after costs", "A pass needs the band to end between the dashed lines.")


def _latency(points: Sequence[LatencyPnl]) -> Iterator[Plot]:
    if not (curve := [point for point in points if not point.name]):
        return
    axes = _axes("p50 latency, µs", "PnL before costs")
    axes.plot([point.p50 for point in curve], [point.gross for point in curve], color=DENSE, label="dense")
    for point in (point for point in points if point.name):
        axes.plot(point.p50, point.gross, "o", markersize=6, label=point.name.split()[0], clip_on=False)
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,g}")
    yield _finish(axes, "PnL against latency", "The line is the dense model's decisions. Each mark has its own.")


def _over_time(series: Series, check: Check, zone: str) -> Plot:
    axes = _time_axes(series, zone, "rows that differ")
    axes.fill_between(range(len(series.times)), series.disagreement, step="mid", color=CANDIDATE, alpha=0.7, lw=0)
    axes.axhline(1 - check.limit, color=LIMIT, linestyle="--", linewidth=1, label="limit on the average")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return _finish(axes, "Disagreement over time", f"In {len(series.times)} equal slices of the rows.")


def _by_confidence(confidence: Confidence) -> Plot:
    axes = _axes(f"the dense model's {confidence.measure}", "rows that differ")
    axes.plot(confidence.level, confidence.disagreement, "o-", color=CANDIDATE, markersize=3.5, clip_on=False)
    axes.set_ylim(0, max(*confidence.disagreement, 0.01) * 1.1)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    caption = "Rounding flips only near-ties. Errors where the dense model is sure point at a fault."
    return _finish(axes, "Disagreement against confidence", caption)


def _search(candidates: Sequence[CandidateRecord], limit: float | None) -> Iterator[Plot]:
    axes = _axes("latency, µs", "agreement")
    latencies = []
    for number, record in enumerate(candidates, 1):
        if not record.latency or record.agreement is None:
            continue
        latencies.append(record.latency)
        colour, point = RESULTS.get(record.status, DENSE), (record.latency, record.agreement)
        axes.plot(*point, "*" if record.chosen else "o", color=colour, markersize=12 if record.chosen else 5)
        axes.annotate(str(number), point, xytext=(6, 2), textcoords="offset points", color=colour)
        if record.agreement_low is not None:
            ends = [record.agreement, record.agreement_low]
            axes.plot([record.latency] * 2, ends, color=colour, linewidth=1, marker="_", markevery=[1])
    if not latencies:
        return
    if limit is not None:
        axes.axhline(limit, color=LIMIT, linestyle="--", linewidth=1, label="min_agreement")
    if max(latencies) > 8 * min(latencies):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axes.xaxis.set(major_formatter="{x:,g}", minor_locator=ticker.NullLocator())
    axes.margins(0.1)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    caption = "Each bar ends at the limit that the candidate would need. The star is the one chosen."
    yield _finish(axes, "Agreement against latency", caption)


def _training(history: Sequence[TrainingRecord]) -> Iterator[Plot]:
    if not history:
        return
    # The count of samples starts again with each stage of training.
    counts = np.array([record.samples for record in history])
    steps = np.diff(counts, prepend=0)
    samples = np.where(steps > 0, steps, counts).cumsum()
    for title, values in (
        ("Gradient norm", np.array([record.gradient_norm for record in history])),
        ("Loss", np.array([record.loss for record in history])),
    ):
        axes = _axes("samples", title.lower())
        axes.plot(samples, values, color=CANDIDATE, marker="o" if len(history) < 20 else "", markersize=3)
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        diverged = "" if np.isfinite(values).all() else " Values that were not finite are left out."
        yield _finish(axes, title, f"During recovery.{diverged}")
