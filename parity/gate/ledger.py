"""The record, across runs, of every candidate tried and every look at the gate's rows."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from sparsegate.parity.data.arrays import count_until
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.gate.ledger_file import LedgerFile
from sparsegate.parity.gate.results import Judgement
from sparsegate.parity.records import EarlierLook, Status, TimeRange, Trial

RECORDED_MIDS = 8
SAME_PRICE = 1e-3  # relative: another feed of one instrument is this close, and another instrument is not


class Look(BaseModel, frozen=True):
    onnx_sha256: str
    time_range: TimeRange
    rule_sha256: str | None = None  # version 1 recorded neither
    rows_sha256: str | None = None

    def difference(self, other: "Look") -> str:
        if self.onnx_sha256 != other.onnx_sha256:
            return "another file"
        same_rows = self.time_range == other.time_range and self.rows_sha256 in (None, other.rows_sha256)
        return "another rule" if same_rows else "other rows"


class Subject(BaseModel):
    """The dense model and the instruments that an entry is about."""

    model_sha256: str
    symbols: tuple[str, ...]
    mids: tuple[tuple[int, float], ...] = ()  # a few, with their times: they tell books with no symbol apart


class Entry(BaseModel):
    at: datetime
    subject: Subject | None = None  # without one, as in version 1, it counts for every model and symbol
    look: Look | None = None
    status: Status | None = None  # of that look, in a second entry
    trial: Trial | None = None


@dataclass(frozen=True)
class Place:
    number: int  # among the looks that count against one another
    total: int  # how many those are by now
    earlier: list[EarlierLook]
    trials: list[Trial]  # all that were entered before, so that a repeated look deflates the Sharpe ratio as it did


class Ledger:
    """One dense model's view of the ledger, on one market. With neither, every entry counts."""

    def __init__(self, path: Path, model_sha256: str = "", market: StoredMarket | None = None) -> None:
        self._file, self._model, self._market = LedgerFile(path), model_sha256, market
        self.path = self._file.path

    def add_trial(self, onnx_sha256: str, recipe: str, time_range: TimeRange, judgement: Judgement) -> None:
        """Trying the same file on the same rows again adds nothing."""
        sharpe, seconds, pnl = None, 1.0, []
        if details := judgement.details:
            sharpe, seconds = details.candidate.sharpe, details.deflation.bar_seconds
            pnl = [float(f"{value:.4g}") for value in np.diff(details.series.net, prepend=0)]
        status, agreement = judgement.status, judgement.agreement
        trial = Trial(onnx_sha256, recipe, time_range, status, agreement, sharpe, seconds, tuple(pnl))
        with self._file.lock():
            if all(known.onnx_sha256 != onnx_sha256 for known in self.trials(time_range)):
                self._append(trial=trial)

    def trials(self, time_range: TimeRange) -> list[Trial]:
        """The distinct files, of any model, tried on rows that overlap `time_range`, oldest first."""
        return _trials(self._entries(), time_range)

    def look(self, look: Look, held_out: TimeRange | None = None) -> Place:
        """Record that a file is about to meet some rows. Its trials are those on rows that overlap `held_out`.

        Later entries never change a place, so a look that is repeated meets the bounds that it met before.
        """
        with self._file.lock():
            if all(entry.look != look for entry in self._own(self._entries())):
                self._append(look=look)
            entries = self._entries()
        looks = _distinct_looks(self._own(entries))
        before = entries[: entries.index(looks[look][0])]
        earlier = [
            EarlierLook(
                f"{first.at:%Y-%m-%dT%H:%M:%SZ}", other.onnx_sha256, other.time_range, status, other.difference(look)
            )
            for other, (first, status) in _distinct_looks(self._own(before)).items()
            if _counts(other, status, look)
        ]
        total = sum(other == look or _counts(other, status, look) for other, (_, status) in looks.items())
        number = len(earlier) + 1
        return Place(number, max(total, number), earlier, _trials(before, held_out or look.time_range))

    def conclude(self, look: Look, status: Status) -> None:
        """Record a look's verdict, unless it is the one that stands."""
        with self._file.lock():
            if _distinct_looks(self._own(self._entries()))[look][1] != status:
                self._append(look=look, status=status)

    def _entries(self) -> list[Entry]:
        """Those about this market's instruments."""
        entries = []
        for line, body in enumerate(self._file.read(), 2):
            try:
                entries.append(Entry.model_validate_json(body))
            except ValidationError as error:
                raise self._file.damaged(line) from error
        market = self._market
        return [entry for entry in entries if not (entry.subject and market) or _shares(entry.subject, market)]

    def _own(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if not entry.subject or entry.subject.model_sha256 == self._model]

    def _append(self, **fields: Any) -> None:
        entry = Entry(at=datetime.now(UTC), subject=self._market and _subject(self._model, self._market), **fields)
        self._file.append(entry.model_dump_json(exclude_none=True).encode())


