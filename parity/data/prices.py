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
LEAP, LEAP_SHARE = 50, 0.001  # usual steps, and of the price
BURST = 8  # leaps within a block
UNDONE = 0.1  # of a leap, left over after the leap back
STRAY_ROWS, STRAY_SHARE = 3, 0.02
BLOCK = 64  # rows: too few for two books' prices to drift through each other
RETURNS, BOUNCES = 6, 3  # to another cluster of prices within a block, which lies that many spreads away
TINY = 1e-30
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
    share = away / np.maximum(abs(np.array([low, high])), max(span, TINY))
    alone = away.min(axis=0) < away.max(axis=0) / 10
    stub[rows] = share.max(axis=0) > np.where(alone, STUB_ALONE, STUB_ALWAYS)
    return stub


@dataclass(frozen=True)
class Leaps:
    stray: Mask  # a few rows far from those around them
    back_and_forth: Rows  # the rows at which the mid makes one of several leaps between the same prices
    mixed_at: int | None  # where it leaps too often for one book


def find_leaps(times: NDArray[np.int64], bid: Prices, ask: Prices) -> Leaps:
    mid, spread, stray = (bid + ask) / 2, ask - bid, np.zeros(len(bid), bool)
    ticks = np.diff(np.unique(_sample(bid)))
    if len(mid) < 8 or not len(ticks):
        return Leaps(stray, np.zeros(0, np.int64), None)
    blocks = _blocks(len(mid))
    price = max(float(np.median(abs(mid[blocks]))), span := _span(mid[blocks]), TINY)
    if spread[blocks].any():
        tick = float(np.median(ticks)) if len(ticks) > 2 else 0
    else:  # a bar's price bounces between a bid and an ask that it does not show
        tick = max(float(np.median(ticks)), 1e-3 * price)
    bounce = np.maximum(spread[blocks].max(axis=1), tick)
    # Where most steps are leaps there is no usual step to measure them by.
    mixed = _in_clusters(mid[blocks], bounce) | _scattered(times[blocks], mid[blocks], bounce)
    if mixed.mean() > 0.25:
        block = blocks[mixed.argmax()]
        return Leaps(stray, np.zeros(0, np.int64), int(block[abs(np.diff(mid[block])).argmax() + 1]))

    moves = _median_move(abs(np.diff(mid[blocks])))
    usual = max(float(np.median(moves)), float(np.median(spread[blocks])), tick / 10)
    at = np.flatnonzero(abs(np.diff(mid)) > LEAP * usual) + 1
    # Steps grow with the price, which over years may be many times its median.
    at = at[abs(mid[at] - mid[at - 1]) * price > LEAP * usual * np.minimum(abs(mid[at]), abs(mid[at - 1]))]
    leap = mid[at] - mid[at - 1]
    share = abs(leap) / np.maximum(abs(mid[at - 1]), max(span, TINY))
    paired = np.zeros(len(at), bool)
    for index in np.flatnonzero(_undone(leap) & (share[:-1] > STRAY_SHARE) & (np.diff(at) <= STRAY_ROWS)):
        if not paired[index]:  # else this leap was the way back
            paired[index : index + 2] = stray[at[index] : at[index + 1]] = True

    # Both sides must leap: a spread that widens and narrows again is one market.
    whole = ~paired & (share > LEAP_SHARE) & (abs(leap) > 10 * np.maximum(spread[at - 1], spread[at]))
    repeated = at[whole][_back_and_forth(at[whole], leap[whole])]
    if spread[blocks].any():  # a thin market's bars bounce like this
        repeated = np.union1d(repeated, np.setdiff1d(_between_clusters(mid, np.maximum(spread, tick)), at[paired]))
    impossible = np.union1d(repeated, at[paired])
    return Leaps(stray, repeated, int(impossible[0]) if len(impossible) > max(len(mid) / 50, 20) else None)


def _undone(leap: Prices) -> Mask:
    """For each leap but the last, whether the next one takes it back."""
    return abs(leap[1:] + leap[:-1]) < UNDONE * abs(leap[:-1])


def _back_and_forth(at: Rows, leap: Prices) -> Mask:
    """Three leaps between the same two prices, or a burst that gets nowhere. Two are a crash and its rebound."""
    undone, found = _undone(leap), np.zeros(len(at), bool)
    net, travelled = np.r_[0, np.cumsum(leap)], np.r_[0, np.cumsum(abs(leap))]
    quick = at[BURST - 1 :] - at[: 1 - BURST] < BLOCK
    nowhere = abs(net[BURST:] - net[:-BURST]) < (travelled[BURST:] - travelled[:-BURST]) / 3
    for length, starts in ((3, undone[1:] & undone[:-1]), (BURST, quick & nowhere)):
        found[np.flatnonzero(starts)[:, None] + np.arange(length)] = True
    return found


def _between_clusters(mid: Prices, spread: Prices) -> Rows:
    """The leaps in and beside every block that lies in clusters. Two books may be mixed for one hour of a long day."""
    size = min(BLOCK, len(mid))
    blocks = np.arange(0, len(mid), size).clip(max=len(mid) - size)[:, None] + np.arange(size)
    bounce = spread[blocks].max(axis=1)
    far = abs(np.diff(mid, prepend=mid[0]))[blocks] > BOUNCES * bounce[:, None]
    mixed = far.sum(axis=1) >= RETURNS
    mixed[mixed] = _in_clusters(mid[blocks[mixed]], bounce[mixed])
    near = np.convolve(mixed, np.ones(3))[1:-1] > 0
    return np.asarray(blocks[far & near[:, None]])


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
    found: Mask = (returns >= RETURNS) & (widest > 10 * own_step) & (widest > BOUNCES * bounce)
    return found


def _scattered(times: NDArray[np.int64], mid: Prices, bounce: Prices) -> Mask:
    """For each block, whether the mid keeps moving by a tenth within a minute, as among hundreds of instruments."""
    far = abs(np.diff(mid)) > np.maximum(0.1 * mid[:, 1:], 3 * bounce[:, None])
    found: Mask = ((far & (np.diff(times) < MINUTE)).mean(axis=1) > 0.5) & (mid.min() > 0)
    return found


def _median_move(steps: Prices) -> Prices:
    """Each block's median step among those that are not zero, or zero."""
    still = np.count_nonzero(steps == 0, axis=1)
    middle: Prices = np.sort(steps, axis=1)[np.arange(len(steps)), (still + steps.shape[1] - 1) // 2]
    return middle


def _span(prices: Prices) -> float:
    """What stands for the size of a price that crosses zero: the range that it covers. Zero for any other."""
    low, high = np.quantile(prices, [0.01, 0.99])
    return float(high - low) if low <= 0 else 0.0


def _blocks(rows: int) -> Rows:
    """Evenly spaced runs of rows, as (blocks, rows in each)."""
    size = min(BLOCK, rows)
    return np.linspace(0, rows - size, min(rows, SAMPLE) // size).astype(np.int64)[:, None] + np.arange(size)


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    return values[:: len(values) // SAMPLE + 1]
