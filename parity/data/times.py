"""Turn a time column of any usual kind into nanoseconds since the epoch."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparsegate.parity.data.cells import NUMBER, converted, is_text, numbers, plain, plain_digits, trimmed
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.table import Table, Unclear
from sparsegate.parity.data.time_spellings import (
    DAY,
    NO_TIME,
    Times,
    formatted_times,
    integers,
    nanoseconds,
    spelled_times,
)
from sparsegate.parity.errors import BadInput

HOUR = DAY // 24
DECIMALS = {"s": 9, "ms": 6, "us": 3, "ns": 0}  # that a count in each unit needs, to reach nanoseconds
PLAUSIBLE = (20 * 365 * DAY, 130 * 365 * DAY)  # about 1990 to 2100, a span in which only one unit can fit
GROUPED = r"\d{1,3}([.,'\u00a0\u202f]\d{3})+([.,]\d+)?"  # a number with thousands marks
DATE_IN_PATH = r"(?<!\d)((?:19|20)\d\d)[-_./]?(0[1-9]|1[0-2])[-_./]?(0[1-9]|[12]\d|3[01])(?!\d)"


def read_times(columns: dict[str, pa.Array], table: Table, settings: DataSettings) -> Times:
    """From one column, or from a date and a time of day. A lone time of day takes its date from the file's path."""
    if len(columns) > 1:
        times = _date_and_time(columns, table, settings)
    else:
        [(name, cells)] = columns.items()
        times = _column(cells, table, name, settings)
    if times.clock == "time of day":
        dates = re.findall(DATE_IN_PATH, table.name)
        day = pd.to_datetime("-".join(dates[-1]) if dates else "1970-01-01", errors="coerce")
        times = Times(times.plus(np.int64(day.value)), "no zone")
    if times.clock == "no zone" and settings.timezone:
        return _localized(times, settings.timezone, table)
    return replace(times, zone=settings.timezone or times.zone)


def _date_and_time(columns: dict[str, pa.Array], table: Table, settings: DataSettings) -> Times:
    misfit = BadInput(f"{table.name}: [data] time = {list(columns)} must be a date and then a time of day")
    if len(columns) > 2:
        raise misfit
    (date_name, dates), (time_name, clocks) = columns.items()
    spelling = settings.time_format or ""
    of_date, of_time = spelling, ""
    if (hour := re.search("%[HI]", spelling)) is not None:  # one format may cover either column, or both
        of_date, of_time = spelling[: hour.start()].rstrip(" T"), spelling[hour.start() :]
    date = _column(dates, table, date_name, settings.model_copy(update={"time_format": of_date, "time_unit": None}))
    time = _column(clocks, table, time_name, settings.model_copy(update={"time_format": of_time}))
    wall = pd.to_datetime(date.values.view("M8[ns]"), utc=True).tz_convert(date.zone).tz_localize(None).as_unit("ns")
    midnights = replace(date, values=wall.to_numpy().view(np.int64))
    if not len(wall):
        return date
    if time.clock != "time of day" or date.clock == "time of day" or (wall.dropna() != wall.dropna().normalize()).any():
        raise misfit
    times = replace(date, values=midnights.plus(time.values))
    return _localized(times, date.zone, table) if date.clock == "zoned" else times


