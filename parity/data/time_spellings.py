"""Times that are spelled in text. Every cell must fit a strict format, so no part of it is dropped or reversed."""

import re
import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from sparsegate.parity.data.cells import converted
from sparsegate.parity.data.table import Table, Unclear
from sparsegate.parity.errors import BadInput

NO_TIME = np.iinfo(np.int64).min  # NumPy's NaT
SECOND = 10**9
DAY = 86_400 * SECOND
CLOCK = (
    r"(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d)(?:[.,](?P<fraction>\d+))?)?"
    r" *(?:(?P<half>[ap])\.?m\.?)?"
)
OFFSET = r"(?P<sign>[-+])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?"
ZONE = rf"(?P<utc>z|utc|gmt)? *(?:{OFFSET}(?: \([a-z ]+\))?)?"
# kdb+ writes a D before the clock, and C's ctime puts the year after it.
STAMP = rf"(?i)^(?P<date>.*?)(?:(?:^|[-dt_]|,? +){CLOCK} *{ZONE}(?P<year> \d{{4}})?)?$"
MOST_DATE_SPELLINGS = 8
UNREADABLE = "is not a time. Mend the cell, or give its spelling in [data] time_format, e.g. '%d/%m/%Y %H:%M:%S.%f'"

# How the file shows its times: a clock with no date, a date with no zone, UTC, or some other zone.
Clock = Literal["time of day", "no zone", "utc", "zoned"]


@dataclass(frozen=True)
class Times:
    values: NDArray[np.int64]  # NO_TIME where the cell is empty
    clock: Clock
    zone: str = "UTC"  # an IANA name, or an offset such as +09:00
    day_first: bool | None = None  # where some date can be read in only one order

    def plus(self, nanoseconds: NDArray[np.int64] | np.int64) -> NDArray[np.int64]:
        return np.where((self.values == NO_TIME) | (nanoseconds == NO_TIME), NO_TIME, self.values + nanoseconds)


