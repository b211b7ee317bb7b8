"""What every back end provides."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.decisions import DecisionRule
from sparsegate.engines.errors import BadFeatures, Unsupported
from sparsegate.engines.named_features import as_floats, by_name
from sparsegate.engines.tiers import Tier

Floats = NDArray[np.float32]

CARRIES = "engine.stream() takes one row at a time, and carries it"


@dataclass(frozen=True)
class Options:
    """How a model will be served. A release stores them, so that `load` sees what `build` saw."""

    batch_sizes: tuple[int, ...] = (1, 256, 4096)  # the sizes to specialise for; any size can be served
    window: int = 1  # rows in one sample
    features_first: bool = False  # a sample is (features, time), not (time, features)
    threads: int = 1
    state: int = 0  # floats that end both a sample and its outputs. A stream starts them at 0, and feeds them back


@dataclass(frozen=True)
class LayerRun:
    """What a back end really runs for one layer."""

    name: str
    precision: str  # "int8", "int16", "fp32", "tf32", "fp32 or tf32", "fp16" or "unknown"
    sparse: str  # whether a 2:4 kernel runs: "yes", "no" or "unknown"
    kernel: str = ""


class Stream(Protocol):
    reason: str | None  # why whole windows are recomputed, or None where the stream caches

    def push(self, row: Floats) -> Floats | None:
        """The outputs for the window that ends with `row`, or None until the window is full."""

    def prepare(self) -> None:
        """Do now whatever does not need the next row, so that `push` answers sooner. Its outputs stay the same."""

    def reset(self) -> None:
        """Forget every row, as after a gap."""


class Engine(ABC):
    target: str
    input_shape: tuple[int, ...]  # one sample, without the batch axis
    outputs: int
    options: Options
    # `EngineSpec.describe` sets these.
    feature_names: tuple[str, ...] = ()  # of one row, in the model's order
    identity: str = ""  # the same for two engines only if they have the same models, ranges, features and rule
    tiers: tuple[Tier, ...] = ()
    rule: DecisionRule | None = None

    @abstractmethod
    def __call__(self, features: Floats, out: Floats | None = None) -> Floats:
        """float32 (batch, *input_shape) or a table in, and finite (batch, outputs) out."""

    def checked(self, features: Any, out: Floats | None) -> tuple[Floats, Floats]:
        """Contiguous features of the right shape, and a buffer for their outputs that shares no memory with them."""
        rows = by_name(features, self.feature_names)
        samples = as_floats(features) if rows is None else self._samples_of(rows)
        if samples.shape[1:] != self.input_shape or not samples.ndim:
            wanted = ", ".join(map(str, self.input_shape))
            raise BadFeatures(
                f"the engine takes features of shape (batch, {wanted}), and got {samples.shape}"
                + f". The last {self.options.state} are its state: {CARRIES}" * bool(self.options.state)
            )
        shape = (len(samples), self.outputs)
        if out is None:
            return samples, np.empty(shape, np.float32)
        if not isinstance(out, np.ndarray):
            raise BadFeatures(f"out must be a NumPy array, and is a {type(out).__name__}")
        if out.shape != shape or out.dtype != np.float32 or not out.flags.carray:
            raise BadFeatures(f"out must be writable, contiguous float32 {shape}, and is {out.dtype} {out.shape}")
        return samples.copy() if np.may_share_memory(samples, out) else samples, out

    def _samples_of(self, rows: Floats) -> Floats:
        window = self.options.window
        if self.options.state:
            raise BadFeatures(f"named features leave out this model's state: {CARRIES}")
        if rows.ndim == 2 and window == 1:
            rows = rows[:, None]
        if rows.shape[1:-1] != (window,):
            wanted = "a table" if window == 1 else f"a list of tables of {window} rows each"
            raise BadFeatures(
                f"the engine takes named features as {wanted}, and got the shape {rows.shape}. "
                "engine.stream() takes one row at a time"
            )
        return as_floats(rows.swapaxes(1, 2) if self.options.features_first else rows).reshape(-1, *self.input_shape)

    def checked_row(self, row: Any) -> Floats:
        """One contiguous row, for a stream."""
        named = by_name(row, self.feature_names)
        values, features = as_floats(row) if named is None else named, self.stream_features
        if values.shape != (features,):
            raise BadFeatures(f"the stream takes rows of shape ({features},), and got {values.shape}")
        return values

    def decide(self, outputs: Floats, previous: float = 0.0) -> float | NDArray[np.float64]:
        """The gated rule's position for one row of outputs, or its positions for consecutive rows.

        `previous` is the position before them, which only a rule with an exit threshold reads.
        Under `top`, the rows are all the symbols at one time, and of equal scores the earlier row ranks higher.
        """
        if self.rule is None:
            raise Unsupported("there is no built-in decision rule: [decision] names a function, so call that")
        rows, width = as_floats(outputs), self.stream_outputs
        if rows.ndim not in (1, 2) or rows.shape[-1] != width or not np.isfinite(rows).all():
            raise BadFeatures(
                f"decide takes rows of {width} finite outputs, and got {np.array2string(rows, threshold=9)}"
            )
        if self.rule.top and rows.ndim == 1:
            raise BadFeatures(f"[decision] top ranks one time's symbols, so decide takes (symbols, {width})")
        positions = self.rule.decide(rows.reshape(-1, width), previous)
        return positions if rows.ndim == 2 else float(positions[0])

    @cached_property
    def row_features(self) -> int:
        return math.prod(self.input_shape) // self.options.window

    @cached_property
    def stream_features(self) -> int:
        return self.row_features - self.options.state

    @cached_property
    def stream_outputs(self) -> int:
        return self.outputs - self.options.state

    @abstractmethod
    def layers(self) -> list[LayerRun]:
        """Those of the main tier."""

    @abstractmethod
    def tier_counts(self) -> dict[str, int]:
        """How many samples each tier has answered, through any path, since the engine was loaded or they were reset."""

    @abstractmethod
    def reset_tier_counts(self) -> None: ...

    def path_sizes(self) -> tuple[int, ...]:
        """Batch sizes that between them reach every code path. The gate judges the engine at each."""
        return (*self.options.batch_sizes, 37)

    @abstractmethod
    def stream(self) -> Stream:
        """Serve one row at a time."""

    def close(self) -> None:  # noqa: B027
        """Free the device. Calling it twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def rows_of(samples: Floats, options: Options) -> Floats:
    """A view of a batch as (sample, row, feature), oldest row first."""
    count, window = len(samples), options.window
    features = math.prod(samples.shape[1:]) // window
    if options.features_first:
        return samples.reshape(count, features, window).swapaxes(1, 2)
    return samples.reshape(count, window, features)


def non_finite(features: Floats) -> BadFeatures:
    """The error for features that are not finite, or that gave outputs that are not."""
    if np.isfinite(features).all():
        return BadFeatures(
            f"the model's outputs are not finite: features as large as {abs(features).max():.3g} "
            "overflow float32 inside it, or lie outside its domain"
        )
    place = tuple(int(index) for index in np.argwhere(~np.isfinite(features))[0])
    return BadFeatures(f"features{list(place)} is {features[place]}: an engine takes only finite values")
