"""Prices that cannot be one market are never traded, and odd prices that can be are all kept."""

import numpy as np
import pandas as pd
import pytest
from books import assert_holds, book, read

from sparsegate.parity.errors import BadInput

QUOTES = ["bid", "ask"]


def market(seed=0, rows=2000, price=100.0, step=0.005, tick=0.01, every="1s"):
    """A random walk on a grid, one or two ticks wide."""
    rng = np.random.default_rng(seed)
    bid = np.round((price + np.cumsum(step * rng.standard_t(4, rows))) / tick) * tick
    times = pd.date_range("2020-01-06", periods=rows, freq=every, tz="UTC")
    return pd.DataFrame({"ts": times, "bid": bid, "ask": bid + tick * (1 + (rng.random(rows) < 0.2)), "f_0": 1.0})


def largest_traded_step(found):
    return abs(np.diff(found.mid))[np.diff(found.segment) == 0].max()


@pytest.mark.parametrize("rows", [[0], [1500], [1999], range(700, 1000), range(0, 2000, 3)], ids=str)
@pytest.mark.parametrize(
    "stub", [{"ask": 199_999.99}, {"ask": 150}, {"bid": 0.01}, {"bid": 0.0001, "ask": 99_999}], ids=str
)
def test_stub_quotes_are_left_out_and_counted(stub, rows):
    frame = market()
    frame.loc[rows, list(stub)] = list(stub.values())
    found = read(frame)
    assert_holds(found, frame.drop(rows))
    assert found.counts == {"stub quotes left out": len(rows)}


@pytest.mark.parametrize(("price", "tick"), [(0.05, 0.0001), (-0.2, 0.01), (60_000, 0.1)])
def test_a_stub_is_found_at_any_price(price, tick):
    frame = market(price=price, step=tick / 2, tick=tick)
    frame.loc[900, "ask"] = 199_999.99
    assert_holds(read(frame), frame.drop(900))


@pytest.mark.parametrize("factor", [10, 0.01, 1.05])
def test_a_few_rows_at_another_price_are_left_out(factor):
    frame, rows = market(), [300, 900, 901, 1400]
    frame.loc[rows, QUOTES] *= factor
    found = read(frame)
    assert_holds(found, frame.drop(rows))
    assert found.counts == {"stray prices left out": 4}


@pytest.mark.parametrize(
    ("rows", "bid", "ask"),
    [
        (slice(1000, None), -90, -90),
        (slice(1000, 1020), -30, -30),
        (slice(1000, 1100), -20, 20),
        (slice(1000, 1100), -50, 50),
        (slice(1000, 1100), -10, 0),
        (slice(0, 50), -2, 5),
        (slice(1000, 1000), -5, 5),
    ],
    ids=["crash", "rebound", "halt", "wide halt", "bids withdrawn", "open", "one wide row"],
)
def test_crashes_and_wide_spreads_are_kept(rows, bid, ask):
    frame = market()
    frame.loc[rows, QUOTES] += [bid, ask]
    found = read(frame)
    assert_holds(found, frame)
    assert not found.counts


def test_a_crash_that_the_bid_leads_is_kept():
    frame = market()
    frame.loc[1000:, "bid"] -= 60
    frame.loc[1005:, "ask"] -= 60
    assert_holds(read(frame), frame)


ONE_MARKET = {
    "ticks": {},
    "large tick": {"step": 0.001},
    "small tick": {"price": 60_000, "step": 5, "tick": 0.1},
    "daily": {"price": 300, "step": 2, "every": "1D"},
    "penny": {"price": 0.004, "step": 2e-5, "tick": 1e-4},
    "daily penny": {"price": 0.5, "step": 0.002, "every": "1D"},
    "below zero": {"price": -37, "step": 0.05},
    "around zero": {"price": 0, "step": 0.02},
    "daily around zero": {"price": 0, "step": 0.3, "every": "1D"},
}


@pytest.mark.parametrize("bars", [False, True])
@pytest.mark.parametrize("kind", ONE_MARKET)
def test_one_market_loses_no_row(kind, bars):
    for seed in range(5):
        frame = market(seed, **ONE_MARKET[kind])
        found = read(frame, price="bid") if bars else read(frame)
        assert (len(found), found.counts) == (len(frame), {})


