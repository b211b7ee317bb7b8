"""`auto`: the fastest candidate that passes on the selection rows. It never sees a gate row."""

import copy
import json
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.release.manifest import MODEL, WEIGHTS
from sparsegate.engines.timing import measure
from sparsegate.exporter.compress.recipe import Recipe
from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.pipeline.building import trial_engine
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.candidate import DENSE, Candidate
from sparsegate.exporter.pipeline.gating import timing_inputs
from sparsegate.exporter.pipeline.provenance import hardware
from sparsegate.exporter.pipeline.workshop import Builder
from sparsegate.parity.gate.judge import Judge, Judgement
from sparsegate.parity.gate.paths import run_batched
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
class Attempt:
    recipe: Recipe | None = None  # None is the dense model
    share: float = 0.0  # of the budget for recovery
    tolerance: float = 1.0  # a multiple of `int8_tolerance`

    def __str__(self) -> str:
        effort = {0.0: "no recovery", 1.0: "recovered"}.get(self.share, "briefly recovered")
        parts = [effort] * bool(self.recipe and self.recipe.prunes)
        return ", ".join(
            parts + ["more layers in INT8"] * (self.tolerance > 1) + ["fewer in INT8"] * (self.tolerance < 1)
        )


@dataclass(frozen=True)
class Outcome:
    attempt: Attempt
    candidate: Candidate
    judgement: Judgement
    latency: float
    size: int

    @property
    def passes(self) -> bool:
        return self.judgement.status == "pass"

    @property
    def note(self) -> str:
        missed = ", ".join(check.name for check in self.judgement.checks if check.status != "pass")
        return "; ".join(filter(None, [str(self.attempt), missed and f"short on {missed}"]))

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


def search(workshop: Builder, targets: list[str]) -> Candidate:
    """The choice is a stage too: timings vary, and a rerun must not bring another file to the gate."""
    job = workshop.job
    market, rows = job.market, job.split.selection
    quotes = (values[rows].data for values in (market.times, market.bid, market.ask, market.segment))
    decisions = job.rules.decide(job.dense_outputs(job.split.calibration[-1024:])).data
    key = digest(workshop.inputs, job.config.model_dump_json(), repr((targets, hardware())), decisions, *quotes)

    def run(folder: Path) -> None:
        Search(workshop, targets).run(folder)

    folder = workshop.cache.get(key, run)
    entered = {trial.onnx_sha256 for trial in job.ledger.trials(market.time_range(rows))}
    if not entered.issuperset(json.loads((folder / TRIALS).read_bytes())):  # it was made under another ledger
        shutil.rmtree(folder)
        folder = workshop.cache.get(key, run)
    return Candidate.in_folder(folder)


