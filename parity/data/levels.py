"""The raw book: which columns hold its levels, and what stands in for an empty level."""

import re
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.columns import folded, missing
from sparsegate.parity.data.settings import LevelField
from sparsegate.parity.data.table import Table

FIELDS: tuple[str, ...] = get_args(LevelField)
KINDS = {"price": ("price", "px", "prc", "p", ""), "size": ("size", "sz", "amount", "qty", "quantity", "volume", "vol")}


def book_levels(columns: Sequence[str]) -> list[dict[str, str]]:
    """From the best level outwards, each field's column: bid_px_00, asks[0].price, AskSize1 and the like."""
    levels: dict[int, dict[str, str]] = {}
    for column in columns:
        numbers, letters = re.findall(r"\d+", column), re.sub("[^a-z]", "", folded(column))
        for kind, spellings in KINDS.items():
            side = re.fullmatch(f"(?:l|level)?(ask|bid)s?(?:{'|'.join(spellings)})(?:l|level)?", letters)
            if side and len(numbers) == 1:
                levels.setdefault(int(numbers[0]), {}).setdefault(f"{side[1]}_{kind}", column)
    best = min(levels, default=0)
    return [levels[number] for rank, number in enumerate(sorted(levels)) if best <= 1 and number == best + rank]


def level_columns(table: Table, count: int, fields: Sequence[str]) -> dict[str, str]:
    """The table's column for each of ask_price_1, ask_size_1 and so on, level by level."""
    levels = book_levels(table.columns) or _top_of_book(table.columns)
    whole = next((rank for rank, level in enumerate(levels) if not set(fields) <= set(level)), len(levels))
    if whole < count:
        raise missing(
            table,
            f"[data] levels = {count}, but it has {whole} levels with {', '.join(fields)} "
            "in columns named like ask_price_1, bid_sz_00 or asks[0].price.",
        )
    return {f"{field}_{rank + 1}": levels[rank][field] for rank in range(count) for field in fields}


def _top_of_book(columns: Sequence[str]) -> list[dict[str, str]]:
    """The one level of a file whose names have no numbers, as in best_bid_qty and ask_amount."""
    numbered = {f"{folded(column).removeprefix('best_')}_1": column for column in columns}
    return [{field: numbered[name] for field, name in level.items()} for level in book_levels(list(numbered))]


def fill_empty_levels(block: NDArray[np.floating[Any]], names: Sequence[str]) -> NDArray[np.bool_]:
    """Give each empty level the price of the level before it and a size of 0. Returns the rows that had one.

    `block` is (names, rows). A level is empty where it has no price and no size above 0, or no size and no column
    for its price. Any other hole stays, to be reported.
    """
    series = dict(zip(names, block, strict=True))
    filled = np.zeros(block.shape[1], bool)
    for level in range(2, len(names) + 1):
        for side in ("ask", "bid"):
            price, size = series.get(f"{side}_price_{level}"), series.get(f"{side}_size_{level}")
            if price is None and size is None:
                continue
            empty = np.ones_like(filled) if price is None else np.isnan(price)
            if size is not None:
                empty &= np.isnan(size) if price is None else ~(size > 0)
                size[empty] = 0
            if price is not None:
                price[empty] = series[f"{side}_price_{level - 1}"][empty]
            filled |= empty
    return filled
