"""Hold what a live program really fed to the engine, and got from it, against what the build would compute."""

from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import (
    Array,
    Derived,
    Range,
    chunk_rows,
    chunks,
    computed,
    cumulative,
    extent,
    taken,
    thinned,
    total,
    updated,
)
from sparsegate.parity.data.market import Floats, Rows, StoredMarket, StoredSamples
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.drift.alignment import SPREAD_ROWS, UNMATCHED, Tolerance, align
from sparsegate.parity.drift.report import Difference, DriftReport, LiveReport
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.paths import RECORDED_TOLERANCE
from sparsegate.parity.gate.positions import Decider
from sparsegate.parity.rules import Rules

MOST_TRIED_ALONE = 8  # features; each costs a run of the model
MOST_UNMATCHED = 0.01  # of the log's rows
# An engine may round an INT8 step the other way than ONNX Runtime, or sum in 16 bits.
MOST_OUTPUTS_OFF = 0.002


class Server(Protocol):
    remembers: bool  # whether a row reaches later answers through a state

    def outputs(self, samples: StoredSamples) -> Array: ...


def add_log_alone(report: DriftReport, logged: StoredSamples, outputs: Array, rules: Rules) -> None:
    """With no book, a window is the log's own last rows, and only the outputs can be checked."""
    log = logged.market
    report.live = LiveReport(source=log.source, rows=len(log), matched_rows=0)
    report.notes.append("The log's features are not computed again. Pass the raw book as --data for that.")
    if log.recorded is not None:
        _add_outputs(report, report.live, logged, taken(log.recorded, logged.rows), outputs, rules)


def add_log(
    report: DriftReport, log: StoredMarket, whole: StoredSamples, outputs: Array, server: Server, rules: Rules
) -> None:
    """`whole` has every whole window of the book, and `outputs` are those served for them."""
    book, logged = whole.market, _Logged(log, whole.market)
    live = report.live = LiveReport(source=log.source, rows=len(log), matched_rows=len(logged.ours))
    _add_unmatched(report, log, book, logged.found)
    places = computed(lambda place, row: place[logged.log_row[row] != UNMATCHED], Range(len(whole)), whole.rows)
    if not len(places):
        raise BadInput(f"{log.source}: none of its rows has a whole window in {book.source}. Give more of the book")
    samples = replace(whole, rows=computed(whole.rows.__getitem__, places))
    outputs = computed(outputs.__getitem__, places)
    differing = [int(column) for column in np.argsort(-logged.counts, kind="stable") if logged.counts[column]]
    used = logged.served(samples, outputs, server, differing)
    live.decisions_changed = _changed(rules, samples, outputs, used)
    for place, column in enumerate(differing):
        changed = None
        if place < MOST_TRIED_ALONE:
            alone = logged.served(samples, outputs, server, [column]) if len(differing) > 1 else used
            changed = _changed(rules, samples, outputs, alone)
        at = logged.rows_that_differ(column)
        live.features.append(_difference(book.feature_names[column], book, at, logged.largest[column], changed))
        late = len(at) > 1 and not logged.not_late[column]
        report.alerts.append(f"live feature {live.features[-1]}" + ". It is a row late" * late)
    if differing:
        changes = f"{live.decisions_changed:,} of {len(samples):,} decisions"
        report.notes.append(f"The log's features change {changes} in all.")
    if log.recorded is not None:
        _add_outputs(report, live, samples, taken(log.recorded, taken(logged.log_row, samples.rows)), used, rules)


