"""Read market data, and cut the model's inputs from it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from sparsegate.parity.data.books import book_names
from sparsegate.parity.data.budget import Budget
from sparsegate.parity.data.columnar import FrameTable
from sparsegate.parity.data.columns import folded, listed
from sparsegate.parity.data.files import open_tables
from sparsegate.parity.data.function import with_function
from sparsegate.parity.data.market import SIMULATED, Market, Rows, Samples, StoredMarket
from sparsegate.parity.data.passes import JoinedTables
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.shapes import features_come_first
from sparsegate.parity.data.source import Source
from sparsegate.parity.data.table import Table
from sparsegate.parity.errors import BadInput

BudgetOf = Callable[[str, DataSettings, int], Budget]


def read_market(settings: DataSettings, root: Path, source: Path | pd.DataFrame | None = None) -> Market:
    """All the rows in memory. `source` takes the place of `settings.path`, which is relative to `root`."""
    return _read(settings, root, source, Budget.of_memory).load()


def open_market(settings: DataSettings, root: Path, source: Path | pd.DataFrame | None = None) -> StoredMarket:
    """The same rows, which are kept on disk."""
    return _read(settings, root, source, Budget.of_disk)


def _read(
    settings: DataSettings,
    root: Path,
    source: Path | pd.DataFrame | None,
    budget: BudgetOf,
) -> StoredMarket:
    name, tables = _tables(settings, root, source)
    sources = [Source(table, settings) for table in tables]
    # A file with no rows, such as a holiday's, does not show which of its columns are numbers.
    sources = [one for one in sources if one.inputs or any(one.table.batches([one.bid]))] or sources
    _refuse_other_columns(sources)
    first = sources[0]
    reading = JoinedTables(sources, settings, name, budget(name, settings, len(first.inputs)))
    kept = reading.kept
    inputs, labels, recorded, with_empty_levels = reading.values()
    symbols, sizes = book_names(list(reading.sizes)), list(reading.sizes.values())
    notes = [*first.notes, *_zone_notes(sources, settings)]
    if len(symbols) > 1:
        notes.append(
            f"{len(symbols)} symbols: {listed([f'{s} ({n:,} rows)' for s, n in zip(symbols, sizes, strict=True)])}."
        )
    counts = dict(reading.counts) | {"rows with empty levels": with_empty_levels}
    market = StoredMarket(
        source=name,
        times=kept.quotes["time"],
        bid=kept.quotes["bid"],
        ask=kept.quotes["ask"],
        features=inputs,
        feature_names=tuple(first.input_names),
        segment=kept.segment,
        symbol=kept.symbol,
        symbols=symbols,
        labels=labels,
        recorded=recorded,
        counts={kind: count for kind, count in counts.items() if count},
        simulated=settings.simulated or SIMULATED in symbols,
        notes=tuple(notes),
        zone=reading.zone,
    )
    if not settings.function:
        return market
    return with_function(market, first.time[-1], first.settings, root)


def samples_of(market: Market, rows: Rows, settings: DataSettings, input_shape: Sequence[int]) -> Samples:
    """The windows that end at `rows`, checked against the shape that the model takes."""
    features_first = features_come_first(market, settings, input_shape)
    return Samples(market, rows, settings.window, tuple(input_shape), features_first)


def _tables(settings: DataSettings, root: Path, source: Path | pd.DataFrame | None) -> tuple[str, list[Table]]:
    if isinstance(source, pd.DataFrame):
        return FrameTable.name, [FrameTable(source)]
    if source is None:
        if settings.path is None:
            raise BadInput("no market data was given. Set [data] path, or pass --data")
        source = root / Path(settings.path).expanduser()
    return str(source), open_tables(Path(source), settings)


def _refuse_other_columns(sources: list[Source]) -> None:
    first = sources[0]
    for other in sources[1:]:
        for ours, theirs in ((first.input_names, other.input_names), (first.recorded, other.recorded)):
            if list(map(folded, ours)) != list(map(folded, theirs)):
                odd = sorted(set(map(folded, ours)) ^ set(map(folded, theirs)))
                problem = f"only one has {listed(odd)}" if odd else "their order differs"
                raise BadInput(
                    f"{other.table.name} and {first.table.name} give other columns: {problem}. "
                    "List the columns by name in [data], or leave a file out"
                )


def _zone_notes(sources: list[Source], settings: DataSettings) -> list[str]:
    """A `trained_until` that is hours out would let training rows into the gate."""
    until = settings.trained_until
    clocks = {clock: source.table.name for source in sources for clock in source.clocks}
    if "no zone" in clocks and (zoned := clocks.get("zoned")):
        raise BadInput(f"{clocks['no zone']}: its times have no zone, and those of {zoned} do. Set [data] timezone")
    if until and until.tzinfo is None and "zoned" in clocks:
        raise BadInput(
            f"{clocks['zoned']}: its times are not in UTC, and [data] trained_until names no zone. "
            "Add its offset, as in 2024-01-31T16:00:00-05:00, or set [data] timezone"
        )
    if until and until.tzinfo and "no zone" in clocks:
        if until.utcoffset():
            raise BadInput(f"{clocks['no zone']}: its times have no zone, and trained_until does. Set [data] timezone")
        return ["The data's times have no zone and were read as UTC. Set [data] timezone if they are local."]
    return []
