"""`auto`: the fastest candidate that passes on the selection rows. It never sees a gate row."""

import json
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import Unsupported
from sparsegate.engines.spec import FAST_TARGET, EngineSpec
from sparsegate.engines.tiers import FAST
from sparsegate.engines.timing import Timing
from sparsegate.exporter.compress.recipe import Recipe, with_fast_tier
from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.job import Job
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.candidate import FEWER_INT8, MORE_INT8, RESERVE, Candidate, Variant
from sparsegate.exporter.pipeline.compressor import Compressor
from sparsegate.exporter.pipeline.evaluator import Evaluator, excess, likely_to_pass, time_in_order
from sparsegate.exporter.pipeline.fast_tier import FastTier
from sparsegate.exporter.pipeline.provenance import hardware
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.pipeline.tiers import Tiering
from sparsegate.exporter.user_sources import digests
from sparsegate.parity.gate.results import Judgement
from sparsegate.parity.records import CandidateRecord

FRACTIONS = (0.25, 0.5, 0.75, 0.875, 0.9375)
TIMING_NOISE, TIMING_SECONDS = 1.1, 0.4
HOST_DRIFT = 2.0  # how much a host's speed may change in the course of a search
SCREENING_SHARE = 0.15
# A candidate's errors as a multiple of what the limits allow, beyond which more recovery is not expected to save it.
HOPELESS_UNRECOVERED, HOPELESS_SCREENED = 2.0, 1.3
ROOMY = 0.6  # and below which it needs none
FAST_WIDTH = 1 / 8  # of the main tier's
FAST_WORTHWHILE = 2.0  # microseconds for a sample. Below that, the call itself is most of the time
FAST_LEAD = 2.0  # a narrow model must promise so many times the speed of a fast tier, to be worth the minutes it takes
ERROR_FALL = 0.75  # errors are taken to fall with this power of the width at best. Measured, it is 0.3 to 0.6
MOST_P99 = 1.2  # times that of the best single model
NEVER = Timing(math.inf, math.inf, math.inf, 0, math.inf, 0, math.inf)  # of a model that the target cannot run
TRIALS = "trials.json"  # the hashes of the files that a finished search entered in the ledger


class _OutOfTime(Exception):
    """Raised where a stage reports its progress. The stages that had finished stay in the cache."""


@dataclass(frozen=True)
class Outcome:
    variant: Variant
    candidate: Candidate
    judgement: Judgement
    latency: float  # the figure that `optimize_for` names
    size: int
    blocked_by: str = ""  # the audit, stress or speed that it fails, though it passes on the selection rows
    p99: float = 0.0
    fast_share: float = 0.0  # of the selection rows

    @property
    def status(self) -> str:
        return "fail" if self.blocked_by else self.judgement.status

    @property
    def passes(self) -> bool:
        """Or is likely to at the gate, where it is INT8, 2:4 or has a fast tier, which are worth the risk of a look."""
        worth_a_look = bool(self.variant.fast) or self.variant.recipe in (Recipe(), Recipe(two_four=True))
        return self.status == "pass" or (worth_a_look and not self.blocked_by and likely_to_pass(self.judgement))

    @property
    def note(self) -> str:
        variant = self.variant
        effort = {0.0: "no recovery", 1.0: "recovered"}.get(variant.recovery, "briefly recovered")
        int8 = "more layers in INT8" if variant.tolerance > 1 else "fewer in INT8"
        missed = self.blocked_by or ", ".join(check.name for check in self.judgement.checks if check.status != "pass")
        fast = f"the fast tier answers {self.fast_share:.0%}" * bool(variant.fast)
        parts = [effort * variant.prunes, int8 * (variant.tolerance != 1), fast, missed and f"short on {missed}"]
        return "; ".join(filter(None, parts))

    @property
    def excess(self) -> float:
        return excess(self.judgement)


