"""The same rows give the same market, however they are cut into files and chunks and wherever those are kept."""

import gc
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from books import assert_holds, book, read

from sparsegate.parity.data import arrays, columnar, passes
from sparsegate.parity.data.read import open_market
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.errors import BadInput


def assert_same(found, expected):
    np.testing.assert_equal(vars(found) | {"source": ""}, vars(expected) | {"source": ""})


@pytest.mark.parametrize("seed", range(4))
def test_rows_sorted_by_symbol_may_be_cut_into_files_anywhere(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    frames = (book(60, f"2024-01-25 14:30:{rng.integers(30):02}", seed).assign(symbol=name) for name in "ABCD")
    frame = pd.concat(frames).assign(ts=lambda rows: rows.ts.dt.floor("3s"))
    for name, places in zip(rng.permutation(9), np.array_split(np.arange(len(frame)), 9), strict=True):
        frame.iloc[places].to_parquet(tmp_path / f"{name}.parquet", index=False)
    expected = read(frame)
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 25)
    assert_same(read(tmp_path), expected)


def test_contracts_that_trade_at_once_may_have_a_file_each(tmp_path):
    frames = {name: book(seed=seed).assign(symbol="ES", contract=name) for seed, name in enumerate(("H4", "M4"))}
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    market = read(tmp_path)
    assert market.symbols == ("ES@H4", "ES@M4")
    assert_same(market, read(pd.concat(frames.values()).sort_values("ts", kind="stable")))


@pytest.mark.parametrize("inputs", [{"features": "f_*"}, {"function": "mine.py:make"}])
@pytest.mark.parametrize("holiday", ["a.csv", "z.parquet"])
def test_a_file_with_no_rows_changes_nothing(tmp_path, holiday, inputs):
    (tmp_path / "mine.py").write_text("def make(book):\n    return book[['f_0']].diff()\n")
    frame, settings = book(), {"timezone": "Asia/Tokyo"} | inputs
    frame.to_parquet(tmp_path / "b.parquet")
    getattr(frame[:0], f"to_{holiday[2:]}")(tmp_path / holiday, index=False)
    market = read(tmp_path, tmp_path, **settings)
    assert market.zone == "Asia/Tokyo"
    assert_same(market, read(frame, tmp_path, **settings))


def test_an_instrument_is_the_same_when_its_number_was_saved_as_a_float(tmp_path):
    frame = book().assign(instrument_id=17)
    frame[:20].to_csv(tmp_path / "a.csv", index=False)
    frame[20:].astype({"instrument_id": float}).to_csv(tmp_path / "b.csv", index=False)
    assert_same(read(tmp_path), read(frame))


def test_a_pattern_skips_hidden_folders_that_it_does_not_name(tmp_path):
    days = {"day": book(), "day/_temporary": book(start="2024-01-26 14:30")}
    for folder, frame in days.items():
        (tmp_path / folder).mkdir()
        frame.to_parquet(tmp_path / folder / "part.parquet")
    assert_holds(read(tmp_path / "**/*.parquet"), days["day"])
    assert_holds(read(tmp_path / "*/_temporary/*.parquet"), days["day/_temporary"])


def test_a_file_that_changes_while_it_is_read_puts_no_features_on_other_rows(tmp_path, monkeypatch):
    frame, values = book(), passes.JoinedTables.values
    frame[20:].to_csv(tmp_path / "b.csv", index=False)

    def rewritten_with(rows):
        frame[:20].to_csv(tmp_path / "a.csv", index=False)

        def after_a_change(self):
            frame.assign(f_0=frame.f_0.where(frame.index < 20, 7))[:rows].to_csv(tmp_path / "a.csv", index=False)
            return values(self)

        monkeypatch.setattr(passes.JoinedTables, "values", after_a_change)
        return read(tmp_path)

    assert_holds(rewritten_with(30), frame)
    with pytest.raises(BadInput, match=r"a\.csv: it shrank from 20 rows to 10"):
        rewritten_with(10)


def test_a_book_that_trades_below_zero_does_so_in_every_chunk(monkeypatch):
    bid = np.r_[np.linspace(-0.5, -0.01, 50), np.resize([-0.01, 0, 0.01, 0], 11_950)].round(2)
    frame = book(len(bid)).assign(bid=bid, ask=bid + 0.02)
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 3000)
    assert_holds(read(frame), frame)


@pytest.mark.parametrize("apart", [0.2, 0.5, 30])
def test_two_books_that_are_mixed_for_a_short_while_are_never_traded_as_one(apart):
    rng = np.random.default_rng(0)
    bid = 100 + rng.integers(-1, 2, 40_000).cumsum() / 100
    bid[20_000:21_000] += apart * rng.integers(0, 2, 1000)
    frame = book(len(bid)).assign(bid=bid, ask=bid + 0.01)
    with pytest.raises(BadInput, match="cannot be one market"):
        read(frame[20_000:21_000])
    market = read(frame)
    assert abs(np.diff(market.mid))[np.diff(market.segment) == 0].max() < 0.1
    assert not np.diff(market.segment[:20_000]).any()
    assert not np.diff(market.segment[-18_000:]).any()


def test_two_ticks_at_one_time_in_the_repeated_hour_are_not_set_an_hour_apart():
    times = [*pd.date_range("2024-11-03 00:59", periods=38, freq="s"), *[pd.Timestamp("2024-11-03 01:30")] * 2]
    with pytest.raises(BadInput, match="does not show on which side"):
        read(book().assign(ts=times), timezone="America/New_York")


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y"])
@pytest.mark.parametrize("time", ["ts", ["day", "clock"]])
def test_a_date_that_shows_its_order_settles_all_later_chunks(monkeypatch, time, spelling):
    frame = book(288).assign(ts=pd.date_range("2024-01-31", periods=288, freq="h", tz="Asia/Tokyo"))
    day, clock = frame.ts.dt.strftime(spelling), frame.ts.dt.strftime("%H:%M")
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 20)
    monkeypatch.setattr(columnar, "BATCH_ROWS", 10)
    spelled = frame.assign(ts=day + " " + clock, day=day, clock=clock)
    assert_holds(read(spelled, time=time, timezone="Asia/Tokyo"), frame)


def test_a_nan_is_the_largest_value_in_any_chunk(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 2)
    np.testing.assert_equal(arrays.largest(np.array([1, 2, 0, np.nan, 3])), (np.nan, 3))


@pytest.mark.skipif(not Path("/dev/shm").is_mount(), reason="needs a tmpfs")
def test_a_temporary_folder_in_memory_counts_against_the_memory_limit(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert len(open_market(DataSettings(features="f_*", memory_limit_gb=1e-3), Path(), book(2000))) == 2000
    with pytest.raises(BadInput, match=r"too large.*/dev/shm is memory.*TMPDIR"):
        open_market(DataSettings(features="f_*", memory_limit_gb=1e-4), Path(), book(2000))


def test_a_full_disk_is_named_once_and_no_file_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "unraisablehook", (later_errors := []).append)
    stored, limits = arrays.DiskArray(np.uint8), resource.getrlimit(resource.RLIMIT_FSIZE)
    stored.append(np.zeros(2 * arrays.SPOOLED_BYTES, np.uint8))
    assert not list(tmp_path.iterdir())
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(stored), limits[1]))
    try:
        with pytest.raises(OSError, match=f"{tmp_path}.*TMPDIR"):
            stored.append(np.zeros(10, np.uint8))
        del stored
        gc.collect()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not later_errors
