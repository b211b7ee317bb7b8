"""Every format, and every untidy spelling of a text file, gives the clean table or a message."""

import gzip
import re
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from books import assert_holds, book, read

from sparsegate.parity.data import files, text
from sparsegate.parity.data.read import read_market
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.errors import BadInput

CLEAN = book().to_csv(index=False)


def write_compressed(frame, path, codec):
    with pa.CompressedOutputStream(str(path), codec) as stream:
        stream.write(frame.to_csv(index=False).encode())


def write_npz(frame, path):
    np.savez(path, ts=frame.ts.dt.tz_localize(None).to_numpy(), **{name: frame[name] for name in frame.columns[1:]})


WRITERS = {
    "a.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=7),
    "indexed.PARQUET": lambda frame, path: frame.set_index("ts").rename_axis(None).to_parquet(path),
    "a.feather": lambda frame, path: frame.to_feather(path, chunksize=7),
    "a.npz": write_npz,
    **dict.fromkeys(("a.csv", "a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zip", "a.txt"), pd.DataFrame.to_csv),
    "a.csv.zst": lambda frame, path: write_compressed(frame, path, "zstd"),
    "a.csv.lz4": lambda frame, path: write_compressed(frame, path, "lz4"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_read_and_is_refused_when_cut_short(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](book(), path)
    assert_holds(read(path), book())
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(BadInput, match=name):
        read(path)


def test_a_live_frame_is_read_and_left_alone():
    frame = book(20_000).set_index("ts")
    before = frame.copy()
    assert_holds(read(frame), book(20_000))
    pd.testing.assert_frame_equal(frame, before)


def test_an_npz_matrix_keeps_its_order_and_objects_are_never_unpickled(tmp_path):
    frame, x = book(), np.arange(40 * 12.0).reshape(40, 12)
    times = frame.ts.dt.as_unit("ns").astype("int64")
    np.savez(tmp_path / "a.npz", time=times, bid=frame.bid, ask=frame.ask, X=x, odd=np.array([{}] * 40))
    market = read(tmp_path / "a.npz", features="X")
    np.testing.assert_array_equal(market.features, x)
    assert not market.notes
    with pytest.raises(BadInput, match="'odd' holds pickled objects"):
        read(tmp_path / "a.npz", features=["odd"])


def with_thousands(mark, decimal, separator):
    spell = lambda number: f"{number:,}".translate({ord(","): mark, ord("."): decimal})  # noqa: E731
    return book().to_csv(index=False, sep=separator, float_format=spell)


UNTIDY = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": book().to_csv(index=False, sep=" "),
    "padded": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "quoted": book().to_csv(index=False, quoting=1),
    "title": "Order book export for the desk\nMade by,me\n\n" + CLEAN,
    "padded title": "Order book,,,,,\n,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n   \n", 3) + ",,,,,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "decimal comma": book().to_csv(index=False, sep=";", decimal=","),
    "thousands commas": with_thousands(",", ".", ","),
    "thousands points": with_thousands(".", ",", ";"),
    "typographic minus": CLEAN.replace(",-", ",\u2212"),
}


@pytest.mark.parametrize("kind", UNTIDY)
def test_untidy_text_gives_the_clean_table(tmp_path, kind):
    (tmp_path / "a.csv").write_bytes(UNTIDY[kind].encode())
    assert_holds(read(tmp_path / "a.csv"), book())


@pytest.mark.parametrize(("mark", "decimal", "bid"), [(",", ",", 1.234), (",", ".", 1234), (".", ",", 1234)])
def test_an_unclear_decimal_mark_is_asked_for(tmp_path, mark, decimal, bid):
    (tmp_path / "a.csv").write_text(f"ts;bid;ask;f_0\n2024-01-25;1{mark}234;1{mark}235;7\n")
    with pytest.raises(BadInput, match=r"line 2, column 'bid'.*\[data\] decimal"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", decimal=decimal).bid.tolist() == [bid]


def test_another_encoding_is_asked_for(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, encoding="utf-16")
    with pytest.raises(BadInput, match=r"\[data\] encoding"):
        read(tmp_path / "a.csv")
    assert_holds(read(tmp_path / "a.csv", encoding="utf-16"), book())


def test_header_line_settles_a_title_as_wide_as_the_table(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c,d,e,f\n" + CLEAN)
    with pytest.raises(BadInput, match="header_line"):
        read(tmp_path / "a.csv")
    assert_holds(read(tmp_path / "a.csv", header_line=2), book())


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1 2.5", "line 34, column 'f_2': '1 2.5' is not a number"),
        ("", "line 34, column 'f_2': the value is missing"),
        ("1e300", "line 34, column 'f_2': the value is infinite, or too large"),
        ("1,5", "line 34: 7 fields where the table has 6"),
    ],
)
def test_a_bad_cell_is_named_by_its_line_in_the_file(tmp_path, monkeypatch, cell, message):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 300)
    lines = CLEAN.splitlines()
    lines[30] = f"{lines[30].rpartition(',')[0]},{cell}"
    (tmp_path / "a.csv").write_text("\n".join(["Title", *lines[:9], "", ",,,,,", *lines[9:]]))
    with pytest.raises(BadInput, match=re.escape(f"a.csv, {message}")):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("path", ["days", "days/*.parquet", "**/day*.parquet"])
