"""Read features that come with names. Each library's table is known by its attributes, so none is imported."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.errors import BadFeatures

MOST_LISTED = 5


def by_name(values: Any, names: Sequence[str]) -> NDArray[np.float32] | None:
    """The features `names` along the last axis, or None where `values` has no names. Other columns are ignored.

    `values` is a table, a record, or a list of either.
    """
    labels = _labels(values)
    if labels is None:
        return _each_by_name(values, names) if isinstance(values, list | tuple) else None
    if not names:
        raise BadFeatures("this engine does not know its features' names: pass an array, in the model's order")
    counts = Counter(labels)
    if missing := [name for name in names if not counts[name]]:
        raise BadFeatures(
            f"features are read by name, and these are missing: {_listed(missing)}. "
            "Name them as engine.feature_names does, or pass an array in that order"
        )
    if repeated := [name for name in names if counts[name] > 1]:
        raise BadFeatures(f"features are read by name, and these occur more than once: {_listed(repeated)}")
    if labels == list(names) and hasattr(values, "to_numpy"):  # one step, where each column would cost microseconds
        return as_floats(values.to_numpy())
    record = dict(zip(labels, values, strict=True)) if isinstance(values, tuple) else values
    columns = [as_floats(record[name]) for name in names]
    if len({column.shape for column in columns}) > 1:
        raise BadFeatures("the features' columns differ in length")
    return np.stack(columns, -1)


def as_floats(values: Any) -> NDArray[np.float32]:
    try:
        return np.asarray(values, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise BadFeatures(f"the features are not an array of numbers: {error}") from error


def _each_by_name(items: Sequence[Any], names: Sequence[str]) -> NDArray[np.float32] | None:
    if not items or np.isscalar(items[0]):
        return None
    read = [by_name(item, names) for item in items]
    if all(rows is None for rows in read):
        return None
    if any(rows is None for rows in read):
        raise BadFeatures("some of the rows have names for their features, and some have none")
    return as_floats(read)


def _labels(values: Any) -> list[Any] | None:
    if isinstance(values, np.ndarray | np.void):
        labels = values.dtype.names
    elif hasattr(type(values), "keys"):  # a pandas DataFrame or Series, or a dict
        labels = values.keys()
    else:  # a named tuple, a pyarrow table, or a polars table
        found = next((name for name in ("_fields", "column_names", "columns") if hasattr(values, name)), None)
        labels = found and getattr(values, found)
    return None if labels is None else list(labels)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(map(repr, names[:MOST_LISTED])) + f" and {more} more" * (more > 0)
