"""One table with the config applied to it: its quotes, and its numbers a block at a time."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparsegate.parity.data import roles
from sparsegate.parity.data.arrays import chunk_rows
from sparsegate.parity.data.books import Listing
from sparsegate.parity.data.budget import Budget
from sparsegate.parity.data.cells import numbers, plain, refuse_long_cells
from sparsegate.parity.data.columns import find, folded, lookup, select
from sparsegate.parity.data.levels import FIELDS, book_levels, level_columns
from sparsegate.parity.data.quotes import QUOTE, Quotes
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.table import Batch, LaterRows, Table, reading
from sparsegate.parity.data.time_spellings import NO_TIME, Clock
from sparsegate.parity.data.times import read_times
from sparsegate.parity.data.vendors import row_states, vendor_of
from sparsegate.parity.errors import BadInput

MOST_LISTINGS = 100_000
MOST_UNSETTLED_CHUNKS = 8


class Source:
    def __init__(self, table: Table, settings: DataSettings) -> None:
        self.table, self.vendor = table, vendor_of(table)
        implied = {"timezone": self.vendor.timezone, "time_unit": self.vendor.time_unit}
        self.settings = settings.model_copy(update={key: value for key, value in implied.items() if value})
        self.time = roles.time_columns(table, self.vendor, settings)
        self.bid, self.ask = roles.quote_columns(table, settings)
        self.listing = roles.listing_columns(table, self.vendor, settings)
        marks = (*self.vendor.marks, self.vendor.sequence)
        self._marks = {name: column for name in marks if name and (column := lookup(table, name))}
        self.clocks = set[Clock]()
        self.zone = "UTC"

        taken = dict.fromkeys(self.time, "time") | {column: part for part, column in self.listing.items()}
        self.label = [find(table, settings.label, "label")] if settings.label else []
        taken |= dict.fromkeys(self.label, "label")
        self.recorded = select(table, settings.recorded or [], "recorded", "file", taken)[0]
        taken |= dict.fromkeys(self.recorded, "recorded")
        self.notes: list[str] = []
        if settings.levels:
            by_name = level_columns(table, settings.levels, settings.level_order or FIELDS)
            self.input_names, self.inputs = list(by_name), list(by_name.values())
        elif settings.features:
            self.inputs, self.notes = select(table, settings.features, "features", settings.feature_order, taken)
            self.input_names = self.inputs
        else:
            self.input_names = self.inputs = [column for column in numeric_columns(table) if column not in taken]
        levels = book_levels(table.columns)
        self._prices = {column for level in levels for field, column in level.items() if field.endswith("price")}
        priced = ("event_price", "price", *(("open", "high", "low", "close") if settings.price else ()))
        self._prices |= {column for column in table.columns if folded(column) in priced}

    def quotes(self, listings: dict[Listing, int], on_rows: Callable[[int], None]) -> Iterator[Quotes]:
        """A chunk at a time, each in the order to take its rows in. `listings` gains those first seen here."""
        # Rows that are shuffled, or a halt, may reach across any cut.
        whole = self.vendor.sequence or "event_type" in self.vendor.marks
        held = Budget.of_memory(self.table.name, self.settings, 0)
        before, waiting, due = list[_Parsed](), list[_Parsed](), 2 * chunk_rows()
        for batch in self._parsed(listings, on_rows):
            waiting.append(batch)
            if whole:
                held.add(len(batch.listing))
            elif (rows := batch.start - waiting[0].start) >= due:
                half, due = len(waiting) // 2, rows + chunk_rows()
                try:
                    quotes = self._quotes(waiting[:half], before)
                except BadInput:  # later rows may settle a date's order, or the hour that autumn repeats
                    if rows > MOST_UNSETTLED_CHUNKS * chunk_rows():
                        raise
                    continue
                yield quotes
                before, waiting, due = waiting[:half], waiting[half:], 2 * chunk_rows()
        if waiting:
            yield self._quotes(waiting, before)

    def _parsed(self, listings: dict[Listing, int], on_rows: Callable[[int], None]) -> Iterator["_Parsed"]:
        table, start = self.table, 0
        numeric = self.bid, self.ask, *self._marks.values()
        for batch in table.batches(list(dict.fromkeys([*self.time, *numeric, *self.listing.values()]))):
            count = len(batch[self.bid])
            on_rows(count)
            for column, cells in batch.items():
                refuse_long_cells(cells, table, column)
            values = {
                column: _is_trade(batch[column])
                if column == self._marks.get("action")
                else self._numbers(batch[column], column, start)
                for column in numeric
            }
            with reading(f"{table.name}, column {list(self.listing.values())}", "symbols"):
                listing = self._listings(batch, count, listings)
            if len(listings) > MOST_LISTINGS:
                raise BadInput(f"{table.name}: more symbols than the limit of {MOST_LISTINGS:,}. Check [data] symbol")
            yield _Parsed(start, {column: plain(batch[column]) for column in self.time}, values, listing)
            start += count

    def _quotes(self, batches: list["_Parsed"], before: list["_Parsed"]) -> Quotes:
        start, listing = batches[0].start, np.concatenate([batch.listing for batch in batches])
        try:
            times = self._times(batches)
        except BadInput:
            if not before:
                raise
            times = self._times(before + batches)[start - before[0].start :]
        whole = {column: np.concatenate([batch.values[column] for batch in batches]) for column in batches[0].values}
        bid, ask = (whole[column].astype(np.float64, copy=False) for column in (self.bid, self.ask))
        for faulty, column, fault in (
            (np.isinf(bid), self.bid, "the price is infinite"),
            (np.isinf(ask), self.ask, "the price is infinite"),
            ((times == NO_TIME) & ~(np.isnan(bid) & np.isnan(ask)), self.time[0], "the time is missing"),
        ):
            if faulty.any():
                place = self.table.place(start + int(faulty.argmax()), column)
                raise BadInput(f"{place}: {fault}. Mend or remove the row")
        state = row_states(self.table, {name: whole[column] for name, column in self._marks.items()}, len(times))
        quotes = np.empty(len(times), QUOTE)
        quotes["time"], quotes["bid"], quotes["ask"], quotes["state"] = times, bid, ask, state
        quotes["row"], quotes["listing"] = start + np.arange(len(times)), listing
        return quotes[np.lexsort((whole[self._marks[self.vendor.sequence]], times))] if self.vendor.sequence else quotes

    def _times(self, batches: list["_Parsed"]) -> NDArray[np.int64]:
        columns = {column: pa.concat_arrays([batch.times[column] for batch in batches]) for column in self.time}
        read = read_times(columns, LaterRows(self.table, batches[0].start), self.settings)
        if not batches[0].start or (read.values != NO_TIME).any():
            self.clocks.add(read.clock)
            self.zone = read.zone
        if read.day_first is not None:  # it holds for the rest of the file
            self.settings = self.settings.model_copy(update={"day_first": read.day_first})
        return read.values

    def blocks(
        self, columns: Sequence[str], dtype: type[np.floating[Any]], rows: int
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """The first row's number and a (columns, rows) block, for each batch of the `rows` whose quotes were read."""
        start = 0
        for batch in self.table.batches(list(dict.fromkeys(columns))):
            batch = {column: cells[: rows - start] for column, cells in batch.items()}  # a live log may have grown
            with np.errstate(over="ignore"):  # too large for float32 is reported as not finite
                block = np.array([self._numbers(batch[column], column, start) for column in columns], dtype)
            yield start, block
            start += block.shape[1]
        if start < rows:
            raise BadInput(f"{self.table.name}: it shrank from {rows:,} rows to {start:,} while it was read. Run again")

    def _numbers(self, cells: pa.Array, column: str, start: int) -> NDArray[np.floating[Any]]:
        values = numbers(cells, self.table, column, start)
        if not self.vendor.name or column not in self._prices:
            return values
        if self.vendor.price_units > 1 and (fractional := values > np.floor(values)).any():
            row = int(fractional.argmax())
            raise BadInput(
                f"{self.table.place(start + row, column)}: {values[row]} is not a whole number, and {self.vendor.name} "
                f"writes prices times {self.vendor.price_units:,.0f}. Use the vendor's file as it came"
            )
        return np.where(np.abs(values) >= self.vendor.no_price, np.nan, values / self.vendor.price_units)

    def _listings(self, batch: Batch, count: int, listings: dict[Listing, int]) -> NDArray[np.int32]:
        in_path = Listing("" if "symbol" in self.listing else self._symbol_in_path())
        if not self.listing:
            return np.full(count, listings.setdefault(in_path, len(listings)), np.int32)
        parts = (plain(batch[column]).cast(pa.string()).fill_null("") for column in self.listing.values())
        encoded = pc.binary_join_element_wise(*parts, "\x1f").dictionary_encode()
        found = (map(_spelled_one_way, text.split("\x1f")) for text in encoded.dictionary.to_pylist())
        named = (in_path._replace(**dict(zip(self.listing, parts, strict=True))) for parts in found)
        codes = np.array([listings.setdefault(listing, len(listings)) for listing in named], np.int32)
        return codes[np.asarray(encoded.indices, np.intp)]

    def _symbol_in_path(self) -> str:
        path = PurePath(self.table.name).as_posix()
        if pattern := self.settings.symbol_in_path:
            if not (found := re.findall(pattern, path)):
                raise BadInput(f"{self.table.name}: [data] symbol_in_path = '{pattern}' matches nothing in this path")
        elif self.vendor.symbol_in_name and (named := re.match(self.vendor.symbol_in_name, PurePath(path).name)):
            found = [named[1]]
        else:  # a folder of a partitioned data set
            found = re.findall(f"(?i)/(?:{'|'.join(roles.SYMBOL_NAMES)})=([^/]+)/", path)
        return _spelled_one_way(found[-1]) if found else ""


class _Parsed(NamedTuple):
    """One batch, of which only the times are still cells."""

    start: int
    times: Batch
    values: dict[str, NDArray[Any]]
    listing: NDArray[np.int32]


def numeric_columns(table: Table) -> list[str]:
    """Those whose first value is a number."""
    named = [column for column in table.columns if column and table.columns.count(column) == 1]
    found = []
    for column, cells in next(table.batches(named), {}).items():
        try:
            numbers(cells.drop_null()[:1], table, column)
        except BadInput:
            continue
        found.append(column)
    return found


def _is_trade(actions: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring(plain(actions).cast(pa.string()), "T", ignore_case=True).fill_null(False))


def _spelled_one_way(symbol: str) -> str:
    symbol = unicodedata.normalize("NFKC", symbol).replace("\0", "").strip().upper()
    return re.sub(r"^(\d+)\.0$", r"\1", symbol)  # pandas writes whole numbers so, in a column with an empty cell
