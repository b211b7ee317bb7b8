"""Time one model's engines beside the stock runtimes, after checking what each of them answers."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.bench import entrants
from sparsegate.bench.entrants import PEERS, Entrant
from sparsegate.bench.results import Cell, Measurement, Results
from sparsegate.bench.roofline import roofline
from sparsegate.bench.work import Work, works
from sparsegate.engines.baseline import onnx_runtime
from sparsegate.engines.cpu.engine import CpuEngine
from sparsegate.engines.engine import Engine, Floats
from sparsegate.engines.onnx_calls import Run
from sparsegate.engines.timing import Setup, Timing, batches_of, measure

CHECKED_SAMPLES = 32


@dataclass(frozen=True)
class TimingMethod:
    seconds: float  # for each runner at each batch size
    peers: Sequence[str] = PEERS
    cold_megabytes: int = 0  # of other memory that is written before each call, as a quote loop's own work does

    def setup(self, own: Setup | None) -> Setup:
        other = _other_memory(self.cold_megabytes)

        def setup(features: Floats) -> Floats:
            features = own(features) if own else features
            if len(other):
                np.add(other, 1, out=other)
                features = features.copy()  # the features have just been computed
            return features

        return setup


@cache
def _other_memory(megabytes: int) -> NDArray[np.int64]:
    return np.zeros(megabytes << 17, np.int64)


def compare(
    model: Path,
    engines: Mapping[str, Engine],
    inputs: Floats,
    batches: Sequence[int],
    dense: Path | None = None,
    module: Any = None,
    *,
    name: str = "release",
    fused: Path | None = None,
    method: TimingMethod,
    on_batch: Callable[[int], None] = lambda batch: None,
) -> Results:
    """`dense` is the fp32 model's ONNX file and `module` its torch module. `inputs` are consecutive samples.

    `fused` is the same model with ONNX's own recurrent operators, which a peer may run faster.
    """
    found, peers = Results(), method.peers
    if method.cold_megabytes:
        found.note(f"Caches are cold: {method.cold_megabytes} MB of other memory are written before each call.")
    inputs = np.resize(inputs, (max(len(inputs), CHECKED_SAMPLES), *inputs.shape[1:]))
    checked = inputs[:CHECKED_SAMPLES]
    expected = dict.fromkeys(("engine", "peer"), onnx_runtime(model, literal=True)(len(checked))(checked))
    if dense:
        expected["dense"] = onnx_runtime(dense, literal=True)(len(checked))(checked)

    with tempfile.TemporaryDirectory() as folder:
        field = [entrant for title, engine in engines.items() for entrant in entrants.of_engine(title, engine, model)]
        field += entrants.on_release(model, inputs, batches, peers, Path(folder))
        field += entrants.on_fused(fused, batches, peers, Path(folder)) if fused else []
        field += entrants.on_dense(dense, batches, peers, Path(folder)) if dense else []
        field += entrants.in_torch(module, model, "dense" if dense and module else "peer", peers)
        opened = {}
        for entrant in field:
            with _noting(found, entrant, name):
                opened[entrant] = entrant.open()
        native = {engine for engine in engines.values() if isinstance(engine, CpuEngine)}
        work: dict[Engine | None, dict[int, Work]] = {
            engine: works(engine, model, inputs, list(batches)) for engine in native
        }

        for batch in batches:
            on_batch(batch)
            runners, errors = {}, {}
            for entrant, prepare in opened.items():
                if batch == 1 or not entrant.only_batch_1:
                    with _noting(found, entrant, name):
                        run = prepare(batch)
                        errors[entrant] = _error(entrant.checked_by or run, inputs, batch, expected[entrant.role])
                        runners[entrant.name] = run
            setups = {one.name: method.setup(one.setup) for one in errors if one.setup or method.cold_megabytes}
            timings = measure(runners, inputs, batch, method.seconds * len(runners), setups)
            ends = batch * (inputs[0].nbytes + expected["engine"][0].nbytes)
            entries = [
                _entry(entrant, timings[entrant.name], error, ends, work.get(entrant.engine, {}).get(batch))
                for entrant, error in errors.items()
            ]
            found.cells.append(cell := Cell(name, batch, entries))
            if cell.is_noisy:
                found.note(f"The host's speed changed while {name} ran at batch {batch}: its gains are not reliable.")
    return found


@contextmanager
def _noting(found: Results, entrant: Entrant, model: str) -> Iterator[None]:
    """A peer that is missing or fails is named in the results. A failure of our own engine is raised."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # the runtimes' errors share no base class
        if entrant.role == "engine":
            raise
        if isinstance(error, ModuleNotFoundError):
            found.note(f"{entrant.name} was not timed: {error.name} is not installed.")
        else:
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            found.note(f"{entrant.name} was not timed on {model}: {reason}")


def _error(run: Run, inputs: Floats, batch: int, expected: Floats) -> float:
    """Through the very runner that will be timed, at its batch size."""
    count = -(-len(expected) // batch)
    feeds = batches_of(np.resize(inputs, (count * batch, *inputs.shape[1:])), batch)
    outputs = np.concatenate([np.array(run(features)).reshape(batch, -1) for features in feeds])[: len(expected)]
    spread = max(float(expected.std()), 1e-3 * float(abs(expected).max()), 1e-30)
    return float(np.sqrt(np.mean(np.square(outputs - expected, dtype=np.float64)))) / spread


def _entry(entrant: Entrant, timing: Timing, error: float, ends: int, work: Work | None) -> Measurement:
    moved, floor = ends + (work.weight_bytes if work else entrant.weight_bytes()), None
    if work and entrant.engine and entrant.engine.options.threads == 1:
        floor = roofline().floor(work.footprint + ends, moved, work.macs)
    return Measurement(entrant.name, entrant.role, entrant.precision, timing, error, moved, floor)
