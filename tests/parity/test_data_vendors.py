"""LOBSTER, Databento, Tardis and Binance, in small files written here and in the vendors' own."""

import sys
import zipfile
from datetime import date
from types import SimpleNamespace

import databento_dbn as dbn
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from books import LEVEL_ORDER, read

from sparsegate.parity.errors import BadInput

NAME = "XYZ_2024-07-01_34200000_57600000_{}_2.csv"
FULL = "1000200,10,1000000,20,1000300,30,999900,40"
LOBSTER = [
    ("34200.000000001,1,1,10,1000200,-1", FULL),
    ("34201,3,1,30,1000300,-1", "1000200,10,1000000,20,9999999999,0,999900,40"),
    ("34202,3,1,10,1000200,-1", "9999999999,0,1000000,20,9999999999,0,999900,40"),
    ("34203,1,1,10,1000200,-1", FULL),
    ("34204,7,0,0,-1,-1", FULL),
    ("34205,7,0,0,0,-1", FULL),
    ("34206,1,1,10,1000200,-1", FULL),
    ("34207,7,0,0,1,-1", FULL),
    ("34208,1,1,10,1000200,-1", FULL),
]
LEVELS = [100.02, 10, 100, 20, 100.03, 30, 99.99, 40]


def read_levels(path, levels=2, **settings):
    return read(path, levels=levels, level_order=LEVEL_ORDER, **settings)


def write_lobster(folder, rows=LOBSTER):
    for part, lines in zip(("message", "orderbook"), zip(*rows, strict=True), strict=True):
        (folder / NAME.format(part)).write_text("\n".join(filter(None, lines)))


@pytest.mark.parametrize("given", [NAME.format("message"), NAME.format("orderbook"), "*.csv", "day.zip"])
def test_lobster_dummies_and_halts(tmp_path, given):
    write_lobster(tmp_path)
    with zipfile.ZipFile(tmp_path / "day.zip", "w") as archive:
        for file in tmp_path.glob("*.csv"):
            archive.write(file, f"inner/{file.name}")
        archive.writestr("ReadMe.txt", "Sample files")
    market = read_levels(tmp_path / given)
    opening = pd.Timestamp("2024-07-01 13:30Z").value
    assert (market.times - opening).tolist() == [1, 10**9, 3 * 10**9, 8 * 10**9]
    assert (market.symbols, market.bid[0], market.ask[0]) == (("XYZ",), 100, 100.02)
    assert market.segment.tolist() == [0, 0, 0, 1]
    np.testing.assert_allclose(market.features[:2], [LEVELS, [100.02, 10, 100, 20, 100.02, 0, 99.99, 40]])
    assert market.counts == {
        "one-sided rows left out": 1,
        "rows in trading halts left out": 4,
        "gaps": 1,
        "rows with empty levels": 1,
    }


def test_a_lobster_file_can_begin_during_a_halt(tmp_path):
    write_lobster(tmp_path, LOBSTER[6:])
    assert len(read_levels(tmp_path)) == 1


def test_a_dummy_price_never_becomes_a_feature(tmp_path):
    write_lobster(tmp_path)
    with pytest.raises(BadInput, match=r"line 2, column 'ask_price_2'.*levels"):
        read(tmp_path, features="ask_price_*")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (("", FULL), "row for row"),
        (("34209,1,1,10,1000200,-1", ""), "row for row"),
        (("34209,1,1,10,1000200,-1", FULL.replace("1000200", "100.02")), "line 10, column 'ask_price_1'.*whole number"),
    ],
)
def test_a_damaged_lobster_pair_is_refused(tmp_path, last, message):
    write_lobster(tmp_path, [*LOBSTER, last])
    with pytest.raises(BadInput, match=message):
        read_levels(tmp_path)


def test_half_a_lobster_pair_is_refused(tmp_path):
    (tmp_path / NAME.format("orderbook")).write_text(FULL)
    with pytest.raises(BadInput, match=f"{NAME.format('message')} is not beside it"):
        read_levels(tmp_path)


