"""Tiers for the targets that build one model at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sparsegate.engines.engine import Backend, Engine, Floats, LayerRun
from sparsegate.engines.spec import EngineSpec


class Tiered(Engine):
    def __init__(self, spec: EngineSpec, engines: Sequence[Engine]) -> None:
        first = engines[0]
        self.target, self.input_shape, self.outputs = first.target, first.input_shape, first.outputs
        self.options, self._tiers, self._engines = spec.options, spec.tiers, engines
        self._counts = dict.fromkeys((tier.name for tier in spec.tiers), 0)

    def run(self, features: Floats, out: Floats) -> None:
        features, window, left = features.copy(), self.options.window, np.ones(len(features), bool)
        if self.options.features_first:
            rows = features.reshape(len(features), -1, window).transpose(0, 2, 1)
        else:
            rows = features.reshape(len(features), window, -1)
        for tier, engine in zip(self._tiers, self._engines, strict=True):
            taken = left & tier.proven_range.contains(rows).all(1) if tier.proven_range else left
            out[taken] = engine(features[taken])
            self._counts[tier.name] += int(taken.sum())
            left = left & ~taken

    def tier_counts(self) -> dict[str, int]:
        return dict(self._counts)

    def layers(self) -> list[LayerRun]:
        return self._engines[0].layers()

    def path_sizes(self) -> tuple[int, ...]:
        return self._engines[0].path_sizes()

    def close(self) -> None:
        for engine in self._engines:
            engine.close()


def build(backend: Backend, spec: EngineSpec, folder: Path) -> None:
    for tier, place in zip(spec.tiers, _folders(spec, folder), strict=True):
        place.mkdir(exist_ok=True)
        backend.build(tier.model, place, spec.options)


def load(backend: Backend, spec: EngineSpec, folder: Path) -> Engine:
    places = zip(spec.tiers, _folders(spec, folder), strict=True)
    return Tiered(spec, [backend.load(tier.model, place, spec.options) for tier, place in places])


def _folders(spec: EngineSpec, folder: Path) -> list[Path]:
    return [folder, *(folder / tier.name for tier in spec.tiers[1:])]
