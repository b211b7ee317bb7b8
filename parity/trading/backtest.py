"""Causal PnL that pays its costs: `[costs]` in the config."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sparsegate.parity.data.market import Market, Rows
from sparsegate.parity.gate.timeline import DAY, local_seconds
from sparsegate.parity.section import Section
from sparsegate.parity.trading.decisions import Positions

Money = NDArray[np.float64]


class CostSettings(Section):
    fee: float = Field(default=0.0, ge=0)  # in currency, for each unit traded
    fee_bps: float = Field(default=0.0, ge=0)  # of the mid
    delay: int = Field(default=0, ge=0)  # rows between a decision and its trade


@dataclass(frozen=True)
class Trades:
    """One model's decisions, and what they earned on each row."""

    positions: Positions
    gross: Money
    net: Money
    changes: int  # of decision, within unbroken stretches
    turnover: float  # units traded
    overnight: int  # how often a position is carried into another day


def drawdown(equity: Money) -> float:
    """The largest fall from an earlier peak, for an account that starts at zero."""
    peaks = np.maximum.accumulate(equity).clip(min=0)
    return float(np.subtract(peaks, equity, out=peaks).max())


def stretches(market: Market, rows: Rows) -> NDArray[np.int32]:
    """A number for each of `rows` that rises at each gap, each new symbol and each hole in `rows`."""
    number = np.zeros(len(rows), np.int32)
    np.cumsum((np.diff(rows) != 1) | (np.diff(market.segment[rows]) != 0), out=number[1:])
    return number


class Backtest:
    """The prices of one set of rows, ready for any positions."""

    def __init__(self, market: Market, rows: Rows, costs: CostSettings) -> None:
        self.delay = costs.delay
        self.stretch = stretches(market, rows)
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

    def run(self, decisions: Positions) -> Trades:
        changes = np.count_nonzero((decisions[1:] != decisions[:-1]) & (self.stretch[1:] == self.stretch[:-1]))
        held = self._held(decisions)
        traded = np.ediff1d(held, to_begin=0.0)
        traded[self.starts] = held[self.starts]
        turnover = float(np.abs(traded, out=traded).sum())
        overnight = int(np.count_nonzero(held[self.before_midnights]))
        # In place, because there may be ten million rows.
        gross = np.multiply(held, self.move, out=held)
        costs = np.multiply(traded, self.unit_cost, out=traded)
        return Trades(decisions, gross, np.subtract(gross, costs, out=costs), int(changes), turnover, overnight)

    def _held(self, decisions: Positions) -> Positions:
        held = np.zeros(len(decisions))
        acted_on = max(len(held) - self.delay, 0)
        np.copyto(held[self.delay :], decisions[:acted_on], where=self.stretch[self.delay :] == self.stretch[:acted_on])
        held[self.unreachable] = held[self.carried_from]
        held[self.still_flat] = 0
        held[self.before_gaps] = 0
        return held
