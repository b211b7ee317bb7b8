"""Record a release's baselines, and hold new market data against them."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from sparsegate.engines.errors import BadRelease
from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import MANIFEST, VERDICT, sha256
from sparsegate.exporter.config import Config, parse_config, read_config
from sparsegate.exporter.monitor.activations import Activations
from sparsegate.parity.data.columns import folded, listed
from sparsegate.parity.data.market import Floats, Samples
from sparsegate.parity.data.read import read_market, samples_of
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.splits import complete_rows
from sparsegate.parity.drift.baselines import FORMAT_VERSION, Baselines, Observer, record
from sparsegate.parity.drift.compare import DriftReport
from sparsegate.parity.drift.compare import compare as compare_with_baselines
from sparsegate.parity.errors import BadInput
from sparsegate.parity.rules import Rules

Decide = Callable[[Floats], NDArray[Any]]
Probabilities = Callable[[Floats], NDArray[Any] | None]


def baselines(model: Path, samples: Samples, decide: Decide, probabilities: Probabilities) -> dict[str, Any]:
    """What the ONNX model sees and does, as JSON, on these samples and on all the rows before them.

    The selection rows alone may be one quiet hour, beside which every morning would look like drift.
    """
    market = samples.market
    rows = complete_rows(market, samples.window)
    samples = replace(samples, rows=rows[market.times[rows] <= market.time_range(samples.rows)[1]])
    return record(samples, Observer(Activations(model), decide, probabilities)).model_dump()


def compare(
    baselines: dict[str, Any],
    model: Path,
    samples: Samples,
    decide: Decide,
    probabilities: Probabilities,
    dense: Callable[[Floats], Floats] | None = None,
    min_agreement: float = 0.95,
) -> DriftReport:
    if (version := baselines.get("format_version")) != FORMAT_VERSION:
        raise BadRelease(
            f"{model.parent} has baselines of format {version}, and this sparsegate reads format "
            f"{FORMAT_VERSION}. Build the release again, or upgrade"
        )
    observer = Observer(Activations(model), decide, probabilities)
    return compare_with_baselines(Baselines.model_validate(baselines), samples, observer, dense, min_agreement)


def monitor_release(path: Path, data: Path, checkpoint: Path | None = None, config: Path | None = None) -> DriftReport:
    """The rules come from the release. `config` says how to read the new files, and where the user's code is."""
    release = Release.open(path)
    built = parse_config(release.manifest.config, str(release.folder / MANIFEST))
    if config is None and checkpoint is not None and checkpoint.with_suffix(".toml").is_file():
        config = checkpoint.with_suffix(".toml")
    code = built.data.function or built.decision.function or (checkpoint and built.model.class_)
    if code and config is None:
        raise BadInput(
            f"{release.folder} needs your own code ({code}). Pass --config, the config that it was built with"
        )
    root = config.parent if config else Path()
    samples = _new_samples(release, built, read_config(config).data if config else built.data, root, data)
    rules = Rules(built.decision, root=root)
    dense = _dense(checkpoint, built, root) if checkpoint else None
    stored = json.loads((release.folder / VERDICT).read_bytes())["baselines"]
    report = compare(stored, release.model, samples, rules.decide, rules.probabilities, dense, built.gate.min_agreement)
    if checkpoint and sha256(checkpoint) != release.manifest.checkpoint_sha256:
        report.notes.append(f"{checkpoint} is not the checkpoint that this release was built from.")
    return report


def _new_samples(release: Release, built: Config, settings: DataSettings, root: Path, data: Path) -> Samples:
    features = release.manifest.features
    # Live data has no labels yet. Columns go by the release's own list, wherever they stand in the new file.
    fixed = {
        "label": None,
        "recorded": None,
        "trained_until": None,
        "window": built.data.window,
        "layout": built.data.layout,
    }
    by_name = {"features": features} if built.data.features and not built.data.function and settings.features else {}
    settings = settings.model_copy(update=fixed | by_name)
    market = read_market(settings, root, data)
    if list(map(folded, market.feature_names)) != list(map(folded, features)):
        raise BadInput(
            f"{data} gives the features {listed(market.feature_names)}, and the release takes {listed(features)}. "
            "Pass the config that it was built with"
        )
    return samples_of(market, complete_rows(market, settings.window), settings, release.manifest.input_shape)


def _dense(checkpoint: Path, built: Config, root: Path) -> Callable[[Floats], Floats]:
    import torch

    from sparsegate.exporter.models.load import load_model

    model = load_model(checkpoint, built.model, root).requires_grad_(False)
    return lambda inputs: model(torch.from_numpy(inputs)).numpy()
