"""Write a commented config from what a checkpoint and its data show. Nothing that changes a result is guessed."""

import json
import os
import textwrap
import tomllib
from collections.abc import Iterator
from pathlib import Path

from sparsegate.exporter.cli.model_sketch import ModelSketch, classes_in, sketch_model
from sparsegate.exporter.marks import MARK, marked_keys
from sparsegate.parity.data.columns import listed
from sparsegate.parity.data.levels import FIELDS
from sparsegate.parity.data.sketch import DataSketch, sketch_data
from sparsegate.parity.errors import BadInput


def write_config(checkpoint: Path, data: Path, config: Path) -> list[str]:
    """Returns the keys that are left for the user. No code runs, from the checkpoint or from the files beside it."""
    if config.exists() or config.is_symlink():
        raise BadInput(f"{config} exists, and init never overwrites a config. Remove it, or pass --config NEW.toml")
    model, market = sketch_model(checkpoint), sketch_data(data)
    # One row in, and as many columns of one family as the first layer takes: anything else could be a window.
    width = model.row_width
    shape = model.input_shape or ([width] if width and width in market.families.values() else None)
    one_row = shape is not None and len(shape) == 1 and shape[0] in market.families.values()
    lines = [
        *_comment(f'Replace each "{MARK}": those keys change the result, and neither file shows them.'),
        *_comment("Paths are relative to this file. A key that starts with # is optional."),
        *_model(model, shape, checkpoint, config.parent),
        *_data(market, one_row, _may_hide_order(model), _relative(data, config.parent)),
        *_rules(model),
        *_costs(market),
    ]
    text = "\n".join(lines) + "\n"
    left = marked_keys(tomllib.loads(text))
    try:
        with config.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"{config} cannot be written: {error.strerror}. Pass --config with another place") from None
    return left


def _may_hide_order(model: ModelSketch) -> bool:
    """Whether a window, if the model takes one, is flat or has two axes of one size."""
    if model.input_shape is None:
        return model.row_width is not None
    axes = [size for size in model.input_shape if size > 1]
    return len(axes) == 1 or len(set(axes)) < len(axes)


def _model(model: ModelSketch, shape: list[int] | None, checkpoint: Path, root: Path) -> Iterator[str]:
    yield "\n[model]"
    yield from _comment(f"{checkpoint.name} holds {model.summary}")
    if model.needs_class:
        found = classes_in(checkpoint.parent)
        yield from _comment('The class, as "file.py:Name". Weights do not identify it: a wrong activation loads too.')
        for file, name, arguments in found[:10]:
            yield from _comment(f"Found: {_toml(f'{_relative(file, root)}:{name}')}, which takes ({arguments})")
        yield from _key("class", MARK)
        for key, recorded in model.arguments.items():
            about = f"{checkpoint.name} records these under '{key}'. Keep those that the class takes."
            yield from _key("args", recorded, about, optional=True)
        yield from _key("args", {}, "The class's keyword arguments, as in { hidden_dim = 256 }.")
    if model.choices:
        yield from _key("key", MARK, f"Which weights trade: {', '.join(map(_toml, model.choices))}.")
    about = "One sample, without the batch axis: [features] for an MLP, [window, features] for an LSTM."
    yield from _key("input_shape", shape or MARK, about)
    about = "In its place, if forward takes several tensors: the columns for each parameter."
    yield from _key("inputs", {"x": "f_*", "hour": {"columns": "hour", "integer": True}}, about, optional=True)
    yield from _key("output", 0, "If forward returns several items: the one that trades.", optional=True)
    yield from _key("state", 1, "The item that forward takes back with the next row.", optional=True)


