"""A price forecast, a continuous size and two rankings, each with a good engine and with broken ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from pandas import DataFrame

from sparsegate.parity.data.arrays import Indices
from sparsegate.parity.data.market import Floats, Market
from sparsegate.parity.proof import world
from sparsegate.parity.proof.world import TICK
from sparsegate.parity.rules import DecisionSettings, Rules
from sparsegate.parity.trading.book import Book, CrossSections
from sparsegate.parity.trading.decisions import Positions

SYMBOLS, DAYS, TOP = 300, 400, 10
TOLERANCE = 0.1
NOISE = 0.02  # of a good engine's score, in standard deviations

FORECAST_RULES = Rules(DecisionSettings(function=f"{__name__}:beyond_the_quotes"))
SIZE_RULES = Rules(DecisionSettings(function=f"{__name__}:in_proportion", tolerance=TOLERANCE))
TOP_RULES = Rules(DecisionSettings(top=TOP, bottom=TOP))
BUFFER_RULES = Rules(DecisionSettings(function=f"{__name__}:top_with_a_buffer", across="symbols"))


@dataclass(frozen=True)
class Strategy:
    market: Market
    rules: Rules
    dense: Floats
    engines: dict[str, Floats]  # the outputs of each. The first is the control


def beyond_the_quotes(outputs: Floats, book: DataFrame) -> Positions:
    return (outputs[:, 0] > book.ask.to_numpy()).astype(np.float64) - (outputs[:, 0] < book.bid.to_numpy())


def in_proportion(outputs: Floats) -> Floats:
    return outputs[:, 0].clip(-2, 2)


def top_with_a_buffer(outputs: Floats, book: DataFrame) -> Positions:
    """Buy among the best ten, and hold until a symbol leaves the best twenty."""
    rank = (-outputs[:, 0]).argsort().argsort()
    return np.asarray(rank < np.where(book.position > 0, 2 * TOP, TOP), np.float64)


def strategies(rows: int, rng: np.random.Generator) -> Iterator[Strategy]:
    market, weights = world.draw_market(rows, rng, symbols=2, days=3), world.train(rng)
    yield _forecast(market, market.features @ weights, rng)
    yield _size(market, market.features @ weights, rng)
    bars = world.draw_bars(SYMBOLS, DAYS, rng)
    yield from _rankings(bars, bars.features @ weights, rng)


def _strategy(market: Market, rules: Rules, dense: Floats, engines: dict[str, Floats]) -> Strategy:
    def column(values: Floats) -> Floats:
        return values.astype(np.float32)[:, None]

    return Strategy(market, rules, column(dense), {name: column(values) for name, values in engines.items()})


def _noisy(score: Floats, rng: np.random.Generator, noise: float = NOISE) -> Floats:
    return score + noise * rng.standard_normal(len(score), np.float32)


def _forecast(market: Market, score: Floats, rng: np.random.Generator) -> Strategy:
    """Beside the spread of the prices themselves, every error here is slight."""
    cheap = np.arange(len(market)) >= 0.98 * len(market)
    shift = -900 * cheap
    market = replace(market, bid=market.bid + shift, ask=market.ask + shift, symbols=(*market.symbols, "CHEAP"))
    market = replace(market, symbol=np.where(cheap, 2, market.symbol), segment=market.segment + cheap)

    def price(own: Floats) -> Floats:
        return np.asarray(market.mid + TICK * own)

    engines = {
        "Control: a price forecast": price(_noisy(score, rng)),
        "A price forecast that is a quarter of a tick too high": price(score + 0.25),
        "A price forecast that is half a tick off on a cheap symbol": price(score + 0.5 * cheap),
    }
    return _strategy(market, FORECAST_RULES, price(score), engines)


def _size(market: Market, score: Floats, rng: np.random.Generator) -> Strategy:
    against_move = -np.sign(np.diff(market.bid, append=market.bid[-1]))
    engines = {
        "Control: a continuous size": _noisy(score, rng),
        "Sizes that are a tenth too large": score * np.float32(1.1),
        "Sizes that stop short of the largest": score.clip(-1.85, None),
        "Sizes within the tolerance that lean against each move": score + 0.9 * TOLERANCE * against_move,
    }
    return _strategy(market, SIZE_RULES, score, engines)


def _rankings(market: Market, score: Floats, rng: np.random.Generator) -> Iterator[Strategy]:
    """Every one of these engines matches over 98% of the rows."""
    sections = CrossSections(Book(market, np.arange(len(market))))
    rank, day = (sections.for_rows(values) for values in (sections.ranks(score[sections.places]), sections.number))
    by_rank = np.lexsort((rank, day))

    def score_at(other: Indices) -> Floats:
        return np.asarray(score[by_rank[sections.edges[day] + other]])

    next_ten = score_at(np.where(rank < 2 * TOP, (rank + TOP) % (2 * TOP), rank))
    engines = {
        "Control: the top and bottom 10 of 300": _noisy(score, rng),
        "A ranking with noise that changes one symbol in ten": _noisy(score, rng, 5 * NOISE),
        "A ranking that takes the second ten on one day": np.where(day == DAYS // 2, next_ten, score),
        "A ranking that swaps four of its ten for a month": np.where(
            (abs(day - DAYS // 2) < 10) & (abs(rank - TOP + 0.5) < 4), score_at((2 * TOP - 1 - rank).clip(0)), score
        ),
    }
    yield _strategy(market, TOP_RULES, score, engines)
    engines = {
        "Control: the top 10 with a buffer": _noisy(score, rng, NOISE / 2),  # a swap lasts for as long as it is held
        "A ranking with a buffer that favours a tenth of the symbols": score + 0.3 * (market.symbol % 10 == 0),
    }
    yield _strategy(market, BUFFER_RULES, score, engines)
