"""Read new rows as the release takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparsegate.engines.release.manifest import Manifest
from sparsegate.exporter.chunked import ChunkedSamples
from sparsegate.exporter.config import parse_config, read_sections
from sparsegate.parity.data.columns import folded, listed
from sparsegate.parity.data.market import StoredMarket
from sparsegate.parity.data.read import open_market
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import complete_rows
from sparsegate.parity.errors import BadInput


@dataclass(frozen=True)
class LiveLog:
    """The features that a live program fed to the engine."""

    path: Path
    outputs: Sequence[str] = ()  # the columns, or patterns, of the outputs that it got
    config: Path | None = None  # its [data] section says how to read the log


def read_book(manifest: Manifest, built: DataSettings, settings: DataSettings, root: Path, data: Path) -> StoredMarket:
    # Live data has no labels yet. Columns go by the release's own list, wherever they stand in the new file.
    fixed = {"label": None, "recorded": None, "trained_until": None, "window": built.window}
    by_name = {"features": manifest.features} if built.features and not built.function and settings.features else {}
    market = open_market(settings.model_copy(update=fixed | by_name), root, data)
    if list(map(folded, market.feature_names)) != list(map(folded, manifest.features)):
        raise BadInput(
            f"{data} gives the features {listed(market.feature_names)}, and the release takes "
            f"{listed(manifest.features)}. Pass the config that it was built with"
        )
    return market


def read_log(manifest: Manifest, book: DataSettings, log: LiveLog) -> StoredMarket:
    """A log is market data whose columns are the features themselves. It is seldom in the book's format."""
    keys = book.model_dump(include={"timezone", "gap_seconds", "gap_spacings", "memory_limit_gb"})
    if log.config:
        keys |= read_sections(log.config).get("data", {})
    keys |= dict.fromkeys(("function", "levels", "level_order", "label", "trained_until"))
    keys |= {"features": manifest.features, "window": manifest.options.window, "recorded": list(log.outputs) or None}
    settings = parse_config(manifest.config | {"data": keys}, str(log.config)).data
    try:
        return open_market(settings, Path(), log.path)
    except BadInput as error:
        raise BadInput(f"{error}\n(For a log, [data] keys are read from --log-config.)") from error


def samples_for(manifest: Manifest, market: StoredMarket) -> ChunkedSamples:
    """Every whole window, in the order that was gated."""
    window, features_first = manifest.options.window, manifest.options.features_first
    return ChunkedSamples(market, complete_rows(market, window), window, manifest.input_shape, features_first)
