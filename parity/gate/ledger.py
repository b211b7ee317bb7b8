"""The record, across runs, of every candidate tried and every look at the gate's rows."""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.results import Judgement
from sparsegate.parity.records import TimeRange, Trial

FORMAT = b"sparsegate ledger, version "
HEADER = FORMAT + b"1\n"
DIGEST_LENGTH = 16


class Look(BaseModel):
    onnx_sha256: str
    time_range: TimeRange


class Entry(BaseModel):
    at: datetime
    look: Look | None = None
    trial: Trial | None = None


class Ledger:
    """A text file that only grows. Each line starts with a digest of itself and the line before."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def add_trial(self, onnx_sha256: str, recipe: str, time_range: TimeRange, judgement: Judgement) -> None:
        """Trying the same file on the same rows again adds nothing."""
        sharpe, seconds, pnl = None, 1.0, []
        if details := judgement.details:
            sharpe, seconds = details.candidate.sharpe, details.deflation.bar_seconds
            pnl = [float(f"{value:.4g}") for value in np.diff(details.series.net, prepend=0)]
        status, agreement = judgement.status, judgement.agreement
        trial = Trial(onnx_sha256, recipe, time_range, status, agreement, sharpe, seconds, tuple(pnl))
        with self._lock():
            if all(known.onnx_sha256 != onnx_sha256 for known in self.trials(time_range)):
                self._append(Entry(at=datetime.now(UTC), trial=trial))

    def trials(self, time_range: TimeRange, before: Look | None = None) -> list[Trial]:
        """The distinct files tried on rows that overlap `time_range`, oldest first.

        With `before`, only those entered before that look, so that repeating it deflates the Sharpe ratio as it did.
        """
        first: dict[str, Trial] = {}
        for entry in self._read()[1]:
            if before and entry.look == before:
                break
            if entry.trial and _overlap(entry.trial.time_range, time_range):
                first.setdefault(entry.trial.onnx_sha256, entry.trial)
        return list(first.values())

    def look(self, onnx_sha256: str, time_range: TimeRange) -> int:
        """Record that this file is about to meet these rows, and return its place among the files that have.

        Later entries never change a place, so a file that is gated again meets the bounds that it met before.
        """
        look = Look(onnx_sha256=onnx_sha256, time_range=time_range)
        with self._lock():
            if all(entry.look != look for entry in self._read()[1]):
                self._append(Entry(at=datetime.now(UTC), look=look))
            return self.gated(time_range).index(onnx_sha256) + 1

    def gated(self, time_range: TimeRange) -> list[str]:
        """The hashes of the distinct files gated on rows that overlap `time_range`, oldest first."""
        looks = [entry.look for entry in self._read()[1] if entry.look]
        return list(dict.fromkeys(look.onnx_sha256 for look in looks if _overlap(look.time_range, time_range)))

    def _lock(self) -> FileLock:
        if not os.access(self.path.parent, os.W_OK):
            raise BadInput(f"{self.path}: every look at the gate's rows is recorded here. Make its folder writable")
        return FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def _read(self) -> tuple[list[bytes], list[Entry]]:
        if not self.path.exists():
            return [HEADER], []
        # Version control may have changed the line endings.
        lines = self.path.read_bytes().replace(b"\r\n", b"\n").splitlines(keepends=True) or [b""]
        if lines[0] != HEADER:
            if lines[0].startswith(FORMAT) and lines[0].endswith(b"\n"):
                raise BadInput(f"{self.path} is of a newer format than this sparsegate reads. Upgrade sparsegate")
            raise self._damaged(1)
        entries = []
        for index, line in enumerate(lines[1:]):
            body = line[DIGEST_LENGTH + 1 : -1]
            if line != _line(lines[index], body):
                raise self._damaged(index + 2)
            try:
                entries.append(Entry.model_validate_json(body))
            except ValidationError as error:
                raise self._damaged(index + 2) from error
        return lines, entries

    def _append(self, entry: Entry) -> None:
        # The file is replaced whole, so a kill or a full disk cannot tear it, and a torn line always means damage.
        lines = self._read()[0]
        lines.append(_line(lines[-1], entry.model_dump_json(exclude_none=True).encode()))
        draft = self.path.with_name(f".{self.path.name}.new")
        with draft.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def _damaged(self, line: int) -> BadInput:
        return BadInput(
            f"{self.path}, line {line}: the ledger is damaged or was edited, so the gate cannot tell how often its "
            "rows were used. Restore it from version control or a backup. Start a new one only with new data"
        )


def _line(previous: bytes, body: bytes) -> bytes:
    return hashlib.sha256(previous + body).hexdigest()[:DIGEST_LENGTH].encode() + b" " + body + b"\n"


def _overlap(first: TimeRange, second: TimeRange) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]
