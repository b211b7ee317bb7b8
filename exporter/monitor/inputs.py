"""Read new rows as the release takes them."""

from pathlib import Path

from sparsegate.engines.release.manifest import Manifest
from sparsegate.parity.data.columns import folded, listed
from sparsegate.parity.data.market import Market, Samples
from sparsegate.parity.data.read import read_market
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import complete_rows
from sparsegate.parity.errors import BadInput


def read_book(manifest: Manifest, built: DataSettings, settings: DataSettings, root: Path, data: Path) -> Market:
    # Live data has no labels yet. Columns go by the release's own list, wherever they stand in the new file.
    fixed = {"label": None, "recorded": None, "trained_until": None, "window": built.window}
    by_name = {"features": manifest.features} if built.features and not built.function and settings.features else {}
    market = read_market(settings.model_copy(update=fixed | by_name), root, data)
    if list(map(folded, market.feature_names)) != list(map(folded, manifest.features)):
        raise BadInput(
            f"{data} gives the features {listed(market.feature_names)}, and the release takes "
            f"{listed(manifest.features)}. Pass the config that it was built with"
        )
    return market


def samples_for(manifest: Manifest, market: Market) -> Samples:
    """Every whole window, in the order that was gated."""
    window, features_first = manifest.options.window, manifest.options.features_first
    return Samples(market, complete_rows(market, window), window, manifest.input_shape, features_first)
