"""Prices that cannot be one market's: stub quotes, stray rows, and mids that leap back and forth.

Each test takes one book's rows in order. It measures by that book's own spread and steps as well as by the price, so
that it holds for ticks and daily bars, for penny stocks and for prices around zero.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Rows

Prices = NDArray[np.float64]
Mask = NDArray[np.bool_]

SAMPLE = 4096  # rows from which a book's usual spread and step are taken
WIDE = 20  # narrow spreads
STUB_ALONE, STUB_ALWAYS = 1 / 3, 0.9  # of the price. US market makers may stand up to 30% away
LEAP = 50  # usual steps
UNDONE = 0.1  # of a leap, left over after the leap back
STRAY_ROWS, STRAY_SHARE = 3, 0.02
BLOCK = 64  # rows: too few for two books' prices to drift through each other
MINUTE = 60 * 10**9


def stub_quotes(bid: Prices, ask: Prices) -> Mask:
    """Rows with a side far from the market both before and after. In a crash, the market follows."""
    spread, stub = ask - bid, np.zeros(len(bid), bool)
    quoted = (sample := _sample(spread))[sample > 0]
    if not len(quoted):
        return stub
    wide = spread > WIDE * np.quantile(quoted, 0.1, method="lower")
    if not wide.any():
        return stub
    rows, others = np.flatnonzero(wide), np.flatnonzero(~wide)
    after = np.searchsorted(others, rows)
    neighbours = others[np.clip([after - 1, after], 0, len(others) - 1)]
    around = (bid[neighbours] + ask[neighbours]) / 2
    low, high = around.min(axis=0), around.max(axis=0)
    away = np.array([low - bid[rows], ask[rows] - high])
    span = _span(bid[_sample(others)])
    share = away / np.maximum(abs(np.array([low, high])), max(span, np.finfo(np.float32).tiny))
    alone = away.min(axis=0) < away.max(axis=0) / 10
    stub[rows] = share.max(axis=0) > np.where(alone, STUB_ALONE, STUB_ALWAYS)
    return stub


@dataclass(frozen=True)
class Leaps:
    stray: Mask  # a few rows far from those around them
    back_and_forth: Rows  # the rows at which the mid leaps, three or more times running, between the same prices
    mixed_at: int | None  # where it leaps too often for one book


def find_leaps(times: NDArray[np.int64], bid: Prices, ask: Prices) -> Leaps:
    mid, spread, stray = (bid + ask) / 2, ask - bid, np.zeros(len(bid), bool)
    ticks = np.diff(np.unique(_sample(bid)))
    if len(mid) < 8 or not len(ticks):
        return Leaps(stray, np.zeros(0, np.int64), None)
    size = min(BLOCK, len(mid))
    starts = np.linspace(0, len(mid) - size, min(len(mid), SAMPLE) // size).astype(np.int64)
    blocks = starts[:, None] + np.arange(size)
    # A bar's price bounces between a bid and an ask that it does not show.
    hidden_spread = 0 if spread[blocks].any() else 1e-3 * float(np.median(abs(mid[blocks])))
    tick = max(float(np.median(ticks)) if len(ticks) > 2 else 0, hidden_spread)
    bounce = np.maximum(spread[blocks].max(axis=1), tick)
    mixed = _in_clusters(mid[blocks], bounce) | _scattered(times[blocks], mid[blocks], bounce)
    if mixed.mean() > 0.25:
        block = blocks[mixed.argmax()]
        return Leaps(stray, np.zeros(0, np.int64), int(block[abs(np.diff(mid[block])).argmax() + 1]))

    steps = abs(np.diff(mid[blocks]))
    usual = max(float(np.median(_median_move(steps))), float(np.median(spread[blocks])), tick / 10)
    step = np.diff(mid)
    at = np.flatnonzero(abs(step) > LEAP * usual) + 1
    leap = step[at - 1]
    undone = abs(leap[1:] + leap[:-1]) < UNDONE * abs(leap[:-1])
    far = abs(leap[:-1]) > STRAY_SHARE * np.maximum(abs(mid[at[:-1] - 1]), _span(mid[blocks]))
    paired = np.zeros(len(at), bool)
    for index in np.flatnonzero(undone & far & (np.diff(at) <= STRAY_ROWS)):
        if not paired[index]:  # else this leap was the way back
            paired[index : index + 2] = stray[at[index] : at[index + 1]] = True

    # A leap of the whole book, as one that only widens it is not. Two make a crash and a rebound.
    whole = ~paired & (abs(leap) > 10 * np.maximum(spread[at - 1], spread[at]))
    at, leap = at[whole], leap[whole]
    undone = abs(leap[1:] + leap[:-1]) < UNDONE * abs(leap[:-1])
    middles = np.flatnonzero(undone[1:] & undone[:-1]) + 1
    repeated = at[np.unique(np.r_[middles - 1, middles, middles + 1])]
    too_often = len(repeated) > max(len(mid) / 100, 10)
    return Leaps(stray, repeated, int(repeated[0]) if too_often else None)


def _in_clusters(mid: Prices, bounce: Prices) -> Mask:
    """For each block, whether it keeps returning to groups of prices with a void between them that no step explains."""
    order = np.argsort(mid, axis=1)
    voids = np.diff(np.take_along_axis(mid, order, axis=1))
    widest = voids.max(axis=1)
    cluster = np.zeros(mid.shape, np.int64)
    np.put_along_axis(cluster, order[:, 1:], np.cumsum(voids > widest[:, None] / 2, axis=1), axis=1)
    returns = np.count_nonzero(np.diff(cluster), axis=1) - cluster.max(axis=1)
    by_cluster = np.argsort(cluster, axis=1, kind="stable")
    within = np.diff(np.take_along_axis(cluster, by_cluster, axis=1)) == 0
    own_step = _median_move(abs(np.diff(np.take_along_axis(mid, by_cluster, axis=1))) * within)
    found: Mask = (returns >= 6) & (widest > 10 * own_step) & (widest > 3 * bounce)
    return found


def _scattered(times: NDArray[np.int64], mid: Prices, bounce: Prices) -> Mask:
    """For each block, whether the mid keeps moving by a tenth within a minute, as among hundreds of instruments."""
    far = abs(np.diff(mid)) > np.maximum(0.1 * np.maximum(abs(mid[:, 1:]), _span(mid)), 3 * bounce[:, None])
    found: Mask = (far & (np.diff(times) < MINUTE)).mean(axis=1) > 0.5
    return found & (mid.min() > 0)


def _median_move(steps: Prices) -> Prices:
    """Each block's median step among those that are not zero, or zero."""
    still = np.count_nonzero(steps == 0, axis=1)
    middle: Prices = np.sort(steps, axis=1)[np.arange(len(steps)), (still + steps.shape[1] - 1) // 2]
    return middle


def _span(prices: Prices) -> float:
    """What stands for the size of a price that crosses zero: the range that it covers. Zero for any other."""
    low, high = np.quantile(prices, [0.01, 0.99])
    return float(high - low) if low <= 0 else 0.0


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    return values[:: len(values) // SAMPLE + 1]