class Search:
    def __init__(self, workshop: Builder, targets: list[str]) -> None:
        self.workshop, self.job = workshop, workshop.job
        job, rows = self.job, self.job.split.selection
        self.deadline = monotonic() + 60 * job.config.build.search_minutes
        self.hurried = copy.copy(workshop)
        self.hurried.progress = self._keep_time
        self.batch = job.config.build.optimize_for.batch
        self.inputs = timing_inputs(job, self.batch)
        # Whether there is enough evidence, and enough of an edge, is for the gate to say on its own rows.
        limits = job.rules.gate.model_copy(
            update={"min_rows": 0, "min_position_changes": 0, "min_deflated_sharpe": None}
        )
        dense = job.dense_outputs(rows, workshop.progress)
        self.judge = Judge(job.market, rows, dense, replace(job.rules, gate=limits), looks=SELECTION_LOOKS)
        self.outcomes: list[Outcome] = []
        self.dropped: list[CandidateRecord] = []
        self.out_of_time = False
        self.target = self._fastest(targets)

    def run(self, folder: Path) -> None:
        dense = self.workshop.dense()
        try:
            self.outcomes.append(self._assess(Attempt(), dense))
        except Unsupported:
            self.outcomes.append(Outcome(Attempt(), dense, self.judge.judge(self.judge.dense_outputs), math.inf, 2**62))
        self._rescue(self._try(Attempt(Recipe())))
        for outcome in sorted(self._screen(), key=lambda outcome: outcome.latency):
            if outcome.latency <= best(self.outcomes).latency * TIMING_NOISE and self._recover(outcome):
                break
        if (winner := best(self.outcomes)).attempt.recipe and winner.attempt.tolerance == 1:
            self._try(replace(winner.attempt, tolerance=MORE_INT8))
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
            outcome = self._try(Attempt(recipe))
            return [outcome] if outcome and outcome.excess <= HOPELESS_UNRECOVERED else []

        sparse, narrow = hopeful(Recipe(two_four=True)), list[Outcome]()
        for fraction in FRACTIONS:
            if not (found := hopeful(Recipe("structured", fraction))):
                break
            narrow += found
        # Both together only where each leaves room for the other.
        roomy = [outcome.attempt.recipe for outcome in narrow if sparse and outcome.passes]
        both = [found for recipe in roomy[-2:] if recipe for found in hopeful(replace(recipe, two_four=True))]
        return sparse + narrow + both

    def _recover(self, outcome: Outcome) -> bool:
        if not outcome.passes:
            screened = self._try(replace(outcome.attempt, share=SCREENING_SHARE))
            if not screened or screened.excess > HOPELESS_SCREENED:
                return False
        # Even if that gained nothing: a brief recovery has too few steps to help a model that starts close.
        self._rescue(self._try(replace(outcome.attempt, share=1.0)))
        return best(self.outcomes).attempt.recipe == outcome.attempt.recipe

    def _rescue(self, outcome: Outcome | None) -> None:
        """A near miss may pass with more layers in float."""
        if outcome and not outcome.passes and (outcome.excess <= HOPELESS_SCREENED or not outcome.attempt.share):
            self._try(replace(outcome.attempt, tolerance=FEWER_INT8))

    def _try(self, attempt: Attempt) -> Outcome | None:
        assert attempt.recipe is not None
        try:
            candidate = self._make(attempt.recipe, attempt)
            if known := next((known for known in self.outcomes if known.candidate.sha256 == candidate.sha256), None):
                return replace(known, attempt=attempt)
            self.outcomes.append(self._assess(attempt, candidate))
        except _OutOfTime:
            self.out_of_time = True
            return None
        except (NoEffect, Unsupported) as error:
            self.dropped.append(CandidateRecord(str(attempt.recipe), status="skipped", note=str(error)))
            return None
        return self.outcomes[-1]

    def _make(self, recipe: Recipe, attempt: Attempt) -> Candidate:
        settings = self.job.config.compress
        settings = settings.model_copy(update={"int8_tolerance": settings.int8_tolerance * attempt.tolerance})
        if not recipe.prunes:  # plain INT8 is tried however short the time
            return self.workshop.make(recipe, settings, attempt.share)
        if monotonic() > self.deadline:
            raise _OutOfTime
        return self.hurried.make(recipe, settings, attempt.share)

    def _keep_time(self, stage: str, done: float) -> None:
        if monotonic() > self.deadline:
            raise _OutOfTime
        self.workshop.progress(stage, done)

    def _assess(self, attempt: Attempt, candidate: Candidate) -> Outcome:
        job, rows, recipe = self.job, self.job.split.selection, candidate.making.recipe
        self.workshop.progress(f"{'dense' if recipe == DENSE else recipe}: Judging on the selection rows", 0)
        with trial_engine(candidate.model, self.target, job.options) as engine:
            latency = self._latency(engine)
            outputs = run_batched(engine, job.samples(rows), 256) if attempt.recipe else self.judge.dense_outputs
        judgement = self.judge.judge(outputs)
        if attempt.recipe:
            job.ledger.add_trial(candidate.sha256, recipe, job.market.time_range(rows), judgement)
        layers = candidate.making.layers
        size = sum((layer.weights - layer.zeros) * (1 if layer.precision == "int8" else 4) for layer in layers)
        return Outcome(attempt, candidate, judgement, latency, size or candidate.model.stat().st_size)

    def _latency(self, engine: Engine) -> float:
        return measure({"engine": engine}, self.inputs, self.batch, TIMING_SECONDS)["engine"].p50

    def _fastest(self, targets: list[str]) -> str:
        if (named := self.job.config.build.optimize_for.target) in targets or len(targets) == 1:
            return named if named in targets else targets[0]
        try:
            model = self._make(Recipe(), Attempt(Recipe())).model
        except NoEffect:
            model = self.workshop.dense_model
        return min(targets, key=lambda target: self._time_alone(model, target))

    def _time_alone(self, model: Path, target: str) -> float:
        try:
            with trial_engine(model, target, self.job.options) as engine:
                return self._latency(engine)
        except Unsupported:
            return math.inf

    def _write(self, chosen: Outcome, folder: Path) -> None:
        records = [
            CandidateRecord(
                outcome.candidate.making.recipe if outcome.attempt.recipe else "dense",
                outcome.judgement.agreement,
                outcome.judgement.agreement_low,
                outcome.latency,
                outcome.size,
                outcome.judgement.status,
                outcome is chosen,
                outcome.note,
            )
            for outcome in self.outcomes
            if math.isfinite(outcome.latency)
        ]
        notes = [f"auto timed {len(self.outcomes) - 1} candidates on {self.target} at batch {self.batch}."]
        if not (chosen.attempt.recipe and chosen.attempt.recipe.prunes):
            passed = any(o.passes and o.attempt.recipe and o.attempt.recipe.prunes for o in self.outcomes)
            notes.append(
                "No pruned model " + ("that passed was faster." if passed else "passed on the selection rows.")
            )
        if not chosen.attempt.recipe:
            notes.append("No compressed model both passed and was faster than the dense one.")
        notes += [f"auto skipped {record.recipe}: {record.note}" for record in self.dropped]
        if self.out_of_time:
            notes.append("The search ran out of time. Raise [build] search_minutes to try the rest.")
        (folder / TRIALS).write_text(json.dumps([outcome.candidate.sha256 for outcome in self.outcomes[1:]]))
        for name in (MODEL, WEIGHTS):
            shutil.copyfile(chosen.candidate.model.with_name(name), folder / name)
        chosen.candidate.making.model_copy(update={"candidates": records + self.dropped, "notes": notes}).write(folder)
