"""The vendors' layouts: how each is recognised, what it implies, and its marks on rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparsegate.parity.data.cells import numbers
from sparsegate.parity.data.columns import lookup
from sparsegate.parity.data.dbn import DbnTable
from sparsegate.parity.data.lobster import LobsterTable, halted_rows
from sparsegate.parity.data.quotes import State
from sparsegate.parity.data.table import Table
from sparsegate.parity.errors import BadInput


@dataclass(frozen=True)
class Vendor:
    name: str = ""
    time: tuple[str, ...] = ()  # the first of these that the file has
    venue: str = ""  # the column that tells apart two books of one symbol
    marks: tuple[str, ...] = ()  # the columns that tell which rows are sound
    sequence: str = ""  # the column that orders rows of one time, where the vendor's files are not in order
    symbol_in_name: str = ""  # a regular expression
    timezone: str | None = None
    time_unit: str | None = None
    price_units: float = 1  # in one unit of the currency
    no_price: float = float("nan")  # the size of the dummy that marks an empty level, if there is one


LOBSTER = Vendor(
    "LOBSTER",
    ("time",),
    marks=("event_type", "event_price"),
    symbol_in_name=r"(.+?)_\d{4}-\d\d-\d\d_",
    timezone="America/New_York",
    time_unit="s",
    price_units=1e4,
    no_price=9999999999,
)
# The time of receipt is the order in which a model sees the rows. The exchange's own time can run backwards.
DATABENTO = Vendor("Databento", ("ts_recv", "ts_event"), "publisher_id", ("flags", "action"), no_price=9e9)
DATABENTO_FIXED_POINT = replace(DATABENTO, price_units=1e9, no_price=9e18)
TARDIS = Vendor("Tardis", ("local_timestamp", "timestamp"), "exchange")
BINANCE = Vendor("Binance", ("event_time",), sequence="update_id", symbol_in_name=r"(?i)(.+)-bookTicker-\d{4}-\d\d")
BINANCE_COLUMNS = [
    *("update_id", "best_bid_price", "best_bid_qty", "best_ask_price", "best_ask_qty"),
    *("transaction_time", "event_time"),
]
F_LAST, F_MAYBE_BAD_BOOK = 128, 4  # Databento's flags, which its CSV and Parquet files carry too


def vendor_of(table: Table) -> Vendor:
    def has(*names: str) -> bool:
        return all(lookup(table, name) for name in names)

    if isinstance(table, LobsterTable):
        return LOBSTER
    if has("is_snapshot", "side", "price") or (has("ts_recv", "order_id", "action") and not has("bid_px_00")):
        raise BadInput(
            f"{table.name}: its rows are incremental changes to a level or an order, and not books. Give Tardis's "
            "quotes or book_snapshot files, or Databento's MBP-1 or MBP-10"
        )
    if has("bid_px_00") or has("ts_event", "publisher_id", "instrument_id"):
        return DATABENTO_FIXED_POINT if isinstance(table, DbnTable) or _in_billionths(table) else DATABENTO
    if has("bids[0].price") or has("exchange", "local_timestamp"):
        return TARDIS
    return BINANCE if has(*BINANCE_COLUMNS) else Vendor()


def binance_columns(count: int) -> list[str] | None:
    """The names for a bookTicker file, of which the older ones have no header."""
    spare = count - len(BINANCE_COLUMNS)  # one is a separator at the end of each line
    return BINANCE_COLUMNS + [""] * spare if spare in (0, 1) else None


def row_states(table: Table, marks: Mapping[str, NDArray[Any]], rows: int) -> NDArray[np.int8]:
    """What the vendor says of each row. `marks` holds the columns of `Vendor.marks` that the table has."""
    state = np.full(rows, State.GOOD, np.int8)
    if "event_type" in marks:
        state[halted_rows(marks["event_type"], marks["event_price"])] = State.HALTED
    if "flags" in marks:
        flags = np.nan_to_num(marks["flags"], nan=F_LAST).astype(np.int64)
        within_event = flags & F_LAST == 0
        # Books sampled by the clock have no action, and some feeds never mark the end of an event.
        sampled = "action" not in marks and lookup(table, "rtype")
        if not sampled and not within_event.all():
            state[within_event] = State.HALF_UPDATED
            state[within_event & marks.get("action", False)] = State.AS_BEFORE
        state[flags & F_MAYBE_BAD_BOOK != 0] = State.BAD_BOOK
    return state


def _in_billionths(table: Table) -> bool:
    """Databento writes whole billionths unless asked for decimals."""
    if not (price := lookup(table, "bid_px_00") or lookup(table, "close") or lookup(table, "price")):
        return False
    sample = numbers(next(table.batches([price]), {}).get(price, pa.array([])), table, price)
    sample = sample[np.isfinite(sample) & (sample != 0)]
    return bool(len(sample) and (sample % 1 == 0).all() and np.median(abs(sample)) >= 1e6)
