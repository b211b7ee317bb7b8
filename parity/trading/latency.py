"""Which decision is in force on each row, when a server takes time to answer and its orders take time to arrive."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, chunks, joined
from sparsegate.parity.trading.decisions import Positions

Nanoseconds = NDArray[np.int64]

LEAD_ROWS = 1 << 14  # before each chunk of long data, from which its queue is worked out


@dataclass(frozen=True)
class Server:
    """One for each symbol. Its times are those of consecutive rows, and repeat where there are more rows."""

    answers: Nanoseconds  # from taking a row to its answer
    busy: Nanoseconds  # from taking a row until it can take another
    skips: bool = True  # when it is free it takes the newest row. A stream with a memory must take each

    @classmethod
    def taking(cls, microseconds: float) -> "Server":
        times = np.array([round(1e3 * microseconds)])
        return cls(times, times)


def in_force(decisions: Array, times: Array, stretch: Array, server: Server, wire_us: float) -> Array:
    """For each row, the latest decision that reaches the market before the next row does. Each stretch starts flat."""

    def parts() -> Iterator[Positions]:
        for chunk in chunks(len(decisions)):
            rows = slice(max(chunk.start - LEAD_ROWS, 0), min(chunk.stop + 1, len(decisions)))
            own = np.arange(rows.start, rows.stop) % len(server.answers)
            arrivals = server.answers[own] + round(1e3 * wire_us)
            latest = _compiled()(times[rows], stretch[rows], arrivals, server.busy[own], server.skips)
            yield np.append(decisions[rows], 0.0)[latest][chunk.start - rows.start : chunk.stop - rows.start]

    return joined(parts())


@cache
def _compiled() -> Callable[..., NDArray[np.int64]]:
    import numba  # slow to import, and reading a verdict does not need it

    return numba.njit(_latest_arrived)  # type: ignore[no-any-return]


def _latest_arrived(times: Any, stretch: Any, arrivals: Any, busy: Any, skips: bool) -> NDArray[np.int64]:
    """For each row, the row whose decision is in force, or -1."""
    count = len(times)
    latest = np.empty(count, np.int64)
    row, unsettled, acting, free = 0, 0, -1, times[0]
    while row < count:
        start = max(free, times[row])
        while skips and row + 1 < count and stretch[row + 1] == stretch[row] and times[row + 1] <= start:
            row += 1
        last = row + 1 == count or stretch[row + 1] != stretch[row]
        while unsettled < count and (unsettled < row or stretch[unsettled] == stretch[row]):
            ends = unsettled + 1 == count or stretch[unsettled + 1] != stretch[unsettled]
            if unsettled >= row and (ends or start + arrivals[row] < times[unsettled + 1]):
                break
            latest[unsettled] = acting
            unsettled += 1
        acting, free = row, start + busy[row]
        if last:
            while unsettled <= row:
                latest[unsettled] = acting
                unsettled += 1
            acting, free = -1, times[min(row + 1, count - 1)]
        row += 1
    return latest