def test_daily_files_go_by_time_whatever_their_names(tmp_path, path):
    root = tmp_path / "odd [name]"
    (root / "days").mkdir(parents=True)
    days = [book(start=f"2024-01-{day}", seed=day) for day in (9, 10, 11)]
    for number, day in zip((9, 10, 11), days, strict=True):
        day.to_parquet(root / f"days/day{number}.parquet")
    for stray in ("README.txt", "_SUCCESS", "day9.parquet.md5", "._day9.parquet"):
        (root / "days" / stray).write_text("not data")
    market = read_market(DataSettings(path=path, features="f_*"), root)
    assert_holds(market, pd.concat(days))
    assert market.segment.tolist() == [0] * 40 + [1] * 40 + [2] * 40
    assert market.counts == {"gaps": 2}


def test_files_that_overlap_are_refused_unless_they_are_other_symbols(tmp_path):
    for seed, symbol in enumerate(["MSFT", "AAPL"]):
        book(seed=seed).to_csv(tmp_path / f"{symbol}_day.csv")
    with pytest.raises(BadInput, match=r"MSFT_day.csv, line 2: time runs backwards.*AAPL_day.csv, line 41"):
        read(tmp_path)
    market = read(tmp_path, symbol_in_path="([A-Z]+)_day")
    assert market.symbols == ("AAPL", "MSFT")
    assert_holds(market, pd.concat([book(seed=1), book(seed=0)]))


def test_partition_folders_give_the_symbol(tmp_path):
    pd.concat([book().assign(symbol="B"), book().assign(symbol="A")]).to_parquet(tmp_path, partition_cols=["symbol"])
    assert read(tmp_path).symbols == ("A", "B")


def test_files_with_other_features_are_refused(tmp_path):
    book().to_parquet(tmp_path / "a.parquet")
    book(start="2024-02-01").rename(columns={"f_2": "f_9"}).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(BadInput, match="only one has f_2, f_9"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.npz", "a.csv", "a.csv.gz"])
def test_too_much_data_is_refused_before_a_feature_is_read(tmp_path, name):
    WRITERS[name](book(2000).assign(f_0=np.nan), tmp_path / name)
    with pytest.raises(BadInput, match=r"too large.*memory_limit_gb"):
        read(tmp_path / name, memory_limit_gb=1e-4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "ts,bid,ask,f_0\n", "too few rows"),
        ("a.xlsx", "x", "xlsx files are not read"),
        ("a.csv", "a,b,c," * 400_000, "longer than the limit"),
        ("Train_Dst_ZScore.txt", ("  3.18e-01" * 500 + "\n") * 149, "FI-2010. Normalised prices allow no PnL"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_with_no_usable_table_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(BadInput, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("path", "message"), [("no.csv", "no such file"), ("*.csv", "no file matches"), (".", "no market")]
)
def test_a_path_with_no_files_says_so(tmp_path, path, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path / path)


@pytest.mark.parametrize("block", [300, 1 << 22])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("opened", [[20], [20, 21], [20, 30]], ids=str)
def test_an_unclosed_quote_is_named(tmp_path, monkeypatch, opened, first, block):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block)
    frame = book()
    frame.insert(0 if first else 6, "note", ["Qodd lot" if row in opened else "x" for row in frame.index])
    (tmp_path / "a.csv").write_text(frame.to_csv(index=False).replace("Q", '"'))
    with pytest.raises(BadInput, match="line 22: a quote is not closed"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("block", [100, 1 << 22])
def test_a_quoted_cell_may_hold_line_breaks(tmp_path, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block)
    book().assign(note=['one, "two"\n\nthree\nfour', "x", "y", "z"] * 10).to_csv(tmp_path / "a.csv", index=False)
    market = read(tmp_path / "a.csv")
    assert_holds(market, book())
    assert not market.counts


@pytest.mark.parametrize("block", [100, 1 << 22])
@pytest.mark.parametrize("kind", UNTIDY)
def test_every_line_is_used_or_counted(tmp_path, monkeypatch, kind, block):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block)
    (tmp_path / "a.csv").write_bytes(UNTIDY[kind].encode())
    market = read(tmp_path / "a.csv")
    assert 1 + len(market) + sum(market.counts.values()) == len(UNTIDY[kind].splitlines())


def peak_bytes_until_refused(path, message, **settings):
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=message):
            read(path, **settings)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("rows", "filler", "message"),
    [(0, b"1,", "line 2: longer than"), (200, b"1,", "line 202: longer than"), (200, b"\n\n", "more empty lines")],
)
def test_a_gzip_that_expands_hugely_is_refused_early(tmp_path, rows, filler, message):
    start, member = (gzip.compress(part) for part in (book(rows).to_csv().encode(), filler * 2**20))
    (tmp_path / "a.csv.gz").write_bytes(start + member * 1000)
    assert peak_bytes_until_refused(tmp_path / "a.csv.gz", message) < 1e8


def test_a_zip_that_expands_hugely_is_refused_unopened(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGE_ZIP", 10**6)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", CLEAN + CLEAN.splitlines(keepends=True)[-1] * 10**5)
    assert peak_bytes_until_refused(tmp_path / "a.zip", "expands from .* the limit is 200 times") < 1e6


@pytest.mark.parametrize("column", ["ts", "symbol", "f_0"])
def test_a_huge_cell_is_not_copied_into_every_row(tmp_path, column):
    frame = book(5000).assign(**{column: pd.Categorical.from_codes([0] * 5000, ["1" * 10**6])})
    pq.write_table(pa.table(frame), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(BadInput, match=f"'{column}': a cell is longer than the limit"):
        read(tmp_path / "a.parquet")


def test_an_npz_array_is_measured_before_it_is_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", ts=1_700_000_000 + np.arange(9), bid=[1] * 9, ask=[2] * 9, X=np.zeros((9, 2000)))
    with pytest.raises(BadInput, match=r"\['X'\] take .*memory_limit_gb"):
        read(tmp_path / "a.npz", features=["X[0]"], memory_limit_gb=1e-4)
