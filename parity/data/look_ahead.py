"""Find features that could not be computed live, because they depend on later rows."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.columns import listed
from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.errors import BadInput

Doubles = NDArray[np.float64]

EARLY_ROWS = 2048  # most cuts fall within these, so that they cost little
LATEST_CUT = 250_000
AIMED_CUTS = 24
FITTED_ROWS = 4096
FEWEST_FITTED_ROWS = 400
REACH = 64  # rows before and after a row, whose prices may explain its features
UNEXPLAINED = 0.01  # the most that later prices leave of what earlier prices cannot explain
FLOAT32_ROUNDING = 3e-7


def cuts(values: Floats, thorough: bool) -> list[int]:
    """How many of these rows to keep, in each test of the function that gave them."""
    rows, early = len(values), _early(values)
    lengths = [1, len(early) // 2]
    if thorough:  # the shortest find a warm-up that was filled backwards
        lengths += [*4 ** np.arange(6), min(rows // 2, LATEST_CUT // 2), min(rows * 7 // 8, LATEST_CUT)]
    # A feature that is mostly at rest shows its source only on a row where it has just moved.
    resting = np.argsort(np.count_nonzero(np.diff(early, axis=0), axis=0), kind="stable")
    moving = early[:, resting[np.ptp(early, axis=0)[resting] > 0]]
    if moving.size:
        aimed = np.c_[abs(moving - np.median(moving, 0)).argmax(0) + 1, abs(np.diff(moving, axis=0)).argmax(0) + 2]
        lengths += list(dict.fromkeys(aimed.ravel()))[: AIMED_CUTS if thorough else 2]
    return sorted({int(length) for length in lengths if 0 < length < rows})


def deviations(values: Floats) -> Doubles:
    return np.asarray(_early(values).std(0))


def differing(first: Floats, second: Floats, scale: Doubles) -> NDArray[np.bool_]:
    """For each value, whether the two differ by more than rounding. `scale` is each feature's standard deviation."""
    return ~np.isclose(first, second, rtol=FLOAT32_ROUNDING, atol=1e-3 * scale + 1e-12, equal_nan=True)


def refuse_leaks(market: Market, horizon: int) -> None:
    """Refuse a column that is the label, or a function of later prices. Predicting them well is not enough."""
    advice = "It cannot be known live. Leave it out of [data] features, and train the model without it"
    for found, what in ((_labels(market), "the label"), (_later_prices(market, horizon), "computed from later prices")):
        if names := [name for name, leaks in zip(market.feature_names, found, strict=True) if leaks]:
            raise BadInput(f"{market.source}: a feature looks ahead: {listed(names)} is {what}. {advice}")


def _early(values: Floats) -> Doubles:
    return np.nan_to_num(values[:EARLY_ROWS].astype(np.float64), posinf=0, neginf=0)


def _spaced(rows: Rows) -> Rows:
    return rows[np.linspace(0, len(rows) - 1, min(FITTED_ROWS, len(rows))).astype(np.int64)]


def _labels(market: Market) -> NDArray[np.bool_]:
    """Which features are the label, in any units."""
    found = np.zeros(len(market.feature_names), bool)
    if market.labels is None:
        return found
    rows = _spaced(np.flatnonzero(np.isfinite(market.labels)))
    labels, features = market.labels[rows], market.features[rows].astype(np.float64)
    if len(rows) < FEWEST_FITTED_ROWS or np.count_nonzero(np.diff(labels)) < 20:
        return found
    terms = np.c_[np.ones(len(rows)), labels - labels.mean()]
    error = abs(features - terms @ np.linalg.lstsq(terms, features)[0]).max(0)
    rounding = 3 * FLOAT32_ROUNDING * abs(features).max(0)
    return np.asarray((error <= rounding) & (features.std(0) > 100 * rounding))


def _later_prices(market: Market, horizon: int) -> NDArray[np.bool_]:
    """Which features are linear in the prices around their row, such as a future return or a centred average."""
    found = np.zeros(len(market.feature_names), bool)
    longest = int(np.bincount(market.segment).max())
    reach = min(REACH, longest // 16)
    ahead = max(reach, horizon if horizon < longest // 2 else 0)
    rows = np.flatnonzero(market.symbol == np.bincount(market.symbol).argmax())
    rows = rows[reach : len(rows) - ahead]
    rows = _spaced(rows[market.segment[rows - reach] == market.segment[rows + ahead]])
    if not reach or len(rows) < FEWEST_FITTED_ROWS:
        return found
    features = market.features[rows].astype(np.float64)
    rounding = (10 * FLOAT32_ROUNDING) ** 2 * np.square(features).mean(0)
    later = np.union1d(np.arange(1, reach + 1), [ahead])
    for prices in _prices(market, rows[:, None] + np.r_[-reach:1, later]):
        terms = np.c_[np.ones(len(rows)), prices[:, reach] - prices[:, reach].mean(), np.diff(prices, axis=1)]
        past, both = _held_out_errors(terms[:, : reach + 2], features), _held_out_errors(terms, features)
        found |= ((both < UNEXPLAINED * past) & (past > rounding)).all(0)
    return found


def _prices(market: Market, rows: Rows) -> Iterator[Doubles]:
    bid, ask = market.bid[rows], market.ask[rows]
    yield from (bid, ask, (bid + ask) / 2)
    if bid.min() > 0:
        yield np.log((bid + ask) / 2)


def _held_out_errors(terms: Doubles, features: Doubles) -> Doubles:
    """Each feature's mean square error on each half of the rows, by least squares on the other half."""
    terms = terms / np.maximum(np.linalg.norm(terms, axis=0), 1e-300)
    halves = slice(len(terms) // 2), slice(len(terms) // 2, None)
    fits = [np.linalg.pinv(terms[h].T @ terms[h], 1e-12, True) @ (terms[h].T @ features[h]) for h in halves]
    return np.array(
        [np.square(features[h] - terms[h] @ fit).mean(0) for h, fit in zip(halves, fits[::-1], strict=True)]
    )
