"""What every back end provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.errors import BadFeatures

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Options:
    """How a model will be served. A release stores them, so that `load` sees what `build` saw."""

    batch_sizes: tuple[int, ...] = (1, 256, 4096)  # the sizes to specialise for; any size can be served
    window: int = 1  # rows in one sample
    features_first: bool = False  # a sample is (features, time), not (time, features)
    threads: int = 1


@dataclass(frozen=True)
class LayerRun:
    """What a back end really runs for one layer."""

    name: str
    precision: str  # "int8", "int16", "fp32", "fp16" or "unknown"
    sparse: str  # whether a 2:4 kernel runs: "yes", "no" or "unknown"
    kernel: str = ""


class Stream(Protocol):
    reason: str | None  # why whole windows are recomputed, or None where the stream caches

    def push(self, row: Floats) -> Floats | None:
        """The outputs for the window that ends with `row`, or None until the window is full."""

    def reset(self) -> None:
        """Forget every row, as after a gap."""


class Engine(ABC):
    target: str
    input_shape: tuple[int, ...]  # one sample, without the batch axis
    outputs: int
    options: Options

    def __call__(self, features: Floats, out: Floats | None = None) -> Floats:
        """float32 (batch, *input_shape) in, (batch, outputs) out."""
        features, out = self.checked(features, out)
        if not np.isfinite(features).all():
            raise non_finite(features)
        if len(features):
            self.run(features, out)
        return out

    def checked(self, features: Floats, out: Floats | None) -> tuple[Floats, Floats]:
        """Contiguous features of the right shape, and a buffer for their outputs."""
        features = np.ascontiguousarray(features, np.float32)
        if features.shape[1:] != self.input_shape:
            wanted = ", ".join(map(str, self.input_shape))
            raise BadFeatures(f"the engine takes features of shape (batch, {wanted}), and got {features.shape}")
        shape = (len(features), self.outputs)
        if out is None:
            return features, np.empty(shape, np.float32)
        if out.shape != shape or out.dtype != np.float32 or not out.flags.carray:
            raise BadFeatures(f"out must be writable, contiguous float32 {shape}, and is {out.dtype} {out.shape}")
        return features, out

    @abstractmethod
    def run(self, features: Floats, out: Floats) -> None:
        """Fill `out` from a checked batch of at least one sample."""

    @abstractmethod
    def layers(self) -> list[LayerRun]: ...

    def tier_counts(self) -> dict[str, int]:
        """How many samples each tier has answered since the engine was loaded, through any path."""
        return {}

    def path_sizes(self) -> tuple[int, ...]:
        """Batch sizes that between them reach every code path. The gate judges the engine at each."""
        return (*self.options.batch_sizes, 37)

    def stream(self) -> Stream:
        """Serve one row at a time. A back end that can reuse work between windows overrides this."""
        from sparsegate.engines.windows import WholeWindows

        return WholeWindows(self, f"the {self.target} engine does not cache between windows")

    def close(self) -> None:  # noqa: B027
        """Free the device. Calling it twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backend(Protocol):
    """A module that builds and loads one target."""

    def unavailable(self) -> str | None:
        """Why this host cannot run the target, or None when it can."""

    def build(self, model: Path, folder: Path, options: Options) -> None:
        """Write the engine's files into the empty `folder`, or raise Unsupported."""

    def load(self, model: Path, folder: Path, options: Options) -> Engine:
        """Open what `build` wrote, writing nothing there. Raise HostLacks if it was built for another host."""


def non_finite(features: Floats) -> BadFeatures:
    place = tuple(int(index) for index in np.argwhere(~np.isfinite(features))[0])
    return BadFeatures(f"features{list(place)} is {features[place]}: an engine takes only finite values")
