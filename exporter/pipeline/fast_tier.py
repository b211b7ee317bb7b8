"""Put a small model in front of a candidate, with limits that the selection rows show to be enough."""

import shutil
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from sparsegate.engines.engine import Engine
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.release.manifest import FAST_MODEL, sha256
from sparsegate.engines.spec import FAST_TARGET, EngineSpec
from sparsegate.exporter.compress.data import QuickTeacher
from sparsegate.exporter.compress.recipe import Recipe, with_fast_tier
from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.pipeline.cache import digest
from sparsegate.exporter.pipeline.candidate import MORE_INT8, Candidate, FastLimits, Variant
from sparsegate.exporter.pipeline.compressor import Compressor
from sparsegate.exporter.pipeline.evaluator import Evaluator, excess, likely_to_pass
from sparsegate.exporter.pipeline.near_ties import near_ties_of
from sparsegate.exporter.pipeline.targets import trial_engine
from sparsegate.exporter.pipeline.tiers import Tiering, stored, within
from sparsegate.parity.data.market import Floats, Rows
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.results import Judgement

USUAL = 0.98  # the share of the recent samples that it learns from: the furthest out are left to the main tier
RECENT_DRAWS = 16384
RECENCY = 1.5  # so small a model is poor on whatever it seldom sees, and there will be another morning
NEAR_TIE_SHARES = tuple(np.arange(1, 71) / 100)  # of the selection rows within the range
STEP = 3  # places in NEAR_TIE_SHARES, where a margin that agrees well enough misses another check


@dataclass(frozen=True)
class Caution:
    bounds: float  # for each feature, as a multiple of the usual samples' own
    covered: float  # the share of the selection rows within the radius, at most
    most_excess: float  # under 1, since the gate rows are other rows


CAUTIONS = Caution(1.25, 1.0, 0.9), Caution(1.0, 0.97, 0.9), Caution(1.0, 0.9, 0.9), Caution(1.0, 0.9, 0.7)


@dataclass(frozen=True)
class Attempt:
    limits: FastLimits
    judgement: Judgement


def make_whole(variant: Variant, compressor: Compressor, tiering: Tiering) -> Candidate:
    """With the fast tier that the variant asks for, if any. Where no limits pass, the gate is left to say so."""
    main = compressor.make(replace(variant, fast=0.0))
    if not variant.fast:
        return main
    evaluator = Evaluator.for_selection(tiering.job, tiering.split, compressor.progress)
    return FastTier(main, variant.fast, compressor, tiering, evaluator).candidate()


