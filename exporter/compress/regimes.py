"""Find the rare regimes among the calibration samples, and draw samples so that each regime has its due.

Rows are sorted into strata in three ways: by how far out they lie as a whole, by the feature that lies furthest out,
and by symbol. A rare draw picks one of the three, then a stratum, then a row, however small a share of the data it is.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from sparsegate.parity.data.market import Floats, Rows, Samples

RARE_SHARE = 0.08  # of the draws
RECENCY = 3  # the last third of the rows gets 70% of the recent draws
UNUSUAL = 4.0  # standard deviations of one feature
FULL_STRATUM = 128  # rows: a smaller stratum gets fewer draws, so that none is learned by heart
USUAL_RADIUS = 2.0  # of the root mean square of all the standardized features
# An outlier lies twice as far out as all but 0.1% of the samples, or ten times as far as all but 0.5%.
OUTLIER_GAPS = {0.001: 2, 0.005: 10}
FEW_ROWS = 8  # may be outliers in small data too
CHUNK_FLOATS = 2**22


class Regimes:
    """All indices count samples. An outlier, such as a corrupt tick, is never drawn: the dense tier will answer it."""

    def __init__(self, samples: Samples, recency: float = RECENCY) -> None:
        self._recency = recency
        market, window = samples.market, samples.window
        rows = _rows_in_windows(samples)
        ends = np.searchsorted(rows, samples.rows)
        self.center, self.scale = _center_and_scale(market.features, rows)
        radius, peak, direction = _distances(market.features, rows, self.center, self.scale)
        outlier = _outliers(peak, UNUSUAL, ends, window) | _outliers(radius, USUAL_RADIUS, ends, window)
        kept = _window_sums(outlier, ends, window) == 0

        shell = np.log2(radius.clip(min=1).astype(np.float64) ** 2).astype(np.int64)  # each is √2 times wider
        strata: list[NDArray[np.integer]] = [shell, np.where(peak > UNUSUAL, direction + 1, 0), market.symbol[rows]]
        weights = [_window_sums(_equal_shares(stratum) * ~outlier, ends, window) * kept for stratum in strata]
        self._cumulative: NDArray[np.float64] = np.sum([weight / weight.sum() for weight in weights], 0).cumsum()

        self.kept: Rows = np.flatnonzero(kept)
        self._by_time = self.kept[np.argsort(market.times[samples.rows[kept]], kind="stable")]
        self.low, self.high = _bounds(market.features, rows[~outlier])
        self.radius = float(np.quantile(radius[~outlier], 0.995))  # a root mean square of standardized features
        # One number for each regime of each symbol. Rows that are far out as a whole are not split by feature.
        regime = np.where(radius > USUAL_RADIUS, strata[1].max() + shell, strata[1])
        self.groups: Rows = (market.symbol[rows] * (regime.max() + 1) + regime)[ends]
        last = ends[kept]
        furthest = [_furthest(ids[last], far[last]) for ids, far in zip(strata, (radius, peak, radius), strict=True)]
        self.extremes: Rows = self.kept[np.unique(np.concatenate(furthest))]  # the furthest sample of each stratum

    def recent(self, count: int, random: np.random.Generator) -> Rows:
        """The market that the engine meets is most like the latest rows."""
        places = random.power(self._recency, count) * len(self._by_time)
        return self._by_time.take(places.astype(np.int64), mode="clip")

    def rare(self, count: int, random: np.random.Generator) -> Rows:
        places = random.uniform(0, float(self._cumulative[-1]), count)
        return self._cumulative.searchsorted(places, side="right")

    def mixed(self, count: int, random: np.random.Generator, recent: bool = True) -> Rows:
        """Rare samples among usual ones, which are either `recent` or drawn evenly."""
        usual = self.recent(count, random) if recent else random.choice(self.kept, count)
        rare = random.random(count) < RARE_SHARE
        usual[rare] = self.rare(int(rare.sum()), random)
        return usual


def _rows_in_windows(samples: Samples) -> Rows:
    edges = np.zeros(len(samples.market) + 1, np.int32)
    edges[samples.rows + 1 - samples.window] += 1
    edges[samples.rows + 1] -= 1
    return np.flatnonzero(edges.cumsum())


def _tail_share(share: float, fewest: int, count: int) -> float:
    return max(share, min(fewest / count, 0.05))


def _outliers(distances: Floats, usual: float, ends: Rows, window: int) -> NDArray[np.bool_]:
    """For each row. The shares count windows, since one row spoils all those that hold it."""
    furthest = maximum_filter1d(distances, window, origin=(window - 1) // 2)[ends]
    shares = [1 - _tail_share(share, FEW_ROWS + window, len(ends)) for share in OUTLIER_GAPS]
    limits = np.quantile(furthest, shares, method="lower").clip(min=usual) * list(OUTLIER_GAPS.values())
    outliers: NDArray[np.bool_] = distances > limits.min()
    return outliers


def _center_and_scale(features: Floats, rows: Rows) -> tuple[Floats, Floats]:
    """Each feature's mean and standard deviation, with its tails clipped so that an outlier cannot hide itself."""
    count = min(len(rows), 16384)
    some = features[np.random.default_rng(0).choice(rows, count, replace=False)].astype(np.float64)
    share = _tail_share(max(OUTLIER_GAPS), FEW_ROWS, count)
    clipped = some.clip(*np.quantile(some, [share, 1 - share], axis=0, method="nearest"))
    scale = np.where(np.ptp(clipped, axis=0) > 0, clipped.std(axis=0), some.std(axis=0))  # a rare flag is all tail
    return clipped.mean(axis=0).astype(np.float32), np.where(scale > 1e-30, scale, 1).astype(np.float32)


