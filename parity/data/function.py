"""Features from the user's own function of the book."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sparsegate.parity.data.columns import listed
from sparsegate.parity.data.look_ahead import cuts, deviations, differing
from sparsegate.parity.data.market import Floats, Market
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.errors import BadInput
from sparsegate.parity.user_code import describe_failure, load_callable

TESTED_SYMBOLS = 8  # for look-ahead; the function is not told the symbol, so more would show little


def with_function(
    market: Market, inputs: NDArray[np.float64], time_name: str, zone: str, spec: str, root: Path
) -> Market:
    """Call the function on each unbroken stretch, so that its lags span no gap and no two symbols.

    `inputs` has the columns `market.feature_names`. The rows before the function's first finite one are left out.
    """
    function = _Function(market, inputs, time_name, zone, spec, root)
    stretches = list(pairwise([0, *(np.flatnonzero(np.diff(market.segment)) + 1).tolist(), len(market)]))
    stretches.sort(key=lambda stretch: stretch[0] - stretch[1])  # the longest shows a fault best
    keep, parts, longest, tested = np.zeros(len(market), bool), {}, stretches[0], set[int]()
    for start, end in stretches:
        values = function(start, end)
        finite = np.asarray(np.isfinite(values).all(axis=1))
        first = int(finite.argmax()) if finite.any() else len(finite)
        if (symbol := int(market.symbol[start])) not in tested and len(tested) < TESTED_SYMBOLS:
            function.refuse_look_ahead(start, values, first, thorough=not tested)
            tested.add(symbol)
        if not finite[first:].all() or (first == len(finite) and (start, end) == longest):
            row = first + int(finite[first:].argmin()) if finite.any() else first - 1
            column = int(np.isfinite(values[row]).argmin())
            raise BadInput(
                f"{market.source}: {spec} gives {values[row, column]} for feature '{function.names[column]}' at "
                f"{time_text(market.times[start + row])}. Only its first rows, while its lags fill, may be NaN"
            )
        keep[start + first : end] = True
        parts[start] = np.ascontiguousarray(values[first:])
    rows = slice(None) if keep.all() else keep
    return replace(
        market,
        times=market.times[rows],
        bid=market.bid[rows],
        ask=market.ask[rows],
        features=parts[0] if len(parts) == 1 else np.concatenate([parts[start] for start in sorted(parts)]),
        feature_names=function.names,
        segment=np.unique(market.segment[rows], return_inverse=True)[1].astype(np.int32),
        symbol=market.symbol[rows],
        labels=None if market.labels is None else market.labels[rows],
        recorded=None if market.recorded is None else market.recorded[rows],
        counts=market.counts | ({} if keep.all() else {"warm-up rows left out": int((~keep).sum())}),
    )


class _Function:
    def __init__(
        self, market: Market, inputs: NDArray[np.float64], time_name: str, zone: str, spec: str, root: Path
    ) -> None:
        self.market, self.inputs, self.time_name, self.spec, self.root = market, inputs, time_name, spec, root
        self.zone = zone
        self.function = load_callable(spec, root)
        self.names: tuple[str, ...] = ()

    def __call__(self, start: int, end: int) -> Floats:
        book = self._book(start, end)
        columns = list(book.columns)
        try:
            result = self.function(book)
        except Exception as error:
            raise BadInput(
                f"{self.market.source}: {self.spec} failed on the {end - start:,} rows from "
                f"{time_text(self.market.times[start])}: {describe_failure(error, self.root)}. "
                f"It was given the columns {listed(columns)}"
            ) from error
        names, values = self._checked(result, end - start)
        if self.names and names != self.names:
            raise BadInput(f"{self.spec} gave the features {listed(self.names)}, and later {listed(names)}")
        self.names = names
        return values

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
            names = listed([name for name, differs in zip(self.names, changed, strict=True) if differs])
            if differing(shorter, self(start, end)[first:], scale).any():
                raise BadInput(
                    f"{self.spec} gives other values of {names} for the same rows. "
                    "Keep no state and draw no random numbers in it"
                )
            raise BadInput(
                f"{self.market.source}: {self.spec} looks ahead: {names} changed when the rows after "
                f"{time_text(self.market.times[end - 1])} were removed. A feature may use only its own row and earlier "
                "ones. Look for shift(-n), center=True, bfill, or a statistic of all the rows: scale by constants "
                "from training, and leave the first rows NaN while lags fill"
            )

    def _book(self, start: int, end: int) -> pd.DataFrame:
        market, rows = self.market, slice(start, end)
        # A copy, because the function may write to it and is called twice on some rows.
        book = pd.DataFrame(self.inputs[rows], columns=list(market.feature_names), copy=True)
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