class FastTier:
    """`fraction` is the share of the dense model's units that it lacks. No gate row plays a part."""

    def __init__(
        self, main: Candidate, fraction: float, compressor: Compressor, tiering: Tiering, evaluator: Evaluator
    ) -> None:
        self.main, self.fraction, self.tiering, self.evaluator = main, fraction, tiering, evaluator
        self.job, self.compressor, self.rows = tiering.job, compressor, tiering.split.selection
        self.recipe = with_fast_tier(main.metadata.recipe, fraction)
        self.excess_alone = 0.0  # with no near tie handed over, once `candidate` has measured it
        if self.job.options.state:
            raise NoEffect("a model that carries a state gets no fast tier, whose errors would live on in that state.")
        if self.job.rules.is_relative:
            raise NoEffect("a fast tier cannot see this rule's near ties, which depend on the book or other symbols.")
        dense = self.job.dense_outputs(self.rows)
        self.ties = near_ties_of(
            self.job.rules, dense, self.job.rules.decide(dense, self.job.market.segment[self.rows])
        )

    def candidate(self) -> Candidate:
        """With the least cautious limits that survive the audit and the stress, or else the most cautious."""
        job, spec = self.job, self.tiering.spec(self.main)
        threaded = replace(spec, options=replace(job.options, threads=torch.get_num_threads()))
        with trial_engine(threaded, FAST_TARGET) as main:
            student, exact = self._student(main), self._outputs(main)
        with trial_engine(EngineSpec.of(student, job.options), FAST_TARGET) as engine:
            rough = self._outputs(engine, inside := self._inside(self._range(CAUTIONS[0])))
        self.excess_alone = excess(self.evaluator.judge(np.where(inside[:, None], rough, exact)))
        for caution in CAUTIONS:
            attempt = self._narrowest(caution, rough, exact)
            if caution is not CAUTIONS[-1] and likely_to_pass(attempt.judgement):
                candidate = self._joined(student, attempt.limits)
                with trial_engine(self.tiering.spec(candidate), FAST_TARGET) as engine:
                    if not self.evaluator.blocked_by(engine):
                        return candidate
        return self._joined(student, attempt.limits)

    @cached_property
    def _ball(self) -> Envelope:
        """Its radius holds the usual samples. They set its scale too: on the open's scale, all else looks near."""
        data = self.compressor.inputs.calibration
        recent = self._calibration[np.unique(data.regimes.recent(RECENT_DRAWS, np.random.default_rng(0)))]
        ball = self.tiering.stress.envelope
        for _ in range(2):
            radii = self._radii(ball, recent)
            ball = Envelope.of(self.job.fed.features, recent[radii <= np.quantile(radii, USUAL, method="higher")])
        return replace(ball, radius=float(np.quantile(self._radii(ball, recent), USUAL, method="higher")))

    @cached_property
    def _usual(self) -> Rows:
        """Places among the calibration samples."""
        return np.flatnonzero(self._radii(self._ball, self._calibration) <= self._ball.radius)

    @property
    def _calibration(self) -> Rows:
        return self.compressor.inputs.calibration.samples.rows

    def _radii(self, envelope: Envelope, rows: Rows) -> Floats:
        """Of each sample's furthest row."""
        endless = np.full_like(envelope.center, np.inf)
        ball = replace(envelope, low=-endless, high=endless, radius=1.0)
        return ball.window_reach(self.job.fed.features, rows, self.job.options.window)

    def _student(self, main: Engine) -> Path:
        def label(inputs: Floats) -> Floats:
            with suppress(BadFeatures):
                return main(inputs)
            return self.job.run_dense(inputs)  # a sample that is made up may lie outside the model's domain

        def progress(stage: str, done: float) -> None:
            self.compressor.progress(f"Fast tier, {stage}", done)

        inputs, layers = self.compressor.inputs, self.main.metadata.layers
        mostly_int8 = sum(layer.weights * (1 if layer.precision == "int8" else -1) for layer in layers) > 0
        teacher = QuickTeacher(label, self.main.sha256) if mostly_int8 else None
        data = replace(inputs.calibration.subset(self._usual), quick_teacher=teacher, recency=RECENCY)
        settings = inputs.settings.model_copy(update={"widths": {}, "loss": "logits"})
        compressor = Compressor(replace(inputs, calibration=data, settings=settings), self.compressor.cache, progress)
        return compressor.make(Variant(Recipe("structured", self.fraction), tolerance=MORE_INT8)).model

    def _outputs(self, engine: Engine, chosen: NDArray[np.bool_] | slice = slice(None)) -> Floats:
        """On the selection rows, with zeros for those that are not chosen."""
        outputs = np.zeros((len(self.rows), self.job.outputs), np.float32)
        if not len(rows := self.rows[chosen]):
            raise NoEffect("no selection row is like the usual calibration rows, so a fast tier would answer none.")
        outputs[chosen] = self.evaluator.run(engine, rows, f"{self.recipe}: Choosing the limits")
        return outputs

    def _range(self, caution: Caution) -> Envelope:
        ball, box = self._ball, Envelope.of(self.job.fed.features, self._calibration[self._usual])
        box, covering = box.widened(caution.bounds), float(np.quantile(self._radii(ball, self.rows), caution.covered))
        return replace(ball, low=box.low, high=box.high, radius=min(ball.radius, covering))

    def _inside(self, proven: Envelope) -> NDArray[np.bool_]:
        return np.isin(self.rows, within(self.job, proven, self.rows))

    def _narrowest(self, caution: Caution, rough: Floats, exact: Floats) -> Attempt:
        """The narrowest margin that passes, or else the widest that is tried."""
        proven, distance = self._range(caution), self.ties.distance(rough)
        inside = self._inside(proven)
        margins = np.quantile(distance[inside] if inside.any() else distance, NEAR_TIE_SHARES).astype(np.float32)

        @cache
        def attempt(place: int) -> Attempt:
            answers = inside & (distance >= margins[place])
            limits = FastLimits(stored(proven), replace(self.ties, margin=float(margins[place])))
            return Attempt(limits, self.evaluator.judge(np.where(answers[:, None], rough, exact)))

        last = len(margins) - 1
        first = bisect_left(range(last), True, key=lambda at: excess(attempt(at).judgement) <= caution.most_excess)
        passing = (found for found in map(attempt, range(first, last, STEP)) if likely_to_pass(found.judgement))
        return next(passing, None) or attempt(last)

    def _joined(self, student: Path, limits: FastLimits) -> Candidate:
        metadata = self.main.metadata
        variant = metadata.variant and replace(metadata.variant, fast=self.fraction)
        metadata = metadata.model_copy(update={"recipe": self.recipe, "variant": variant, "fast": limits})

        def write(folder: Path) -> None:
            self.main.copy_to(folder)
            shutil.copyfile(student, folder / FAST_MODEL)
            metadata.write(folder)

        key = digest(self.main.sha256, sha256(student), metadata.model_dump_json())
        return Candidate.in_folder(self.compressor.cache.get(key, write))
