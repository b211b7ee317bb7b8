"""Run work over any number of samples, a chunk at a time, in this process or on a cluster.

The chunks depend only on the rows, so both give the same bits.
"""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from sparsegate.engines.engine import Engine
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.targets import load
from sparsegate.exporter.cluster import Cluster
from sparsegate.parity.data.arrays import Array, chunk_rows, joined
from sparsegate.parity.data.market import Samples, StoredSamples
from sparsegate.parity.gate.paths import Model, OnProgress, run_batched

BATCH = 256  # a chunk is whole batches of this size, so its end changes no call of the dense model
MOST_ROWS = 1 << 17  # about a day of a liquid stock

Work = Callable[[Samples, OnProgress | None], NDArray[Any]]


@dataclass(frozen=True)
class ChunkedSamples(StoredSamples):
    cluster: Cluster | None = None

    def run(self, model: Model, on_progress: OnProgress | None = None) -> Array:
        return self.map(lambda samples, report: run_batched(model, samples, BATCH, report), on_progress)

    def map(self, work: Work, on_progress: OnProgress | None = None, gpu: bool = False) -> Array:
        """`work` gives an entry for each sample."""
        size = min(chunk_rows(len(self.market.feature_names)), MOST_ROWS)
        starts = range(0, max(len(self) - BATCH + 1, 1), max(size // BATCH, 1) * BATCH)
        parts = [slice(*ends) for ends in pairwise([*starts, len(self)])]

        def report(part: slice) -> OnProgress | None:
            share = (part.stop - part.start) / len(self)
            return on_progress and (lambda done: on_progress(min(part.start / len(self) + done * share, 1)))

        def on(cluster: Cluster) -> Iterator[NDArray[Any]]:
            results = cluster.map(lambda samples: work(samples, None), map(self.load, parts), gpu)
            for part, result in zip(parts, results, strict=True):
                if on_progress:
                    on_progress(part.stop / len(self))
                yield result

        return joined(on(self.cluster) if self.cluster else (work(self.load(part), report(part)) for part in parts))


class EngineFiles:
    """A spec's models and a target's folder beside them, whose bytes go along when this is sent to a worker."""

    def __init__(self, spec: EngineSpec, target: str = "", loaded: Engine | None = None) -> None:
        self.spec, self.target, self._loaded = spec, target, loaded

    @cached_property
    def engine(self) -> Engine:
        return self._loaded or load(self.target, self.spec, self._folder / self.target)

    @property
    def _folder(self) -> Path:
        return self.spec.main.model.parent

    def __reduce__(self) -> tuple[Any, ...]:
        own = (self._folder / self.target).rglob("*") if self.target else ()
        files = {str(path.relative_to(self._folder)): path.read_bytes() for path in own if path.is_file()}
        files |= {tier.model.name: tier.model.read_bytes() for tier in self.spec.tiers}
        return _unpacked, (self.spec, self.target, files)


def _unpacked(spec: EngineSpec, target: str, files: dict[str, bytes]) -> EngineFiles:
    folder = Path(tempfile.mkdtemp())
    (folder / target).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    tiers = tuple(replace(tier, model=folder / tier.model.name) for tier in spec.tiers)
    unpacked = EngineFiles(replace(spec, tiers=tiers), target)
    weakref.finalize(unpacked, shutil.rmtree, folder, ignore_errors=True)
    return unpacked
