"""The judged rows in order of time, whatever their symbol."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.gate.bounds import Values


def clock(nanoseconds: int) -> str:
    return f"{datetime.fromtimestamp(nanoseconds // 10**9, UTC):%Y-%m-%d %H:%M:%S}"


def span(first: int, last: int) -> str:
    start, end = clock(first), clock(last)
    return f"{start} to {end.removeprefix(start[:11])} UTC"


class Timeline:
    """Symbols move together, so blocks, periods and bars are cut by time across all of them."""

    def __init__(self, times: NDArray[np.int64]) -> None:
        self.interleaved = bool((times[1:] < times[:-1]).any())
        self._order = np.argsort(times, kind="stable") if self.interleaved else slice(None)
        self.times = self.ordered(times)

    def __len__(self) -> int:
        return len(self.times)

    def ordered(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[self._order]

    def edges(self, parts: int) -> NDArray[np.int64]:
        """Where each of `parts` equal consecutive parts starts, and where the last one ends."""
        parts = min(parts, len(self))
        return np.arange(parts + 1) * len(self) // parts

    def sums(self, values: NDArray[Any], edges: NDArray[np.int64]) -> Values:
        return np.add.reduceat(self.ordered(values), edges[:-1], dtype=np.float64)
