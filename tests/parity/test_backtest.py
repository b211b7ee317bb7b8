import numpy as np
import pytest
from gate_cases import market_of

from sparsegate.parity.trading.backtest import Backtest, CostSettings

MID = [100.0, 101.0, 100.5, 102.0, 110.0, 109.0, 109.5]
SPREAD = [0.2, 0.4, 0.2, 0.6, 0.2, 0.2, 0.4]
DECISIONS = np.array([1.0, 1, -1, -1, -1, 0, 1])
SPLIT = np.array([0, 0, 0, 0, 1, 1, 1], np.int32)


def run(costs, rows=range(7), **fields):
    rows = np.array(rows)
    return Backtest(market_of(MID, SPREAD, **fields), rows, costs).run(DECISIONS[rows])


def test_a_ledger_worked_out_step_by_step():
    ledger = [
        # earned until the next row, and paid on this one: units × (half the spread + the fee)
        (+1 * (101.0 - 100.0), 1 * (0.1 + 0.05)),  # buy one, from flat
        (+1 * (100.5 - 101.0), 0),  # hold
        (-1 * (102.0 - 100.5), 2 * (0.1 + 0.05)),  # reverse
        (0, 1 * (0.3 + 0.05)),  # a gap follows: close, and miss the jump to 110
        (-1 * (109.0 - 110.0), 1 * (0.1 + 0.05)),  # sell one, from flat again
        (0, 1 * (0.1 + 0.05)),  # close
        (0, 1 * (0.2 + 0.05)),  # buy one, with no later row to earn on
    ]
    trades = run(CostSettings(fee=0.05), segment=SPLIT)
    assert trades.gross == pytest.approx([earned for earned, _ in ledger])
    assert trades.net == pytest.approx([earned - paid for earned, paid in ledger])
    assert (trades.gross.sum(), trades.net.sum()) == pytest.approx((0.0, -1.35))


def test_a_ledger_with_a_delay_and_a_fee_in_basis_points():
    ledger = [
        (0, 0),  # the first decision has not arrived
        (+1 * (100.5 - 101.0), 0.2 + 0.101),  # buy, at this row's spread and 10 bp of its mid
        (+1 * (102.0 - 100.5), 0),
        (0, 0.3 + 0.102),  # close before the gap
        (0, 0),  # a decision from before the gap is never acted on
        (-1 * (109.5 - 109.0), 0.1 + 0.109),
        (0, 0.2 + 0.1095),
    ]
    trades = run(CostSettings(fee_bps=10, delay=1), segment=SPLIT)
    assert trades.net == pytest.approx([earned - paid for earned, paid in ledger])


def test_each_symbol_starts_flat_and_earns_nothing_from_the_next_one():
    trades = run(CostSettings(), segment=SPLIT, symbol=SPLIT, symbols=("A", "B"))
    assert trades.net[3:5] == pytest.approx([0, 1 - 0.1])


def test_a_hole_in_the_rows_is_a_gap():
    assert run(CostSettings(), rows=[0, 1, 4, 5]).gross == pytest.approx([1, 0, 1, 0])


def test_a_delay_beyond_the_data_never_trades():
    assert not run(CostSettings(delay=50)).net.any()


def test_no_order_fills_between_rows_with_one_time():
    # The decisions of rows 0, 2 and 3 are overtaken before the clock moves.
    trades = run(CostSettings(), times=np.array([0, 0, 1, 1, 1, 2, 3]))
    assert trades.gross == pytest.approx([0, 100.5 - 101, 102 - 100.5, 110 - 102, 110 - 109, 0, 0])
    assert trades.turnover == 1 + 2 + 1 + 1


@pytest.mark.parametrize(("zone", "nights"), [("UTC", 1), ("America/New_York", 0), ("-05:00", 0), ("+01:00", 0)])
def test_a_night_is_one_in_the_data_s_zone(zone, nights):
    assert run(CostSettings(), times=(86_398 + np.arange(7)) * 10**9, zone=zone).overnight == nights


@pytest.mark.parametrize("seed", range(10))
def test_the_total_equals_a_cash_account(seed):
    rng = np.random.default_rng(seed)
    segment, times = (rng.random(300) < 0.02).cumsum().astype(np.int32), rng.integers(0, 2, 300).cumsum()
    market = market_of(50 + rng.normal(size=300).cumsum() / 10, rng.uniform(0, 0.1, 300), segment=segment, times=times)
    decisions, delay = rng.integers(-2, 3, 300) / 2, seed % 4
    cash = held = 0.0
    for row in range(300):
        wanted = decisions[row - delay] if row >= delay and segment[row - delay] == segment[row] else 0
        wanted = held if row < 299 and times[row + 1] == times[row] else wanted
        wanted = 0 if row < 299 and segment[row + 1] != segment[row] else wanted
        order = wanted - held
        cash -= order * (market.ask[row] if order > 0 else market.bid[row]) + abs(order) * 0.01
        held = wanted
    trades = Backtest(market, np.arange(300), CostSettings(fee=0.01, delay=delay)).run(decisions)
    assert trades.net.sum() == pytest.approx(cash + held * market.mid[-1])