def _counts(other: Look, status: Status | None, look: Look) -> bool:
    """A file that passed may be watched on each new day. One that did not is being given another chance."""
    return _overlap(other.time_range, look.time_range) or (other.onnx_sha256 == look.onnx_sha256 and status != "pass")


def _distinct_looks(entries: list[Entry]) -> dict[Look, tuple[Entry, Status | None]]:
    """Each look's first entry and latest verdict, oldest first."""
    looks: dict[Look, tuple[Entry, Status | None]] = {}
    for entry in entries:
        if look := entry.look:
            # The first look that repeats one of version 1 takes its place.
            unnamed = Look(onnx_sha256=look.onnx_sha256, time_range=look.time_range)
            first, status = looks.get(look) or looks.pop(unnamed, (entry, None))
            looks[look] = first, entry.status or status
        elif (trial := entry.trial) and not entry.subject:  # version 1 kept a look's verdict in its trial
            gated = Look(onnx_sha256=trial.onnx_sha256, time_range=trial.time_range)
            if gated in looks:
                looks[gated] = looks[gated][0], trial.status
    order = {id(entry): index for index, entry in enumerate(entries)}
    return dict(sorted(looks.items(), key=lambda item: order[id(item[1][0])]))


def _trials(entries: list[Entry], time_range: TimeRange) -> list[Trial]:
    first: dict[str, Trial] = {}
    for entry in entries:
        if entry.trial and _overlap(entry.trial.time_range, time_range):
            first.setdefault(entry.trial.onnx_sha256, entry.trial)
    return list(first.values())


def _subject(model_sha256: str, market: StoredMarket) -> Subject:
    rows = np.linspace(0, len(market) - 1, RECORDED_MIDS * (len(market.symbols) == 1)).astype(np.int64)
    mids = zip(market.times[rows].tolist(), _mids(market, market.times[rows]).tolist(), strict=True)
    return Subject(model_sha256=model_sha256, symbols=market.symbols, mids=tuple(mids))


def _shares(subject: Subject, market: StoredMarket) -> bool:
    """Whether the two may have an instrument in common."""
    if all(subject.symbols) and all(market.symbols):
        return not {name.upper() for name in subject.symbols}.isdisjoint(name.upper() for name in market.symbols)
    both = [(time, mid) for time, mid in subject.mids if market.times[0] <= time <= market.times[-1]]
    if not both or len(market.symbols) > 1:
        return True
    times, mids = zip(*both, strict=True)
    return bool(np.isclose(_mids(market, np.array(times)), mids, rtol=SAME_PRICE).mean() >= 0.5)


def _mids(market: StoredMarket, times: Any) -> Any:
    rows = np.array([count_until(market.times, time) - 1 for time in times], np.int64)
    return (market.bid[rows] + market.ask[rows]) / 2


def _overlap(first: TimeRange, second: TimeRange) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]
