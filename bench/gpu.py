"""The four GPU figures, each beside its peer: `python -m sparsegate.bench.gpu CKPT`."""

import json
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from sparsegate.bench.entrants import in_cuda_graphs
from sparsegate.bench.release import in_range
from sparsegate.engines import cuda
from sparsegate.engines.cuda import card, with_torch
from sparsegate.engines.engine import Engine, Floats
from sparsegate.engines.release import Release
from sparsegate.engines.targets import backend, build, load
from sparsegate.engines.timing import measure

TARGETS = ("resident", "semi-structured")
BUILD_SECONDS, BATCH_1_GAIN, LARGE_BATCH_GAIN = 180, 5, 1.7
LARGE_BATCHES = (4096, 65_536)
CHUNK = 20_000  # requests held at once
BLENDED = 4  # real samples in each request
TOLERANCE = 0.05  # of the outputs' spread: float rounding can move an activation by one INT8 step


@dataclass(frozen=True)
class Figure:
    name: str
    measured: str
    goal: str
    met: bool


def timed_build(checkpoint: Path, options: list[str], out: Path) -> Figure:
    """The command that users run, in its own process, so that its imports count too."""
    program = shutil.which("sparsegate", path=sysconfig.get_path("scripts")) or "sparsegate"
    targets = [word for target in TARGETS for word in ("--target", target)]
    start = time.monotonic()
    done = subprocess.run([program, "build", "--recipe", "2:4", *targets, *options, "--out", out, "--", checkpoint])
    if done.returncode:
        raise typer.Exit(done.returncode)
    seconds = time.monotonic() - start
    return Figure("Build, gate and release", f"{seconds:.0f} s", f"under {BUILD_SECONDS} s", seconds < BUILD_SECONDS)


def batch_1(release: Release, engine: Engine) -> Iterator[Figure]:
    peers = {entrant.name: entrant.open()(1) for entrant in in_cuda_graphs(release.model)}
    inputs = in_range(release, release.probe_inputs())
    for name, run in peers.items():
        _check_peer(name, np.concatenate([run(sample[None]).copy() for sample in inputs]), engine(inputs))
    timings = measure({"resident": engine, **peers}, inputs, 1, seconds=15)
    for percentile in ("p50", "p99"):
        times = {name: getattr(timing, percentile) for name, timing in timings.items()}
        best = min(peers, key=times.__getitem__)
        yield _gain(f"Batch 1, {percentile}", times["resident"], best, times[best], BATCH_1_GAIN)


def wrong_answers(engine: Callable[[Floats], Floats], other: Engine, real: Floats, requests: int) -> int:
    """Distinct requests, one call each. An answer must be near another engine's, and the same to the bit when the
    requests come again in another order, which no stale or torn one is."""
    random, wrong = np.random.default_rng(0), 0
    for start in range(0, requests, CHUNK):
        count = min(CHUNK, requests - start)
        # The proven range is convex, so the kernel answers a blend of samples within it, and hands none over.
        parts = real[random.integers(len(real), size=(count, BLENDED))]
        samples = np.einsum("np,np...->n...", random.dirichlet(np.ones(BLENDED), count), parts).astype(np.float32)
        first, again = (np.empty((count, other.outputs), np.float32) for _ in range(2))
        for answers, order in ((first, np.arange(count)), (again, random.permutation(count))):
            for row in order:
                answers[row] = engine(samples[row : row + 1])[0]
        expected = other(samples)
        right = (np.abs(first - expected) <= TOLERANCE * expected.std()) & (first == again)
        wrong += int((~right.all(1)).sum())
    return wrong


def many_requests(release: Release, engine: Engine, requests: int) -> Figure:
    spec = release.spec.served_by(engine.target)  # a fast tier is another model, with other outputs
    with tempfile.TemporaryDirectory() as folder:
        build("cpu", spec, Path(folder))
        with load("cpu", spec, Path(folder)) as other:
            wrong = wrong_answers(engine, other, in_range(release, release.probe_inputs()), requests)
    return Figure(f"{requests:,} distinct requests", f"{wrong} wrong", "none wrong", wrong == 0)


