"""The `[model]` section of the config."""

from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from sparsegate.parity.section import Section

POSITION = "@position"  # among an input's columns: the position that the rule took on the row before

Item = int | str  # an index of a tuple, or a key of a dict
BatchedShape = tuple[PositiveInt | Literal["batch"], ...]


class InputSettings(Section):
    columns: str | tuple[str, ...] = Field(min_length=1)  # names and patterns. One bare name gives no axis of features
    integer: bool = False
    window: PositiveInt | None = None  # the newest rows that it takes. 1 gives no axis of time
    features_first: bool = False
    shape: tuple[PositiveInt, ...] | None = None  # the same values in other axes, without the batch axis

    @property
    def entries(self) -> tuple[str, ...]:
        return (self.columns,) if isinstance(self.columns, str) else self.columns


def features_of(inputs: dict[str, InputSettings]) -> list[str]:
    """Their names and patterns, but for those that a wider pattern brings already."""
    entries = {entry.casefold(): entry for own in inputs.values() for entry in own.entries if entry != POSITION}
    wide = {key for key in entries if "?" not in key}  # "f_?" matches the text "f_*", and is not wider
    return [entry for key, entry in entries.items() if not any(fnmatchcase(key, other) for other in wide - {key})]


class ModelSettings(Section):
    class_: str | None = Field(None, alias="class")  # "file.py:Name"; a torch.export archive needs none
    args: dict[str, Any] = Field(default_factory=dict)  # keyword arguments for the class
    input_shape: tuple[PositiveInt, ...]  # one sample, without the batch axis. Empty with `inputs`
    inputs: dict[str, InputSettings] = Field(default_factory=dict)  # by the name of forward's parameter
    key: str | None = None  # which weights to load, where the checkpoint holds several sets
    output: Item | None = None  # which item to serve, where `forward` returns a tuple or a dict
    state: Item | tuple[Item, ...] | None = None  # the items that `forward` takes back with the next row
    # Where forward cannot start from None: a method of the batch size, or the shapes of zeros.
    initial_state: str | BatchedShape | tuple[BatchedShape, ...] | None = None
    ensemble: tuple[str, ...] = ()  # more checkpoints of the class: paths or patterns, relative to the config
    average: Literal["outputs", "probabilities"] | None = None

    @property
    def takes_position(self) -> bool:
        return any(POSITION in own.entries for own in self.inputs.values())

    @property
    def carries_state(self) -> bool:
        return self.state is not None or self.takes_position

    @property
    def state_items(self) -> tuple[Item, ...]:
        return self.state if isinstance(self.state, tuple) else () if self.state is None else (self.state,)

    @model_validator(mode="before")
    @classmethod
    def _inputs_give_the_shape(cls, given: Any) -> Any:
        return {"input_shape": ()} | given if isinstance(given, dict) and given.get("inputs") else given

    @field_validator("inputs", mode="before")
    @classmethod
    def _columns_alone(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: {"columns": own} if isinstance(own, str | list | tuple) else own for name, own in given.items()}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if bool(self.inputs) == bool(self.input_shape):
            raise ValueError("give either input_shape, of at least one axis, or inputs, which set their own shapes")
        if self.state is not None and (self.output is None or self.output in self.state_items or not self.state_items):
            raise ValueError("state and output name different items of what forward returns: output = 0, state = 1")
        if self.initial_state is not None and self.state is None:
            raise ValueError("initial_state needs state")
        if bool(self.ensemble) != bool(self.average):
            raise ValueError('ensemble goes with average = "outputs", or "probabilities" for the softmax of logits')
        return self
