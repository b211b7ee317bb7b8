"""`auto`: the fastest candidate that passes on the selection rows. It never sees a gate row."""

import json
import math
import shutil
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from time import monotonic

from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.release.manifest import MODEL, WEIGHTS
from sparsegate.engines.spec import EngineSpec
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.candidate import Candidate, Variant
from sparsegate.exporter.pipeline.compressor import Compressor
from sparsegate.exporter.pipeline.evaluator import Evaluator, time_calls
from sparsegate.exporter.pipeline.provenance import hardware
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.pipeline.tiers import Tiering, envelope_of
from sparsegate.exporter.user_sources import digests
from sparsegate.parity.gate.results import Judgement
from sparsegate.parity.records import CandidateRecord

FRACTIONS = (0.25, 0.5, 0.75, 0.875, 0.9375)
TIMING_NOISE, TIMING_SECONDS = 1.1, 0.4
HOST_DRIFT = 2.0  # how much a host's speed may change in the course of a search
SCREENING_SHARE = 0.15
# A candidate's errors as a multiple of what the limits allow, beyond which more recovery is not expected to save it.
HOPELESS_UNRECOVERED, HOPELESS_SCREENED = 2.0, 1.3
MORE_INT8, FEWER_INT8 = 16.0, 0.25  # multiples of `int8_tolerance`
# The fastest that scrapes through was probably lucky, so selection uses the wider bounds of a later look.
SELECTION_LOOKS = 2
TRIALS = "trials.json"  # the hashes of the files that a finished search entered in the ledger


class _OutOfTime(Exception):
    """Raised where a stage reports its progress. The stages that had finished stay in the cache."""


@dataclass(frozen=True)
class Outcome:
    variant: Variant
    candidate: Candidate
    judgement: Judgement
    latency: float
    size: int
    blocked_by: str = ""  # the audit or the stress that it fails, though it passes on the selection rows

    @property
    def status(self) -> str:
        return "fail" if self.blocked_by else self.judgement.status

    @property
    def passes(self) -> bool:
        return self.status == "pass"

    @property
    def note(self) -> str:
        variant = self.variant
        effort = {0.0: "no recovery", 1.0: "recovered"}.get(variant.recovery, "briefly recovered")
        int8 = "more layers in INT8" if variant.tolerance > 1 else "fewer in INT8"
        missed = self.blocked_by or ", ".join(check.name for check in self.judgement.checks if check.status != "pass")
        parts = [effort * variant.prunes, int8 * (variant.tolerance != 1), missed and f"short on {missed}"]
        return "; ".join(filter(None, parts))

    @property
    def excess(self) -> float:
        shares = [check for check in self.judgement.checks if check.key in ("min_agreement", "min_kappa")]
        return max(((1 - check.bound) / max(1 - check.limit, 1e-9) for check in shares), default=math.inf)


def best(outcomes: list[Outcome]) -> Outcome:
    """The fastest that passes, and within timing noise the smallest. The first outcome is the dense model's."""
    dense = outcomes[0]
    passing = [dense, *(outcome for outcome in outcomes[1:] if outcome.passes and outcome.latency <= dense.latency)]
    fastest = min(outcome.latency for outcome in passing)
    level = [outcome for outcome in passing if outcome.latency <= fastest * TIMING_NOISE]
    smallest = min(outcome.size for outcome in level)
    return max((outcome for outcome in level if outcome.size <= smallest * 1.02), key=lambda o: o.judgement.agreement)


def search(job: Job, compressor: Compressor, tiering: Tiering, targets: list[str]) -> Candidate:
    """The choice is a stage too: timings vary, and a rerun must not bring another file to the gate."""
    rows, cache = job.split.selection, compressor.cache
    settings = job.config.model_dump_json(), repr((digests(job.code), targets, hardware()))
    key = digest(compressor.inputs.fingerprint, *settings, job.market.segment[rows].data)

    def run(folder: Path) -> None:
        Search(job, compressor, tiering, targets).run(folder)

    folder = cache.get(key, run)
    entered = {trial.onnx_sha256 for trial in job.ledger.trials(job.market.time_range(rows))}
    if not entered.issuperset(json.loads((folder / TRIALS).read_bytes())):  # it was made under another ledger
        shutil.rmtree(folder)
        folder = cache.get(key, run)
    return Candidate.in_folder(folder)


