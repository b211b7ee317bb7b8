"""Times in each usual spelling, unit and zone."""

from datetime import date, datetime

import pandas as pd
import pytest
from books import assert_holds, book, read

from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.errors import BadInput

BOOK = book()
NANOSECONDS = BOOK.ts.dt.as_unit("ns").astype("int64")
LOCAL = BOOK.ts.dt.tz_convert("America/New_York")


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S,%f",
        "%Y-%m-%d %H:%M:%S.%f UTC",
        "%Y/%m/%d %H:%M:%S.%f",
        "%d/%m/%Y %H:%M:%S.%f",
        "%d.%m.%Y %H:%M:%S.%f",
        "%m/%d/%Y %I:%M:%S.%f %p",
        "%b %-d, %Y %-I:%-M:%-S.%f p.m.",
        "%d %b %Y %H:%M:%S.%f",
        "%d-%b-%y %H:%M:%S.%f",
        "%Y%m%d %H:%M:%S.%f",
        "%Y%m%d-%H:%M:%S.%f",
        "%Y.%m.%dD%H:%M:%S.%f",
    ],
)
def test_spellings(spelling):
    assert_holds(read(BOOK.assign(ts=BOOK.ts.dt.strftime(spelling).str.replace(".000000", ""))), BOOK)


@pytest.mark.parametrize("spelling", ["%Y/%m/%d %H:%M:%S.%f", "%Y.%m.%d %H:%M:%S.%f", "%m/%d/%Y %H:%M:%S.%f"])
def test_an_early_day_is_not_swapped_with_its_month(spelling):
    early = book(start="2024-02-01")
    assert_holds(read(early.assign(ts=early.ts.dt.strftime(spelling)), day_first=spelling.startswith("%Y")), early)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("counts", [NANOSECONDS / 1e9, NANOSECONDS // 10**6, NANOSECONDS // 1000, NANOSECONDS])
def test_the_epoch_unit_is_the_one_that_gives_a_plausible_date(counts, text):
    market = read(BOOK.assign(ts=counts.astype(str) if text else counts))
    assert abs(market.times - NANOSECONDS).max() <= (500 if counts.dtype == float else 0)


def test_nanoseconds_survive():
    assert read(BOOK[:1].assign(ts="25/01/2024 14:30:00.123456789")).times[0] == NANOSECONDS[0] + 123456789
    assert read(BOOK[:1].assign(ts=str(NANOSECONDS[0] + 1))).times[0] == NANOSECONDS[0] + 1


def test_an_ambiguous_date_is_asked_about():
    early = book(start="2024-02-01")
    spelled = early.assign(ts=early.ts.dt.strftime("%d/%m/%Y %H:%M:%S.%f"))
    with pytest.raises(BadInput, match=r"row 0 .*'01/02/2024.*day_first"):
        read(spelled)
    assert_holds(read(spelled, day_first=True), early)
    assert_holds(read(spelled, time_format="%d/%m/%Y %H:%M:%S.%f"), early)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["13/01/2024 10:00", "01/14/2024 10:00"], "row 1 .* cannot have its day first"),
        (["24/01/25 10:00", "24/01/25 10:01"], "row 0 .*time_format"),
        (["2024-01-25 10:00", "Total"], "row 1 .*'Total' is not a time"),
        (["2024-01-25 10:00", None], "row 1 .*the time is missing"),
        (["2024-01-25 10:00:00Z", "2024-01-25 10:01:00"], "row 1 .*has no time zone"),
        (["2024-01-25 10:00:00 EST", "2024-01-25 10:01:00 EST"], "row 0 .*is not a time"),
        ([45316.6, 45316.7], "time_unit.*serial dates"),
        ([1706193000, 1706193001, 1706193002000], "row 2 .*out of range"),
        ([1706193001, 1706193000], "row 1 .*time runs backwards by 1 s"),
    ],
)
def test_bad_times_are_named(cells, message):
    with pytest.raises(BadInput, match=message):
        read(book(len(cells)).assign(ts=cells))


@pytest.mark.parametrize("times", [LOCAL, LOCAL.astype(str), LOCAL.dt.tz_localize(None), LOCAL.dt.strftime("%F %T.%f")])
def test_local_times_become_utc(times):
    assert_holds(read(BOOK.assign(ts=times), timezone="America/New_York"), BOOK)


@pytest.mark.parametrize("day", ["2024-01-25", 20240125, date(2024, 1, 25)])
@pytest.mark.parametrize("clock", [BOOK.ts.dt.time, BOOK.ts.dt.strftime("%T.%f")])
def test_a_date_column_and_a_time_column_are_joined(day, clock):
    assert_holds(read(BOOK.drop(columns="ts").assign(Date=day, Time=clock)), BOOK)


def test_a_time_of_day_takes_its_date_from_the_file_name(tmp_path):
    BOOK.assign(ts=(LOCAL - LOCAL.dt.normalize()).dt.total_seconds()).to_csv(tmp_path / "book_20240125.csv")
    assert_holds(read(tmp_path, time_unit="s", timezone="America/New_York"), BOOK)


