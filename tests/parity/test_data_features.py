"""Which rows count, which columns the model gets, and in what order and shape."""

import numpy as np
import pandas as pd
import pytest
from books import assert_holds, book, read

from sparsegate.parity.data.read import samples_of
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import complete_rows
from sparsegate.parity.errors import BadInput


def numbered(*numbers):
    return book()[["ts", "bid", "ask"]].assign(**{f"f_{number}": number for number in numbers})


@pytest.mark.parametrize(
    ("order", "taken"), [("file", [10, 1, 2]), ("numeric", [1, 2, 10]), ("alphabetical", [1, 10, 2])]
)
def test_an_unclear_order_must_be_stated(order, taken):
    for frame in (numbered(1, 10, 2), numbered(10, 1, 2)):
        with pytest.raises(BadInput, match=r"finds 'f_10' before .*feature_order"):
            read(frame)
    assert read(numbered(10, 1, 2), feature_order=order).features[0].tolist() == taken


def test_an_order_that_sorting_would_change_is_noted():
    assert "alphabetical" in read(numbered(1, 2, 10)).notes[0]
    assert not read(numbered(1, 2, 3)).notes


def test_a_list_gives_its_own_order():
    assert read(numbered(1, 10, 2), features=["F_2", "f_10", "f_1"]).features[0].tolist() == [2, 10, 1]


@pytest.mark.parametrize(
    ("column", "settings", "message"),
    [
        ("f_9", {"features": "*"}, "'ts', which is the time column"),
        ("f_9", {"label": "f_9"}, "'f_9', which is the label column"),
        ("f_9", {"recorded": ["f_9"]}, "'f_9', which is the recorded column"),
        ("f_target", {}, "'f_target', which is named like a label"),
        ("f_9", {"label": "f_9", "features": ["f_0", "f_9"]}, "'f_9' is in .* features and in label"),
        ("f_9", {"features": ["f0"]}, "no column 'f0'.*Did you mean 'f_0'"),
    ],
)
def test_features_never_take_the_wrong_column(column, settings, message):
    with pytest.raises(BadInput, match=message):
        read(book().assign(**{column: 1}), **settings)


def test_a_repeated_name_matters_only_when_it_is_used():
    twice = pd.concat([book(), book()[["f_2"]]], axis=1)
    assert read(twice, features=["f_0"]).feature_names == ("f_0",)
    with pytest.raises(BadInput, match="2 columns are named 'f_2'"):
        read(twice)


def test_nan_is_named_by_file_row_and_column(tmp_path):
    frame = book(10_000)
    frame.loc[9000, "f_1"] = np.nan
    frame.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(BadInput, match=r"a.parquet, row 9,000 .*column 'f_1'.*NaN"):
        read(tmp_path / "a.parquet")


def test_crossed_and_one_sided_rows_are_left_out_and_counted():
    frame = book().assign(y=np.arange(40.0), out=1.0)
    frame.loc[3, "bid"] = frame.ask[3] + 1
    frame.loc[5, "bid"] = frame.ask[5]  # locked, which is kept
    frame.loc[10, ["ask", "f_0"]] = np.nan
    frame.loc[11, "bid"] = 0
    frame.loc[20] = None
    market = read(frame, label="y", recorded="out", window=3)
    kept = frame.drop([3, 10, 11, 20])
    assert_holds(market, kept)
    assert market.counts == {"empty rows left out": 1, "crossed rows left out": 1, "one-sided rows left out": 2}
    assert market.labels.tolist() == kept.y.tolist()
    assert kept.index[np.isnan(market.recorded[:, 0])].tolist() == [4, 5, 12, 13]


@pytest.mark.parametrize(
    "scale",
    [lambda p: (p - p.mean()) / p.std(), lambda p: (p - p.min()) / (p.max() - p.min()), lambda p: p[["ask", "bid"]]],
    ids=["z-score", "min-max", "swapped"],
)
def test_prices_that_are_not_real_are_refused(scale):
    frame = book()
    frame[["bid", "ask"]] = scale(frame[["bid", "ask"]]).to_numpy()
    with pytest.raises(BadInput, match="Normalised prices allow no PnL"):
        read(frame)


@pytest.mark.parametrize(
    ("spacing", "pause", "gap"), [(1, 600, False), (1, 601, True), (60, 6000, False), (60, 6001, True)]
)
def test_a_gap_is_over_ten_minutes_and_over_a_hundred_spacings(spacing, pause, gap):
    times = 1_700_000_000 + np.cumsum([spacing] * 20 + [pause] + [spacing] * 19)
    assert read(book().assign(ts=times)).segment.tolist() == [0] * 20 + [int(gap)] * 20


