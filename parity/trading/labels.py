"""What really happened at each row, for accuracy and F1: `[labels]` in the config."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from sparsegate.parity.data.market import Rows, StoredMarket
from sparsegate.parity.errors import BadInput
from sparsegate.parity.section import Section

Labels = NDArray[np.float64]  # NaN where unknown


class LabelSettings(Section):
    threshold: float | None = Field(default=None, ge=0)
    threshold_bps: float | None = Field(default=None, ge=0)
    horizon: int | None = Field(default=None, ge=1)
    classes: tuple[float, ...] | None = None  # the label column's value for each output class

    @property
    def from_prices(self) -> bool:
        return self.threshold is not None or self.threshold_bps is not None

    @model_validator(mode="after")
    def _one_definition(self) -> Self:
        if [self.threshold, self.threshold_bps, self.classes].count(None) < 2:
            raise ValueError("set only one of threshold, threshold_bps and classes")
        if self.horizon is not None and not self.from_prices:
            raise ValueError("horizon needs threshold or threshold_bps")
        if self.classes is not None and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes names a value twice")
        return self


def directions(market: StoredMarket, rows: Rows, settings: LabelSettings, horizon: int) -> Labels:
    """-1, 0 or 1 as the mid falls, stays within the threshold or rises. Unknown where a gap comes first."""
    later = np.minimum(rows + horizon, len(market) - 1)
    now, then = ((market.bid[at] + market.ask[at]) / 2 for at in (rows, later))
    # A move of exactly one threshold is flat, whichever way its prices were rounded to binary.
    band = (settings.threshold or 0) + abs(now) * ((settings.threshold_bps or 0) / 1e4 + 1e-12)
    unbroken = (market.segment[later] == market.segment[rows]) & (later == rows + horizon)
    return np.where(unbroken, np.sign(then - now) * (abs(then - now) > band), np.nan)


def describe_directions(settings: LabelSettings, horizon: int) -> str:
    band = f"{settings.threshold:g}" if settings.threshold is not None else f"{settings.threshold_bps:g} bp"
    return f"down, flat or up, as the mid moves by more than {band} in {horizon} rows"


def class_indices(labels: Labels, values: tuple[float, ...]) -> Labels:
    """Each label's place among `values`: unknown unless it is there exactly once."""
    indices = np.full(len(labels), np.nan)
    for index, value in enumerate(values):
        if values.count(value) == 1:
            indices[labels == value] = index
    return indices


def column_classes(labels: Labels, source: str, settings: LabelSettings, classes: int) -> Labels:
    values = settings.classes or tuple(range(classes))
    if len(values) != classes:
        raise BadInput(f"[labels] classes has {len(values)} entries, and the model has {classes} classes")
    indices = class_indices(labels, values)
    strange = labels[np.isnan(indices) & ~np.isnan(labels)]
    if len(strange):
        raise BadInput(
            f"{source}: the label column holds {strange[0]:g}, which is none of {list(values)}. "
            "Set [labels] classes to the label of each output class, in the model's order"
        )
    return indices
