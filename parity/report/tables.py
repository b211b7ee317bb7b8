"""The verdict as plain text and tables, which each format only has to escape and lay out."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

from sparsegate.parity.data.timeline import between
from sparsegate.parity.gate.checks import NET
from sparsegate.parity.gate.results import Check, Details, Period, Unit, figure
from sparsegate.parity.report.render import Table
from sparsegate.parity.verdict import PathResult, Verdict, worst_checks

MEANING = {
    "pass": "It trades like the dense model.",
    "fail": "Refused: a check lies wholly outside its limit.",
    "inconclusive": "Refused: these rows cannot show that it meets the limits.",
}
MISSING = "–"

ZEROS = "A count of zeros is not a speed-up: engines store and multiply scattered zeros like any other weight."


def title(verdict: Verdict) -> str:
    return str(verdict.provenance.get("title", ""))


def scope(verdict: Verdict) -> str:
    if not verdict.worst or not (judgement := verdict.worst.judgement).time_range:
        return ""
    files = f"look {verdict.looks} of {verdict.files_gated} at them"
    return f"{judgement.rows:,} rows, {between(*judgement.time_range, verdict.zone)} {verdict.zone}; {files}."


def checks(verdict: Verdict) -> Table:
    """Each check on its worst path. Where paths differ, a letter says which that is."""
    rows: list[list[str]] = []
    letters: dict[str, str] = {}
    for check, where in worst_checks(verdict.paths):
        bound = check.text(check.bound) if check.bounded else ""
        worst = _differing(check, where, verdict)
        letter = letters.setdefault(worst, ascii_lowercase[len(letters)]) if worst else ""
        rows.append([check.name, check.text(check.estimate), bound, check.limit_text, check.status, letter])
    header = ["Check", "Estimate", "Bound", "Limit", "Result", "Path" if letters else ""]
    key = "; ".join(f"{letter} = {name}" for name, letter in letters.items())
    return Table("Checks", header, rows, (0, 4, 5), f"The worst path is shown: {key}." if key else "")


def _differing(check: Check, where: Sequence[PathResult], verdict: Verdict) -> str:
    having = [path for path in verdict.paths if any(other.name == check.name for other in path.judgement.checks)]
    if len(where) == len(having):
        return ""
    target = where[0].target
    return target if all(path in where for path in having if path.target == target) else where[0].name


def paths_run(verdict: Verdict) -> str:
    targets: dict[str, list[str]] = {}
    for path in verdict.paths:
        targets.setdefault(path.target, []).append(path.path)
    named = [f"{target} ({', '.join(paths).replace(', batch ', ', ')})" for target, paths in targets.items()]
    return f"Judged: {'; '.join(named)}." if named else ""


def path_results(name: str, paths: Sequence[PathResult], caption: str = "") -> Table:
    rows = []
    for path in paths:
        judgement, figures = path.judgement, [MISSING] * 4
        if judgement.rows:
            delta = next((check.estimate for check in judgement.checks if check.name == NET), None)
            shares = (figure(share, "share") for share in (judgement.agreement, judgement.agreement_low))
            figures = [f"{judgement.rows:,}", *shares, _optional(delta, "money")]
        rows.append([path.name, *figures, judgement.status])
    return Table(name, ["Path", "Rows", "Agreement", "Bound", "PnL delta", "Result"], rows, (0, 5), caption)


def latency(verdict: Verdict) -> Table:
    baseline = {record.batch: record.p50 for record in verdict.latency if record.baseline}
    rows = [
        [
            record.name,
            f"{record.batch:,}",
            size(record.bytes),
            *map(microseconds, (record.p50, record.p95, record.p99)),
            MISSING if record.mean is None else microseconds(record.mean),
            f"{baseline[record.batch] / record.p50:.1f}×" if record.batch in baseline and record.p50 else "",
        ]
        for record in sorted(verdict.latency, key=lambda record: (record.batch, not record.baseline))
    ]
    header = ["Engine", "Batch", "Size", "p50 µs", "p95 µs", "p99 µs", "Mean µs", "Speed"]
    return Table("Size and latency", header, rows)


def latency_pnl(verdict: Verdict) -> Table:
    """The dense model's curve, with each engine in its place. Points that change nothing are left out."""
    curve = [point for point in verdict.latency_pnl if not point.name]
    kept = curve[:1] + [point for before, point in pairwise(curve) if point.gross != before.gross]
    points = sorted(kept + [point for point in verdict.latency_pnl if point.name], key=lambda point: point.p50)
    rows = [
        [point.name or "dense, if this fast", *map(microseconds, (point.p50, point.mean))]
        + [figure(pnl, "money") for pnl in (point.gross, point.net)]
        for point in points
    ]
    wire = verdict.rules.get("costs", {}).get("wire_us", 0)
    caption = f"Rows queue as they arrive, and the wire adds {wire:g} µs."
    header = ["Decisions of", "p50 µs", "Mean µs", "Before costs", "After costs"]
    return Table("PnL against latency", header, rows, caption=caption)


