"""Data that is longer than a chunk is read, split and sampled on disk, with the results from memory."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from books import book, read

from sparsegate.parity.data import arrays, columnar
from sparsegate.parity.data.arrays import LazyArray
from sparsegate.parity.data.read import open_market
from sparsegate.parity.data.sampling import in_memory
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import after, rolling, split
from sparsegate.parity.errors import BadInput

FUNCTIONS = """
def lags(book):
    return book[["f_0", "bid"]].rolling(20).mean()

def everything(book):
    return book[["f_0"]].expanding().sum()
"""


@pytest.fixture
def short_chunks(monkeypatch):
    def use(rows):
        monkeypatch.setattr(arrays, "CHUNK_ROWS", rows)
        monkeypatch.setattr(columnar, "BATCH_ROWS", rows // 3)

    return use


def opened(source, root, **settings):
    return open_market(DataSettings(**{"features": "f_*"} | settings), root, source)


def assert_same(stored, market):
    assert isinstance(stored.features, LazyArray)
    for name, value in vars(stored.load()).items():
        np.testing.assert_equal(value, getattr(market, name), name)


def irregular_days(rng):
    """Three symbols over three days, with crossed rows, stub quotes, empty rows and a change of contract."""
    frames = []
    for day in range(3):
        for number, symbol in enumerate("CAB"):
            frame = book(int(rng.integers(200, 500)), f"2024-01-2{day + 3} 14:30", seed=3 * day + number)
            frame["bid"] = 100 * (1 + number) + rng.integers(-1, 2, len(frame)).cumsum() / 100
            frame["ask"] = frame.bid + rng.choice([0.01, -0.01, 900, np.nan], len(frame), p=[0.94, 0.02, 0.02, 0.02])
            contract = 2 * number + (day > 1)
            frames.append(frame.assign(symbol=symbol, contract=contract, label=frame.index % 3, out=frame.f_0))
    return pd.concat(frames).sort_values("ts", kind="stable")


@pytest.mark.parametrize("layout", ["one file", "days", "symbols"])
@pytest.mark.parametrize("function", [None, "mine.py:lags"])
def test_any_chunks_and_files_give_the_market_from_memory(tmp_path, short_chunks, layout, function):
    rng = np.random.default_rng(len(layout))
    frame, folder = irregular_days(rng), tmp_path / "data"
    folder.mkdir()
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    files = {"one file": frame.ts.dt.year, "days": 99 - frame.ts.dt.day, "symbols": frame.symbol}[layout]
    for name, part in frame.groupby(files.to_numpy()):
        part.to_parquet(folder / f"{name}.parquet", index=False)
    settings = {"features": "f_*", "function": function, "label": "label", "recorded": ["out"], "window": 4}
    market = read(frame, tmp_path, **settings)
    assert {"crossed rows left out", "stub quotes left out", "gaps"} <= market.counts.keys()
    edge = int(np.median(market.times))

    def splits(of):
        return [split(of, 4, 2, None), after(of, 4, 2, None, edge), *rolling(of, 4, 2, None, 2)]

    expected = splits(market)
    short_chunks(int(rng.integers(90, 300)))
    stored = opened(folder, tmp_path, **settings)
    assert_same(stored, replace(market, source=str(folder)))
    for found, wanted in zip(splits(stored), expected, strict=True):
        np.testing.assert_equal({name: rows[:] for name, rows in found.parts.items()}, wanted.parts)


@pytest.mark.parametrize("rows", [150, 204, 330])
def test_the_hour_that_autumn_repeats_may_lie_across_chunks(tmp_path, short_chunks, rows):
    frame = book(2000).assign(ts=pd.date_range("2024-11-02 18:00Z", periods=2000, freq="min"))
    local = frame.assign(ts=frame.ts.dt.tz_convert("America/New_York").dt.tz_localize(None))
    short_chunks(rows)
    assert opened(local, tmp_path, timezone="America/New_York").times[:].tolist() == [ts.value for ts in frame.ts]


@pytest.mark.parametrize(("column", "value"), [("ts", "never"), ("bid", np.inf), ("f_1", np.nan)])
def test_a_fault_in_a_later_chunk_is_named_by_its_own_row(tmp_path, short_chunks, column, value):
    frame = book(2000).astype({"ts": str})
    frame.loc[1234, column] = value
    short_chunks(120)
    with pytest.raises(BadInput, match=f"row 1,234 .*'{column}'"):
        opened(frame, tmp_path)


def test_a_stretch_too_long_for_memory_is_computed_in_parts_or_refused(tmp_path, short_chunks):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    market = read(book(3000), tmp_path, function="mine.py:lags", features="f_*")
    short_chunks(500)
    assert_same(opened(book(3000), tmp_path, function="mine.py:lags", memory_limit_gb=1e-4), market)
    with pytest.raises(BadInput, match=r"f_0 cannot be computed from the last .*memory_limit_gb"):
        opened(book(3000), tmp_path, function="mine.py:everything", memory_limit_gb=1e-4)


def test_data_too_large_for_the_disk_is_refused_before_it_is_read(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(BadInput, match=r"too large.*TMPDIR"):
        opened(book(2000).assign(f_0=np.nan), tmp_path)


def test_the_sample_is_bounded_and_keeps_what_is_rare(tmp_path, short_chunks):
    frame = book(200_000).assign(symbol="MAIN")
    frame.loc[50_123:50_152, "f_1"] += 500
    frame.loc[70_000:70_019, "symbol"] = "THIN"
    short_chunks(8192)

    def sampled(frame):
        stored = opened(frame, tmp_path)
        parts = split(stored, 3, 1, None)
        return stored, parts, *in_memory(stored, parts, 3, 1)

    stored, parts, market, sample = sampled(frame)
    assert len(market) < 3 * 8192
    calibration = market.features[sample.calibration]
    assert (calibration[:, 1] > 400).sum() == 30
    assert set(market.symbol[sample.calibration]) == {0, 1}
    for name, rows in sample.parts.items():
        assert market.time_range(rows) == stored.time_range(parts.parts[name])
        places = frame.ts.dt.as_unit("ns").astype("int64").searchsorted(market.times[rows])
        own = market.symbol[rows] == 0
        assert (frame.f_0.to_numpy()[places - 2] == market.features[rows - 2, 0])[own].mean() > 0.999
    frame.loc[160_000:, "f_0"] *= 50
    _, _, other, again = sampled(frame)
    np.testing.assert_array_equal(other.features[again.calibration], calibration)
