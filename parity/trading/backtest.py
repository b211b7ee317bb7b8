"""Causal PnL that pays its costs: `[costs]` in the config."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sparsegate.parity.data.market import Market, Rows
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

    def run(self, decisions: Positions) -> Trades:
        changes = np.count_nonzero((decisions[1:] != decisions[:-1]) & (self.stretch[1:] == self.stretch[:-1]))
        held = self._held(decisions)
        traded = np.ediff1d(held, to_begin=0.0)
        traded[self.starts] = held[self.starts]
        # In place, because there may be ten million rows.
        gross = np.multiply(held, self.move, out=held)
        costs = np.multiply(np.abs(traded, out=traded), self.unit_cost, out=traded)
        return Trades(decisions, gross, np.subtract(gross, costs, out=costs), int(changes))

    def _held(self, decisions: Positions) -> Positions:
        held = np.zeros(len(decisions))
        acted_on = max(len(held) - self.delay, 0)
        np.copyto(held[self.delay :], decisions[:acted_on], where=self.stretch[self.delay :] == self.stretch[:acted_on])
        held[self.before_gaps] = 0
        return held
