"""Record a release's baselines, and hold new market data against them."""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from sparsegate.engines.errors import BadRelease
from sparsegate.engines.release import Release
from sparsegate.engines.release.manifest import MANIFEST, VERDICT, sha256
from sparsegate.engines.tiers import DENSE
from sparsegate.exporter.cluster import connected
from sparsegate.exporter.config import Config, parse_config, read_config
from sparsegate.exporter.monitor.activations import Activations
from sparsegate.exporter.monitor.inputs import LiveLog, read_book, read_log, samples_for
from sparsegate.exporter.monitor.served import Served
from sparsegate.exporter.user_sources import check_unchanged
from sparsegate.parity.data.arrays import Range, computed, thinned
from sparsegate.parity.data.market import StoredSamples
from sparsegate.parity.data.splits import complete_rows
from sparsegate.parity.drift.baselines import FORMAT_VERSION, Baselines, Observer, record
from sparsegate.parity.drift.compare import compare as compare_with_baselines
from sparsegate.parity.drift.live import add_log, add_log_alone
from sparsegate.parity.drift.report import DriftReport
from sparsegate.parity.drift.serving import add_audit, add_tier_shares
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.paths import Model
from sparsegate.parity.rules import Rules

__all__ = ["LiveLog", "baselines", "compare", "monitor_release"]

EXAMPLES = 4096  # on which a checkpoint's outputs are looked at as it is loaded


def baselines(model: Path, samples: StoredSamples, rules: Rules) -> dict[str, Any]:
    """What the ONNX model sees and does, as JSON, on these samples and on all the rows before them.

    The selection rows alone may be one quiet hour, beside which every morning would look like drift.
    """
    market, last = samples.market, samples.market.time_range(samples.rows)[1]
    rows = computed(lambda part: part[market.times[part] <= last], complete_rows(market, samples.window))
    samples = replace(samples, rows=rows)
    return record(samples, Observer(Activations(model), rules)).model_dump()


def compare(baselines: dict[str, Any], model: Path, samples: StoredSamples, rules: Rules) -> DriftReport:
    if (version := baselines.get("format_version")) != FORMAT_VERSION:
        raise BadRelease(
            f"{model.parent} has baselines of format {version}, and this sparsegate reads format "
            f"{FORMAT_VERSION}. Build the release again, or upgrade"
        )
    observer = Observer(Activations(model), rules)
    return compare_with_baselines(Baselines.model_validate(baselines), samples, observer)


def monitor_release(
    path: Path,
    data: Path | None = None,
    checkpoint: Path | None = None,
    config: Path | None = None,
    log: LiveLog | None = None,
    *,
    address: str | None = None,
    target: str | None = None,
) -> DriftReport:
    """The rules come from the release. `config` says how to read the new files, and where the user's code is.

    `address` names a Ray cluster, over which the rows are spread.
    `target` is the engine that serves, which decides whether a fast tier does. None is the release's default.
    """
    release = Release.open(path)
    manifest = release.manifest
    if target not in (None, *manifest.targets):
        raise BadInput(f"{release.folder} has no '{target}' engine. It has: {', '.join(manifest.targets)}")
    built = parse_config(manifest.config, str(release.folder / MANIFEST))
    code = built.data.function if data else None
    code = code or built.decision.function or (built.model.class_ if checkpoint else None)
    given, root = _users_config(release, checkpoint, config, code) or (built, Path())
    logged = read_log(manifest, given.data, log) if log else None
    market = read_book(manifest, built.data, given.data, root, data) if data else logged
    if market is None:
        raise BadInput("there is nothing to monitor. Pass new market data as --data, a live log as --log, or both")
    samples = samples_for(manifest, market)
    rules = Rules(built.decision, built.costs, gate=built.gate, root=root, horizon=built.data.horizon)
    stored = json.loads((release.folder / VERDICT).read_bytes())["baselines"]
    served = Served(release.spec.served_by(target or manifest.default_target), manifest.outputs)
    dense, modules = _dense(checkpoint, built, root, samples) if checkpoint else (served.dense, [])
    with connected(address, modules) if address else nullcontext() as cluster:
        samples = replace(samples, cluster=cluster)
        fed = served.fed(samples, served)
        report = compare(stored, release.model, fed, rules)
        add_tier_shares(report, samples, fed.map(lambda loaded, _: served.tiers_of(loaded)), served.names, DENSE)
        outputs = cache(lambda: fed.run(served))
        if dense:
            add_audit(report, samples, outputs(), served.fed(samples, dense).run(dense), rules)
        else:
            report.notes.append("This release holds no dense model. Pass --model to measure agreement with it.")
        if checkpoint and sha256(checkpoint) != manifest.checkpoint_sha256:
            report.notes.append(f"{checkpoint} is not the checkpoint that this release was built from.")
        if logged is market:
            add_log_alone(report, samples, outputs(), rules)
        elif logged is not None:
            add_log(report, logged, samples, outputs(), served, rules)
    return report


def _users_config(
    release: Release, checkpoint: Path | None, config: Path | None, code: str | None
) -> tuple[Config, Path] | None:
    """The config and its folder. There must be one if the user's `code` is to run."""
    if config is None and checkpoint is not None and checkpoint.with_suffix(".toml").is_file():
        config = checkpoint.with_suffix(".toml")
    if config is None:
        if code:
            raise BadInput(
                f"{release.folder} needs your own code ({code}). Pass --config, the config that it was built with"
            )
        return None
    given = read_config(config)
    check_unchanged(release, given, config.parent)
    return given, config.parent


def _dense(checkpoint: Path, built: Config, root: Path, samples: StoredSamples) -> tuple[Model, list[ModuleType]]:
    """With the user's modules that define it."""
    from sparsegate.exporter.job import run_module
    from sparsegate.exporter.models.load import load_model
    from sparsegate.exporter.samples import model_samples
    from sparsegate.exporter.user_modules import user_modules

    few = samples.load(thinned(Range(len(samples)), EXAMPLES))
    model = load_model(
        checkpoint, built.model, root, partial(model_samples, built, few.market, few.rows), built.decision
    )
    return partial(run_module, model), user_modules(model)
