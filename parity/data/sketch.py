"""What market data shows before there is a config for it."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from sparsegate.parity.data import roles
from sparsegate.parity.data.arrays import extent
from sparsegate.parity.data.budget import Budget
from sparsegate.parity.data.columns import LOOKS_AHEAD, folded, matching
from sparsegate.parity.data.files import open_tables
from sparsegate.parity.data.levels import book_levels
from sparsegate.parity.data.passes import JoinedTables
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.source import Source
from sparsegate.parity.data.splits import time_text
from sparsegate.parity.data.table import Table, Unclear
from sparsegate.parity.data.vendors import vendor_of
from sparsegate.parity.errors import BadInput


@dataclass
class DataSketch:
    summary: str
    columns: list[str]
    roles: dict[str, str | list[str] | None]  # the time, bid, ask and symbol columns, where there is no doubt
    families: dict[str, int]  # patterns for the numbered columns that are not the book's, and their counts
    levels: int
    label: str | None
    prices: list[str]  # with no bid and no ask, the columns that could be a bar's one price
    no_zone: bool = False
    problem: str = ""  # why the rows could not be read
    needs: tuple[str, ...] = ()  # the keys that would settle the problem


def sketch_data(path: Path) -> DataSketch:
    settings = DataSettings(features="*")
    tables = open_tables(path, settings)
    table, vendor = tables[0], vendor_of(tables[0])
    time = roles.usual_time(table, vendor)
    bid, ask = roles.usual_quote(table, "bid"), roles.usual_quote(table, "ask")
    symbol = roles.listing_columns(table, vendor, settings).get("symbol")
    layout = f" in {vendor.name}'s layout" if vendor.name else ""
    sketch = DataSketch(
        summary=f"{len(tables):,} table{'s' * (len(tables) > 1)}{layout}.",
        columns=table.columns,
        roles={"time": time[0] if len(time) == 1 else time, "bid": bid, "ask": ask, "symbol": symbol},
        families=_families(table),
        levels=len(book_levels(table.columns)),
        label=next((column for column in table.columns if LOOKS_AHEAD.search(folded(column))), None),
        prices=[] if bid or ask else roles.bar_prices(table),
    )
    price = next(iter(sketch.prices), None)
    if time and (price or (bid and ask)):
        try:
            _add_rows(
                sketch, tables, settings.model_copy(update={"features": [price or bid], "price": price}), str(path)
            )
        except BadInput as error:
            sketch.problem = str(error)
            sketch.needs = (error.key,) if isinstance(error, Unclear) else ()
    return sketch


def _add_rows(sketch: DataSketch, tables: list[Table], settings: DataSettings, name: str) -> None:
    sources, budget = [Source(table, settings) for table in tables], Budget.of_disk(name, settings, 0)
    reading = JoinedTables(sources, settings, name, budget)
    times = reading.kept.quotes["time"]
    first, last = map(time_text, extent(times))
    sketch.summary += f" {len(times):,} rows, from {first} to {last}."
    sketch.summary += "".join(f" {kind.capitalize()}: {count:,}." for kind, count in reading.counts.items())
    sketch.no_zone = any("no zone" in source.clocks for source in reading.sources)


def _families(table: Table) -> dict[str, int]:
    stems = Counter(found[1] for column in table.columns if (found := re.match(r"(\D+)\d", column)))
    patterns = [stem[:-1] if stem.endswith("[") else f"{stem}*" for stem, count in stems.most_common(8) if count > 1]
    return {pattern: len(matching(table, pattern)) for pattern in patterns if not re.match("(?i)ask|bid", pattern)}