class Search:
    def __init__(self, job: Job, compressor: Compressor, tiering: Tiering, targets: list[str]) -> None:
        self.job, self.compressor, self.tiering = job, compressor, tiering
        self.deadline = monotonic() + 60 * job.config.build.search_minutes
        self.batch = job.config.build.optimize_for.batch
        # Whether there is enough evidence, and enough of an edge, is for the gate to say on its own rows.
        limits = job.rules.gate.model_copy(
            update={"min_rows": 0, "min_position_changes": 0, "min_deflated_sharpe": None}
        )
        rules, audited = replace(job.rules, gate=limits), {"calibration rows": job.split.calibration}
        self.evaluator = Evaluator(job, job.split.selection, rules, compressor.progress, audited, SELECTION_LOOKS)
        self.outcomes: list[Outcome] = []
        self.dropped: list[CandidateRecord] = []
        self.out_of_time = False
        self.target = self._fastest(targets)

    def run(self, folder: Path) -> None:
        dense = self.compressor.make(Variant())
        exact = self.evaluator.judge(self.job.dense_outputs(self.job.split.selection))
        latency = self._time_alone(dense.model, self.target)
        self.outcomes.append(Outcome(Variant(), dense, exact, latency, dense.model.stat().st_size))
        self._rescue(self._try(Variant(Recipe(), recovery=0.0)))
        for outcome in sorted(self._screen(), key=lambda outcome: outcome.latency):
            if outcome.latency <= best(self.outcomes).latency * TIMING_NOISE and self._recover(outcome):
                break
        if (winner := best(self.outcomes)).variant.recipe and winner.variant.tolerance == 1:
            self._try(replace(winner.variant, tolerance=MORE_INT8))
        self._write(self._confirmed(), folder)

    def _confirmed(self) -> Outcome:
        """The dense model was timed first, perhaps minutes ago, so a narrow winner is timed again beside it."""
        dense = self.outcomes[0]
        while (winner := best(self.outcomes)) is not dense and winner.latency * HOST_DRIFT > dense.latency:
            ours, theirs = (self._time_alone(outcome.candidate.model, self.target) for outcome in (winner, dense))
            if ours <= theirs:
                break
            slower = replace(winner, latency=dense.latency * ours / theirs)
            self.outcomes = [slower if outcome is winner else outcome for outcome in self.outcomes]
        return winner

    def _screen(self) -> list[Outcome]:
        """Prune with no recovery, ever harder, until it is hopeless."""

        def hopeful(recipe: Recipe) -> list[Outcome]:
            outcome = self._try(Variant(recipe, recovery=0.0))
            return [outcome] if outcome and outcome.excess <= HOPELESS_UNRECOVERED else []

        sparse, narrow = hopeful(Recipe(two_four=True)), list[Outcome]()
        for fraction in FRACTIONS:
            if not (found := hopeful(Recipe("structured", fraction))):
                break
            narrow += found
        # Both together only where each leaves room for the other.
        roomy = [outcome.variant.recipe for outcome in narrow if sparse and outcome.passes]
        both = [found for recipe in roomy[-2:] if recipe for found in hopeful(replace(recipe, two_four=True))]
        return sparse + narrow + both

    def _recover(self, outcome: Outcome) -> bool:
        if not outcome.passes:
            screened = self._try(replace(outcome.variant, recovery=SCREENING_SHARE))
            if not screened or screened.excess > HOPELESS_SCREENED:
                return False
        # Even if that gained nothing: a brief recovery has too few steps to help a model that starts close.
        self._rescue(self._try(replace(outcome.variant, recovery=1.0)))
        return best(self.outcomes).variant.recipe == outcome.variant.recipe

    def _rescue(self, outcome: Outcome | None) -> None:
        """A near miss may pass with more layers in float."""
        if outcome and not outcome.passes and (outcome.excess <= HOPELESS_SCREENED or not outcome.variant.recovery):
            self._try(replace(outcome.variant, tolerance=FEWER_INT8))

    def _try(self, variant: Variant) -> Outcome | None:
        try:
            candidate = self._make(variant)
            if known := next((known for known in self.outcomes if known.candidate.sha256 == candidate.sha256), None):
                return replace(known, variant=variant)
            self.outcomes.append(self._assess(variant, candidate))
        except _OutOfTime:
            self.out_of_time = True
            return None
        except (NoEffect, Unsupported) as error:
            self.dropped.append(CandidateRecord(str(variant.recipe), status="skipped", note=str(error)))
            return None
        return self.outcomes[-1]

    def _make(self, variant: Variant) -> Candidate:
        if not variant.prunes:  # plain INT8 is tried however short the time
            return self.compressor.make(variant)
        if monotonic() > self.deadline:
            raise _OutOfTime
        return replace(self.compressor, progress=self._keep_time).make(variant)

    def _keep_time(self, stage: str, done: float) -> None:
        if monotonic() > self.deadline:
            raise _OutOfTime
        self.compressor.progress(stage, done)

    def _assess(self, variant: Variant, candidate: Candidate) -> Outcome:
        job, rows, recipe = self.job, self.job.split.selection, candidate.metadata.recipe
        spec, blocked_by = self.tiering.spec(candidate), ""
        with trial_engine(spec, self.target) as engine:
            latency = self._latency(engine)
            judgement = self.evaluator.judge(
                self.evaluator.run(engine, rows, f"{recipe}: Judging on the selection rows")
            )
            if judgement.status == "pass":
                stress = self.evaluator.stressed(engine, envelope_of(spec.tiers))
                failures = chain(
                    (f"the stress, with {record.name}" for record in stress if record.status == "fail"),
                    (f"the {audit.path}" for audit in self.evaluator.audit(engine) if audit.judgement.status == "fail"),
                )
                blocked_by = next(failures, "")
        job.ledger.add_trial(candidate.sha256, recipe, job.market.time_range(rows), judgement)
        layers = candidate.metadata.layers
        size = sum((layer.weights - layer.zeros) * (1 if layer.precision == "int8" else 4) for layer in layers)
        return Outcome(variant, candidate, judgement, latency, size or candidate.model.stat().st_size, blocked_by)

    def _latency(self, engine: Engine) -> float:
        return time_calls(self.job, engine, self.batch, TIMING_SECONDS).p50

    def _fastest(self, targets: list[str]) -> str:
        if (named := self.job.config.build.optimize_for.target) in targets or len(targets) == 1:
            return named if named in targets else targets[0]
        try:
            model = self._make(Variant(Recipe(), recovery=0.0)).model
        except NoEffect:
            model = self.job.dense_onnx
        return min(targets, key=lambda target: self._time_alone(model, target))

    def _time_alone(self, model: Path, target: str) -> float:
        try:
            with trial_engine(EngineSpec.of(model, self.job.options), target) as engine:
                return self._latency(engine)
        except Unsupported:
            return math.inf

    def _write(self, chosen: Outcome, folder: Path) -> None:
        records = [
            CandidateRecord(
                outcome.candidate.metadata.recipe if outcome.variant.recipe else "dense",
                outcome.judgement.agreement,
                outcome.judgement.agreement_low,
                outcome.latency,
                outcome.size,
                outcome.status,
                outcome is chosen,
                outcome.note,
            )
            for outcome in self.outcomes
            if math.isfinite(outcome.latency)
        ]
        notes = [f"auto timed {len(self.outcomes) - 1} candidates on {self.target} at batch {self.batch}."]
        if not chosen.variant.prunes:
            passed = any(outcome.passes and outcome.variant.prunes for outcome in self.outcomes)
            notes.append(
                "No pruned model " + ("that passed was faster." if passed else "passed on the selection rows.")
            )
        if not chosen.variant.recipe:
            notes.append("No compressed model both passed and was faster than the dense one.")
        notes += [f"auto skipped {record.recipe}: {record.note}" for record in self.dropped]
        if self.out_of_time:
            notes.append("The search ran out of time. Raise [build] search_minutes to try the rest.")
        (folder / TRIALS).write_text(json.dumps([outcome.candidate.sha256 for outcome in self.outcomes[1:]]))
        for name in (MODEL, WEIGHTS):
            shutil.copyfile(chosen.candidate.model.with_name(name), folder / name)
        found = {"variant": chosen.variant, "candidates": records + self.dropped, "notes": notes}
        chosen.candidate.metadata.model_copy(update=found).write(folder)
