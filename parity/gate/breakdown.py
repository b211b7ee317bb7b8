"""Where in time, in which symbol and at what confidence a candidate differs, and whether the dense model earns."""

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, run_edges, sums_between, taken, thinned
from sparsegate.parity.data.market import Floats, StoredMarket
from sparsegate.parity.gate.bounds import Values, percentiles, resample
from sparsegate.parity.gate.paired import PairedTrades
from sparsegate.parity.gate.results import Confidence, Period, Series, figure
from sparsegate.parity.limits import BLOCKS
from sparsegate.parity.rules import Rules

SLICES = 4 * BLOCKS
CONFIDENCE_GROUPS = 20
CONFIDENCE_ROWS = 250_000  # enough for a plot


def by_period(paired: PairedTrades, periods: int) -> list[Period]:
    timeline = paired.timeline
    edges = timeline.edges(periods)
    columns = map(timeline.ordered, (paired.wrong, paired.dense.net, paired.candidate.net))
    return _periods([str(number) for number in range(1, len(edges))], edges, timeline.times, *columns)


def by_symbol(paired: PairedTrades, market: StoredMarket, rows: Array) -> list[Period]:
    """Empty for a single symbol."""
    symbol = taken(market.symbol, rows)
    if len(market.symbols) == 1 or len(edges := run_edges(symbol)) <= 2:
        return []
    names = [market.symbols[code] for code in symbol[edges[:-1]]]
    return _periods(names, edges, taken(market.times, rows), paired.wrong, paired.dense.net, paired.candidate.net)


def _periods(names: list[str], edges: NDArray[np.int64], times: Array, *columns: Array) -> list[Period]:
    """`columns` are the rows that are wrong, the dense model's PnL and the candidate's."""
    sums = (sums_between(values, edges) for values in columns)
    parts = (part.tolist() for part in (times[edges[:-1]], times[edges[1:] - 1], np.diff(edges), *sums))
    return [
        Period(name=name, time_range=(first, last), rows=rows, agreement=1 - wrong / rows, dense_pnl=dense, pnl=net)
        for name, first, last, rows, wrong, dense, net in zip(names, *parts, strict=True)
    ]


def series(paired: PairedTrades) -> Series:
    timeline, dense, candidate = paired.timeline, paired.dense, paired.candidate
    edges = timeline.edges(SLICES)
    dense_gross, gross, dense_net, net = (
        timeline.sums(pnl, edges).cumsum() for pnl in (dense.gross, candidate.gross, dense.net, candidate.net)
    )
    # The band ends at the check's own bounds, and opens as the blocks' variance accrues.
    whole, deltas = paired.delta(dense.net, candidate.net)
    accrued = np.append(0, ((deltas - deltas.mean()) ** 2).cumsum())
    opening = np.sqrt(np.interp(edges[1:], paired.edges, accrued) / (accrued[-1] or 1))
    return Series(
        times=timeline.times[edges[1:] - 1].tolist(),
        dense_gross=_short(dense_gross),
        gross=_short(gross),
        dense_net=_short(dense_net),
        net=_short(net),
        delta_low=_short(net - dense_net + (whole.low - whole.estimate) * opening),
        delta_high=_short(net - dense_net + (whole.high - whole.estimate) * opening),
        disagreement=_short(timeline.sums(paired.wrong, edges) / np.diff(edges)),
    )


def _short(values: Values) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


class ConfidenceGroups:
    """The rows in groups of about equal size, by how sure the dense model is."""

    def __init__(self, dense_outputs: Array, margins: Array, rules: Rules) -> None:
        outputs = thinned(dense_outputs, CONFIDENCE_ROWS)
        probabilities = rules.probabilities(outputs)
        self.measure = "distance from a tie" if probabilities is None else "probability of its class"
        sureness = thinned(margins, CONFIDENCE_ROWS) if probabilities is None else probabilities.max(1)
        cuts = np.quantile(sureness, np.arange(1, CONFIDENCE_GROUPS) / CONFIDENCE_GROUPS)
        self.group = cuts.searchsorted(sureness).astype(np.uint8)
        self.level = self._means(sureness)

    def against(self, wrong: Array) -> Confidence:
        disagreement = self._means(thinned(wrong, CONFIDENCE_ROWS))
        return Confidence(measure=self.measure, level=self.level, disagreement=disagreement)

    def _means(self, values: Floats | NDArray[np.bool_]) -> list[float]:
        rows = np.bincount(self.group)
        return _short(np.bincount(self.group, values)[rows > 0] / rows[rows > 0])


def edge(subject: str, gross: float, net_blocks: Values, deflated_sharpe: float | None) -> str:
    """Whether it earns anything after costs."""
    net = percentiles(float(net_blocks.sum()), resample(net_blocks))
    after, low, high, before = (figure(value, "money") for value in (*net[:3], gross))
    earned = f"it makes {before} before costs and {after} after ({low} to {high})."
    if net.estimate <= 0:
        return f"{subject} has no edge after costs: {earned}"
    if net.low <= 0 or (deflated_sharpe is not None and deflated_sharpe < 0.95):
        return f"{subject} shows no edge after costs that luck could not explain: {earned}"
    return f"{subject} has an edge after costs on these rows: {earned}"
