"""The rows' times and quotes: their order, which of them count, and where the gaps are."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Rows
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.data.times import NO_TIME
from sparsegate.parity.errors import BadInput

NORMALISED = (
    "Normalised prices allow no PnL, so the gate cannot judge on them. It needs each row's time and its real bid "
    "and ask. The features themselves may be normalised"
)
MOST_NEGATIVE = 0.01  # a few may be a vendor's mark for a missing quote
MOST_IRREGULAR = 0.5


@dataclass(frozen=True)
class Quotes:
    """One entry for each row as it was read."""

    times: NDArray[np.int64]
    bid: NDArray[np.float64]
    ask: NDArray[np.float64]
    symbol: NDArray[np.int32]
    halted: NDArray[np.bool_]


@dataclass(frozen=True)
class Arrangement:
    rows: Rows  # those that count, by symbol and then by time
    segment: NDArray[np.int32]
    left_out_before: Rows  # for each of `rows`, how many irregular rows precede it
    counts: dict[str, int]


def arrange(quotes: Quotes, settings: DataSettings, name: str, place: Callable[[int], str]) -> Arrangement:
    """Leave out rows with no price to trade at, and start a segment at each symbol, gap and halt."""
    order = np.flatnonzero(quotes.times != NO_TIME)
    if not len(order):
        raise BadInput(f"{name}: too few rows. It has none")
    order = order[np.argsort(quotes.symbol[order], kind="stable")]
    _refuse_backwards(quotes, order, place)
    bid, ask, halted = quotes.bid[order], quotes.ask[order], quotes.halted[order]
    one_sided = ~((bid > 0) & (ask > 0)) & ~halted
    crossed = (bid > ask) & ~one_sided & ~halted
    _refuse_unreal_prices(bid, ask, one_sided, crossed, name, lambda row: place(int(order[row])))
    keep = ~(one_sided | crossed | halted)
    rows = order[keep]
    if not len(rows):
        raise BadInput(f"{name}: too few rows. Each is crossed, one-sided or within a trading halt")

    new_symbol = np.diff(quotes.symbol[rows]) != 0
    after_halt = np.diff(np.cumsum(halted)[keep]) != 0
    gap = _gaps(quotes.times[rows], new_symbol, settings)
    counts = {
        "empty rows left out": len(quotes.times) - len(order),
        "crossed rows left out": int(crossed.sum()),
        "one-sided rows left out": int(one_sided.sum()),
        "rows in trading halts left out": int(halted.sum()),
        "gaps": int(((gap | after_halt) & ~new_symbol).sum()),
    }
    segment = np.r_[0, np.cumsum(new_symbol | after_halt | gap)].astype(np.int32)
    return Arrangement(rows, segment, np.cumsum(~keep, dtype=np.int64)[keep], counts)


def _gaps(times: NDArray[np.int64], new_symbol: NDArray[np.bool_], settings: DataSettings) -> NDArray[np.bool_]:
    """Each symbol has its own median spacing."""
    spacing = np.diff(times)
    gap = np.zeros(len(spacing), bool)
    changes = np.flatnonzero(new_symbol)
    for start, end in zip(np.r_[0, changes + 1], np.r_[changes, len(spacing)], strict=True):
        if len(own := spacing[start:end]):
            gap[start:end] = own > max(settings.gap_seconds * 1e9, settings.gap_spacings * float(np.median(own)))
    return gap


def _refuse_backwards(quotes: Quotes, order: Rows, place: Callable[[int], str]) -> None:
    backwards = (np.diff(quotes.times[order]) < 0) & (np.diff(quotes.symbol[order]) == 0)
    if backwards.any():
        before, after = (int(row) for row in order[backwards.argmax() :][:2])
        raise BadInput(
            f"{place(after)}: time runs backwards by {(quotes.times[before] - quotes.times[after]) / 1e9:.9g} s, to "
            f"{time_text(quotes.times[after])} from {time_text(quotes.times[before])} at {place(before)}. Sort the "
            "rows by time and remove files that overlap. If they hold several symbols, set [data] symbol or "
            "symbol_in_path"
        )


def _refuse_unreal_prices(
    bid: NDArray[np.float64],
    ask: NDArray[np.float64],
    one_sided: NDArray[np.bool_],
    crossed: NDArray[np.bool_],
    name: str,
    place: Callable[[int], str],
) -> None:
    negative = (bid < 0) & (ask < 0)
    if negative.mean() > MOST_NEGATIVE:
        raise BadInput(
            f"{name}: bid and ask are negative on {negative.mean():.0%} of rows, as z-scores are. {NORMALISED}"
        )
    if all(side.min() == 0 and side.max() == 1 for side in (bid, ask)):
        raise BadInput(f"{name}: bid and ask each run from exactly 0 to 1, as after min-max scaling. {NORMALISED}")
    if crossed.mean() > MOST_IRREGULAR:
        raise BadInput(
            f"{name}: the bid is above the ask on {crossed.mean():.0%} of rows, first at "
            f"{place(int(crossed.argmax()))}. Are [data] bid and ask swapped, or the prices normalised? {NORMALISED}"
        )
    if one_sided.mean() > MOST_IRREGULAR:
        raise BadInput(
            f"{name}: the bid or the ask is missing or not positive on {one_sided.mean():.0%} of rows, first at "
            f"{place(int(one_sided.argmax()))}. Check [data] bid and ask. {NORMALISED}"
        )