def _localized(times: Times, zone: str, table: Table) -> Times:
    """In the hour that autumn repeats, the rows after the clock steps back are the later ones."""
    wall, naive = times.values, pd.DatetimeIndex(times.values.view("M8[ns]"))
    values = nanoseconds(naive.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")).copy()
    unsettled = np.flatnonzero((values == NO_TIME) & (wall != NO_TIME))
    new_run = (np.diff(unsettled) > 1) | (abs(np.diff(wall[unsettled])) > DAY)
    for run in np.split(unsettled, np.flatnonzero(new_run) + 1) if len(unsettled) else []:
        # Hourly bars repeat one time and never step back. Two ticks at one time are not such bars.
        steps = np.diff(wall[max(run[0] - 1, 0) : run[-1] + 2])
        hourly = len(run) == 2 and steps.any() and not (steps % HOUR).any()
        back = np.flatnonzero(np.diff(wall[run]) < int(hourly))
        earlier = np.arange(len(run)) <= back.min(initial=len(run))
        settled = naive[run].tz_localize(zone, ambiguous=earlier, nonexistent="NaT")
        if len(back) != 1 or settled.hasnans:
            problem = "which skips it" if settled.hasnans else "and the rows' order does not show on which side"
            raise BadInput(
                f"{table.place(int(run[0]))}: {naive[run[0]]} falls in a change of {zone}'s clocks, {problem}. "
                "Check [data] timezone, or write the times with their offsets"
            )
        values[run] = nanoseconds(settled)
    return replace(times, values=values, clock="zoned", zone=zone)


def _column(cells: pa.Array, table: Table, column: str, settings: DataSettings) -> Times:
    cells = plain(cells)
    kind = cells.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        zone = getattr(kind, "tz", None)
        stamps = converted(cells, lambda part: part.cast(pa.timestamp("ns", zone)), table, column, "is out of range")
        if not zone or zone.upper() in ("UTC", "ETC/UTC", "+00:00"):
            return Times(integers(stamps), "utc" if zone else "no zone")
        return Times(integers(stamps), "zoned", str(zone))
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return Times(integers(cells.cast((pa.time64 if pa.types.is_time(kind) else pa.duration)("ns"))), "time of day")
    cells = trimmed(cells) if is_text(cells) else cells
    if cells.null_count == len(cells):
        return Times(np.full(len(cells), NO_TIME), "utc")
    first = str(cells[pc.index(cells.is_valid(), True).as_py()].as_py())
    if settings.time_format:
        return formatted_times(cells.cast(pa.string()), settings.time_format, table, column)
    if re.fullmatch(DATE_IN_PATH, first) and first.isdigit() and not settings.time_unit:
        return spelled_times(cells.cast(pa.string()), None, table, column)
    if not is_text(cells) or re.fullmatch(NUMBER, first.replace(",", ".")) or re.fullmatch(GROUPED, first):
        return _counted(cells, table, column, settings.time_unit)
    return spelled_times(cells, settings.day_first, table, column)


def _counted(cells: pa.Array, table: Table, column: str, unit: str | None) -> Times:
    """Times as numbers: since the epoch, or with a stated unit since midnight."""
    counts = numbers(cells, table, column).astype(np.float64, copy=False)
    known = ~np.isnan(counts)
    if not known.any():
        return Times(np.full(len(cells), NO_TIME), "utc")
    sample = counts[known][:: max(int(known.sum()) // 1001, 1)]
    typical, first = float(np.median(sample)), int(known.argmax())
    fitting = [name for name, decimals in DECIMALS.items() if PLAUSIBLE[0] < typical * 10**decimals < PLAUSIBLE[1]]
    if not unit and (not fitting or _spell_dates(sample)):
        problem = "could be a date's digits, or a count" if fitting else "is no time since 1970 in s, ms, us or ns"
        raise Unclear(
            f"{table.place(first, column)}: {counts[first]:.15g} {problem}. If it counts from 1970, from midnight or "
            "from the start, set [data] time_unit. If its digits spell a date, set time_format, e.g. '%Y%m%d%H'. "
            "A spreadsheet's serial dates must be saved as text",
            "time_unit",
        )
    decimals = DECIMALS[unit or fitting[0]]
    scale = 10**decimals
    wild = known & ~((counts >= (0 if unit else PLAUSIBLE[0]) / scale) & (counts < PLAUSIBLE[1] / scale))
    if wild.any():
        row = int(wild.argmax())
        raise BadInput(f"{table.place(row, column)}: {counts[row]:.15g} is out of range for this column's time unit")
    since_1970 = typical * scale >= PLAUSIBLE[0]
    if since_1970 and _were_rounded(cells):
        raise BadInput(
            f"{table.place(first, column)}: {cells[first].as_py()} has lost its last digits, to a spreadsheet or to "
            "float32. Save the times again, whole"
        )
    values = _exactly(cells, counts, decimals, table.decimal)
    return Times(np.where(known, values, NO_TIME), "utc" if since_1970 else "time of day")


def _spell_dates(counts: NDArray[np.float64]) -> bool:
    """Whether the leading digits are all dates, as in 2024030409, by more than chance."""
    leading = pd.Series(counts[np.isfinite(counts)]).map("{:.0f}".format).str[:10].drop_duplicates()
    # Counts since 1970 reach 199... only in 2033, and 60 distinct ones do not all fit by chance.
    telling = len(leading) > 60 or bool((leading >= "199").all() and (leading < "3").all())
    fits = (pd.to_datetime(leading, format=spelling, errors="coerce") for spelling in ("%Y%m%d%H", "%y%m%d%H%M"))
    return telling and any(dates.notna().all() for dates in fits)


def _were_rounded(cells: pa.Array) -> bool:
    if not is_text(cells):
        return bool(cells.type == pa.float32())
    return bool(pc.all(pc.match_substring_regex(cells[:1000], r"(?i)^\d([.,]\d{1,5})?e\+?\d+$")).as_py())


def _exactly(cells: pa.Array, counts: NDArray[np.float64], decimals: int, mark: str | None) -> NDArray[np.int64]:
    """Nanoseconds from the cells' own digits, which float64 would round."""
    if pa.types.is_floating(cells.type):
        fraction, whole = np.modf(np.nan_to_num(counts))
        values: NDArray[np.int64] = whole.astype(np.int64) * 10**decimals
        values += np.rint(fraction * 10**decimals).astype(np.int64)
        return values
    try:
        cells[:100].cast(pa.int64())  # a cast is slow to fail on many cells
        return integers(cells.cast(pa.int64())) * int(10**decimals)
    except pa.ArrowInvalid:
        digits = plain_digits(cells, mark) if is_text(cells) else cells
    # The unscaled integer of a decimal is the count of its last place.
    return integers(digits.cast(pa.decimal128(38, decimals), safe=False).view(pa.decimal128(38, 0)))
