"""Rows in order of time, whatever their symbol, and their times in the data's own zone."""

from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, Indices, Range, sums_between, whole_runs
from sparsegate.parity.data.sorting import Sorting

DAY = 86_400
HALF_HOUR = 1800  # clocks change only on these


def _zone(name: str) -> tzinfo:
    """An IANA name, or an offset such as -05:00."""
    return datetime.strptime(name, "%z").tzinfo or UTC if name[0] in "+-" else ZoneInfo(name)


def clock(nanoseconds: int, zone: str = "UTC") -> str:
    return f"{datetime.fromtimestamp(nanoseconds // 10**9, _zone(zone)):%Y-%m-%d %H:%M:%S}"


def between(first: int, last: int, zone: str) -> str:
    start, end = clock(first, zone), clock(last, zone)
    return f"{start} to {end.removeprefix(start[:11])}"


def local_seconds(times: NDArray[np.int64], zone: str) -> NDArray[np.int64]:
    """Seconds since midnight on 1 January 1970, by that zone's clocks."""
    seconds, place = times // 10**9, _zone(zone)
    if (fixed := place.utcoffset(None)) is not None:
        return np.add(seconds, int(fixed.total_seconds()), out=seconds)
    half_hours = np.unique(seconds // HALF_HOUR) * HALF_HOUR
    offsets = [datetime.fromtimestamp(start, place).utcoffset() for start in half_hours.tolist()]
    seconds += np.array(offsets, "m8[s]").astype(np.int64)[half_hours.searchsorted(seconds, "right") - 1]
    return seconds


class Timeline:
    """Symbols move together, so blocks, periods and bars are cut by time across all of them."""

    def __init__(self, times: Array) -> None:
        sorting = Sorting(times)
        self.interleaved, self.ordered = sorting.moves_rows, sorting.ordered
        self.times = self.ordered(times)

    def __len__(self) -> int:
        return len(self.times)

    @property
    def time_range(self) -> tuple[int, int]:
        return int(self.times[0]), int(self.times[-1])

    def chunks(self, size: int | None = None) -> Iterator[Indices]:
        """The places of each chunk's rows, rising. The chunks follow in time, and all rows of one time share one."""
        places = self.ordered(Range(len(self)))
        return (np.sort(places[chunk]) for chunk in whole_runs(self.times, size))

    def edges(self, parts: int) -> NDArray[np.int64]:
        """Where each of `parts` equal consecutive parts starts, and where the last one ends."""
        parts = min(parts, len(self))
        return np.arange(parts + 1) * len(self) // parts

    def sums(self, values: Array, edges: NDArray[np.int64]) -> NDArray[np.float64]:
        return sums_between(self.ordered(values), edges)