def large_batch(release: Release, engine: Any, batch: int) -> Figure:
    """GPU time with the features already there. cuBLAS gets its own padded and in fp16, and copies nothing."""
    import torch

    from sparsegate.bench.peers.cuda_graphs import CublasChain
    from sparsegate.engines.lowering import lower

    inputs = in_range(release, release.probe_inputs())
    with card.exclusive(), with_torch.on_stream():
        features = torch.tensor(np.resize(inputs, (batch, *inputs.shape[1:])), device=with_torch.DEVICE)
        peer = CublasChain(lower(release.model).chain()).to(with_torch.DEVICE, torch.float16)
        aligned = peer.aligned(features.half())
        graph, outputs = with_torch.capture(lambda: peer(aligned))
        graph.replay()
        _check_peer("cuBLAS fp16", outputs.float().cpu().numpy(), engine.on_device(features).cpu().numpy())
        turns = [
            [with_torch.microseconds(run) for run in (lambda: engine.replay(features), graph.replay)] for _ in range(3)
        ]
    ours, theirs = np.median(turns, axis=0)
    return _gain(f"Batch {batch:,}", ours, "cuBLAS fp16", theirs, LARGE_BATCH_GAIN)


def _check_peer(name: str, outputs: Floats, ours: Floats) -> None:
    """Loosely, as a peer does not quantize its activations. A time means nothing if it computes something else."""
    if not np.sqrt(np.mean(np.square(outputs - ours))) <= 0.25 * ours.std():
        raise RuntimeError(f"{name} and the engine give different outputs")


def _gain(name: str, ours: float, peer: str, theirs: float, goal: float) -> Figure:
    measured = f"{ours:.1f} µs against {theirs:.1f} µs for {peer}: {theirs / ours:.2f}×"
    return Figure(name, measured, f"at least {goal}×", bool(theirs / ours >= goal))


def figures(checkpoint: Path, options: list[str], out: Path, requests: int) -> Iterator[Figure]:
    yield timed_build(checkpoint, options, out)
    release = Release.open(out)
    with release.engine("resident") as engine:
        yield from batch_1(release, engine)
        yield many_requests(release, engine, requests)
    with release.engine("semi-structured") as engine:
        yield from (large_batch(release, engine, batch) for batch in LARGE_BATCHES)


def main(
    checkpoint: Annotated[Path, typer.Argument(metavar="CKPT", help="An MLP's checkpoint.")],
    config: Annotated[Path | None, typer.Option(help="As for `sparsegate build`.")] = None,
    data: Annotated[Path | None, typer.Option(help="As for `sparsegate build`.")] = None,
    out: Annotated[Path, typer.Option(help="A new folder for the release and figures.json.")] = Path("release-gpu"),
    requests: Annotated[int, typer.Option(min=2, help="How many distinct requests to check.")] = 1_000_000,
) -> None:
    """Release CKPT as 2:4 on this GPU, and measure the GPU engines. The exit code is 1 if a goal is missed."""
    if reason := next(filter(None, (backend(target).unavailable() for target in TARGETS)), None):
        typer.echo(f"Nothing was measured: {reason}.", err=True)
        raise typer.Exit(3)
    if out.exists():
        raise typer.BadParameter(f"{out} exists, and a build that resumes there would not be timed whole")
    options = [str(word) for pair in (("--config", config), ("--data", data)) if pair[1] for word in pair]
    found: dict[str, Any] = {"format_version": 1, "gpu": asdict(cuda.require()), "figures": []}
    for figure in figures(checkpoint, options, out, requests):
        typer.echo(f"{figure.name}: {figure.measured} ({figure.goal}: {'met' if figure.met else 'MISSED'})")
        found["figures"].append(asdict(figure))
        (out / "figures.json").write_text(json.dumps(found, indent=2))
    raise typer.Exit(0 if all(figure["met"] for figure in found["figures"]) else 1)


if __name__ == "__main__":
    typer.run(main)