def test_trained_until_is_never_hours_out_silently():
    with pytest.raises(BadInput, match="trained_until names no zone"):
        read(BOOK.assign(ts=LOCAL), trained_until=datetime(2024, 1, 25, 9, 30))
    naive = BOOK.assign(ts=LOCAL.dt.tz_localize(None))
    with pytest.raises(BadInput, match=r"Set \[data\] timezone"):
        read(naive, trained_until="2024-01-25T09:30:00-05:00")
    assert "read as UTC" in read(naive, trained_until="2024-01-25T09:30:00Z").notes[0]


def test_a_bare_date_trains_until_the_end_of_that_local_day():
    settings = DataSettings(features="f_*", trained_until=date(2024, 1, 25), timezone="America/New_York")
    assert settings.trained_until == pd.Timestamp("2024-01-26 04:59:59.999999Z")
    assert DataSettings(**settings.model_dump(mode="json")).trained_until == settings.trained_until


@pytest.mark.parametrize(
    ("spelling", "hours"),
    [
        ("%Y-%m-%d %H:%M:%S.%f GMT+0900", 9),
        ("%Y-%m-%d %H:%M:%S.%f UTC-03:30", -3.5),
        ("%Y-%m-%dT%H:%M:%S.%f+09:00", 9),
        ("%Y%m%dT%H%M%S.%f-0500", -5),
        ("%d %B %Y %I:%M:%S.%f %p +11", 11),
        ("%a %b %d %Y %H:%M:%S.%f GMT+0900 (Japan Standard Time)", 9),
        ("%a %b %d %H:%M:%S.%f -0500 %Y", -5),
    ],
)
def test_an_offset_is_hours_ahead_of_utc_and_gives_the_zone(spelling, hours):
    market = read(BOOK.assign(ts=(BOOK.ts + pd.Timedelta(hours=hours)).dt.strftime(spelling)))
    assert_holds(market, BOOK)
    assert pd.Timestamp(0, tz=market.zone).utcoffset() == pd.Timedelta(hours=hours)


def test_the_zone_is_the_stated_one_or_the_columns_own():
    assert read(BOOK).zone == "UTC"
    assert read(BOOK.assign(ts=LOCAL)).zone == "America/New_York"
    assert read(BOOK.assign(ts=LOCAL), timezone="Asia/Tokyo").zone == "Asia/Tokyo"


@pytest.mark.parametrize("spelling", ["%Y%m%d%H", "%y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S00"])
def test_digits_that_spell_a_date_are_no_count(spelling):
    hourly = BOOK.assign(ts=pd.date_range("2024-03-04", periods=len(BOOK), freq="h", tz="UTC"))
    spelled = hourly.assign(ts=hourly.ts.dt.strftime(spelling).astype(int))
    with pytest.raises(BadInput, match="time_format"):
        read(spelled)
    assert_holds(read(spelled, time_format=spelling), hourly)


def test_a_clock_that_lost_its_leading_zeros():
    frame = book(3).assign(date=20240125, ts=[10500, 93000, 143001])
    for spelling in ("%H%M%S", "%Y%m%d %H%M%S"):
        times = read(frame, time=["date", "ts"], time_format=spelling).times
        assert times.tolist() == [pd.Timestamp(f"2024-01-25 {t}").value for t in ("1:05", "9:30", "14:30:01")]


@pytest.mark.parametrize("seconds", ["1706193000.123456789", "1,706,193,000.123456789"])
def test_decimal_seconds_keep_their_nanoseconds(seconds):
    assert read(BOOK[:1].assign(ts=seconds)).times[0] == NANOSECONDS[0] + 123456789


@pytest.mark.parametrize("times", ["1.70619E+12", (NANOSECONDS / 1e9).astype("float32")], ids=["sheet", "float32"])
def test_rounded_counts_are_refused(times):
    with pytest.raises(BadInput, match="lost its last digits"):
        read(BOOK.assign(ts=times))


def test_a_date_that_holds_a_time_is_not_added_to_another():
    with pytest.raises(BadInput, match="must be a date and then a time of day"):
        read(BOOK.assign(clock=BOOK.ts.dt.time), time=["ts", "clock"])


@pytest.mark.parametrize(("every", "repeats"), [("5min", 1), ("5min", 3), ("h", 1)])
def test_the_rows_order_settles_the_repeated_hour(every, repeats):
    frame = BOOK.assign(ts=pd.date_range("2024-11-03 04:00Z", periods=len(BOOK), freq=every))
    frame = frame.loc[frame.index.repeat(repeats)]
    local = frame.ts.dt.tz_convert("America/New_York").dt.tz_localize(None)
    assert_holds(read(frame.assign(ts=local), timezone="America/New_York"), frame)


@pytest.mark.parametrize(
    ("times", "message"),
    [(["11-03 01:10", "11-03 01:10", "11-03 01:20"], "which side"), (["03-10 02:30"], "skips it")],
)
def test_a_change_of_clocks_that_the_order_does_not_settle_is_refused(times, message):
    with pytest.raises(BadInput, match=f"row 0 .*{message}.*timezone"):
        read(book(len(times)).assign(ts=[f"2024-{time}" for time in times]), timezone="America/New_York")