def databento(prices, publishers=(2, 2)):
    columns = [f"{side}_{kind}_0{level}" for level in (0, 1) for side in ("ask", "bid") for kind in ("px", "sz")]
    levels = pd.DataFrame(prices, columns=columns).sort_index(axis=1, ascending=False)
    times = {"ts_recv": [1729511669000000001, 1729511669000000002], "ts_event": [1729511669000000000, 1]}
    return levels.assign(**times, publisher_id=publishers, symbol="XYZ")


@pytest.mark.parametrize(("units", "absent"), [(1, None), (10**9, 2**63 - 1)])
def test_databento_in_decimals_and_in_fixed_point(tmp_path, units, absent):
    full = [value if i % 2 or units == 1 else round(value * units) for i, value in enumerate(LEVELS)]
    databento([full, [*full[:6], absent, 0]]).to_csv(tmp_path / "a.csv", index=False)
    market = read_levels(tmp_path / "a.csv")
    np.testing.assert_allclose(market.features, [LEVELS, [*LEVELS[:6], 100, 0]])
    assert (market.times[1], market.bid[1], market.symbols) == (1729511669000000002, 100, ("XYZ",))


def test_two_venues_are_two_books():
    assert read_levels(databento([LEVELS, LEVELS], (2, 39))).symbols == ("XYZ@2", "XYZ@39")


def test_a_missing_price_with_a_size_is_damage_and_not_an_empty_level():
    with pytest.raises(BadInput, match=r"row 1 .*'bid_px_01'"):
        read_levels(databento([LEVELS, [*LEVELS[:6], None, 40]]))


@pytest.mark.parametrize(
    "names", [("{side}s[{zero}].price", "{side}s[{zero}].amount"), ("{side}Price{one}", "{side}_vol_{one}")]
)
def test_levels_are_found_by_name_and_given_in_the_stated_order(names):
    columns = [name.format(side=side, zero=i, one=i + 1) for i in (0, 1) for side in ("ask", "bid") for name in names]
    frame = pd.DataFrame([LEVELS], columns=columns).assign(timestamp=1598918403696000)
    market = read(frame, levels=2, level_order=["bid_size", "ask_price"])
    assert market.feature_names == ("bid_size_1", "ask_price_1", "bid_size_2", "ask_price_2")
    np.testing.assert_allclose(market.features[0], [20, 100.02, 40, 100.03])
    with pytest.raises(BadInput, match="levels = 3, but it has 2"):
        read_levels(frame, 3)


START = pd.Timestamp("2024-03-04 14:30Z").value


def write_dbn(path, records, schema=dbn.Schema.MBP_1, mapped=True):
    days = {"start_date": date(2024, 3, 4), "end_date": date(2024, 3, 5)}
    mapping = SimpleNamespace(raw_symbol="ESH4", intervals=[SimpleNamespace(**days, symbol="17")])
    kinds = (dbn.SType.RAW_SYMBOL, dbn.SType.INSTRUMENT_ID)
    metadata = dbn.Metadata("GLBX.MDP3", START, *kinds, schema, ["ESH4"], mappings=[mapping] * mapped)
    content = metadata.encode() + b"".join(map(bytes, records))
    path.write_bytes(pa.compress(content, "zstd", asbytes=True) if path.suffix == ".zst" else content)


def quote(row, flags=dbn.F_LAST, action=dbn.Action.ADD, ask=5000_250_000_000):
    level = dbn.BidAskPair(5000 * 10**9, ask, row + 1, 7)
    return dbn.MBP1Msg(1, 17, START - row, ask, 1, action, dbn.Side.BID, 0, START + row, flags, levels=level)