def _data(market: DataSketch, one_row: bool, needs_layout: bool, path: str) -> Iterator[str]:
    yield "\n[data]"
    yield from _comment(market.summary)
    yield from _comment(f"Columns: {listed(market.columns, 30)}")
    yield from _key("path", path)
    quotes = {} if market.prices else {"bid": "the best bid", "ask": "the best ask"}
    for key, what in ({"time": "each row's time"} | quotes).items():
        yield from _key(key, market.roles[key] or MARK, "" if market.roles[key] else f"The column of {what}.")
    if market.prices:
        about = f"The one price that a bar trades at, in place of bid and ask. Found: {listed(market.prices)}."
        yield from _key("price", market.prices[0] if len(market.prices) == 1 else MARK, about)
    elif not (market.roles["bid"] or market.roles["ask"]):
        yield from _key("price", "close", "For bars, in place of bid and ask. It needs a fee.", optional=True)
    if symbol := market.roles["symbol"]:
        yield from _key("symbol", symbol)
    if market.problem:
        yield from _comment(f"The rows could not be read yet: {market.problem}")
    for key in market.needs:
        yield from _key(key, MARK)
    if market.no_zone:
        yield from _key("timezone", MARK, 'The times name no zone. Give theirs, such as "UTC" or "America/New_York".')
    yield from _features(market)
    yield from _key("window", 1 if one_row else MARK, "Rows in one sample, oldest first. 1 if the model takes one row.")
    if not one_row:
        about = (
            'The order of a flat or square window: "time_first" for whole rows end to end, or "features_first" for '
            "each feature's history end to end. With window = 1, delete the line."
        )
        yield from _key("layout", MARK if needs_layout else "time_first", about, optional=not needs_layout)
    yield from _key(
        "horizon", MARK, "Rows that the model's labels look ahead. As many are left out between the splits."
    )
    about = (
        "The last time that the model was trained or validated on, with no quotes, as in 2024-01-31T21:00:00Z. "
        "If you do not know it, delete the line: the verdict then claims no edge."
    )
    yield from _key("trained_until", MARK, about)
    yield from _key("label", market.label or "label", "A column of labels, for accuracy and F1.", optional=True)
    about = "Outputs recorded from your own model. They prove that the class and the features here are right."
    yield from _key("recorded", ["out_0", "out_1", "out_2"], about, optional=True)


def _features(market: DataSketch) -> Iterator[str]:
    about = "The model's inputs, in its order: a list of columns, or a pattern, which takes them in the file's order."
    seen = ", ".join(f"{_toml(pattern)} ({count} columns)" for pattern, count in market.families.items())
    raw_book = bool(market.levels) and not market.families
    yield from _key(
        "features", ["a", "b"] if raw_book else MARK, about + (f" Found: {seen}." if seen else ""), raw_book
    )
    if market.levels:
        about = (
            f"In place of features: levels of the raw book, unscaled, with prices in currency. It has {market.levels}."
        )
        yield from _key("levels", MARK if raw_book else market.levels, about, not raw_book)
        about = f"The model's order within one level. DeepLOB's is {_toml(list(FIELDS))}."
        yield from _key("level_order", MARK if raw_book else list(FIELDS), about, not raw_book)
    about = "If the model was trained on scaled or derived values: your function from a DataFrame of the above to them."
    yield from _key("function", "features.py:make_features", about, optional=True)


def _rules(model: ModelSketch) -> Iterator[str]:
    yield "\n[decision]"
    score = model.outputs == 1
    if model.outputs:
        yield from _comment(f"The last layer has {model.outputs} output{'' if score else 's'}.")
    about = "The position for each class, in the model's order: [-1, 0, 1] for down, flat, up. Some models reverse it."
    yield from _key("positions", [-1, 1] if score else MARK, about, optional=score)
    about = 'What the model gives: "logits" or "probabilities". Needed for two classes from one output.'
    yield from _key("outputs", "logits", about, optional=True)
    about = "In place of positions, for a score: go long above this, and short below its negative."
    yield from _key("entry", MARK if score else 0.5, about, optional=not score)


def _costs(market: DataSketch) -> Iterator[str]:
    yield from _key(
        "top", 10, "In place of entry: hold this many symbols, those with the highest scores.", optional=True
    )
    yield "\n[costs]"
    if market.prices:
        yield from _key("fee_bps", MARK, "Bars show no spread. Give half the usual one plus your fee, in basis points.")
        return
    yield from _key("fee_bps", 0.5, "Each trade pays half the spread, and this fee in basis points.", optional=True)


def _key(name: str, value: object, about: str = "", optional: bool = False) -> Iterator[str]:
    yield from ["", *_comment(about)] if about else []
    yield f"{'# ' if optional else ''}{name} = {_toml(value)}"


def _comment(text: str) -> list[str]:
    """No name from a user's file can end the comment and start a key."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return [f"# {line}" for line in textwrap.wrap(printable, 116, break_long_words=False, break_on_hyphens=False)]


def _toml(value: object) -> str:
    """JSON spells these strings and numbers as TOML does, but for one control character."""
    if isinstance(value, dict) and value:
        keys = (key if key.isascii() and key.isidentifier() else _toml(key) for key in value)
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in zip(keys, value.values(), strict=True)) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(value)  # inf and nan
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _relative(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, root.resolve())).as_posix()
