"""The user's own rule: `[decision] function`, called for each stretch or for each time."""

import inspect
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Indices
from sparsegate.parity.data.market import Floats, StoredMarket
from sparsegate.parity.errors import BadInput
from sparsegate.parity.trading.book import POSITION, Book, CrossSections
from sparsegate.parity.trading.decisions import Positions
from sparsegate.parity.user_code import describe_failure, load_callable

if TYPE_CHECKING:
    from pandas import DataFrame


class Holdings:
    """Each symbol's latest position, and the stretch that it was taken in."""

    def __init__(self, market: StoredMarket) -> None:
        self._positions, self._stretch = np.zeros(len(market.symbols)), np.zeros(len(market.symbols), np.int64)

    def of(self, symbols: Indices, stretch: Indices) -> Positions:
        return np.where(self._stretch[symbols] == stretch, self._positions[symbols], 0)

    def take(self, symbols: Indices, stretch: Indices, positions: Positions) -> None:
        self._positions[symbols], self._stretch[symbols] = positions, stretch


class UserRule:
    def __init__(self, spec: str, root: Path) -> None:
        self.name, self._root, self._function = f"[decision] function {spec}", root, load_callable(spec, root)
        try:
            second = list(inspect.signature(self._function).parameters.values())[1:2]
        except ValueError:  # a compiled function
            second = []
        self.reads_book = any(
            own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)
            and (own.default is own.empty or own.name == "book")
            for own in second
        )

    def __call__(self, outputs: Floats, frame: "DataFrame | None", held: Positions | None = None) -> Positions:
        """On copies, which it may change, and which lead to no other rows."""
        book = [] if frame is None else [frame.set_axis(range(len(frame))).copy()]
        if book and held is not None:
            book[0][POSITION] = held
        try:
            answer = np.asarray(self._function(outputs.copy(), *book), np.float64)
        except (Exception, SystemExit) as error:
            raise BadInput(f"{self.name} failed: {describe_failure(error, self._root)}") from error
        if answer.shape not in ((len(outputs),), (len(outputs), 1)):
            raise BadInput(
                f"{self.name} must return one position for each row. "
                f"For outputs of shape {outputs.shape} it returned shape {answer.shape}"
            )
        if not np.isfinite(answer).all():
            raise BadInput(f"{self.name} returned a position that is not finite. Return 0 for flat")
        return answer.ravel()

    def frame(self, book: Book | None) -> "DataFrame | None":
        if not self.reads_book:
            return None
        assert book, "this rule reads the book"
        return book.frame()

    def for_each_stretch(self, outputs: Floats, starts: NDArray[np.bool_], book: Book | None) -> Positions:
        positions, frame = np.empty(len(outputs)), self.frame(book)
        for start, stop in pairwise([*np.flatnonzero(starts), len(outputs)]):
            positions[start:stop] = self(outputs[start:stop], None if frame is None else frame.iloc[start:stop])
        return positions

    def for_each_time(self, outputs: Floats, stretch: Indices, book: Book, holdings: Holdings) -> Positions:
        """In order of time. `holdings` are those before the first, and are brought up to date."""
        sections = CrossSections(book)
        outputs, stretch, book = outputs[sections.places], stretch[sections.places], book[sections.places]
        positions, frame, symbols = np.empty(len(outputs)), self.frame(book), book.market.symbol[book.rows[:]]
        for now in sections:
            held = holdings.of(symbols[now], stretch[now])
            positions[now] = self(outputs[now], None if frame is None else frame.iloc[now], held)
            holdings.take(symbols[now], stretch[now], positions[now])
        return sections.for_rows(positions)
