"""What a build writes beside its engines: the verdict, the probe and the manifest."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from sparsegate.engines.errors import BadRelease
from sparsegate.engines.release import Release, probe
from sparsegate.engines.release.folder import read_manifest
from sparsegate.engines.release.manifest import PROBE, REPORT, VERDICT, Manifest, StoredTier, hash_files
from sparsegate.engines.release.store import Store
from sparsegate.exporter.job import Job
from sparsegate.exporter.monitor import baselines
from sparsegate.exporter.pipeline import provenance
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.gate import Gate
from sparsegate.exporter.pipeline.targets import Targets
from sparsegate.exporter.user_sources import SECTIONS, check_unchanged, digests
from sparsegate.parity.report.html import write_html
from sparsegate.parity.verdict import Verdict


def check_replaces(job: Job, store: Store, targets: Targets) -> None:
    """Refuse to replace the current release with one that its serving program could not take."""
    with suppress(BadRelease):  # there is none, or the store says below why it cannot be read
        current = store.current.resolve()
        check_unchanged(Release(current, read_manifest(current)), job.config, job.root)
    store.check_replaces(_interface(job), targets.names)


def write_verdict(verdict: Verdict, folder: Path) -> None:
    verdict.write(folder / VERDICT)
    write_html(verdict, folder / REPORT)


def complete(folder: Path, gate: Gate, verdict: Verdict, targets: Targets, gated_files: dict[str, str]) -> Manifest:
    """Add the records of a pass to the folder that was gated. `gated_files` are its hashes from before the gate."""
    job, spec = gate.job, gate.spec
    selection = replace(gate.runner.samples, rows=job.stored_split.selection)
    verdict.baselines = baselines(gate.candidate.model, selection, job.rules)
    write_verdict(verdict, folder)
    probe.save(folder / PROBE, gate.probe_inputs, gate.replays)
    return Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        status=verdict.status,
        recipe=gate.candidate.metadata.recipe,
        targets=targets.names,
        default_target=gate.default_target,
        options=job.options,
        input_shape=job.input_shape,
        outputs=job.outputs + job.options.state,
        features=list(job.market.feature_names),
        interface=_interface(job),
        config=job.config.model_dump(mode="json", by_alias=True),
        time_ranges=gate.time_ranges,
        loosened=verdict.loosened,
        checkpoint_sha256=job.checkpoint_sha256,
        libraries=provenance.libraries(),
        hardware=provenance.hardware(),
        files=hash_files(folder) | gated_files,
        tiers=[
            StoredTier(name=tier.name, file=tier.model.name, proven_range=tier.proven_range, near_ties=tier.near_ties)
            for tier in spec.tiers
        ],
        code=job.code,
        variant=gate.candidate.metadata.model_dump(mode="json")["variant"],
        data_sha256=job.data_sha256,
    )


def _interface(job: Job) -> dict[str, str]:
    """What a serving program relies on."""
    decision, code = job.config.decision, digests(job.code)
    parts = {
        "features or their order": digest(*job.market.feature_names),
        "input shape": job.input_shape,
        "window or layout": (job.options.window, job.options.features_first),
        "number of outputs": job.outputs,
        "meaning of the outputs": (decision.positions, decision.score_output, job.gives_probabilities)
        + ("ranked",) * decision.ranks,
        **{f"the code of the {kind}": code.get(kind) for kind in SECTIONS},
    }
    return {name: json.dumps(value) for name, value in parts.items()}
