"""A bounded sample of a long market, for the work that needs rows in memory: calibration, the search and the stress.

It is made of runs of consecutive rows. Most are evenly spaced, and the rest are shared equally among the regimes, so
that a rare one is kept however small a share of the data it is.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, Indices, Range, chunk_rows, chunks, computed, run_edges, taken, thinned
from sparsegate.parity.data.market import Market, Rows, StoredMarket
from sparsegate.parity.data.splits import Split, StoredSplit

SHARES = {"calibration": 1.0, "selection": 0.5, "gate": 0.5}  # of the rows in a chunk of features
FEWEST_CHUNK_ROWS = 1 << 17  # however many features there are
RUN_ROWS, RUN_REACHES = 512, 8  # a run is at least this many times as long as a window with its horizon
RARE_SHARE = 0.1  # of the runs
SCALE_ROWS, STRIDE = 16_384, 4
FARTHEST = 100  # standard deviations, so that one corrupt value does not make a regime of its run
UNUSUAL = 2.0  # standard deviations, for one feature over a whole run


def in_memory(
    market: StoredMarket, split: StoredSplit, window: int, horizon: int, whole_times: bool = False
) -> tuple[Market, Split]:
    """The whole market if each part is short, and else a sample. Each part's sample depends on that part alone.

    A ranking needs `whole_times`: every symbol, at fewer times.
    """
    whole = max(chunk_rows(len(market.feature_names)), min(chunk_rows(), FEWEST_CHUNK_ROWS))
    run = max(min(RUN_ROWS, whole // 16), RUN_REACHES * (window + horizon))
    sample_of = sample_times if whole_times else sample_rows
    parts = [sample_of(market, rows, int(SHARES[name] * whole), run) for name, rows in split.parts.items()]
    if len(market) <= sum(SHARES.values()) * whole and list(map(len, parts)) == list(map(len, split.parts.values())):
        return market.load(), Split(parts[0], parts[1], parts[2], split.notes)
    every = np.sort(np.concatenate(parts))
    sample, renumbered = market.load_windows(every, window)
    calibration, selection, gate = (renumbered[every.searchsorted(rows)] for rows in parts)
    return sample, Split(calibration, selection, gate, split.notes)


def sample_rows(market: StoredMarket, rows: Array, most: int, run: int) -> Rows:
    """About `most` of `rows`, among which are the earliest, the latest and some of each symbol."""
    if len(rows) <= most:
        return rows[:]
    symbol_edges = run_edges(taken(market.symbol, rows))
    edges = np.concatenate([*(np.arange(*ends, run) for ends in pairwise(symbol_edges)), [len(rows)]])
    wanted, sizes = max(most // run, 4), np.diff(edges)
    symbol = symbol_edges.searchsorted(edges[:-1], "right")
    times = market.times[rows[np.array([edges[:-1], edges[1:] - 1])]]
    chosen = [np.linspace(0, len(sizes) - 1, wanted).round(), np.r_[times[0].argmin(), times[1].argmax()]]
    shell, furthest, distance = _regimes(taken(market.features, rows), edges)
    for strata in (shell, furthest, symbol):
        chosen.append(_equal_shares(strata, distance)[: max(int(RARE_SHARE * wanted / 3), 1)])
    # A symbol that the runs have missed would be neither calibrated on nor stressed.
    runs = np.unique(np.concatenate(chosen)).astype(np.int64)
    missed = np.setdiff1d(symbol, symbol[runs])
    places = [np.arange(edges[number], edges[number + 1]) for number in runs]
    each = max(int(RARE_SHARE * most) // max(len(missed), 1), 1)
    places += [np.arange(max(symbol_edges[code - 1], symbol_edges[code] - each), symbol_edges[code]) for code in missed]
    if market.recorded is not None:  # they may be few, and the dense model is checked on them
        known = taken(market.recorded, rows)
        recorded = computed(lambda place, outputs: place[np.isfinite(outputs).all(1)], Range(len(rows)), known)
        places.append(thinned(recorded, max(most // run, 1)))
    return rows[np.unique(np.concatenate(places))]


def sample_times(market: StoredMarket, rows: Array, most: int, run: int) -> Rows:
    """About `most` of `rows`: all those of evenly spaced periods, from the earliest to the latest."""
    if len(rows) <= most:
        return rows[:]
    share, periods = most / len(rows), max(most // (run * len(market.symbols)), 2)
    starts = np.linspace(0, 1 - share / periods, periods)
    shares = np.column_stack([starts, starts + share / periods]).ravel()[1:-1]
    edges = np.quantile(market.times[thinned(rows, 4 * SCALE_ROWS)], shares, method="lower")
    return computed(lambda part: part[edges.searchsorted(market.times[part]) % 2 == 0], rows)[:]


def _regimes(features: Array, edges: Indices) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """For each run: a number for how far out it lies, one for the feature that lies furthest, and its distance."""
    usual = thinned(features, SCALE_ROWS).astype(np.float64)
    usual = usual.clip(*np.quantile(usual, [0.005, 0.995], axis=0))
    center, scale = usual.mean(0).astype(np.float32), np.maximum(usual.std(0), 1e-6).astype(np.float32)
    distance, furthest = np.empty(len(edges) - 1), np.empty(len(edges) - 1, np.int64)
    for runs in chunks(len(distance), max(chunk_rows(len(center)) // 8 // int(np.diff(edges).max()), 1)):
        own = edges[runs.start : runs.stop + 1]
        places = np.union1d(np.arange(own[0], own[-1], STRIDE), own[:-1])
        with np.errstate(over="ignore"):
            squares = np.square(((features[places] - center) / scale).clip(-FARTHEST, FARTHEST))
        starts = places.searchsorted(own)
        means = np.add.reduceat(squares, starts[:-1]) / np.diff(starts)[:, None]
        distance[runs], furthest[runs] = means.mean(1), np.where(means.max(1) > UNUSUAL**2, means.argmax(1), -1)
    return np.log2(distance.clip(min=1)).astype(np.int64), furthest, distance


def _equal_shares(strata: Indices, distance: NDArray[np.float64]) -> Indices:
    """The runs in turns, one from each stratum in each turn, and the furthest out first."""
    order = np.lexsort((-distance, strata))
    turn = np.arange(len(order)) - strata[order].searchsorted(strata[order])
    return order[np.lexsort((-distance[order], turn))]
