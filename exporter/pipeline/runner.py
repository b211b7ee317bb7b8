"""Run the dense model and the engines over every row of one part of the whole market."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from sparsegate.engines.engine import Engine
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.tiers import Tier
from sparsegate.exporter.chunked import ChunkedSamples, EngineFiles
from sparsegate.exporter.cluster import Cluster
from sparsegate.exporter.job import Job, run_module
from sparsegate.exporter.monitor.served import Served
from sparsegate.exporter.pipeline.evaluator import SometimesPrepared, paths_of, quickest_path
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.arrays import Array, Derived, Indices, Range, computed, highest, thinned
from sparsegate.parity.data.market import Floats, Samples
from sparsegate.parity.gate.carried import stream_carried
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.paths import OnProgress
from sparsegate.parity.gate.positions import FINEST, Decider

EVERY_PATH_ROWS = 200_000  # up to this many, each path runs every row
SPREAD_RUNS, RUN_ROWS, OF_EACH_KIND = 256, 256, 8192
ON_THE_CPU = ("cpu", "onnxruntime")


class Runner:
    """`rows` are of `job.stored`."""

    def __init__(self, job: Job, rows: Array, progress: Progress, cluster: Cluster | None = None) -> None:
        self.job, self.rows, self.progress = job, rows, progress
        shaped = job.samples(job.split.gate)
        self.samples = ChunkedSamples(job.fed_stored, rows, shaped.window, shaped.shape, shaped.features_first, cluster)
        self._tiers: dict[tuple[Tier, ...], Array] = {}

    @cached_property
    def dense_outputs(self) -> Array:
        job = self.job
        if job.stored is job.market and not self.samples.cluster:
            return job.dense_outputs(self.rows[:], self.progress)
        stage = f"Running the dense model on {len(self.rows):,} rows"
        return self.samples.run(partial(run_module, job.dense), partial(self.progress, stage))

    def reach(self, envelope: Envelope) -> Array:
        """For each sample, how many times wider the envelope must be to hold it."""
        return self.samples.map(
            lambda samples, _: envelope.window_reach(samples.market.features, samples.rows, samples.window)
        )

    def tiers(self, spec: EngineSpec) -> Array:
        """For each sample, the place among the spec's tiers of the one that answers it."""
        if len(spec.tiers) == 1:
            return Derived(np.zeros_like, self.rows)
        if spec.tiers not in self._tiers:
            served = Served(spec, self.job.outputs + self.job.options.state)
            self._tiers[spec.tiers] = self.samples.map(lambda samples, _: served.tiers_of(samples).astype(np.int8))
        return self._tiers[spec.tiers]

    def run(self, files: EngineFiles, stage: str, path: str | None = None, places: Indices | None = None) -> Array:
        """By default through the engine's quickest path, and on every row."""
        if self.job.options.state and path in (None, "stream"):
            rows = self.rows if places is None else self.rows[places]
            stream = SometimesPrepared(files.engine.stream())
            return stream_carried(stream, self.job.fed_stored, rows, partial(self.progress, stage))
        samples = self.samples if places is None else replace(self.samples, rows=self.rows[places])
        return samples.map(partial(_run, files, path), partial(self.progress, stage), files.target not in ON_THE_CPU)

    def to_compare(self, spec: EngineSpec, reach: Array) -> Indices:
        """The places of the rows on which paths are compared: spread out, in each tier, and at the edges between."""
        count, margin = (
            len(self.rows),
            Decider(self.job.stored, self.rows, self.job.rules).margins(self.dense_outputs, FINEST),
        )
        runs = np.linspace(0, count - min(RUN_ROWS, count), SPREAD_RUNS).astype(np.int64)[:, None]
        answers = (Derived(partial(np.equal, tier), self.tiers(spec)) for tier in range(len(spec.tiers)))
        in_tiers = (thinned(computed(np.compress, own, Range(count)), OF_EACH_KIND) for own in answers)
        outermost_within = Derived(lambda part: np.where(part > 1, 0, part), reach)
        extremes = (highest(values, OF_EACH_KIND) for values in (reach, outermost_within, Derived(np.negative, margin)))
        spread = (runs + np.arange(min(RUN_ROWS, count))).ravel()
        return np.unique(np.concatenate([spread, *in_tiers, *extremes]))


class PathOutputs:
    """The outputs of each of an engine's paths. Where the rows are many, paths that give the same bits share a run."""

    def __init__(self, runner: Runner, files: EngineFiles, reach: Callable[[], Array]) -> None:
        self._runner, self._files, self._reach = runner, files, reach
        engine = files.engine
        self.names, self.shared = list(paths_of(engine, engine.path_sizes())), list[str]()
        streams = engine.options.window > 1 and engine.stream().reason is None
        self.leading = "stream" if streams else f"batch {max(engine.path_sizes(), default=1)}"
        self.shares = len(runner.rows) > EVERY_PATH_ROWS
        if engine.options.state:  # each path starts from other states, so none gives another's bits
            self.names, self.shares = [*self.names, "stream"], False

    def of(self, path: str) -> Array:
        if not self.shares:
            return self._run(path)
        if path == self.leading:
            return self.leading_outputs
        if not _same_bits(self._run(path, self.compared)[:], self.leading_outputs[self.compared]):
            return self._run(path)
        self.shared.append(path)
        return self.leading_outputs

    @cached_property
    def leading_outputs(self) -> Array:
        return self._run(self.leading)

    @cached_property
    def compared(self) -> Indices:
        return self._runner.to_compare(self._files.spec.served_by(self._files.target), self._reach())

    def _run(self, path: str, places: Indices | None = None) -> Array:
        return self._runner.run(self._files, f"Gating {self._files.target}, {path}", path, places)


def _run(files: EngineFiles, path: str | None, samples: Samples, on_progress: OnProgress | None) -> Floats:
    engine: Engine = files.engine
    return (paths_of(engine, engine.path_sizes())[path] if path else quickest_path(engine))(samples, on_progress)


def _same_bits(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()
