"""Refuse a rule that reads the future, that does not repeat itself, or whose positions cannot be compared."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from sparsegate.parity.data.arrays import Array, Derived, Indices, Range, computed, run_edges, thinned
from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.data.timeline import clock
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.positions import Decider
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.book import Book, CrossSections, at_whole_times
from sparsegate.parity.trading.decisions import Positions

MOST_POSITIONS = 101
PIECES, PIECE_ROWS, CUTS = 3, 2048, 6  # in each piece, that many cuts of each kind
ROUNDING = 1e-3  # of the tolerance: a sum over fewer rows may be taken in another order
JUMP = 0.02  # of the price, by which a made-up future lies above or below the real one


def check_rule(market: Market, rows: Rows, dense: Callable[[Rows], Floats], rules: Rules) -> None:
    """On a few of the rows, so that no work is spent on a rule that the gate would refuse."""
    rule = rules.decision
    if rule.ranks:
        _check_symbols(market, rows, rules)
    if rule.function:
        rows = at_whole_times(market, rows, PIECE_ROWS) if rule.ranks else rows[-PIECE_ROWS:]
        if np.isfinite(outputs := dense(rows)).all():  # the gate says where they are not
            checked_positions(Decider(market, rows, rules), outputs)


def checked_positions(decider: Decider, dense_outputs: Array) -> Array:
    rules, positions = decider.rules, decider.positions(dense_outputs)
    if not rules.decision.function:
        return positions
    levels_of(positions, rules)
    if rules.decision.ranks:  # it is never shown a later row
        places = next(decider.timeline.chunks(PIECE_ROWS))
        again = rules.decide(dense_outputs[places], decider.stretch[places], decider.book[places])
        _check_repeats(rules, again, positions[places])
        return positions
    for stretch, middle in _busy_places(decider, positions):
        start = max(stretch.start, min(middle - PIECE_ROWS // 2, stretch.stop - PIECE_ROWS))
        piece = slice(start, min(start + PIECE_ROWS, stretch.stop))
        _check_piece(rules, dense_outputs[piece], decider.book[piece])
        # A rule may also look further ahead than a piece is long.
        half = slice(stretch.start, max(middle + 1, (stretch.start + stretch.stop) // 2))
        book = decider.book[half]
        _check_causal(rules, book, rules.decide(dense_outputs[half], None, book), positions[half])
    return positions


def levels_of(positions: Array, rules: Rules) -> Positions:
    """The different positions, where those are compared exactly."""
    if rules.decision.tolerance:
        return np.empty(0)
    levels = np.unique(computed(np.unique, positions)[:])
    if rules.decision.function and len(levels) > MOST_POSITIONS:
        raise BadInput(
            f"{rules.function.name} returns {len(levels):,} different positions. Set [decision] tolerance to the "
            f"difference that does not matter, or round them to at most {MOST_POSITIONS} sizes, as orders would be"
        )
    return levels


def _check_symbols(market: Market, rows: Rows, rules: Rules) -> None:
    rule, sizes = rules.decision, CrossSections(Book(market, rows)).sizes
    usual, needed = int(np.median(sizes.repeat(sizes))), max((rule.top or 1) + (rule.bottom or 1), 2)
    if usual < needed:
        key = "top" if rule.top else "across"
        raise BadInput(
            f"{market.source}: [decision] {key} chooses among the symbols that share a time, and needs {needed:,} or "
            f"more. A usual time has {usual:,}, of {len(market.symbols):,} in all. Check [data] symbol, and give "
            "the symbols' rows the same times, as bars have"
        )


def _busy_places(decider: Decider, positions: Array) -> Iterator[tuple[slice, int]]:
    """A few places at which the position changes, each with its stretch. A rule that is idle shows nothing."""
    before = Derived(lambda places: positions[(places - 1).clip(0)], Range(len(positions)))
    changes = computed(lambda places, own, last: places[own != last], Range(len(positions)), positions, before)
    edges, busy = run_edges(decider.stretch), changes if len(changes) else Range(len(positions))
    for place in np.unique(busy[(2 * np.arange(PIECES) + 1) * len(busy) // (2 * PIECES)]).tolist():
        number = edges.searchsorted(place, "right")
        yield slice(int(edges[number - 1]), int(edges[number])), place


def _check_piece(rules: Rules, outputs: Floats, book: Book) -> None:
    """Positions up to a row must stay as they are, whether the later rows are left out or are other ones."""
    whole = rules.decide(outputs, None, book)
    _check_repeats(rules, rules.decide(outputs, None, book), whole)
    for cut in _cuts(whole).tolist():
        _check_causal(rules, book, rules.decide(outputs[:cut], None, book[:cut]), whole[:cut])
        # Leaving rows out does not show a rule that only sits out the losses ahead.
        for side in (1, -1) * rules.reads_book:
            order = np.r_[:cut, len(whole) - 1 : cut - 1 : -1]
            other = rules.decide(outputs[order], None, _with_another_future(book, order, cut, side))
            _check_causal(rules, book, other[:cut], whole[:cut])


def _cuts(positions: Positions) -> Indices:
    """After some of the rows that change the position, some that hold one, and some of all."""
    places = np.arange(len(positions) // 4, len(positions) - 1)
    kinds = places[positions[places] != positions[places - 1]], places[positions[places] != 0], places
    return np.unique(np.concatenate([thinned(kind + 1, CUTS) for kind in kinds]))


def _with_another_future(book: Book, order: Indices, cut: int, side: int) -> Book:
    real = book.market.load(book.rows[:])
    jump = side * (JUMP * abs(real.mid).max() + 2 * np.ptp(real.mid)).clip(max=abs(real.mid).min() / 2 or np.inf)
    shift = jump * (np.arange(len(order)) >= cut)
    other = replace(real, bid=real.bid[order] + shift, ask=real.ask[order] + shift, features=real.features[order])
    return Book(other, np.arange(len(order)))


def _changed(rules: Rules, first: Positions, second: Positions) -> Indices:
    return np.flatnonzero(abs(first - second) > ROUNDING * (rules.decision.tolerance or 0))


def _check_repeats(rules: Rules, first: Positions, second: Positions) -> None:
    if len(_changed(rules, first, second)):
        raise BadInput(
            f"{rules.function.name} gives other positions when it is called again on the same rows. It may draw no "
            "random numbers, and keep nothing from one call to the next"
            + ": book.position has what each symbol holds"
            * rules.decision.ranks
        )


def _check_causal(rules: Rules, book: Book, first: Positions, second: Positions) -> None:
    if len(changed := _changed(rules, first, second)):
        market = book.market
        when = clock(int(market.times[int(book.rows[int(changed[0])])]), market.zone)
        raise BadInput(
            f"{rules.function.name} looks ahead: its position at {when} {market.zone} changes with the later rows. "
            "A position may depend only on its own row and earlier ones"
        )
