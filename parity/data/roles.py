"""Which column holds the time, the quotes and the symbol: as the config says, or as the vendor's layout does."""

import re

from sparsegate.parity.data.columns import find, folded, lookup, missing
from sparsegate.parity.data.levels import book_levels
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.table import Table
from sparsegate.parity.data.vendors import Vendor
from sparsegate.parity.errors import BadInput

TIME_NAMES = ("ts", "time", "timestamp", "datetime", "date_time", "date")
INDEX_NAMES = ("__index_level_0__", "index")  # of a DataFrame, saved or live
SYMBOL_NAMES = ("symbol", "sym", "ticker", "ric", "instrument", "instrument_id")
INSTRUMENT_NAME = re.compile(r"(instrument|security|product|contract)_?id|contract")
QUOTE_NAMES = ("{}", "best_{}", "{}_price", "best_{}_price", "{}_px", "{}price")
BAR_PRICES = ("close", "adj_close", "adj close", "price", "last", "last_price", "mid", "mid_price", "vwap")


def usual_time(table: Table, vendor: Vendor) -> list[str]:
    """The time's column, or those of its date and its time of day. Empty where their names leave a doubt."""
    found = _present(table, vendor.time)[:1] or _present(table, TIME_NAMES) or _present(table, INDEX_NAMES)
    return sorted(found, key=folded) if len(found) == 1 or sorted(map(folded, found)) == ["date", "time"] else []


def time_columns(table: Table, vendor: Vendor, settings: DataSettings) -> list[str]:
    if settings.time:
        names = [settings.time] if isinstance(settings.time, str) else settings.time
        return [find(table, name, "time") for name in names]
    if not (found := usual_time(table, vendor)):
        raise missing(table, "say which column is the time, in [data] time.")
    return found


def usual_quote(table: Table, side: str) -> str | None:
    """The column of the best bid or ask, where its name leaves no doubt."""
    named = _present(table, tuple(name.format(side) for name in QUOTE_NAMES))
    levels = book_levels(table.columns)
    return named[0] if named else levels[0].get(f"{side}_price") if levels else None


def bar_prices(table: Table) -> list[str]:
    return list(dict.fromkeys(_present(table, BAR_PRICES)))


def quote_columns(table: Table, settings: DataSettings) -> list[str]:
    """The bid and the ask. A bar's one price is both."""
    if settings.price:
        return [find(table, settings.price, "price")] * 2
    columns = []
    for side, name in (("bid", settings.bid), ("ask", settings.ask)):
        if (column := find(table, name, side) if name else usual_quote(table, side)) is None:
            raise missing(table, f"say which column is the best {side}, in [data] {side}. For bars, set [data] price.")
        columns.append(column)
    if columns[0] == columns[1]:
        raise BadInput(
            f"{table.name}: [data] bid and ask are both '{columns[0]}', so trades would pay no spread. "
            "For bars, set [data] price in their place, and a fee in [costs]"
        )
    return columns


def listing_columns(table: Table, vendor: Vendor, settings: DataSettings) -> dict[str, str]:
    """The columns of the symbol, the venue and the instrument. Two books read as one make false PnL."""
    instruments = [column for column in table.columns if INSTRUMENT_NAME.fullmatch(folded(column))]
    symbols = [find(table, settings.symbol, "symbol")] if settings.symbol else _present(table, SYMBOL_NAMES)
    symbol = [] if settings.symbol_in_path else (symbols + instruments)[:1]
    venue = _present(table, (vendor.venue,) if vendor.venue else ())
    found = {
        "symbol": symbol,
        "venue": [column for column in venue if column not in symbol],
        "instrument": [column for column in instruments if column not in symbol],
    }
    return {part: columns[0] for part, columns in found.items() if columns}


def _present(table: Table, names: tuple[str, ...]) -> list[str]:
    return [column for name in names if (column := lookup(table, name))]