def formatted_times(cells: pa.Array, spelling: str, table: Table, column: str) -> Times:
    """By a `strptime` format."""
    dated = has_year(spelling)
    if not dated and re.search("%[dmbBj]", spelling):
        raise BadInput(f"[data] time_format = '{spelling}' has a day and no year. Add the year to {table.name}")
    if re.fullmatch("(%[YymdHMSf])+", spelling):
        # A number has lost its leading zeros, and strptime would take 10500 for 10:50:0.
        width = len(pd.Timestamp(0).strftime(spelling.replace("%f", "")))
        longer = pc.max(pc.utf8_length(cells)).as_py() - width
        cells = pc.utf8_lpad(cells, width + (-(-max(longer, 0) // 3) * 3 if "%f" in spelling else 0), "0")
    fault = f"does not match [data] time_format = '{spelling}'"
    values = converted(cells, lambda part: _strptime(part.to_pandas(), spelling, "raise"), table, column, fault)
    if not dated:
        return Times(np.where(values == NO_TIME, NO_TIME, values % DAY), "time of day")
    if re.search("%[zZ]", spelling):
        return Times(values, "zoned", _last_zone(cells))
    return Times(values, "utc" if spelling.upper().endswith(("Z", "UTC", "GMT")) else "no zone")


def has_year(spelling: str) -> bool:
    return bool(re.search("%[YyGcx]", spelling))


def spelled_times(cells: pa.Array, day_first: bool | None, table: Table, column: str) -> Times:
    """ISO 8601, or a usual spelling of the date, the time of day or both."""
    for zone in (None, "UTC"):
        try:
            # A cast is slow to fail on many cells, so the first is tried alone.
            cells.drop_null()[:1].cast(pa.timestamp("ns", zone))
            values = integers(cells.cast(pa.timestamp("ns", zone)))
        except pa.ArrowInvalid:
            continue
        return _with_offsets(values, cells) if zone else Times(values, "no zone")

    def refuse(faulty: NDArray[np.bool_], fault: str) -> None:
        if (faulty := faulty & known).any():
            row = int(faulty.argmax())
            raise BadInput(f"{table.place(row, column)}: {cells[row].as_py()!r} {fault}")

    known = np.asarray(cells.is_valid())
    with_colons = pc.replace_substring_regex(cells.fill_null(""), r"^(\d{8})[-T ](\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4")
    stamp = pc.extract_regex(with_colons, STAMP)
    refuse(np.asarray(stamp.is_null()), UNREADABLE)
    part = dict(zip(stamp.type.names, stamp.flatten(), strict=True))
    hour, half = _digits(part["hour"]), pc.utf8_lower(part["half"])
    refuse(_given(half) & (hour > 12), UNREADABLE)
    hour = np.where(_given(half), hour % 12 + 12 * np.asarray(pc.equal(half, "p")), hour)
    offset = (_digits(part["hours"]) * 60 + _digits(part["minutes"])) * np.where(pc.equal(part["sign"], "-"), -1, 1)
    fraction = _digits(pc.utf8_slice_codeunits(pc.utf8_rpad(part["fraction"], 9, "0"), 0, 9))
    of_day = ((hour * 60 + _digits(part["minute"]) - offset) * 60 + _digits(part["second"])) * SECOND + fraction
    zoned = _given(part["utc"]) | _given(part["sign"])
    if not _given(part["date"]).any() and not zoned.any():
        return Times(np.where(known, of_day, NO_TIME), "time of day")

    dates = pc.utf8_title(pc.binary_join_element_wise(part["date"], part["year"], "")).dictionary_encode()
    days = {first: _days(dates.dictionary.to_pandas(), first)[np.asarray(dates.indices)] for first in (False, True)}
    unread = {first: (days[first] == NO_TIME) & known for first in days}
    refuse(unread[False] & unread[True], UNREADABLE)
    if day_first is None:
        if not (unread[False] | unread[True]).any() and (differs := days[False] != days[True]).any():
            row = int(differs.argmax())
            problem = f"{table.place(row, column)}: {cells[row].as_py()!r} could have its day or its month first"
            raise Unclear(f"{problem}. Set [data] day_first = true or false", "day_first")
        day_first = bool(unread[False][(unread[False] | unread[True]).argmax()])
    order = "day" if day_first else "month"
    refuse(unread[day_first], f"cannot have its {order} first, as other rows or [data] day_first say")
    values = Times(days[day_first], "no zone").plus(of_day)
    shown = day_first if unread[not day_first].any() else None
    if not zoned.any():
        return Times(values, "no zone", day_first=shown)
    refuse(~zoned, "has no time zone, and other rows have one")
    return Times(values, "zoned", _last_zone(cells), shown) if offset.any() else Times(values, "utc", day_first=shown)


def integers(cells: pa.Array) -> NDArray[np.int64]:
    values: NDArray[np.int64] = cells.cast(pa.int64()).fill_null(NO_TIME).to_numpy()
    return values


def nanoseconds(times: "pd.Series[pd.Timestamp] | pd.DatetimeIndex") -> NDArray[np.int64]:
    return pd.DatetimeIndex(times).tz_convert(None).as_unit("ns").to_numpy().view(np.int64)


def _days(dates: "pd.Series[str]", day_first: bool) -> NDArray[np.int64]:
    """The midnight of each date, or NO_TIME. pandas names the format, but is never left to choose the order."""
    days, untried = np.full(len(dates), NO_TIME), np.array(dates != "")
    for _ in range(MOST_DATE_SPELLINGS):
        if not untried.any():
            break
        example = int(untried.argmax())
        with warnings.catch_warnings(action="ignore"):
            spelling = guess_datetime_format(dates[example]) or "%d-%b-%y"  # the one clear two-digit year
        order = r"%d\1%m" if day_first and not spelling.startswith("%Y") else r"%m\1%d"
        spelling = re.sub(r"%[dm]([^%]*)%[dm]", order, spelling)
        if re.search("%[mbB]", spelling) and has_year(spelling) and not re.search("%[HIzZ]", spelling):
            days[untried] = _strptime(dates[untried], spelling, "coerce")
        untried &= days == NO_TIME
        untried[example] = False
    return days


def _strptime(cells: "pd.Series[str]", spelling: str, errors: Literal["raise", "coerce"]) -> NDArray[np.int64]:
    times = pd.to_datetime(cells, format=spelling, utc=True, errors=errors)
    return nanoseconds(times if errors == "raise" else times.where(times.dt.year.between(1700, 2200)))


def _with_offsets(values: NDArray[np.int64], cells: pa.Array) -> Times:
    endings = pc.unique(pc.utf8_slice_codeunits(cells, -6)).drop_null()
    not_utc = pc.any(pc.match_substring_regex(endings, r"[-+][\d:]*[1-9][\d:]*$")).as_py()
    return Times(values, "zoned", _last_zone(cells)) if not_utc else Times(values, "utc")


def _last_zone(cells: pa.Array) -> str:
    """Offsets do not tell which zone's rules they follow, so the latest stands for all."""
    found = re.search(rf"(:\d\d|[T ]\d{{6}})[^-+]*{OFFSET}", cells.drop_null()[-1].as_py())
    offset = f"{found['sign']}{found['hours']}:{found['minutes'] or '00'}" if found else "+00:00"
    return "UTC" if offset.endswith("00:00") else offset


def _digits(cells: pa.Array) -> NDArray[np.int64]:
    return integers(pc.utf8_lpad(cells, 1, "0"))


def _given(cells: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.not_equal(cells, ""))