@pytest.mark.parametrize(("name", "mapped", "symbol"), [("a.mbp-1.dbn", True, "ESH4"), ("a.dbn.zst", False, "17")])
def test_dbn_is_read_and_is_refused_when_cut_short(tmp_path, name, mapped, symbol):
    write_dbn(tmp_path / name, map(quote, range(5000)), mapped=mapped)
    market = read_levels(tmp_path, 1)
    assert (market.symbols, market.counts) == ((symbol,), {})
    np.testing.assert_array_equal(market.times, START + np.arange(5000))
    np.testing.assert_array_equal(market.features, [[5000.25, 7, 5000, row + 1] for row in range(5000)])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(BadInput, match="cannot be read as DBN"):
        read_levels(tmp_path, 1)


def test_databentos_flags_are_heeded(tmp_path):
    last, trade = dbn.F_LAST, dbn.Action.TRADE
    records = [
        quote(0),
        quote(1, 0, trade),  # the book is still that of row 0
        quote(2, 0),
        quote(3, 0, trade),  # and here that of row 2
        quote(4),
        quote(5, ask=dbn.UNDEF_PRICE),
        quote(6, last | dbn.F_MAYBE_BAD_BOOK),
        quote(7, last | dbn.F_SNAPSHOT),
    ]
    write_dbn(tmp_path / "a.dbn", records)
    market = read_levels(tmp_path, 1)
    assert ((market.times - START).tolist(), market.segment.tolist()) == ([0, 1, 4, 7], [0, 0, 0, 1])
    assert market.counts == {
        "half-updated books left out": 2,
        "books flagged as bad left out": 1,
        "one-sided rows left out": 1,
        "gaps": 1,
    }


def test_a_feed_that_marks_no_events_end_keeps_its_rows():
    assert len(read_levels(databento([LEVELS, LEVELS]).assign(flags=0, action="A"))) == 2


def test_padded_actions_are_read():
    assert not read_levels(databento([LEVELS, LEVELS]).assign(flags=[128, 0], action=[" A", " T"])).counts


def test_dbn_bars(tmp_path):
    prices = [units * 10**8 for units in (10, 13, 9, 12)]
    bars = [dbn.OHLCVMsg(dbn.RType.OHLCV_1S, 1, 17, START + row * 10**9, *prices, 5) for row in range(3)]
    write_dbn(tmp_path / "a.dbn", bars, dbn.Schema.OHLCV_1S)
    market = read(tmp_path, price="close", features=["high", "volume"])
    assert market.mid.tolist() == [1.2] * 3
    np.testing.assert_allclose(market.features, [[1.3, 5]] * 3)


def test_dbn_names_its_extra_and_a_file_that_is_none(tmp_path, monkeypatch):
    (tmp_path / "a.dbn").write_text("ts,bid,ask\n" * 100)
    with pytest.raises(BadInput, match="cannot be read as DBN"):
        read(tmp_path)
    monkeypatch.setitem(sys.modules, "databento_dbn", None)
    with pytest.raises(BadInput, match=r"sparsegate\[databento\]"):
        read(tmp_path)


def test_tardis_quotes_go_by_the_time_of_receipt(tmp_path):
    (tmp_path / "a.csv").write_text(
        "exchange,symbol,timestamp,local_timestamp,ask_amount,ask_price,bid_price,bid_amount\n"
        "venue,XYZ,1709251201489000,1709251201491993,4,10.5,10.25,2\n"
        "venue,XYZ,1709251201400000,1709251201491994,5,10.5,10.25,3\n"
    )
    market = read_levels(tmp_path, 1)
    assert market.times.tolist() == [1709251201491993000, 1709251201491994000]
    assert market.features.tolist() == [[10.5, 4, 10.25, 2], [10.5, 5, 10.25, 3]]


@pytest.mark.parametrize("columns", ["local_timestamp is_snapshot side price", "ts_recv action price order_id"])
def test_changes_to_a_book_are_no_book(columns):
    with pytest.raises(BadInput, match="incremental"):
        read(pd.DataFrame(1, [0], columns.split()), price="price")