def performance(details: Details) -> Table:
    """A line for each figure that either model has."""
    figures: list[tuple[str, str, Unit]] = [
        ("PnL before costs", "gross", "money"),
        ("PnL after costs", "net", "money"),
        ("Drawdown", "drawdown", "money"),
        ("Turnover", "turnover", "count"),
        ("Held overnight", "overnight", "count"),
        ("Sharpe", "sharpe", "number"),
        ("Deflated Sharpe", "deflated_sharpe", "number"),
        ("Accuracy", "accuracy", "share"),
        ("F1", "f1", "number"),
    ]
    models = {"Dense": details.dense, "Candidate": details.candidate}
    rows = [[name, *(_optional(getattr(model, key), unit) for model in models.values())] for name, key, unit in figures]
    rows = [row for row in rows if row[1:] != [MISSING] * len(models)]
    caption, deflation = [], details.deflation
    if details.dense.sharpe is not None or details.candidate.sharpe is not None:
        trials = f"{deflation.trials:,} trial" + "s" * (deflation.trials != 1)
        caption.append(
            f"Sharpe: net, per {deflation.bar_seconds:g} s bar, over {deflation.bars:,} bars; "
            f"deflated for {trials} ({deflation.effective_trials:.1f} effective)."
        )
    if details.dense.overnight or details.candidate.overnight:
        caption.append("Positions are held overnight, with no funding cost.")
    if details.labels:
        caption.append(f"Labels: {details.labels}; F1 is their macro average.")
    return Table("Trading", ["Trading", *models], rows, caption=" ".join(caption))


def compression(verdict: Verdict) -> str:
    dense = sum(layer.dense_weights for layer in verdict.layers)
    if not dense:
        return ""
    pruned = sum(layer.pruned * layer.dense_weights for layer in verdict.layers) / dense
    kept = [(layer.weights - layer.zeros, layer.precision) for layer in verdict.layers]
    quantized = sum(count for count, precision in kept if precision == "int8") / max(sum(c for c, _ in kept), 1)
    # A dense layer can hold zeros by chance or by rounding, and those are not pruning.
    if all(layer.pattern == "dense" and layer.weights >= layer.dense_weights for layer in verdict.layers):
        return f"Weights: not pruned; {quantized:.1%} of {dense:,} are INT8."
    summary = f"Weights: {pruned:.1%} of {dense:,} pruned; {quantized:.1%} of the rest are INT8."
    return f"{summary} {ZEROS}" if any(layer.pattern == "unstructured" for layer in verdict.layers) else summary


def periods(name: str, parts: Sequence[Period], zone: str) -> Table:
    rows = [
        [
            part.name,
            figure(part.agreement, "share"),
            *(figure(value, "money") for value in (part.dense_pnl, part.pnl, part.pnl - part.dense_pnl)),
            f"{part.rows:,}",
            between(*part.time_range, zone),
        ]
        for part in parts
    ]
    header = [name.capitalize(), "Agreement", "Dense PnL", "Candidate", "Delta", "Rows", zone]
    return Table(f"By {name}", header, rows, (0, 6), "PnL is after costs.")


def layers(verdict: Verdict) -> Table:
    rows = [
        [
            layer.name,
            layer.kind,
            "×".join(map(str, layer.shape)),
            layer.pattern,
            f"{layer.pruned:.1%}",
            layer.precision,
            _optional(layer.error, "share"),
            layer.note,
        ]
        for layer in verdict.layers
    ]
    header = ["Layer", "Kind", "Shape", "Pattern", "Pruned", "Precision", "Error", "Note"]
    return Table("Layers", header, rows, (0, 1, 3, 5, 7), compression(verdict))


def engine_layers(verdict: Verdict) -> Iterator[Table]:
    for target, runs in verdict.engine_layers.items():
        keys = list(dict.fromkeys(key for run in runs for key in run))
        rows = [[str(run.get(key, "")) for key in keys] for run in runs]
        yield Table(f"What {target} runs", [key.capitalize() for key in keys], rows, range(len(keys)))


def candidates(verdict: Verdict) -> Table:
    rows = [
        [
            str(number),
            candidate.recipe + " (chosen)" * candidate.chosen,
            _optional(candidate.agreement, "share"),
            _optional(candidate.agreement_low, "share"),
            MISSING if candidate.latency is None else microseconds(candidate.latency),
            MISSING if candidate.bytes is None else size(candidate.bytes),
            candidate.status,
            candidate.note,
        ]
        for number, candidate in enumerate(verdict.candidates, 1)
    ]
    header = ["#", "Recipe", "Agreement", "Limit needed", "Latency µs", "Size", "Result", "Note"]
    caption = "On the selection rows. The limit needed is the highest min_agreement that the candidate would meet."
    return Table("Candidates", header, rows, (0, 1, 6, 7), caption)


def facts(name: str, nested: dict[str, Any]) -> Table:
    return Table(name, [], [[key, value] for key, value in _flattened(nested, "")], (0, 1))


def _flattened(nested: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def notes(verdict: Verdict) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for target, reason in verdict.skipped.items():
        by_reason.setdefault(reason.rstrip("."), []).append(target)
    skipped = [f"Skipped {', '.join(targets)}: {reason}." for reason, targets in by_reason.items()]
    counts = "; ".join(f"{kind}: {count:,}" for kind, count in verdict.counts.items() if count)
    return [*verdict.notes, *skipped, *([f"In the data: {counts}."] if counts else [])]


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def microseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _optional(value: float | None, unit: Unit) -> str:
    return MISSING if value is None else figure(value, unit)
