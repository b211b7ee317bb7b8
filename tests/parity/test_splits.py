"""The gate's rows are new to everything."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from books import book, read

from sparsegate.parity.data.simulate import HORIZON, simulate_book
from sparsegate.parity.data.splits import rolling, split
from sparsegate.parity.errors import BadInput

BOOK = book(10_000)


def ends(parts):
    return [(rows[0], rows[-1]) for rows in (parts.calibration, parts.selection, parts.gate)]


def test_later_rows_are_shared_40_to_60_and_purged():
    parts = split(read(BOOK), 5, 20, BOOK.ts[4999].to_pydatetime())
    assert ends(parts) == [(4, 4999), (5025, 6999), (7025, 9999)]
    assert not parts.notes


@pytest.mark.parametrize(("until", "note"), [(None, "may have seen the gate rows"), (BOOK.ts[99], "Only 100 rows")])
def test_the_shares_are_otherwise_60_15_25(until, note):
    parts = split(read(BOOK), 1, 9, until)
    assert ends(parts) == [(0, 5999), (6010, 7499), (7510, 9999)]
    assert note in parts.notes[0]


@pytest.mark.parametrize(
    ("rows", "window", "until", "message"),
    [
        (100, 1, None, "too few rows. Its 100 rows"),
        (100, 101, None, "longest stretch"),
        (100, 1, BOOK.ts[99], "no rows follow"),
    ],
)
def test_too_few_rows(rows, window, until, message):
    with pytest.raises(BadInput, match=message):
        split(read(BOOK[:rows]), window, 20, until)


def test_rolling_windows_keep_their_length_and_judge_the_next_period():
    folds = rolling(read(BOOK), 1, 9, BOOK.ts[3999], 3)
    assert [ends(fold) for fold in folds] == [
        [(shift, shift + 3199), (shift + 3210, shift + 3999), (shift + 4010, shift + 5999)] for shift in (0, 2000, 4000)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_parts_share_no_time_and_no_row_with_ties_gaps_and_symbols(seed):
    rng = np.random.default_rng(seed)
    window, horizon = rng.integers(1, 30, 2).tolist()
    waits = rng.choice([0, 1, 3000], (3, 2000), p=[0.5, 0.498, 0.002])
    market = read(pd.concat(book(2000).assign(ts=1_700_000_000 + w.cumsum(), symbol=i) for i, w in enumerate(waits)))
    for parts in (split(market, window, horizon, None), *rolling(market, window, horizon, None, 2)):
        for early, late in pairwise((parts.calibration, parts.selection, parts.gate)):
            assert market.times[early].max() < market.times[late].min()
            for symbol in set(market.symbol[early]) & set(market.symbol[late]):
                before, after = (rows[market.symbol[rows] == symbol] for rows in (early, late))
                assert after.min() - before.max() - 1 >= window + horizon
            assert (market.segment[late] == market.segment[late - window + 1]).all()


def test_the_simulated_signal_is_causal_and_earns_on_another_day():
    today, tomorrow = simulate_book(20_000, 1), simulate_book(20_000, 2)
    pd.testing.assert_frame_equal(today, simulate_book(20_000, 1))
    market = read(tomorrow, label="label")
    assert not market.counts
    move = market.mid[HORIZON:] - market.mid[:-HORIZON]
    assert move[market.labels[:-HORIZON] == 0].max() < 0 < move[market.labels[:-HORIZON] == 2].min()
    weights = np.linalg.lstsq(today.filter(like="f_"), today.label - 1, rcond=None)[0]
    earned = np.sign(market.features @ weights)[:-1] * np.diff(market.mid)
    assert earned.sum() > 10 * earned.std() * np.sqrt(len(earned))