class _Logged:
    """The log's features beside the book's."""

    def __init__(self, log: StoredMarket, book: StoredMarket) -> None:
        self._log, self._book, self._tolerance = log, book, Tolerance(book)
        self.found = align(log, book, self._tolerance)
        self.ours = computed(lambda row, theirs: row[theirs != UNMATCHED], Range(len(log)), self.found)
        self._theirs = taken(self.found, self.ours)
        unlogged = Derived(lambda rows: np.full_like(rows, UNMATCHED), Range(len(book)))
        self.log_row = updated(unlogged, self._theirs, self.ours)
        width = len(book.feature_names)
        # For each feature: the rows that differ, those of them that are not the row before's, and the largest error.
        self.counts, self.not_late, self.largest = np.zeros((3, width))
        self._wrong = computed(self._compare, self.ours, self._theirs, size=chunk_rows(4 * width))

    def rows_that_differ(self, column: int) -> Array:
        byte, bit = column // 8, 1 << column % 8
        return computed(lambda rows, wrong: rows[wrong[:, byte] & bit > 0], self._theirs, self._wrong)

    def served(self, samples: StoredSamples, outputs: Array, server: Server, columns: list[int]) -> Array:
        """With the log's values of these features. Only the samples whose window then differs are run again."""
        if not columns:
            return outputs
        chosen = np.isin(np.arange(len(self.counts)), columns)
        bits = np.packbits(chosen, bitorder="little")
        rows = computed(lambda theirs, wrong: theirs[(wrong & bits).any(1)], self._theirs, self._wrong)
        unchanged = Derived(lambda rows: np.zeros_like(rows, bool), Range(len(self._book)))
        before = cumulative(updated(unchanged, rows, Derived(lambda part: part >= 0, rows)), np.int64)
        reach = len(self._book) if server.remembers else samples.window
        in_window = Derived(lambda end: before[end + 1] > before[(end + 1 - reach).clip(0)], samples.rows)
        touched = computed(np.compress, in_window, Range(len(samples)))
        if not len(touched):
            return outputs

        def as_logged(features: Floats, log_row: Rows) -> Floats:
            known = log_row != UNMATCHED
            values, own = self._log.features[log_row[known]], features[known]
            features = features.copy()
            features[known] = np.where(self._tolerance.exceeded(values, own) & chosen, values, own)
            return features

        market = self._book.with_features(Derived(as_logged, self._book.features, self.log_row))
        return updated(
            outputs, touched, server.outputs(replace(samples, market=market, rows=taken(samples.rows, touched)))
        )

    def _compare(self, ours: Rows, theirs: Rows) -> NDArray[np.uint8]:
        """Adds to the totals, and gives a bit for each value that differs."""
        logged, book = self._log.features[ours], self._book.features[theirs]
        wrong = self._tolerance.exceeded(logged, book)
        some = wrong.any(1)
        self.counts += wrong.sum(0)
        previous = self._book.features[theirs[some] - 1]
        self.not_late += (self._tolerance.exceeded(logged[some], previous) & wrong[some]).sum(0)
        np.maximum(self.largest, abs(logged - book).max(0, initial=0), out=self.largest)
        return np.packbits(wrong, 1, bitorder="little")


def _changed(rules: Rules, samples: StoredSamples, outputs: Array, others: Array) -> int:
    """How many decisions differ. A rule with a memory keeps it across the rows that the program skipped."""
    decider = Decider(samples.market, samples.rows, rules, taken(samples.market.segment, samples.rows))
    first, second = (decider.positions(Derived(np.nan_to_num, own)) for own in (outputs, others))
    return int(total(Derived(rules.decision.differ, first, second)))


def _add_unmatched(report: DriftReport, log: StoredMarket, book: StoredMarket, found: Array) -> None:
    """A log may run on beyond the book. Within the book's time, a row that is not in it was made from other data."""
    report.counts = report.counts | {f"log: {kind}": count for kind, count in log.counts.items()}
    unmatched = computed(lambda times, theirs: times[theirs == UNMATCHED], log.times, found)
    if len(unmatched):
        report.counts["log: rows that are not in the book"] = len(unmatched)
    first, last = extent(book.times)
    within = computed(lambda times: times[(times >= first) & (times <= last)], unmatched)
    if len(within) > MOST_UNMATCHED * len(log):
        report.alerts.append(
            f"live log: {len(within):,} of its {len(log):,} rows, from {time_text(extent(within)[0])}, have no "
            "row of the book at their time and could not be checked"
        )


def _add_outputs(
    report: DriftReport, live: LiveReport, samples: StoredSamples, logged: Array, outputs: Array, rules: Rules
) -> None:
    """`outputs` are the release's for the features that the program used, so that a wrong feature is blamed once."""
    if logged.shape != outputs.shape:
        given, wanted = logged.shape[1], outputs.shape[1]
        raise BadInput(f"{live.source}: --outputs names {given} columns, and the release has {wanted} outputs")
    empty = computed(lambda part: np.isnan(part).all(1), logged)
    if not (known := len(empty) - total(empty)):
        raise BadInput(f"{live.source}: the columns that --outputs names are empty on every row that has a window")
    logged = computed(lambda none, part, own: np.where(none[:, None], own, part), empty, logged, outputs)
    errors = Derived(lambda part, own: np.nan_to_num(abs(part - own), nan=np.inf), logged, outputs)
    allowed = RECORDED_TOLERANCE * thinned(outputs, SPREAD_ROWS).std(0)
    off = computed(
        lambda rows, error, own: rows[(error > allowed + 1e-4 * abs(own)).any(1)], samples.rows, errors, outputs
    )
    if len(off) > MOST_OUTPUTS_OFF * known:
        most = max(float(np.nan_to_num(errors[chunk].max())) for chunk in chunks(len(errors)))
        live.outputs = _difference("outputs", samples.market, off, most, _changed(rules, samples, logged, outputs))
        advice = "Check that the program serves this release, and that --outputs has the model's order"
        report.alerts.append(f"live {live.outputs}. {advice}")


def _difference(name: str, market: StoredMarket, rows: Array, largest: float, changed: int | None) -> Difference:
    first, last = market.time_range(rows)
    codes = np.unique(computed(np.unique, taken(market.symbol, rows))[:])
    return Difference(
        name=name,
        rows=len(rows),
        time_range=(time_text(first), time_text(last)),
        symbols=[market.symbols[code] for code in codes] if len(market.symbols) > 1 else [],
        largest=largest,
        decisions_changed=changed,
    )
