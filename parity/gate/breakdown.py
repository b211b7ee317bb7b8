"""Where in time, in which symbol and at what confidence a candidate differs, and whether the dense model earns."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.gate.bounds import Values, percentiles, resample
from sparsegate.parity.gate.limits import BLOCKS
from sparsegate.parity.gate.paired import PairedTrades
from sparsegate.parity.gate.results import Confidence, Period, Series, figure
from sparsegate.parity.rules import Rules

SLICES = 4 * BLOCKS
CONFIDENCE_GROUPS = 20
CONFIDENCE_ROWS = 1_000_000  # enough for a plot


def by_period(paired: PairedTrades, periods: int) -> list[Period]:
    timeline = paired.timeline
    edges = timeline.edges(periods)
    columns = [timeline.ordered(values) for values in (paired.wrong, paired.dense.net, paired.candidate.net)]
    return [
        _period(str(number), timeline.times[start:stop], *(values[start:stop] for values in columns))
        for number, (start, stop) in enumerate(pairwise(edges), 1)
    ]


def by_symbol(paired: PairedTrades, market: Market, rows: Rows) -> list[Period]:
    """Empty for a single symbol."""
    symbol = market.symbol[rows]
    edges = [0, *(np.flatnonzero(np.diff(symbol)) + 1), len(rows)]
    columns: tuple[NDArray[Any], ...] = (paired.wrong, paired.dense.net, paired.candidate.net)
    return [
        _period(market.symbols[symbol[start]], market.times[rows[start:stop]], *(v[start:stop] for v in columns))
        for start, stop in pairwise(edges)
        if len(edges) > 2
    ]


def _period(name: str, times: NDArray[np.int64], wrong: NDArray[np.bool_], dense_net: Values, net: Values) -> Period:
    return Period(
        name=name,
        time_range=(int(times[0]), int(times[-1])),
        rows=len(times),
        agreement=1 - float(wrong.mean()),
        dense_pnl=float(dense_net.sum()),
        pnl=float(net.sum()),
    )


def series(paired: PairedTrades) -> Series:
    timeline, dense, candidate = paired.timeline, paired.dense, paired.candidate
    edges = timeline.edges(SLICES)
    dense_gross, gross, dense_net, net = (
        timeline.sums(pnl, edges).cumsum() for pnl in (dense.gross, candidate.gross, dense.net, candidate.net)
    )
    # The band ends at the check's own bounds, and opens as the blocks' variance accrues.
    total, deltas = paired.delta(dense.net, candidate.net)
    accrued = np.append(0, ((deltas - deltas.mean()) ** 2).cumsum())
    opening = np.sqrt(np.interp(edges[1:], paired.edges, accrued) / (accrued[-1] or 1))
    return Series(
        times=timeline.times[edges[1:] - 1].tolist(),
        dense_gross=_short(dense_gross),
        gross=_short(gross),
        dense_net=_short(dense_net),
        net=_short(net),
        delta_low=_short(net - dense_net + (total.low - total.estimate) * opening),
        delta_high=_short(net - dense_net + (total.high - total.estimate) * opening),
        disagreement=_short(timeline.sums(paired.wrong, edges) / np.diff(edges)),
    )


def _short(values: Values) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


class ConfidenceGroups:
    """The rows in groups of about equal size, by how sure the dense model is."""

    def __init__(self, dense_outputs: Floats, rules: Rules) -> None:
        self.sample = slice(None, None, -(-len(dense_outputs) // CONFIDENCE_ROWS))
        outputs = dense_outputs[self.sample]
        probabilities = rules.probabilities(outputs)
        self.measure = "distance from a tie" if probabilities is None else "probability of its class"
        sureness = rules.margin(outputs) if probabilities is None else probabilities.max(1)
        cuts = np.quantile(sureness, np.arange(1, CONFIDENCE_GROUPS) / CONFIDENCE_GROUPS)
        self.group = cuts.searchsorted(sureness).astype(np.uint8)
        self.level = self._means(sureness)

    def against(self, wrong: NDArray[np.bool_]) -> Confidence:
        return Confidence(measure=self.measure, level=self.level, disagreement=self._means(wrong[self.sample]))

    def _means(self, values: Floats | NDArray[np.bool_]) -> list[float]:
        rows = np.bincount(self.group)
        return _short(np.bincount(self.group, values)[rows > 0] / rows[rows > 0])


def edge(paired: PairedTrades, deflated_sharpe: float | None) -> str:
    """Whether the dense model itself earns anything after costs."""
    blocks = paired.blocks(paired.dense.net)
    net = percentiles(float(blocks.sum()), resample(blocks))
    total, low, high, gross = (figure(value, "money") for value in (*net[:3], float(paired.dense.gross.sum())))
    earned = f"it makes {gross} before costs and {total} after ({low} to {high})."
    if net.estimate <= 0:
        return f"The dense model has no edge after costs: {earned}"
    if net.low <= 0 or (deflated_sharpe is not None and deflated_sharpe < 0.95):
        return f"The dense model shows no edge after costs that luck could not explain: {earned}"
    return f"The dense model has an edge after costs on these rows: {earned}"
