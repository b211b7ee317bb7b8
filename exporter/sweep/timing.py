"""The timing step: each point's engine, alone and in this process, when no trial is running."""

import math
import platform
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from sparsegate import engines
from sparsegate.engines.release.manifest import sha256
from sparsegate.engines.spec import EngineSpec
from sparsegate.exporter.hashes import rows_sha256
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import StageCache, code_digest, digest
from sparsegate.exporter.pipeline.evaluator import time_calls
from sparsegate.exporter.pipeline.provenance import hardware, libraries
from sparsegate.exporter.pipeline.targets import choose_targets, trial_engine
from sparsegate.exporter.progress import Progress, silent
from sparsegate.exporter.sweep.results import BATCHES, Latency, Point, Sweep
from sparsegate.parity.errors import BadInput

SECONDS = 1.0  # for each engine at each batch size
LATENCY = "latency.json"
_LATENCIES = TypeAdapter(dict[int, Latency])


def time_points(job: Job, found: Sweep, out: Path, progress: Progress = silent) -> Sweep:
    """A copy of `found` with latencies. Those that this host has already measured for the same engine are kept."""
    host, cache, points = hardware(), StageCache(out, "timings", math.inf), list[Point]()
    code, inputs = code_digest(Path(engines.__file__).parent, "**/*.py"), rows_sha256(job.market, job.split.selection)
    setting = repr((platform.node(), host, libraries(), job.options, SECONDS, code, inputs))
    for point in found.points:
        progress("Timing the engines", len(points) / len(found.points))
        model = out / point.model
        if not model.is_file() or sha256(model) != point.sha256:
            raise BadInput(f"{model}, the model of {point.recipe}, is missing or has changed. Run the trials again")
        folder = cache.get(digest(setting, point.target, point.sha256), partial(_time, job, point.target, model))
        points.append(point.model_copy(update={"latency": _LATENCIES.validate_json((folder / LATENCY).read_bytes())}))
    return found.model_copy(update={"points": points, "host": f"{host['cpu']} (GPU: {host['gpu']})"})


def _time(job: Job, target: str, model: Path, folder: Path) -> None:
    choose_targets([target])  # the trials may have run on another host
    with trial_engine(EngineSpec.of(model, job.options), target) as engine:
        timings = {batch: time_calls(job, engine, batch, SECONDS) for batch in BATCHES}
    latencies = {batch: Latency(p50=took.p50, p95=took.p95, p99=took.p99) for batch, took in timings.items()}
    (folder / LATENCY).write_bytes(_LATENCIES.dump_json(latencies))