@pytest.mark.parametrize(
    "header", ["", "update_id,best_bid_price,best_bid_qty,best_ask_price,best_ask_qty,transaction_time,event_time\n"]
)
def test_binance_book_tickers_are_put_in_order(tmp_path, header):
    rows = [(1, 5), (4, 9), (3, 7), (2, 7)]
    lines = "".join(f"{n},10.25,{n},10.5,8,1705276800000,170527680000{ms}\n" for n, ms in rows)
    with zipfile.ZipFile(tmp_path / "XYZUSDT-bookTicker-2024-01-15.zip", "w") as archive:
        archive.writestr("XYZUSDT-bookTicker-2024-01-15.csv", header + lines)
    (tmp_path / "XYZUSDT-bookTicker-2024-01-15.zip.CHECKSUM").write_text("0123")
    market = read_levels(tmp_path, 1)
    assert (market.symbols, market.counts) == (("XYZUSDT",), {})
    assert (market.times // 10**6 - 1705276800000).tolist() == [5, 7, 7, 9]
    assert market.features.tolist() == [[10.5, 8, 10.25, n] for n in (1, 2, 3, 4)]


def test_a_binance_header_gives_the_order_of_its_columns(tmp_path):
    (tmp_path / "XYZ-bookTicker-2024-01.csv").write_text(
        "update_id,best_bid_price,best_ask_qty,best_ask_price,best_bid_qty,transaction_time,event_time\n"
        "1,10.25,8,10.5,3,1705276800000,1705276800005\n"
    )
    assert read_levels(tmp_path, 1).features.tolist() == [[10.5, 8, 10.25, 3]]


@pytest.mark.parametrize(
    ("symbol", "levels", "rows"), [("GOOG", 10, 147_916), ("AMZN", 5, 155_935), ("MSFT", 50, 1000)]
)
def test_real_lobster_files(shared, symbol, levels, rows):
    path = min((shared / "data").glob(f"*{symbol}*"))
    files = sorted(zipfile.Path(path).iterdir() if path.suffix == ".zip" else path.parent.glob("MSFT*"), key=str)
    messages, book = (
        pd.read_csv(file if symbol == "MSFT" else file.open(), header=None) for file in files if ".csv" in file.name
    )
    market = read_levels(path, levels)
    assert (len(market), market.symbols, market.counts) == (rows, (symbol,), {})
    np.testing.assert_array_equal(market.features, (book / ([1e4, 1] * 2 * levels)).to_numpy(np.float32))
    np.testing.assert_array_equal(market.bid, book[2] / 1e4)
    seconds = (market.times - pd.Timestamp("2012-06-21 04:00Z").value) / 1e9
    np.testing.assert_allclose(seconds, messages[0], rtol=0, atol=1e-9)


def test_the_real_databento_file_is_refused_only_for_its_corrupt_column(shared):
    path = shared / "data/databento_mbp10_aapl.csv.gz"
    frame, market = pd.read_csv(path), read_levels(path, 2)
    columns = [f"{field}_0{level}" for level in (0, 1) for field in ("ask_px", "ask_sz", "bid_px", "bid_sz")]
    np.testing.assert_array_equal(market.features, frame[columns].to_numpy(np.float32))
    assert market.times.tolist() == [pd.Timestamp(text).value for text in frame.ts_recv]
    assert len(read(path, features=["ask_px_*", "bid_px_03"])) == 5000
    with pytest.raises(BadInput, match="line 22, column 'bid_px_02'"):
        read_levels(path, 3)


def test_the_real_tardis_file(shared):
    path = shared / "data/tardis_book_snapshot_5_btcusdt.csv.gz"
    frame, market = pd.read_csv(path), read_levels(path, 5)
    np.testing.assert_array_equal(market.features, frame.iloc[:, 4:].to_numpy(np.float32))
    np.testing.assert_array_equal(market.times, frame.local_timestamp * 1000)
    assert read(path, features="asks[*].price").feature_names == tuple(frame.columns[4::4])
