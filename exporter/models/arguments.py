"""The keyword arguments of a model's class: as the config gives them, and as a checkpoint records them."""

from typing import Any

from sparsegate.exporter.models.pickles import Pickled

RECORDED_UNDER = ("hyper_parameters", "hparams", "model_args", "model_kwargs", "model_config", "args", "config", "cfg")
MOST_ITEMS, MAX_DEPTH = 200, 3


class ConfigTable(dict[str, Any]):
    """A table of the config. Research code reads `config.width` as often as `config["width"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the table in [model] args has no key '{name}'")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return ConfigTable({key: with_attributes(item) for key, item in value.items()})
    return list(map(with_attributes, value)) if isinstance(value, list) else value


def recorded_arguments(saved: Any) -> dict[str, dict[str, Any]]:
    """What TOML can spell of the settings that a training script saved beside the weights, by their key."""
    found = {key: _plain(saved.get(key), 0) for key in RECORDED_UNDER} if isinstance(saved, dict) else {}
    return {key: table for key, table in found.items() if isinstance(table, dict)}


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, Pickled) and not value:
        value = value.state  # an argparse.Namespace, or a dataclass
    if isinstance(value, dict) and "_modules" in value:  # a layer
        return None
    if not isinstance(value, dict | list | tuple) or len(value) > MOST_ITEMS >> depth or depth == MAX_DEPTH:
        return value if isinstance(value, str | int | float) else None
    if isinstance(value, dict):
        items = {key: _plain(item, depth + 1) for key, item in value.items() if isinstance(key, str)}
        return {key: item for key, item in items.items() if item is not None} or None
    listed = [_plain(item, depth + 1) for item in value]
    return None if None in listed else listed
