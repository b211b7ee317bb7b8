"""Cut the tensors that `[model.inputs]` names from the one float32 sample that an engine takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod

import torch
from torch import Tensor

from sparsegate.exporter.models.settings import POSITION, InputSettings, ModelSettings
from sparsegate.parity.data.columns import folded, listed
from sparsegate.parity.errors import BadInput


@dataclass(frozen=True)
class Input:
    name: str
    columns: tuple[int, ...]  # places in a row
    rows: int  # the newest of the window
    features_first: bool
    shape: tuple[int, ...]
    integer: bool

    def of(self, samples: Tensor) -> Tensor:
        """From (batch, features) or (batch, window, features). It is a copy, which forward may write to."""
        values, first = samples[:, -self.rows :] if samples.dim() == 3 else samples, self.columns[0]
        adjacent = self.columns == tuple(range(first, first + len(self.columns)))
        values = values[..., slice(first, first + len(self.columns)) if adjacent else list(self.columns)]
        values = values.mT if self.features_first and self.rows > 1 else values
        values = values.reshape(-1, *self.shape).clone(memory_format=torch.contiguous_format)
        return values.long() if self.integer else values


def inputs_of(settings: ModelSettings, features: Sequence[str], window: int) -> tuple[Input, ...]:
    """The previous position follows the `features` of a row."""
    return tuple(_input(name, own, features, window) for name, own in settings.inputs.items())


def _input(name: str, own: InputSettings, features: Sequence[str], window: int) -> Input:
    key, rows, names = f"[model] inputs.{name}", own.window or window, [*map(folded, features), POSITION]
    columns: list[int] = []
    for entry in map(folded, own.entries):
        found = [names.index(entry)] if entry in names else _matching(names[:-1], entry)
        if not found:
            raise BadInput(f"{key}: '{entry}' is not among the features that [data] gives: {listed(features)}")
        if len({names[place] for place in found}) < len(found):
            raise BadInput(f"{key}: '{entry}' matches a feature twice. List each one once, in [data] features")
        columns += found
    if rows > window:
        raise BadInput(f"{key} takes {rows} rows, and [data] window is {window}")
    bare = isinstance(own.columns, str) and folded(own.columns) in names
    axes = (*[rows] * (rows > 1), *[len(columns)] * (not bare))
    shape = own.shape if own.shape is not None else axes[::-1] if own.features_first else axes
    if prod(shape) != prod(axes):
        raise BadInput(f"{key}: shape = {list(shape)} does not hold {rows} rows of {len(columns)} columns")
    if rows > 1 and len(columns) > 1 and len(long := [size for size in shape if size > 1]) > 1:
        first = len(columns) if own.features_first else rows
        if long[0] != first and long[-1] == first:
            raise BadInput(f"{key}: shape = {list(shape)} has time on the other side. Change features_first")
    return Input(name, tuple(columns), rows, own.features_first, shape, own.integer)


def _matching(names: list[str], pattern: str) -> list[int]:
    """Brackets stand for themselves where they match nothing as a pattern, as in `asks[*].price`."""
    readings = pattern, pattern.replace("[", "[[]")
    found = ([place for place, name in enumerate(names) if fnmatchcase(name, reading)] for reading in readings)
    return next(filter(None, found), [])
