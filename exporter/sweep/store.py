"""Finished work on disk, under a key made of everything that decided it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from sparsegate.exporter.pipeline.cache import digest

VERSION = 1  # part of every key, so another version's files are never read

Shared = TypeVar("Shared", contravariant=True)


@dataclass(frozen=True)
class Outcome:
    record: str  # JSON
    model: bytes = b""  # an ONNX file, where the trial makes one


class Trial(Protocol[Shared]):
    """A frozen dataclass. Its `repr` and the store's fingerprint of the shared inputs together decide its outcome."""

    def run(self, shared: Shared, /) -> Outcome: ...


class _Entry(BaseModel):
    name: str  # for whoever looks through the folder
    record: str
    seal: str  # covers the record and the model, so that a torn or edited file counts as missing


@dataclass(frozen=True)
class Store:
    folder: Path
    inputs: str  # a fingerprint of what all its entries depend on

    def get(self, name: str) -> Outcome | None:
        model = self.model_path(name)
        try:
            entry = _Entry.model_validate_json(model.with_suffix(".json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        outcome = Outcome(entry.record, model.read_bytes() if model.exists() else b"")
        return outcome if entry.seal == self._seal(name, outcome) else None

    def put(self, name: str, outcome: Outcome) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        model = self.model_path(name)
        if outcome.model:
            model.write_bytes(outcome.model)
        entry = _Entry(name=name, record=outcome.record, seal=self._seal(name, outcome))
        model.with_suffix(".json").write_text(entry.model_dump_json(), encoding="utf-8")

    def model_path(self, name: str) -> Path:
        return self.folder / f"{self._seal(name, Outcome(''))}.onnx"

    def _seal(self, name: str, outcome: Outcome) -> str:
        return digest(str(VERSION), self.inputs, name, outcome.record, outcome.model)