def test_bars_that_grow_a_thousandfold_or_flicker_by_a_tick_are_one_market():
    frame = market(every="1D")
    returns = 0.004 + 0.04 * np.random.default_rng(0).standard_t(3, len(frame))
    assert not read(frame.assign(close=np.exp(returns.cumsum())), price="close").counts
    assert not read(frame.assign(close=1 + frame.index % 2 / 100), price="close").counts


def test_prices_with_no_memory_are_still_one_market():
    assert not any(read(book(rows, seed=seed)).counts for seed in range(10) for rows in (12, 40, 500))


@pytest.mark.parametrize("mark", [-1, 0])
def test_a_mark_for_a_missing_quote_is_no_price(mark):
    frame = market()
    frame.loc[100:199, QUOTES] = mark
    assert read(frame).counts == {"one-sided rows left out": 100}


def mixed(which, prices, **keys):
    """Row i is from the book `which[i]`."""
    books = [market(seed, len(which), price, **keys).assign(code=seed) for seed, price in enumerate(prices)]
    return pd.concat([one[which == number] for number, one in enumerate(books)]).sort_index()


RANDOM = np.random.default_rng(0)
ROW = np.arange(2000)
MIXES = {
    "in turn": mixed(ROW % 2, [100, 130]),
    "close contracts": mixed(ROW % 2, [100, 101], step=0.002),
    "at random": mixed(RANDOM.integers(0, 2, 2000), [100, 130]),
    "one in ten": mixed(RANDOM.random(2000) < 0.1, [100, 130]),
    "in bursts": mixed(ROW // 20 % 2, [100, 130]),
    "a curve": mixed(RANDOM.integers(0, 8, 2000), 100 + 2 * np.arange(8)),
    "a universe": mixed(RANDOM.integers(0, 100, 2000), RANDOM.uniform(5, 500, 100)),
    "daily": mixed(ROW % 2, [100, 160], step=0.3, every="12h"),
}


@pytest.mark.parametrize("bars", [{}, {"price": "bid"}], ids=["quotes", "bars"])
@pytest.mark.parametrize("kind", MIXES)
def test_instruments_in_a_column_of_any_name_are_never_one_book(kind, bars):
    with pytest.raises(BadInput, match=r"row \d+ .*leaps from .*\[data\] symbol"):
        read(MIXES[kind], **bars)
    assert len(read(MIXES[kind], symbol="code", **bars)) == 2000


def test_rare_leaps_back_and_forth_are_gaps():
    found = read(mixed(ROW // 500 % 2, [100, 130]))
    assert found.segment.tolist() == (ROW // 500).tolist()
    assert found.counts == {"gaps": 3, "leaps back and forth taken as gaps": 3}


@pytest.mark.parametrize("books", [2, 3, 5])
def test_instruments_that_mix_in_part_of_the_data_are_not_traded_as_one(books):
    def mixing_for(rows):
        return mixed(np.where(np.isin(ROW, range(1000, 1000 + rows)), ROW % books, 0), 100 + 7 * np.arange(books))

    assert largest_traded_step(read(mixing_for(20))) < 1
    with pytest.raises(BadInput, match=r"row 1,00\d .*\[data\] symbol"):
        read(mixing_for(200))


@pytest.mark.parametrize("column", ["InstrumentID", "security_id", "contract"])
def test_a_change_of_instrument_under_one_symbol_is_a_gap(column):
    found = read(mixed(ROW // 1200, [100, 101]).rename(columns={"code": column}).assign(symbol="ES.v.0"))
    assert (found.symbols, found.segment.tolist()) == (("ES.V.0",), (ROW // 1200).tolist())


@pytest.mark.parametrize(("symbol", "names"), [(None, ("0", "1")), ("ES.FUT", ("ES.FUT@0", "ES.FUT@1"))])
def test_instruments_that_trade_at_once_under_one_symbol_are_two_books(symbol, names):
    found = read(MIXES["in turn"].rename(columns={"code": "instrument_id"}).assign(symbol=symbol))
    assert (found.symbols, len(found)) == (names, 2000)
    assert largest_traded_step(found) < 1


def test_bars_have_one_price():
    frame = market().rename(columns={"bid": "Close"}).drop(columns="ask")
    with pytest.raises(BadInput, match=r"For bars, set \[data\] price"):
        read(frame)
    assert_holds(read(frame, price="close"), frame.assign(bid=frame.Close, ask=frame.Close))
