"""The typed config, read from the TOML file beside a checkpoint."""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from sparsegate.engines.targets import backend
from sparsegate.exporter.compress.recipe import parse_with_fast_tier, with_fast_tier
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.marks import refuse_marks
from sparsegate.exporter.models.settings import POSITION, ModelSettings, features_of
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.errors import BadInput
from sparsegate.parity.rules import CostSettings, DecisionSettings, GateSettings, LabelSettings
from sparsegate.parity.section import Section

AUTO = "auto"
LARGEST_BATCH = 65_536
LARGEST_CONFIG = 10**7  # bytes


class OptimizeFor(Section):
    target: str | None = None  # None: this host's fastest
    batch: int = Field(1, ge=1, le=LARGEST_BATCH)
    latency: Literal["mean", "p50", "p99"] = "mean"

    @field_validator("target")
    @classmethod
    def _is_known(cls, target: str | None) -> str | None:
        if target is not None:
            backend(target)
        return target


class BuildSettings(Section):
    recipe: str = AUTO
    optimize_for: OptimizeFor = OptimizeFor()
    search_minutes: float = Field(10, gt=0)
    walk_forward: int = Field(0, ge=0, le=50)  # folds on which the compression is redone

    @field_validator("recipe")
    @classmethod
    def _parses(cls, recipe: str) -> str:
        if recipe == AUTO:
            return recipe
        main, fast = parse_with_fast_tier(recipe)
        return with_fast_tier(str(main), fast)


class Config(Section):
    model: ModelSettings
    data: DataSettings
    decision: DecisionSettings
    costs: CostSettings = CostSettings()
    labels: LabelSettings = LabelSettings()
    gate: GateSettings = GateSettings()
    compress: CompressSettings = CompressSettings()
    build: BuildSettings = BuildSettings()

    @model_validator(mode="before")
    @classmethod
    def _inputs_name_the_features(cls, given: Any) -> Any:
        with suppress(ValidationError, KeyError, TypeError, AttributeError):  # each section reports its own faults
            inputs, data = ModelSettings.model_validate(given["model"]).inputs, given["data"]
            if inputs and not any(data.get(key) for key in ("features", "levels", "function")):
                return given | {"data": data | {"features": features_of(inputs)}}
        return given

    @model_validator(mode="after")
    def _model_fits_the_rest(self) -> Self:
        model, rule = self.model, self.decision
        if model.inputs and self.data.layout:
            raise ValueError("[data] layout is for input_shape. With [model] inputs, each has its own features_first")
        if model.carries_state and self.data.window > 1:
            raise ValueError("with a state or a previous position, a model takes one row: set [data] window = 1")
        if model.takes_position and rule.positions is None and rule.entry is None:
            raise ValueError(f"{POSITION} is worked out inside the engine, so [decision] needs positions or entry")
        if model.carries_state and (self.compress.loss == "classic" or not self.compress.distill):
            raise ValueError("labels cannot teach a state: leave [compress] loss and distill at their defaults")
        if model.ensemble and self.compress.initial_weights:
            raise ValueError("[compress] initial_weights is one checkpoint, so it does not go with [model] ensemble")
        if model.average == "probabilities" and rule.outputs == "logits":
            raise ValueError('[model] average = "probabilities" gives probabilities: say so in [decision] outputs')
        return self

    @model_validator(mode="after")
    def _bars_pay_a_fee(self) -> Self:
        if self.data.price and not (self.costs.fee or self.costs.fee_bps):
            raise ValueError(
                "[data] price has no spread, so trades would be free. Set [costs] fee or fee_bps to half the usual "
                "spread plus your fees"
            )
        return self


def read_config(path: Path) -> Config:
    return parse_config(read_sections(path), str(path))


def read_sections(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise BadInput(f"{path}: there is no config. Write one with: sparsegate init CKPT DATA")
    if path.stat().st_size > LARGEST_CONFIG:
        raise BadInput(f"{path} is over the limit of {LARGEST_CONFIG:,} bytes for a config")
    try:
        sections = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not TOML in UTF-8: {error}") from error
    refuse_marks(sections, path)
    return sections


def parse_config(sections: dict[str, Any], source: str) -> Config:
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        raise BadInput("\n".join(f"{source}: {_describe(fault)}" for fault in error.errors())) from error


def _describe(fault: Any) -> str:
    section, *keys = [str(part) for part in fault["loc"]] or [""]
    place = f"[{section}] {'.'.join(keys)}".strip() if section else "the top level"
    if fault["type"] == "missing":
        return f"{place} is missing"
    if fault["type"] == "value_error":
        return f"{place}: {fault['ctx']['error']}"
    return f"{place}: {fault['msg']}, and is {fault['input']!r}"
