"""Causal PnL that pays its costs: `[costs]` in the config."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sparsegate.parity.data.arrays import Array, Derived, Range, allocate, taken, whole_runs
from sparsegate.parity.data.market import Rows, StoredMarket
from sparsegate.parity.data.timeline import DAY, local_seconds
from sparsegate.parity.section import Section
from sparsegate.parity.trading.decisions import Positions

Money = NDArray[np.float64]


class CostSettings(Section):
    fee: float = Field(default=0.0, ge=0)  # in currency, for each unit traded
    fee_bps: float = Field(default=0.0, ge=0)  # of the mid
    delay: int = Field(default=0, ge=0)  # rows between a decision and its trade
    wire_us: float = Field(default=0.0, ge=0, le=1e9)  # from the market and back. Only the PnL at a latency counts it


@dataclass(frozen=True)
class Trades:
    """One model's decisions, and what they earned on each row."""

    positions: Array
    gross: Array
    net: Array
    changes: int  # of decision, within unbroken stretches
    turnover: float  # units traded
    overnight: int  # how often a position is carried into another day


def stretches(market: StoredMarket, rows: Array) -> Array:
    """A number for each of `rows`, which are in order. It rises at each gap, each new symbol and each hole in them."""
    return Derived(lambda rows, places: rows - places + market.segment[rows], rows, Range(len(rows)))


class Backtest:
    """The prices of rows that fit in memory, ready for any positions."""

    def __init__(self, market: StoredMarket, rows: Rows, costs: CostSettings) -> None:
        self.delay = costs.delay
        self.stretch = stretches(market, rows)[:]
        bid, ask = market.bid[rows], market.ask[rows]
        mid = (bid + ask) / 2
        self.unit_cost = (ask - bid) / 2 + costs.fee + abs(mid) * (costs.fee_bps / 1e4)
        ends = np.flatnonzero(np.diff(self.stretch))
        self.starts = np.append(0, ends + 1)
        self.before_gaps = ends[market.symbol[rows[ends]] == market.symbol[rows[ends + 1]]]
        self.move = np.diff(mid, append=mid[-1])
        self.move[ends] = 0
        times, unbroken = market.times[rows], self.stretch[1:] == self.stretch[:-1]
        self.before_midnights = np.flatnonzero(unbroken & (np.diff(local_seconds(times, market.zone) // DAY) != 0))
        # No order gets between two rows with one time: until the last of them, the position is that of the row before.
        self.unreachable = np.flatnonzero(unbroken & (times[1:] == times[:-1]))
        first = np.diff(self.unreachable, prepend=-2) > 1
        leaders = self.unreachable[first][first.cumsum() - 1]
        self.carried_from, self.still_flat = leaders - 1, self.unreachable[np.isin(leaders, self.starts)]

    def run(self, decisions: Positions, own: slice = slice(None)) -> Trades:
        """The trades on the rows in `own`. The others only say what came before them and what follows."""
        changed = np.r_[False, (decisions[1:] != decisions[:-1]) & (self.stretch[1:] == self.stretch[:-1])]
        held = self._held(decisions)
        traded = np.ediff1d(held, to_begin=0.0)
        traded[self.starts] = held[self.starts]
        np.abs(traded, out=traded)
        first, end, _ = own.indices(len(held))
        midnights = self.before_midnights[(self.before_midnights >= first) & (self.before_midnights < end)]
        gross = (held * self.move)[own]
        net = gross - (traded * self.unit_cost)[own]
        counts = int(changed[own].sum()), float(traded[own].sum()), int(np.count_nonzero(held[midnights]))
        return Trades(decisions[own], gross, net, *counts)

    def _held(self, decisions: Positions) -> Positions:
        held = np.zeros(len(decisions))
        acted_on = max(len(held) - self.delay, 0)
        np.copyto(held[self.delay :], decisions[:acted_on], where=self.stretch[self.delay :] == self.stretch[:acted_on])
        held[self.unreachable] = held[self.carried_from]
        held[self.still_flat] = 0
        held[self.before_gaps] = 0
        return held


class ChunkedBacktest:
    """Any number of rows. Each chunk is run with the rows whose decisions reach into it, and with the row after it."""

    def __init__(self, market: StoredMarket, rows: Array, costs: CostSettings) -> None:
        self._chunks, self._lead = list(whole_runs(taken(market.times, rows))), costs.delay + 1
        self._prices: Callable[[int, int], Backtest] = lru_cache(1)(
            lambda start, stop: Backtest(market, rows[start:stop], costs)
        )

    def run(self, decisions: Array) -> Trades:
        gross, net = (allocate(len(decisions), np.float64) for _ in range(2))
        changes, turnover, overnight = 0, 0.0, 0
        for chunk in self._chunks:
            start, stop = max(chunk.start - self._lead, 0), chunk.stop + 1
            part = self._prices(start, stop).run(decisions[start:stop], slice(chunk.start - start, chunk.stop - start))
            gross[chunk], net[chunk] = part.gross[:], part.net[:]
            changes, turnover, overnight = changes + part.changes, turnover + part.turnover, overnight + part.overnight
        return Trades(decisions, gross, net, changes, turnover, overnight)


def drawdown(pnl: Array, times: Array) -> float:
    """The largest fall from an earlier peak, for an account that starts at zero. Both arrays are in order of time."""
    last = peak = fall = 0.0
    for chunk in whole_runs(times):
        when = times[chunk]
        equity = (last + pnl[chunk].cumsum())[np.append(when[1:] != when[:-1], True)]
        peaks = np.maximum.accumulate(equity).clip(min=peak)
        last, peak, fall = equity[-1], peaks[-1], max(fall, float((peaks - equity).max()))
    return fall