def best(outcomes: list[Outcome]) -> Outcome:
    """The fastest that passes, and within timing noise the smallest. The first outcome is the dense model's."""
    dense = outcomes[0]
    passing = [dense, *(outcome for outcome in outcomes[1:] if outcome.passes and outcome.latency <= dense.latency)]
    if any(outcome.variant.fast for outcome in passing):
        most_p99 = MOST_P99 * best_single(outcomes).p99
        passing = [outcome for outcome in passing if not outcome.variant.fast or outcome.p99 <= most_p99]
    fastest = min(outcome.latency for outcome in passing)
    level = [outcome for outcome in passing if outcome.latency <= fastest * TIMING_NOISE]
    smallest = min(outcome.size for outcome in level)
    return max((outcome for outcome in level if outcome.size <= smallest * 1.02), key=lambda o: o.judgement.agreement)


def best_single(outcomes: list[Outcome]) -> Outcome:
    return best([outcome for outcome in outcomes if not outcome.variant.fast])


def main_tier(outcomes: list[Outcome]) -> Outcome:
    """For a fast tier to hand over to. 2:4 is worth a little speed here, since a GPU host builds from that model."""
    leader = best_single(outcomes)
    sparse = [outcome for outcome in outcomes if outcome.variant.recipe == Recipe(two_four=True)]
    rival = best_single([outcomes[0], *sparse])
    return rival if rival is not outcomes[0] and rival.latency <= MOST_P99 * leader.latency else leader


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
        self.goal = job.config.build.optimize_for
        self.evaluator = Evaluator.for_selection(job, job.split, compressor.progress)
        self.outcomes: list[Outcome] = []
        self.dropped: list[CandidateRecord] = []
        self.out_of_time = False
        self.least_width = 0.0  # as a share of the dense model's, with which a model could pass alone
        self.target = self._fastest(targets)

    def run(self, folder: Path) -> None:
        dense = self.compressor.make(Variant())
        exact = self.evaluator.judge(self.job.dense_outputs(self.job.split.selection))
        timing = self._time_alone(dense.model, self.target)
        size = dense.model.stat().st_size
        self.outcomes.append(Outcome(Variant(), dense, exact, self._latency(timing), size, p99=timing.p99))
        self._rescue(self._try(Variant(Recipe(), recovery=0.0)))
        sparse = self._hopeful(Recipe(two_four=True))
        self._improve(sparse)
        # A fast tier comes before the narrow models, most of which then cannot win and need not be made.
        self._add_fast_tier(main := main_tier(self.outcomes))
        self._improve(self._narrow(with_two_four=bool(sparse)))
        if main_tier(self.outcomes) is not main:
            self._add_fast_tier(main_tier(self.outcomes))
        self._write(winner := self._confirmed(), folder)
        if winner.variant.fast or winner.status != "pass":
            (folder / RESERVE).mkdir()
            sure = [outcome for outcome in self.outcomes[1:] if outcome.status == "pass"]
            self._write(best_single([self.outcomes[0], *sure]), folder / RESERVE)

    def _confirmed(self) -> Outcome:
        """The dense model was timed first, perhaps minutes ago, so a narrow winner is timed again beside it."""
        dense = self.outcomes[0]
        while (winner := best(self.outcomes)) is not dense and winner.latency * HOST_DRIFT > dense.latency:
            ours, theirs = (self._latency(self._time_whole(outcome.candidate)) for outcome in (winner, dense))
            if ours <= theirs:
                break
            slower = replace(winner, latency=dense.latency * ours / theirs)
            self.outcomes = [slower if outcome is winner else outcome for outcome in self.outcomes]
        return winner

    def _hopeful(self, recipe: Recipe) -> list[Outcome]:
        """The recipe with no recovery, unless it is hopeless."""
        outcome = self._try(Variant(recipe, recovery=0.0))
        return [outcome] if outcome and outcome.excess <= HOPELESS_UNRECOVERED else []

    def _narrow(self, with_two_four: bool) -> list[Outcome]:
        """Prune ever harder, from the widest that could be fast and right enough, until it is hopeless."""
        whole, narrow = min(outcome.latency for outcome in self.outcomes if not outcome.variant.fast), list[Outcome]()
        for fraction in FRACTIONS:
            # A layer's work falls with the square of the width.
            too_narrow = best(self.outcomes).variant.fast and 1 - fraction < self.least_width
            if too_narrow or not self._could_win(whole * (1 - fraction) ** 2):
                continue
            if not (found := self._hopeful(Recipe("structured", fraction))):
                break
            narrow += found
        # Both together only where each leaves room for the other.
        roomy = [outcome.variant.recipe for outcome in narrow if with_two_four and outcome.passes]
        both = [found for recipe in roomy[-2:] if recipe for found in self._hopeful(replace(recipe, two_four=True))]
        return narrow + both

    def _could_win(self, latency: float) -> bool:
        """Beside a single model a tie is enough, since the smaller wins it."""
        leader = best(self.outcomes)
        return latency <= leader.latency * (1 / FAST_LEAD if leader.variant.fast else TIMING_NOISE)

    def _improve(self, unrecovered: list[Outcome]) -> None:
        """Recover them from the fastest on, until one leads, and try the leader with more layers in INT8."""
        for outcome in sorted(unrecovered, key=lambda outcome: outcome.latency):
            if self._could_win(outcome.latency) and self._recover(outcome):
                break
        if (leader := best_single(self.outcomes)).variant.recipe and leader.variant.tolerance == 1:
            self._try(replace(leader.variant, tolerance=MORE_INT8))

    def _recover(self, outcome: Outcome) -> bool:
        if not outcome.passes:
            screened = self._try(replace(outcome.variant, recovery=SCREENING_SHARE))
            if not screened or screened.excess > HOPELESS_SCREENED:
                return False
        # Even if that gained nothing: a brief recovery has too few steps to help a model that starts close.
        if not (outcome.passes and outcome.excess <= ROOMY):
            self._rescue(self._try(replace(outcome.variant, recovery=1.0)))
        return best_single(self.outcomes).variant.recipe == outcome.variant.recipe

    def _add_fast_tier(self, main: Outcome) -> None:
        """It cannot lower the p99, which the rows that it hands over set. Nor can it help a stream that caches."""
        slow = FAST_WORTHWHILE * self.goal.batch < main.latency < math.inf
        if self.target != FAST_TARGET or self.goal.latency == "p99" or not slow:
            return
        if self.goal.batch == 1 and self.job.options.window > 1:
            with trial_engine(EngineSpec.of(main.candidate.model, self.job.options), self.target) as engine:
                if engine.stream().reason is None:
                    return
        recipe = main.variant.recipe
        width = 1 - recipe.amount if recipe and recipe.method == "structured" else 1.0
        self._try(replace(main.variant, fast=1 - FAST_WIDTH * width), main)

    def _rescue(self, outcome: Outcome | None) -> None:
        """A near miss may pass with more layers in float."""
        if outcome and not outcome.passes and (outcome.excess <= HOPELESS_SCREENED or not outcome.variant.recovery):
            self._try(replace(outcome.variant, tolerance=FEWER_INT8))

    def _try(self, variant: Variant, main: Outcome | None = None) -> Outcome | None:
        """`main` is the outcome that the variant puts a fast tier in front of."""
        try:
            candidate = self._make(variant, main)
            if known := next((known for known in self.outcomes if known.candidate.sha256 == candidate.sha256), None):
                return replace(known, variant=variant)
            self.outcomes.append(self._assess(variant, candidate, main))
        except _OutOfTime:
            self.out_of_time = True
            return None
        except (NoEffect, Unsupported) as error:
            recipe = with_fast_tier(str(variant.recipe or "dense"), variant.fast)
            self.dropped.append(CandidateRecord(recipe, status="skipped", note=str(error)))
            return None
        return self.outcomes[-1]

    def _make(self, variant: Variant, main: Outcome | None = None) -> Candidate:
        if not (variant.prunes or main):  # plain INT8 is tried however short the time
            return self.compressor.make(variant)
        if monotonic() > self.deadline:
            raise _OutOfTime
        compressor = replace(self.compressor, progress=self._keep_time)
        if main:
            tier = FastTier(main.candidate, variant.fast, compressor, self.tiering, self.evaluator)
            candidate = tier.candidate()
            self.least_width = (1 - variant.fast) * tier.excess_alone ** (1 / ERROR_FALL)
            return candidate
        return compressor.make(variant)

    def _keep_time(self, stage: str, done: float) -> None:
        if monotonic() > self.deadline:
            raise _OutOfTime
        self.compressor.progress(stage, done)

    def _assess(self, variant: Variant, candidate: Candidate, main: Outcome | None) -> Outcome:
        job, rows, recipe = self.job, self.job.split.selection, candidate.metadata.recipe
        with trial_engine(self.tiering.spec(candidate), self.target) as engine:
            engine.reset_tier_counts()
            outputs = self.evaluator.run(engine, rows, f"{recipe}: Judging on the selection rows")
            judgement, counts = self.evaluator.judge(outputs), engine.tier_counts()
            blocked_by = self.evaluator.blocked_by(engine) if likely_to_pass(judgement) else ""
            rival = main or best_single(self.outcomes)
            latency, p99 = self._latency(timing := self._time(engine)), timing.p99
            # On cpu, a second engine costs only seconds.
            if main or (self.target == FAST_TARGET and latency * HOST_DRIFT > rival.latency):
                latency, p99 = self._time_beside(engine, rival)
                blocked_by = blocked_by or "the p99" * bool(main and p99 > MOST_P99 * main.p99)
        job.ledger.add_trial(candidate.sha256, recipe, job.market.time_range(rows), judgement)
        layers, fast = candidate.metadata.layers, candidate.fast_tier
        size = sum((layer.weights - layer.zeros) * (1 if layer.precision == "int8" else 4) for layer in layers)
        size = (size or candidate.model.stat().st_size) + (fast.model.stat().st_size if fast else 0)
        share = counts.get(FAST, 0) / sum(counts.values())
        return Outcome(variant, candidate, judgement, latency, size, blocked_by, p99, share)

    def _time_beside(self, engine: Engine, other: Outcome) -> tuple[float, float]:
        """Its latency and its p99 on the scale of the other's, however the host has drifted since."""
        with trial_engine(self.tiering.spec(other.candidate), self.target) as alone:
            runners = {"ours": engine, "theirs": alone}
            ours, theirs = time_in_order(self.job, runners, self.goal.batch, TIMING_SECONDS).values()
        return other.latency * self._latency(ours) / self._latency(theirs), other.p99 * ours.p99 / theirs.p99

    def _time(self, engine: Engine) -> Timing:
        return time_in_order(self.job, {"": engine}, self.goal.batch, TIMING_SECONDS)[""]

    def _latency(self, timing: Timing) -> float:
        return float(getattr(timing, self.goal.latency))

    def _fastest(self, targets: list[str]) -> str:
        if (named := self.goal.target) in targets or len(targets) == 1:
            return named if named in targets else targets[0]
        try:
            model = self._make(Variant(Recipe(), recovery=0.0)).model
        except NoEffect:
            model = self.job.dense_onnx
        return min(targets, key=lambda target: self._latency(self._time_alone(model, target)))

    def _time_alone(self, model: Path, target: str) -> Timing:
        try:
            with trial_engine(EngineSpec.of(model, self.job.options), target) as engine:
                return self._time(engine)
        except Unsupported:
            return NEVER

    def _time_whole(self, candidate: Candidate) -> Timing:
        with trial_engine(self.tiering.spec(candidate), self.target) as engine:
            return self._time(engine)

    def _write(self, chosen: Outcome, folder: Path) -> None:
        records = [
            CandidateRecord(
                with_fast_tier(str(outcome.variant.recipe or "dense"), outcome.variant.fast),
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
        timed = f"{len(self.outcomes) - 1} candidates on {self.target} at batch {self.goal.batch}"
        notes = [f"auto timed {timed}, by their {self.goal.latency} latency."]
        if not (chosen.variant.prunes or chosen.variant.fast):
            passed = any(outcome.passes and outcome.variant.prunes for outcome in self.outcomes)
            notes.append(
                "No pruned model " + ("that passed was faster." if passed else "passed on the selection rows.")
            )
        if not (chosen.variant.recipe or chosen.variant.fast):
            notes.append("No compressed model both passed and was faster than the dense one.")
        notes += [f"auto skipped {record.recipe}: {record.note}" for record in self.dropped]
        if self.out_of_time:
            notes.append("The search ran out of time. Raise [build] search_minutes to try the rest.")
        (folder / TRIALS).write_text(json.dumps([outcome.candidate.sha256 for outcome in self.outcomes[1:]]))
        chosen.candidate.copy_to(folder)
        found = {"variant": chosen.variant, "candidates": records + self.dropped, "notes": notes}
        chosen.candidate.metadata.model_copy(update=found).write(folder)
