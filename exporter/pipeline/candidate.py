"""One ONNX file on its way to the gate, and the record of how it was made."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import onnx
from pydantic import BaseModel

from sparsegate.engines.errors import Refused
from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import MODEL, VERDICT, sha256
from sparsegate.engines.signature import signature
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.result import Finding
from sparsegate.exporter.job import Job
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.errors import BadInput
from sparsegate.parity.records import STORED, CandidateRecord, LayerRecord, TimeRange, TrainingRecord
from sparsegate.parity.verdict import Verdict

RECORD = "metadata.json"
UNCOMPRESSED = "none"  # the recipe of the dense model itself
# Kept inside the ONNX file, so that they hold when it is gated apart from its release.
ROWS_KEY, FEATURES_KEY = "sparsegate.made_from", "sparsegate.features"


@dataclass(frozen=True)
class Variant:
    """A recipe, with the settings that `auto` varies."""

    recipe: Recipe | None = None  # None is the dense model
    recovery: float = 1.0  # the share of the budget for recovery that is spent
    tolerance: float = 1.0  # a multiple of `int8_tolerance`

    @property
    def prunes(self) -> bool:
        return self.recipe is not None and self.recipe.prunes


class Metadata(BaseModel):
    model_config = STORED

    recipe: str
    variant: Variant | None = None  # where this sparsegate made it
    device: str = ""  # of the host that compressed it, which sets the budget for recovery
    layers: list[LayerRecord] = []
    training: list[TrainingRecord] = []
    candidates: list[CandidateRecord] = []
    notes: list[str] = []
    time_ranges: dict[str, tuple[str, str]] = {}  # of the rows that made it, where they are not the job's own
    # What the next stage of compression needs in order to go on.
    recovers: bool = False
    findings: dict[str, list[Finding]] = {}

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / RECORD).read_bytes())


@dataclass(frozen=True)
class Candidate:
    model: Path
    metadata: Metadata

    @cached_property
    def sha256(self) -> str:
        return sha256(self.model)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        return cls(folder / MODEL, Metadata.read(folder))

    @classmethod
    def of_release(cls, release: Release, job: Job) -> Self:
        verdict, manifest = Verdict.read(release.folder / VERDICT), release.manifest
        if (manifest.options.window, manifest.options.features_first) != (
            job.options.window,
            job.options.features_first,
        ):
            raise BadInput(f"{release.folder} was built for another [data] window or layout than the config gives")
        same = manifest.checkpoint_sha256 == job.checkpoint_sha256
        notes = [] if same else [f"The model was compressed from another file than {job.name}."]
        made_from = {part: times for part, times in manifest.time_ranges.items() if part != "gate"}
        history = verdict.model_dump(include={"layers", "training", "candidates"})
        return cls(release.model, Metadata(recipe=manifest.recipe, notes=notes, time_ranges=made_from, **history))


def stamp(model: Path, made_from: TimeRange, features: tuple[str, ...]) -> None:
    loaded = onnx.load(model)
    for key, value in ((ROWS_KEY, made_from), (FEATURES_KEY, features)):
        loaded.metadata_props.add(key=key, value=json.dumps(value))
    onnx.save(loaded, model)


def check_fits(model: Path, job: Job) -> TimeRange | None:
    """Refuse a file that takes other features. Returns the times of the rows that made it, if it records them."""
    shape, _ = signature(model)
    if shape != job.input_shape:
        raise BadInput(f"{model} takes {list(shape)}, but [model] input_shape is {list(job.input_shape)}")
    stamps = {entry.key: entry.value for entry in onnx.load(model, load_external_data=False).metadata_props}
    if not {ROWS_KEY, FEATURES_KEY} <= stamps.keys():
        return None
    for place, (made, given) in enumerate(
        zip(json.loads(stamps[FEATURES_KEY]), job.market.feature_names, strict=False)
    ):
        if made != given:
            raise BadInput(f"{model} takes '{made}' as feature {place + 1}, but {job.market.source} gives '{given}'")
    first, last = json.loads(stamps[ROWS_KEY])
    return first, last


def check_unseen(model: Path, made_from: TimeRange, judged: TimeRange) -> None:
    (first, last), (start, end) = made_from, judged
    if first <= end and start <= last:
        raise Refused(
            f"{model} was made from the rows of {time_text(first)} to {time_text(last)}, and the rows to judge it on "
            f"run from {time_text(start)} to {time_text(end)}. Gate it on later data."
        )
