"""Tiers for the targets that build one model at a time: an engine holds the first, and hands over to the rest."""

import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from sparsegate.engines import cpu
from sparsegate.engines.carried import CarriedState
from sparsegate.engines.engine import Engine, Floats, Options, Stream, non_finite, rows_of
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import MAIN, ProvenRange
from sparsegate.engines.windows import WholeWindows


class TieredEngine(Engine):
    """Runs one model. Until `hand_over_to` is called, that model answers every sample."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, options: Options) -> None:
        self.input_shape, self.outputs, self.options = input_shape, outputs, options
        self.proven_range: ProvenRange | None = None
        self._later_tiers: Engine | None = None
        # Each thread adds to its own entry, so no count is lost and no lock is taken.
        self._counts = defaultdict[int, int](int)

    def hand_over_to(self, later_tiers: Engine, proven_range: ProvenRange) -> None:
        """From now on `later_tiers` answers the samples beyond `proven_range`, and is closed with this engine."""
        self._later_tiers, self.proven_range = later_tiers, proven_range
        vars(self).pop("_surely_own", None)

    def __call__(self, features: Floats, out: Floats | None = None) -> Floats:
        features, out = self.checked(features, out)
        if self._surely_own(features):
            self._answer(features, out)
        elif not np.isfinite(features).all():
            raise non_finite(features)
        elif self._later_tiers is None or self.proven_range is None:
            self._answer(features, out)
        else:
            inside = self.proven_range.contains(rows_of(features, self.options)).all(1)
            if not inside.all():
                out[~inside] = self._later_tiers(features[~inside])
            own = np.empty((inside.sum(), self.outputs), np.float32)
            self._answer(features[inside], own)
            out[inside] = own
        return out

    @cached_property
    def _surely_own(self) -> Callable[[Floats], bool]:
        return quick_test(self.proven_range, self.options, self.input_shape)

    def _answer(self, features: Floats, out: Floats) -> None:
        if len(features):
            self.run(features, out)
            if not np.isfinite(out).all():
                raise non_finite(features)
            self.count(len(features))

    @abstractmethod
    def run(self, features: Floats, out: Floats) -> None:
        """Fill `out` from a checked batch of at least one sample, with this engine's own model."""

    def count(self, samples: int) -> None:
        """Note that this engine's own model has answered."""
        self._counts[threading.get_ident()] += samples

    def tier_counts(self) -> dict[str, int]:
        own = {self.tiers[0].name if self.tiers else MAIN: sum(self._counts.copy().values())}
        return own | (self._later_tiers.tier_counts() if self._later_tiers else {})

    def reset_tier_counts(self) -> None:
        self._counts = defaultdict(int)
        if self._later_tiers:
            self._later_tiers.reset_tier_counts()

    def stream(self) -> Stream:
        if self.options.state:
            return CarriedState(self)
        return WholeWindows(self, f"the {self.target} engine does not cache between windows")

    def close(self) -> None:
        with ExitStack() as stack:
            if self._later_tiers:
                stack.enter_context(self._later_tiers)
            self.free()

    def free(self) -> None:
        """Free what this engine's own model holds. Calling it twice is harmless."""


def quick_test(proven: ProvenRange | None, options: Options, shape: tuple[int, ...]) -> Callable[[Floats], bool]:
    """Whether a batch is contiguous float32 of `shape`, finite and surely inside. Only a yes is certain."""
    if cpu.unavailable():
        return lambda features: False
    from sparsegate.engines.cpu.range_test import range_test  # loads LLVM

    return range_test(proven, options, shape)


class Backend(Protocol):
    """A module that builds and loads one model for one target."""

    SERVES_DENSE: bool  # where it cannot run a float model of any size, the `cpu` target holds the later tiers

    def unavailable(self) -> str | None:
        """Why this host cannot run the target, or None when it can."""

    def build(self, model: Path, folder: Path, options: Options) -> None:
        """Write the engine's files into the empty `folder`, or raise Unsupported."""

    def load(self, model: Path, folder: Path, options: Options) -> TieredEngine:
        """Open what `build` wrote, writing nothing there. Raise HostLacks if it was built for another host."""


def build(backend: Backend, spec: EngineSpec, folder: Path) -> None:
    """The first tier's files go in `folder`, and the engine of the later ones in a subfolder named for the second."""
    backend.build(spec.tiers[0].model, folder, spec.options)
    if len(spec.tiers) > 1:
        later, place = _later(spec, folder)
        place.mkdir()
        try:
            if backend.SERVES_DENSE:
                build(backend, later, place)
            else:
                cpu.build_tiers(later, place)
        except Unsupported as error:
            raise Unsupported(f"its {place.name} tier cannot be built: {error}") from error


def load(backend: Backend, spec: EngineSpec, folder: Path) -> Engine:
    first = spec.tiers[0]
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(backend.load(first.model, folder, spec.options))
        spec.describe(engine)
        if first.proven_range:
            later = _later(spec, folder)
            later_tiers = load(backend, *later) if backend.SERVES_DENSE else cpu.load_tiers(*later)
            engine.hand_over_to(later_tiers, first.proven_range)
        on_failure.pop_all()
    return engine


def _later(spec: EngineSpec, folder: Path) -> tuple[EngineSpec, Path]:
    return replace(spec, tiers=spec.tiers[1:]), folder / spec.tiers[1].name