def _distances(features: Floats, rows: Rows, center: Floats, scale: Floats) -> tuple[Floats, Floats, NDArray[np.int32]]:
    """Each row's root mean square and largest standardized feature, and a number for that feature and its sign."""
    radius, peak = np.empty((2, len(rows)), np.float32)
    direction = np.empty(len(rows), np.int32)
    for part in _chunks(features, rows):
        with np.errstate(over="ignore"):
            scores = ((features[rows[part]] - center) / scale).clip(-1e15, 1e15)  # their squares stay finite
        column = np.abs(scores).argmax(axis=1)
        largest = scores[np.arange(len(scores)), column]
        radius[part] = np.sqrt(np.einsum("ij,ij->i", scores, scores) / scores.shape[1])
        peak[part], direction[part] = np.abs(largest), 2 * column + (largest > 0)
    return radius, peak, direction


def _bounds(features: Floats, rows: Rows) -> tuple[Floats, Floats]:
    parts = (features[rows[part]] for part in _chunks(features, rows))
    lows, highs = zip(*((part.min(axis=0), part.max(axis=0)) for part in parts), strict=True)
    return np.min(lows, axis=0), np.max(highs, axis=0)


def _chunks(features: Floats, rows: Rows) -> list[slice]:
    size = max(1, CHUNK_FLOATS // features.shape[1])
    return [slice(start, start + size) for start in range(0, len(rows), size)]


def _equal_shares(strata: NDArray[np.integer]) -> NDArray[np.float64]:
    shares: NDArray[np.float64] = 1 / np.bincount(strata).clip(min=FULL_STRATUM)[strata]
    return shares


def _window_sums(values: NDArray[np.generic], ends: Rows, window: int) -> NDArray[np.float64]:
    totals = np.concatenate([[0], values.cumsum(dtype=np.float64)])
    sums: NDArray[np.float64] = totals[ends + 1] - totals[ends + 1 - window]
    return sums


def _furthest(strata: NDArray[np.integer], distances: Floats) -> Rows:
    largest = np.zeros(strata.max() + 1, np.float32)
    np.maximum.at(largest, strata, distances)
    found = np.flatnonzero(distances == largest[strata])
    return found[np.unique(strata[found], return_index=True)[1]]
