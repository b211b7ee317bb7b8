"""The `[data]` section of the config."""

import re
from datetime import date, datetime, time
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sparsegate.parity.section import Section

LevelField = Literal["ask_price", "ask_size", "bid_price", "bid_size"]


class DataSettings(Section):
    path: str | None = None  # a file, a folder or a pattern, relative to the config
    simulated: bool = False

    # Columns. Those left out come from the vendor's layout, or from their usual names.
    time: str | list[str] | None = None  # one column, or a date and a time of day
    bid: str | None = None
    ask: str | None = None
    price: str | None = None  # in place of both, for bars
    symbol: str | None = None
    symbol_in_path: str | None = None  # a regular expression whose one group is the symbol
    label: str | None = None
    recorded: str | list[str] | None = None

    # The model's inputs.
    features: str | list[str] | None = None
    feature_order: Literal["file", "numeric", "alphabetical"] | None = None
    levels: int | None = Field(default=None, ge=1)
    level_order: list[LevelField] | None = None
    function: str | None = None
    window: int = Field(default=1, ge=1)
    layout: Literal["time_first", "features_first"] | None = None
    horizon: int = Field(default=1, ge=0)

    # Time.
    timezone: str | None = None
    trained_until: datetime | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    time_format: str | None = None
    day_first: bool | None = None
    gap_seconds: float = Field(default=600, gt=0)
    gap_spacings: float = Field(default=100, ge=0)

    # Text files.
    separator: str | None = Field(default=None, min_length=1, max_length=1)
    decimal: Literal[".", ","] | None = None
    header_line: int | None = Field(default=None, ge=1)
    encoding: str = "utf-8"

    memory_limit_gb: float = Field(default=8, gt=0)

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str | None) -> str | None:
        try:
            return name if name is None else ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"'{name}' is not a time zone. Use a name such as 'America/New_York' or 'UTC'") from None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"'{name}' is not an encoding. Use a name such as 'utf-16' or 'cp1252'") from None
        return name

    @field_validator("symbol_in_path")
    @classmethod
    def _one_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.compile(pattern).groups != 1:
                raise ValueError(f"'{pattern}' needs exactly one group in parentheses, as in '([A-Z]+)_2024'")
        except re.error as error:
            raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
        return pattern

    @field_validator("trained_until", mode="before")
    @classmethod
    def _whole_day(cls, given: Any) -> Any:
        """A bare date means the end of that day, so that none of its rows passes for unseen."""
        if isinstance(given, int | float):
            raise ValueError(f"{given} is a number. Write a date and time, such as 2024-01-31T21:00:00Z")
        if isinstance(given, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", given):
            given = date.fromisoformat(given)
        return datetime.combine(given, time.max) if type(given) is date else given

    @field_validator("trained_until")
    @classmethod
    def _in_zone(cls, moment: datetime | None, info: ValidationInfo) -> datetime | None:
        zone = info.data.get("timezone")
        return moment.replace(tzinfo=ZoneInfo(zone)) if moment and zone and moment.tzinfo is None else moment

    @model_validator(mode="after")
    def _one_kind_of_features(self) -> Self:
        if self.features and self.levels:
            raise ValueError("give `features` (columns) or `levels` (the raw book), not both")
        if not (self.features or self.levels or self.function):
            raise ValueError(
                "say what the model takes: `features` (a pattern or a list of columns), "
                "`levels` (the raw book) or `function` (your own function of the book)"
            )
        if self.levels and not (self.level_order or self.function):
            raise ValueError(
                "`levels` needs `level_order`, the order of the values within one level. "
                'DeepLOB takes ["ask_price", "ask_size", "bid_price", "bid_size"]'
            )
        if self.level_order and (self.features or len(set(self.level_order)) < len(self.level_order)):
            raise ValueError("`level_order` goes with `levels`, and names each value at most once")
        if self.price and (self.bid or self.ask):
            raise ValueError("give `bid` and `ask`, or one `price`, not both")
        if self.symbol and self.symbol_in_path:
            raise ValueError("give `symbol` (a column) or `symbol_in_path`, not both")
        return self
