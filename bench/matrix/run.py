"""Make each model of the matrix, build every engine that this host has for it, and time them."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from sparsegate.bench.compare import TimingMethod, compare
from sparsegate.bench.matrix.cases import BATCHES, FEATURES, Case, Mlp, NetworkCase
from sparsegate.bench.matrix.mlps import write_mlp
from sparsegate.bench.matrix.ticks import as_a_step
from sparsegate.bench.results import Results
from sparsegate.engines.engine import Floats, Options
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.spec import EngineSpec
from sparsegate.engines.targets import MODULES, backend
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.compress.stages import compress
from sparsegate.exporter.export.to_onnx import export_onnx
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.progress import Progress
from sparsegate.parity.data.market import Samples
from sparsegate.parity.data.read import read_market
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.simulate import simulate_book

SAMPLES = 8192
FUSED = "fused.onnx"
CALIBRATION_SAMPLES = 256


def run_matrix(
    cases: Sequence[Case],
    batches: Sequence[int],
    full: bool,
    targets: Sequence[str],
    method: TimingMethod,
    progress: Progress,
) -> Results:
    """Without `batches`, each case has its own, or all four if `full`."""
    found = Results()
    found.note("The models are untrained, and their inputs come from a simulated book.")
    lacking = {target: backend(target).unavailable() for target in targets or MODULES}
    for target, reason in lacking.items():
        if reason:
            found.note(f"The {target} engine was not timed: {reason}")
    for index, case in enumerate(cases):
        stage = f"Timing {case.name} ({index + 1} of {len(cases)})"
        progress(stage, 0)
        sizes = tuple(batches or (BATCHES if full else case.batches))
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            model = Path(folder) / "model.onnx"
            samples, module = _write(case, model)
            options, engines = Options(sizes, samples.window, samples.features_first, state=samples.market.state), {}
            for target in (target for target, reason in lacking.items() if not reason):
                try:
                    engines[target] = stack.enter_context(trial_engine(EngineSpec.of(model, options), target))
                except Unsupported as error:
                    found.note(f"The {target} engine does not serve {case.name}: {error}")
            own = compare(
                model,
                engines,
                samples[: max(512, 2 * max(sizes))],
                sizes,
                module=module,
                name=case.name,
                fused=model.with_name(FUSED) if options.state else None,
                method=method,
                on_batch=lambda batch: progress(stage, sizes.index(batch) / len(sizes)),  # noqa: B023
            )
            found.extend(own)
    return found


def _write(case: Case, model: Path) -> tuple[Samples, torch.nn.Module | None]:
    if isinstance(case, Mlp):
        samples = _samples(FEATURES, 1, (FEATURES,))
        write_mlp(model, case.widths, case.activation, case.two_four, samples.spread(CALIBRATION_SAMPLES))
        return samples, None
    axes = (case.features,) if case.window == 1 else (case.window, case.features)
    shape = (*case.leading, *(axes[::-1] if case.features_first else axes))
    samples = _samples(case.features, case.window, shape, case.features_first)
    examples = samples.spread(32)
    module = shipped = _settled(case, examples)
    if case.stateful:
        shipped, samples = as_a_step(module, samples)
        export_onnx(module, examples := samples.spread(32), model.with_name(FUSED))
    if case.int8:
        some = TrainingData(samples).subset(np.arange(0, SAMPLES, SAMPLES // CALIBRATION_SAMPLES))
        shipped = compress(shipped, Recipe.parse("int8"), some, CompressSettings.model_validate({"effort": 0.05})).model
    export_onnx(shipped, examples, model)
    return samples, module


def _settled(case: NetworkCase, examples: Floats) -> torch.nn.Module:
    """With BatchNorm statistics that fit the inputs, or the signal would fade out on its way through."""
    torch.manual_seed(0)
    module = case.make(case.features)
    with torch.no_grad():
        module(torch.from_numpy(examples))
    return module.eval()


def _samples(features: int, window: int, shape: tuple[int, ...], features_first: bool = False) -> Samples:
    settings = DataSettings(time="ts", bid="bid", ask="ask", features="f_*", window=window, horizon=1, simulated=True)
    market = read_market(settings, Path(), simulate_book(SAMPLES + window, 0, features))
    return Samples(market, np.arange(SAMPLES) + window, window, shape, features_first)
