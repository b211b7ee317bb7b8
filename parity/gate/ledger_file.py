"""The ledger's text file. It only grows, and each line starts with a digest of itself and the line before."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from sparsegate.parity.errors import BadInput

FORMAT = b"sparsegate ledger, version "
# A ledger keeps the first line that it began with, since the whole chain hangs on it. Version 2 only adds fields.
HEADERS = FORMAT + b"1\n", FORMAT + b"2\n"
DIGEST_LENGTH = 16


class LedgerFile:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def lock(self) -> FileLock:
        if not os.access(self.path.parent, os.W_OK):
            raise BadInput(f"{self.path}: every look at the gate's rows is recorded here. Make its folder writable")
        return FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def read(self) -> list[bytes]:
        return [_body(line) for line in self._lines()[1:]]

    def append(self, body: bytes) -> None:
        # The file is replaced whole, so a kill or a full disk cannot tear it, and a torn line always means damage.
        lines = self._lines()
        draft = self.path.with_name(f".{self.path.name}.new")
        with draft.open("wb") as file:
            file.writelines([*lines, _line(lines[-1], body)])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def damaged(self, line: int) -> BadInput:
        return BadInput(
            f"{self.path}, line {line}: the ledger is damaged or was edited, so the gate cannot tell how often its "
            "rows were used. Restore it from version control or a backup. Start a new one only with new data"
        )

    def _lines(self) -> Sequence[bytes]:
        if not self.path.exists():
            return HEADERS[-1:]
        # Version control may have changed the line endings.
        lines = self.path.read_bytes().replace(b"\r\n", b"\n").splitlines(keepends=True) or [b""]
        if lines[0] not in HEADERS:
            if lines[0].startswith(FORMAT) and lines[0].endswith(b"\n"):
                raise BadInput(f"{self.path} is of a newer format than this sparsegate reads. Upgrade sparsegate")
            raise self.damaged(1)
        for index, line in enumerate(lines[1:]):
            if line != _line(lines[index], _body(line)):
                raise self.damaged(index + 2)
        return lines


def _body(line: bytes) -> bytes:
    return line[DIGEST_LENGTH + 1 : -1]


def _line(previous: bytes, body: bytes) -> bytes:
    return hashlib.sha256(previous + body).hexdigest()[:DIGEST_LENGTH].encode() + b" " + body + b"\n"