def test_a_symbol_for_each_row_is_refused():
    with pytest.raises(BadInput, match="more symbols than the limit"):
        read(book(100_001).assign(symbol=range(100_001)))


def test_interleaved_symbols_are_parted_and_no_window_spans_two():
    names = ["NA", "C", "AB"]
    books = [book(seed=seed).assign(Ticker=name) for seed, name in enumerate(names)]
    mixed = pd.concat(books, ignore_index=True).sort_values("ts", kind="stable")
    mixed.loc[85, "Ticker"] = " ab\0 "
    market = read(mixed)
    assert market.symbols == ("AB", "C", "NA")
    assert_holds(market, pd.concat(books[::-1]))
    assert complete_rows(market, 39).tolist() == [38, 39, 78, 79, 118, 119]


@pytest.mark.parametrize(
    ("window", "shape", "layout", "transposed"),
    [
        (5, [5, 3], None, False),
        (5, [1, 5, 3], None, False),
        (5, [3, 5], None, True),
        (5, [15], "time_first", False),
        (5, [15], "features_first", True),
        (3, [3, 3], "features_first", True),
        (3, [3, 3], "time_first", False),
    ],
)
def test_windows_take_the_models_shape(window, shape, layout, transposed):
    samples = samples_of(read(book()), np.array([9]), DataSettings(features="f_*", window=window, layout=layout), shape)
    rows = book().filter(like="f_").to_numpy()[10 - window : 10]
    np.testing.assert_array_equal(samples[:][0], (rows.T if transposed else rows).reshape(shape))


@pytest.mark.parametrize(
    ("window", "shape", "layout", "message"),
    [
        (1, [4], None, r"3 features.*\[4\]"),
        (3, [3, 3], None, "which axis is time"),
        (5, [15], None, r"is flat.*\[data\] layout"),
        (5, [1, 15], None, r"is flat.*\[data\] layout"),
        (5, [3, 5], "time_first", "not fit"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(window, shape, layout, message):
    with pytest.raises(BadInput, match=message):
        samples_of(read(book()), np.array([9]), DataSettings(features="f_*", window=window, layout=layout), shape)


def read_with(tmp_path, body, frame):
    (tmp_path / "mine.py").write_text(f"import pandas as pd\ndef make(book):\n    return {body}\n")
    return read(frame, tmp_path, function="mine.py:make")


@pytest.mark.parametrize("ending", ["", ".dropna()", ".to_numpy()"])
def test_a_function_never_lags_across_a_gap(tmp_path, ending):
    days = [book(), book(start="2024-01-26", seed=1)]
    body = "pd.DataFrame({'f_move': book.bid.diff(2), 'f_own': book.f_1})" + ending
    market = read_with(tmp_path, body, pd.concat(days).assign(venue="X"))
    wanted = [day[["ts", "bid", "ask"]].assign(f_move=day.bid.diff(2), f_own=day.f_1)[2:] for day in days]
    assert_holds(market, pd.concat(wanted))
    assert market.counts == {"gaps": 1, "warm-up rows left out": 4}
    assert not market.notes


@pytest.mark.parametrize(("zone", "hour"), [(None, 14), ("America/New_York", 9)])
def test_a_function_sees_the_time_of_day_in_the_data_s_zone(tmp_path, zone, hour):
    (tmp_path / "mine.py").write_text("def make(book):\n    return book.time.dt.hour.to_frame()\n")
    frame = book().assign(ts=lambda rows: rows.ts.dt.tz_convert(zone or "UTC").dt.tz_localize(None))
    assert (read(frame, tmp_path, function="mine.py:make", timezone=zone).features == hour).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("book.nothing", r"AttributeError.*mine.py, line 3"),
        ("book[['bid']].to_numpy()[1:]", "one row for each"),
        ("book[['bid']].where(book.index.to_series() != 9)", "gives nan for feature 'bid'"),
        ("book[['bid']] * float('nan')", "gives nan for feature 'bid'"),
        ("book[['ts']]", "holds times"),
        ("None", "one row for each"),
    ],
)
def test_a_faulty_function_is_explained(tmp_path, body, message):
    with pytest.raises(BadInput, match=message):
        read_with(tmp_path, body, book())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "say what the model takes"),
        ({"levels": 2}, "needs `level_order`"),
        ({"features": "f", "timezone": "NY"}, "zone"),
    ],
)
def test_incomplete_settings_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        DataSettings(**keys)
