"""Hold what a live program really fed to the engine, and got from it, against what the build would compute."""

from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Floats, Market, Rows, Samples
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.drift.alignment import Tolerance, align
from sparsegate.parity.drift.report import Difference, DriftReport, LiveReport
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.paths import RECORDED_TOLERANCE
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import Positions

MOST_TRIED_ALONE = 8  # features; each costs a run of the model
MOST_UNMATCHED = 0.01  # of the log's rows
# An engine may round an INT8 step the other way than ONNX Runtime, or sum in 16 bits.
MOST_OUTPUTS_OFF = 0.002


class Server(Protocol):
    remembers: bool  # whether a row reaches later answers through a state

    def outputs(self, samples: Samples) -> Floats: ...


def add_log_alone(report: DriftReport, logged: Samples, outputs: Floats, rules: Rules) -> None:
    """With no book, a window is the log's own last rows, and only the outputs can be checked."""
    log = logged.market
    report.live = LiveReport(source=log.source, rows=len(log), matched_rows=0)
    report.notes.append("The log's features are not computed again. Pass the raw book as --data for that.")
    if log.recorded is not None:
        _add_outputs(report, report.live, logged, log.recorded[logged.rows], outputs, rules)


def add_log(report: DriftReport, log: Market, computed: Samples, outputs: Floats, served: Server, rules: Rules) -> None:
    """`computed` has every whole window of the book, and `outputs` are those served for them."""
    book, tolerance = computed.market, Tolerance(computed.market)
    ours, theirs = align(log, book, tolerance)
    live = report.live = LiveReport(source=log.source, rows=len(log), matched_rows=len(ours))
    _add_unmatched(report, log, book, ours)
    rows, in_computed, in_log = np.intersect1d(computed.rows, theirs, return_indices=True)
    if not len(rows):
        raise BadInput(f"{log.source}: none of its rows has a whole window in {book.source}. Give more of the book")
    rerun = _Rerun(replace(computed, rows=rows), outputs[in_computed], served, rules)
    logged, wrong = log.features[ours], tolerance.exceeded(log.features[ours], book.features[theirs])
    differing = [int(column) for column in np.argsort(-wrong.sum(0), kind="stable") if wrong[:, column].any()]
    used = rerun.with_values(theirs, logged, wrong)
    live.decisions_changed = rerun.changed(used)
    for place, column in enumerate(differing):
        only = wrong & (np.arange(wrong.shape[1]) == column)
        changed = None
        if place < MOST_TRIED_ALONE:
            changed = rerun.changed(rerun.with_values(theirs, logged, only) if len(differing) > 1 else used)
        at, errors = theirs[wrong[:, column]], abs(logged[:, column] - book.features[theirs, column])
        live.features.append(_difference(book.feature_names[column], book, at, errors, changed))
        late = not tolerance.exceeded(logged[wrong[:, column]], book.features[at - 1])[:, column].any()
        report.alerts.append(f"live feature {live.features[-1]}" + ". It is a row late" * (late and len(at) > 1))
    if differing:
        report.notes.append(f"The log's features change {live.decisions_changed:,} of {len(rows):,} decisions in all.")
    if log.recorded is not None:
        _add_outputs(report, live, rerun.samples, log.recorded[ours[in_log]], used, rules)


class _Rerun:
    """The served model on the logged samples of the book, with some values replaced by the log's."""

    def __init__(self, samples: Samples, outputs: Floats, served: Server, rules: Rules) -> None:
        self.samples, self._outputs, self._served, self._rules = samples, outputs, served, rules
        self._positions = _decide(rules, samples, outputs)

    def with_values(self, rows: Rows, values: Floats, where: NDArray[np.bool_]) -> Floats:
        """Only the samples whose window has a replaced value are run again."""
        book, outputs, ends = self.samples.market, self._outputs.copy(), self.samples.rows
        replaced = np.unique(rows[where.any(1)])
        touched = np.searchsorted(replaced, ends, "right") > np.searchsorted(
            replaced, ends - self.samples.window, "right"
        )
        touched |= self._served.remembers & (len(replaced) > 0)
        if touched.any():
            features = book.features.copy()
            features[rows] = np.where(where, values, features[rows])
            samples = replace(self.samples, market=replace(book, features=features), rows=ends[touched])
            outputs[touched] = self._served.outputs(samples)
        return outputs

    def changed(self, outputs: Floats) -> int:
        return int(np.count_nonzero(_decide(self._rules, self.samples, outputs) != self._positions))


def _decide(rules: Rules, samples: Samples, outputs: Floats) -> Positions:
    """A rule with a memory keeps it across the rows that the program skipped."""
    return rules.decide(np.nan_to_num(outputs), samples.market.segment[samples.rows])


def _add_unmatched(report: DriftReport, log: Market, book: Market, matched: Rows) -> None:
    """A log may run on beyond the book. Within the book's time, a row that is not in it was made from other data."""
    report.counts = report.counts | {f"log: {kind}": count for kind, count in log.counts.items()}
    if unmatched := len(log) - len(matched):
        report.counts["log: rows that are not in the book"] = unmatched
    first, last = book.times.min(), book.times.max()
    within = (log.times >= first) & (log.times <= last)
    within[matched] = False
    if within.sum() > MOST_UNMATCHED * len(log):
        report.alerts.append(
            f"live log: {within.sum():,} of its {len(log):,} rows, from {time_text(log.times[within].min())}, have no "
            "row of the book at their time and could not be checked"
        )


def _add_outputs(
    report: DriftReport, live: LiveReport, samples: Samples, logged: Floats, outputs: Floats, rules: Rules
) -> None:
    """`outputs` are the release's for the features that the program used, so that a wrong feature is blamed once."""
    if logged.shape != outputs.shape:
        given, wanted = logged.shape[1], outputs.shape[1]
        raise BadInput(f"{live.source}: --outputs names {given} columns, and the release has {wanted} outputs")
    known = np.asarray(~np.isnan(logged).all(1))
    if not known.any():
        raise BadInput(f"{live.source}: the columns that --outputs names are empty on every row that has a window")
    logged = np.where(known[:, None], logged, outputs)
    errors = np.nan_to_num(abs(logged - outputs), nan=np.inf)
    off = (errors > RECORDED_TOLERANCE * outputs.std(0) + 1e-4 * abs(outputs)).any(1)
    if off.sum() > MOST_OUTPUTS_OFF * known.sum():
        changed = int(np.count_nonzero(_decide(rules, samples, logged) != _decide(rules, samples, outputs)))
        live.outputs = _difference("outputs", samples.market, samples.rows[off], errors, changed)
        advice = "Check that the program serves this release, and that --outputs has the model's order"
        report.alerts.append(f"live {live.outputs}. {advice}")


def _difference(name: str, market: Market, rows: Rows, errors: Floats, changed: int | None) -> Difference:
    first, last = market.time_range(rows)
    return Difference(
        name=name,
        rows=len(rows),
        time_range=(time_text(first), time_text(last)),
        symbols=[market.symbols[code] for code in np.unique(market.symbol[rows])] if len(market.symbols) > 1 else [],
        largest=float(np.nan_to_num(errors.max())),
        decisions_changed=changed,
    )
