"""An ONNX file on its way to the gate, with any fast tier in front of it, and the record of how it was made."""

import hashlib
import json
import shutil
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import onnx
from pydantic import BaseModel

from sparsegate.engines.errors import Refused
from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import FAST_MODEL, MODEL, VERDICT, WEIGHTS, sha256
from sparsegate.engines.signature import signature
from sparsegate.engines.tiers import FAST, NearTies, ProvenRange, Tier
from sparsegate.exporter.compress import recipe as recipes
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.result import Finding
from sparsegate.exporter.job import Job
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.errors import BadInput
from sparsegate.parity.records import STORED, CandidateRecord, LayerRecord, TimeRange, TrainingRecord
from sparsegate.parity.verdict import Verdict

RECORD, RESERVE = "metadata.json", "reserve"
UNCOMPRESSED = "none"  # the recipe of the dense model itself
MORE_INT8, FEWER_INT8 = 16.0, 0.25  # values of `Variant.tolerance`
# Kept inside the ONNX file, so that they hold when it is gated apart from its release.
ROWS_KEY, FEATURES_KEY = "sparsegate.made_from", "sparsegate.features"


@dataclass(frozen=True)
class Variant:
    """A recipe, with the settings that `auto` varies."""

    recipe: Recipe | None = None  # None is the dense model
    recovery: float = 1.0  # the share of the budget for recovery that is spent
    tolerance: float = 1.0  # a multiple of `int8_tolerance`
    fast: float = 0.0  # the share of the units that its fast tier lacks, or 0 for none

    @classmethod
    def parse(cls, text: str) -> Self:
        recipe, fast = recipes.parse_with_fast_tier(text)
        return cls(recipe, fast=fast)

    @property
    def prunes(self) -> bool:
        return self.recipe is not None and self.recipe.prunes


@dataclass(frozen=True)
class FastLimits:
    """Where a fast tier answers."""

    proven_range: ProvenRange
    near_ties: NearTies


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
    fast: FastLimits | None = None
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
    reserve: Self | None = None  # a slower and surer one, for `auto` to gate if this one is refused

    @cached_property
    def sha256(self) -> str:
        """What the ledger knows it by. Another fast tier, or other limits for one, make another candidate."""
        if not self.metadata.fast:
            return sha256(self.model)
        parts = sha256(self.model), sha256(self.model.with_name(FAST_MODEL)), asdict(self.metadata.fast)
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @property
    def fast_tier(self) -> Tier | None:
        if not (limits := self.metadata.fast):
            return None
        return Tier(FAST, self.model.with_name(FAST_MODEL), limits.proven_range, limits.near_ties)

    def without_fast_tier(self) -> Self:
        metadata = self.metadata
        recipe, variant = metadata.recipe.partition(recipes.FAST)[0], metadata.variant
        alone = {"recipe": recipe, "variant": variant and replace(variant, fast=0.0), "fast": None}
        return replace(self, metadata=metadata.model_copy(update=alone))

    def copy_to(self, folder: Path) -> Self:
        """Its models and its weights, without its record."""
        for name in (MODEL, WEIGHTS, *[FAST_MODEL] * bool(self.metadata.fast)):
            shutil.copyfile(self.model.with_name(name), folder / name)
        return replace(self, model=folder / MODEL)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        reserve = cls.in_folder(folder / RESERVE) if (folder / RESERVE).exists() else None
        return cls(folder / MODEL, Metadata.read(folder), reserve)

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
        named = None if manifest.recipe == UNCOMPRESSED else manifest.recipe  # format 1 records no other setting
        history["variant"] = manifest.variant or (named and Variant.parse(named))
        first = manifest.tiers[0]
        fast = first.proven_range and first.near_ties and FastLimits(first.proven_range, first.near_ties)
        metadata = Metadata(recipe=manifest.recipe, notes=notes, time_ranges=made_from, fast=fast, **history)
        return cls(release.model, metadata)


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
