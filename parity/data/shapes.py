"""Fit a window of features to the shape that the model takes."""

from collections.abc import Sequence
from math import prod

from sparsegate.parity.data.market import Market
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.errors import BadInput


def features_come_first(market: Market, settings: DataSettings, input_shape: Sequence[int]) -> bool:
    """Whether a sample is (features, time). Raises BadInput unless the shape or `layout` shows the order."""
    names, window, shape = market.feature_names, settings.window, list(input_shape)
    if prod(shape) != window * len(names):
        raise BadInput(
            f"{market.source}: [data] gives {len(names):,} features ({names[0]} to {names[-1]}) and window = {window}, "
            f"which is {window * len(names):,} values a sample, but [model] input_shape = {shape} takes "
            f"{prod(shape):,}. Check [data] features and window against the model"
        )
    axes = [size for size in shape if size > 1]
    if window == 1 or len(names) == 1 or (len(axes) == 1 and settings.layout):
        return settings.layout == "features_first"
    problem = f"[model] input_shape = {shape}, with [data] window = {window} and {len(names):,} features,"
    if len(axes) == 1:
        raise BadInput(
            f"{market.source}: {problem} is flat and does not show its order. "
            'Set [data] layout = "time_first" if a sample is whole rows end to end, oldest first, '
            "or \"features_first\" if it is each feature's history end to end, as for qlib's models"
        )
    fits = [layout for layout, size in (("time_first", axes[0]), ("features_first", axes[-1])) if size == window]
    if settings.layout in fits or (settings.layout is None and fits and axes.count(window) == 1):
        return (settings.layout or fits[0]) == "features_first"
    if not fits:
        raise BadInput(f"{market.source}: {problem} has the window on neither its first axis nor its last")
    if settings.layout:
        raise BadInput(f'{market.source}: {problem} does not fit layout = "{settings.layout}". It fits "{fits[0]}"')
    raise BadInput(
        f"{market.source}: {problem} does not say which axis is time. "
        'Set [data] layout = "time_first", or "features_first" as for Conv1d'
    )
