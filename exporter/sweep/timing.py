"""The timing step: each point's engine, alone and in this process, when no trial is running."""

import platform
from pathlib import Path

from pydantic import TypeAdapter

from sparsegate import engines
from sparsegate.engines.release.manifest import sha256
from sparsegate.engines.timing import measure
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.building import choose_targets, trial_engine
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.provenance import hardware, libraries
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.sweep.results import BATCHES, Latency, Point, Sweep
from sparsegate.exporter.sweep.store import Outcome, Store
from sparsegate.parity.data.market import Floats
from sparsegate.parity.errors import BadInput

SECONDS = 1.0  # for each engine at each batch size
INPUTS = 2048
_LATENCIES = TypeAdapter(dict[int, Latency])


def time_points(job: Job, found: Sweep, out: Path, progress: Progress = silent) -> Sweep:
    """A copy of `found` with latencies. Those that this host has already measured for the same engine are kept."""
    inputs, host = job.samples(job.split.selection).spread(INPUTS), hardware()
    code = (path.read_bytes() for path in sorted(Path(engines.__file__).parent.rglob("*.py")))
    setting = repr((platform.node(), host, libraries(), job.options, SECONDS))
    store, points = Store(out / "timings", digest(setting, inputs.data, *code)), list[Point]()
    for point in found.points:
        progress("Timing the engines", len(points) / len(found.points))
        model, name = out / point.model, f"{point.target} {point.sha256}"
        if not model.is_file() or sha256(model) != point.sha256:
            raise BadInput(f"{model}, the model of {point.recipe}, is missing or has changed. Run the trials again")
        if (outcome := store.get(name)) is None:
            outcome = _time(job, point, model, inputs)
            store.put(name, outcome)
        points.append(point.model_copy(update={"latency": _LATENCIES.validate_json(outcome.record)}))
    return found.model_copy(update={"points": points, "host": f"{host['cpu']} (GPU: {host['gpu']})"})


def _time(job: Job, point: Point, model: Path, inputs: Floats) -> Outcome:
    choose_targets([point.target])  # the trials may have run on another host
    with trial_engine(model, point.target, job.options) as engine:
        timings = {batch: measure({"": engine}, inputs, batch, SECONDS)[""] for batch in BATCHES}
    latencies = {batch: Latency(p50=took.p50, p95=took.p95, p99=took.p99) for batch, took in timings.items()}
    return Outcome(_LATENCIES.dump_json(latencies).decode())
