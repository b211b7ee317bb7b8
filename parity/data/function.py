"""Features from the user's own function of the book."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sparsegate.parity.data.arrays import Derived, Range, allocate, chunk_rows, computed, run_edges, taken
from sparsegate.parity.data.budget import Budget
from sparsegate.parity.data.columns import listed
from sparsegate.parity.data.look_ahead import cuts, deviations, differing
from sparsegate.parity.data.market import Floats, StoredMarket
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.errors import BadInput
from sparsegate.parity.user_code import describe_failure, load_callable

TESTED_SYMBOLS = 8  # for look-ahead; the function is not told the symbol, so more would show little


def with_function(market: StoredMarket, time_name: str, settings: DataSettings, root: Path) -> StoredMarket:
    """Call the function on each unbroken stretch, so that its lags span no gap and no two symbols.

    It is given the features that `market` has. The rows before its first finite one are left out.
    """
    function, edges = _Function(market, time_name, settings, root), run_edges(market.segment)
    first_kept, tested, features = edges[:-1].copy(), set[int](), None
    for number in np.argsort(-np.diff(edges), kind="stable"):  # the longest shows a fault best
        start, end = edges[number : number + 2].tolist()
        longest = features is None
        for at, values in function.over(start, end):
            finite, first = np.asarray(np.isfinite(values).all(axis=1)), 0
            if at == start:
                first = int(finite.argmax()) if finite.any() else len(finite)
                first_kept[number] += first
                if (symbol := int(market.symbol[start])) not in tested and len(tested) < TESTED_SYMBOLS:
                    function.refuse_look_ahead(start, values, first, thorough=not tested)
                    tested.add(symbol)
            if not finite[first:].all() or (first == len(finite) and longest):
                row = first + int(finite[first:].argmin()) if first < len(finite) else first - 1
                column = int(np.isfinite(values[row]).argmin())
                raise BadInput(
                    f"{market.source}: {function.spec} gives {values[row, column]} for feature "
                    f"'{function.names[column]}' at {function.time(at + row)}. Only its first rows, while its lags "
                    "fill, may be NaN"
                )
            features = allocate(len(market), np.float32, values.shape[1:]) if features is None else features
            features[at : at + len(values)] = values
    assert features is not None
    market = replace(market, features=features, feature_names=function.names)
    if not (warm_up := int((first_kept - edges[:-1]).sum())):
        return market
    kept = computed(lambda rows, segment: rows[rows >= first_kept[segment]], Range(len(market)), market.segment)
    renumbered = np.cumsum(first_kept < edges[1:], dtype=np.int32) - np.int32(1)
    market = replace(market, segment=Derived(renumbered.__getitem__, market.segment))
    columns: dict[str, Any] = {name: taken(values, kept) for name, values in market.columns.items()}
    return replace(market, **columns, counts=market.counts | {"warm-up rows left out": warm_up})


class _Function:
    def __init__(self, market: StoredMarket, time_name: str, settings: DataSettings, root: Path) -> None:
        self.market, self.time_name, self.spec, self.root = market, time_name, str(settings.function), root
        self.zone = settings.timezone or "UTC"
        self.most_rows = Budget.of_memory(market.source, settings, len(market.feature_names)).most
        self.function = load_callable(self.spec, root)
        self.names: tuple[str, ...] = ()

    def __call__(self, start: int, end: int) -> Floats:
        book = self._book(start, end)
        columns = list(book.columns)
        try:
            result = self.function(book)
        except Exception as error:
            raise BadInput(
                f"{self.market.source}: {self.spec} failed on the {end - start:,} rows from "
                f"{self.time(start)}: {describe_failure(error, self.root)}. "
                f"It was given the columns {listed(columns)}"
            ) from error
        names, values = self._checked(result, end - start)
        if self.names and names != self.names:
            raise BadInput(f"{self.spec} gave the features {listed(self.names)}, and later {listed(names)}")
        self.names = names
        return values

    def over(self, start: int, end: int) -> Iterator[tuple[int, Floats]]:
        """The first row and the features of a stretch, or of each part of one that is too long for memory.

        A part is given the one before it as history, which must bring the function to the values that it had there.
        """
        if end - start <= self.most_rows:
            yield start, self(start, end)
            return
        step = max(min(self.most_rows // 2, chunk_rows()), 1)
        before, compared = self(start, start + step), -(-step // 4)
        yield start, before
        for at in range(start + step, end, step):
            values = self(at - step, min(at + step, end))
            expected = before[-compared:]
            if (changed := differing(values[step - compared : step], expected, deviations(expected)).any(0)).any():
                raise BadInput(
                    f"{self.market.source}: the {end - start:,} unbroken rows from {self.time(start)} are too many "
                    f"for one call of {self.spec}, and {self._named(changed)} cannot be computed from the last "
                    f"{step - compared:,} rows alone. Shorten that memory, or raise [data] memory_limit_gb"
                )
            before = values[step:]
            yield at, before

    def time(self, row: int) -> str:
        return time_text(int(self.market.times[row]))

    def _named(self, chosen: Any) -> str:
        return listed([name for name, wanted in zip(self.names, chosen, strict=True) if wanted])

    def refuse_look_ahead(self, start: int, values: Floats, first: int, thorough: bool) -> None:
        """A feature that changes when later rows are taken away could not be computed live."""
        values = values[first:]
        if len(values) < 2:
            return
        lengths, scale = cuts(values, thorough), deviations(values)
        for length in reversed(lengths):
            end = start + first + length
            try:
                shorter = self(start, end)[first:]
            except BadInput:
                if thorough and length == lengths[-1]:
                    raise
                continue  # a function may need more rows than these
            if not (changed := differing(shorter, values[:length], scale).any(0)).any():
                continue
            names = self._named(changed)
            if differing(shorter, self(start, end)[first:], scale).any():
                raise BadInput(
                    f"{self.spec} gives other values of {names} for the same rows. "
                    "Keep no state and draw no random numbers in it"
                )
            raise BadInput(
                f"{self.market.source}: {self.spec} looks ahead: {names} changed when the rows after "
                f"{self.time(end - 1)} were removed. A feature may use only its own row and earlier "
                "ones. Look for shift(-n), center=True, bfill, or a statistic of all the rows: scale by constants "
                "from training, and leave the first rows NaN while lags fill"
            )

    def _book(self, start: int, end: int) -> pd.DataFrame:
        market, rows = self.market, slice(start, end)
        # A copy, because the function may write to it and is called twice on some rows.
        book = pd.DataFrame(market.features[rows], columns=list(market.feature_names), copy=True)
        times = pd.to_datetime(market.times[rows], utc=True).tz_convert(self.zone)  # for the time of day
        extra = {"time": times, self.time_name: times, "bid": market.bid[rows], "ask": market.ask[rows]}
        return pd.concat([book, pd.DataFrame({key: extra[key] for key in extra if key not in book})], axis=1)

    def _checked(self, result: Any, rows: int) -> tuple[tuple[str, ...], Floats]:
        try:
            frame = result if isinstance(result, pd.DataFrame) else pd.DataFrame(result, copy=False)
            if len(frame) < rows and frame.index.equals(pd.RangeIndex(rows - len(frame), rows)):
                frame = frame.reindex(pd.RangeIndex(rows))  # its warm-up rows went with dropna()
            if dates := [str(name) for name, kind in frame.dtypes.items() if kind.kind in "mM"]:
                raise ValueError(f"'{dates[0]}' holds times")
            with np.errstate(over="ignore"):
                values = frame.to_numpy(np.float32)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{self.spec} must return a DataFrame or a 2-D array of numbers ({error})") from None
        if len(values) != rows or not values.shape[1]:
            raise BadInput(
                f"{self.spec} was given {rows:,} rows and returned shape {values.shape}. Return one row for each. "
                "If dropna() removes the last rows, a feature looks ahead"
            )
        return tuple(name if isinstance(name, str) else f"feature_{name}" for name in frame.columns), values
