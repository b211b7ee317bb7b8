"""Real samples, scaled and shifted outwards: how far a model stays right, and whether an engine is right beyond."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sparsegate.parity.data.arrays import chunks
from sparsegate.parity.data.market import Floats, Rows, Samples
from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.envelope import Envelope
from sparsegate.parity.gate.local import allowance
from sparsegate.parity.gate.output_error import FLOAT_TOLERANCE, ServedOutputError
from sparsegate.parity.gate.paths import CHUNK_ROWS, Model, run_batched
from sparsegate.parity.records import Status, StressRecord
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.backtest import stretches
from sparsegate.parity.trading.book import Book, at_whole_times, in_runs
from sparsegate.parity.trading.decisions import Positions

MOVES = ALL_SCALED, SOME_SCALED, SOME_SHIFTED, ONE_SHIFTED = (
    "all features scaled",
    "some features scaled",
    "some features shifted",
    "one feature shifted",
)
SIZES = (3, 10, 50)  # factors for a scaling, and standard deviations for a shift
WIDENINGS = (1.1, 1.25, 1.5, 2, 3, 4, 6, 8)  # of the real rows' envelope
# A range holds this share of the real samples whatever the stress shows, not counting those far beyond the rest.
COVERED, FAR_BEYOND = 0.999, 2
SAMPLES, WINDOW_SAMPLES = 512, 96  # for each move
OUTSIDE_SAMPLES = 32
MEMORY_RUNS = 16  # a rule starts afresh this often, so that it cannot hold one flipped tie through a whole case
BOOK_RUNS = 8  # a rule that reads the book needs consecutive rows
CHANCE = 1e-4  # that one case refuses an engine which is just at its limit


@dataclass(frozen=True)
class Case:
    """Samples with the dense model's outputs."""

    name: str
    samples: Samples
    dense_outputs: Floats

    def only(self, chosen: NDArray[np.bool_] | slice) -> "Case":
        return Case(self.name, replace(self.samples, rows=self.samples.rows[chosen]), self.dense_outputs[chosen])


class Stress:
    def __init__(self, real: Samples, dense: Model, rules: Rules) -> None:
        self.real, self.dense, self.rules = real, dense, rules
        self.envelope = Envelope.of(real.market.features, real.rows, real.market.categories)
        self._usual_answers = usual = dense(real.spread(SAMPLES if real.window == 1 else WINDOW_SAMPLES))
        self._usual_outputs = usual[:, : usual.shape[1] - real.market.state]
        self.at_edge = cache(self._at_edge)

    def proven_range(self, model: Model) -> Envelope:
        """The real rows' envelope, widened for as long as `model` passes at its edge and on the real rows out there."""
        real = self.real
        reach = self.envelope.window_reach(real.market.features, real.rows, real.window)
        proven = max(float(np.quantile(np.append(reach[reach <= FAR_BEYOND], 1), COVERED, method="higher")), 1)
        for factor in (factor for factor in WIDENINGS if factor > proven):
            beyond = self._case("real rows", replace(real, rows=real.rows[(reach > proven) & (reach <= factor)]))
            cases = [*[beyond] * bool(len(beyond.samples)), *self.at_edge(factor)]
            if not all(self._passes(model, case) for case in cases):
                break
            proven = factor
        return self.envelope.widened(proven)

    def cases(self, proven: Envelope) -> list[Case]:
        """Other samples than those that set the range, within it, at its edge and far beyond."""
        random, cases = np.random.default_rng(1), []
        for move in MOVES:
            windows, direction = self._draw(move, random)
            cases.append(self._moved(f"{move} to the range's edge", _to_edge(windows, direction, proven)))
            for size in SIZES:
                scaled = move in (ALL_SCALED, SOME_SCALED)
                name = f"{move} × {size}" if scaled else f"{move} by {size} σ"
                cases.append(self._moved(name, windows + np.float32(size - scaled) * direction))
        return [case for case in cases if len(case.samples)]

    def to_edge_of(self, envelope: Envelope, name: str) -> list[Case]:
        """Each move, taken to the edge of a narrower range."""
        random = np.random.default_rng(3)
        cases = [self._moved(f"{move} to {name}", _to_edge(*self._draw(move, random), envelope)) for move in MOVES]
        return [case for case in cases if len(case.samples)]

    def beyond(self, proven: Envelope) -> Case:
        """Samples just outside the range."""
        windows, direction = (part[:OUTSIDE_SAMPLES] for part in self._draw(ONE_SHIFTED, np.random.default_rng(2)))
        return self._moved("beyond the range", _to_edge(windows, direction, proven.widened(1.25)))

    def judge(
        self, target: str, case: Case, outputs: Floats, proven: Envelope, hands_over: bool, is_dense: bool = False
    ) -> StressRecord:
        """Beyond `proven` an engine is only reported, unless it has a dense tier or is the dense model itself."""
        market, limits = case.samples.market, self.rules.gate
        inside = proven.window_reach(market.features, case.samples.rows, case.samples.window) <= 1
        (wrong, decides, errors), reason = self._compare(case, outputs), ""
        for where, rows in [("within", inside), *[("beyond", ~inside)] * (hands_over or is_dense)]:
            missed, decisions, count = int(wrong[rows].sum()), int(decides[rows].sum()), int(rows.sum())
            these = f"On {target}, with {case.name}, the {count:,} rows {where} the range"
            if unusable := int((~np.isfinite(outputs[rows]).all(1)).sum()):
                reason = f"{these} include {unusable:,} with no finite outputs, where the dense model has them."
            elif missed and special.bdtrc(missed - 1, decisions, 1 - limits.min_stretch_agreement) < CHANCE:
                reason = (
                    f"{these} match {1 - missed / decisions:.1%} of the dense model's decisions, and "
                    f"min_stretch_agreement is {limits.min_stretch_agreement:.0%}."
                )
            elif count and (mean := errors[rows].mean(0)).max() > (most := limits.output_error * allowance(count)):
                reason = (
                    f"{these} have an error of {mean.max():.3g} in output {mean.argmax()}, "
                    f"and max_output_error allows them {most:.3g}."
                )
        handed_over = float(1 - inside.mean()) * hands_over
        status: Status = "fail" if reason else "pass"
        agreement = float(1 - wrong.sum() / max(decides.sum(), 1))
        return StressRecord(target, case.name, len(wrong), agreement, handed_over, status, reason)

    def _at_edge(self, factor: float) -> list[Case]:
        random, edge = np.random.default_rng([0, round(100 * factor)]), self.envelope.widened(factor)
        return [self._moved(move, _to_edge(*self._draw(move, random), edge)) for move in MOVES]

    def _passes(self, model: Model, case: Case) -> bool:
        if not len(case.samples):
            return False
        wrong, decides, errors = self._compare(case, self._run(model, case.samples))
        limits = self.rules.gate
        spared = int(self.rules.decision.ranks)  # so few samples reach a basket that one swap may be over the limit
        agrees = wrong.sum() <= spared or 1 - wrong.sum() / decides.sum() >= limits.min_agreement
        return bool(agrees and errors.mean(0).max() <= limits.output_error)

    def _compare(self, case: Case, outputs: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_], Floats]:
        """Which decisions differ, which count (under a ranking, those in a basket), and the error of each output."""
        unusable = np.asarray(~np.isfinite(outputs).all(1))
        errors = self._errors(case, outputs)
        # Scores that saturate out here tie, and rounding alone would rank them.
        rounded = (errors.max(1) <= FLOAT_TOLERANCE) & self.rules.decision.ranks
        usable = np.where((unusable | rounded)[:, None], case.dense_outputs, outputs)
        rule, dense = self.rules.decision, self._decide(case, case.dense_outputs)
        decides = unusable | rule.differ(dense, 0) | (not rule.ranks)
        wrong = unusable | (decides & rule.differ(self._decide(case, usable), dense))
        return wrong, decides, errors

    def _decide(self, case: Case, outputs: Floats) -> Positions:
        """A made-up sample keeps the quotes of the row that it was made from, or takes a place in a real ranking."""
        market, rows = self.real.market, case.samples.rows
        if self.rules.decision.ranks:
            rows = at_whole_times(market, self.real.rows, len(outputs))
            return np.concatenate([self._ranked(outputs[part], rows) for part in chunks(len(outputs), len(rows))])
        if not self.rules.reads_book:
            return self.rules.decide(outputs, np.arange(len(outputs)) * MEMORY_RUNS // len(outputs))
        real, places = (
            (rows, slice(None)) if case.samples.market is market else (self._runs, case.samples.market.segment[rows])
        )
        return self.rules.decide(outputs, stretches(market, real)[places], Book(market, real[places]))

    def _ranked(self, outputs: Floats, rows: Rows) -> Positions:
        """In the places of the first of `rows` in time. The symbols that are left over have usual outputs."""
        market, usual = self.real.market, self._usual_outputs[np.isfinite(self._usual_outputs).all(1)]
        dealt = np.resize(usual, (len(rows), usual.shape[1]))
        places = np.argsort(market.times[rows], kind="stable")[: len(outputs)]
        dealt[places] = outputs
        return self.rules.decide(dealt, stretches(market, rows)[:], Book(market, rows))[places]

    @cached_property
    def _runs(self) -> Rows:
        count = SAMPLES if self.real.window == 1 else WINDOW_SAMPLES
        return in_runs(self.real.rows, count, count // BOOK_RUNS)

    def _errors(self, case: Case, outputs: Floats) -> Floats:
        # Among usual outputs, so that one that saturates out here keeps its scale.
        usual = self._usual_outputs[np.isfinite(self._usual_outputs).all(1)]
        scaled = ServedOutputError(np.concatenate([case.dense_outputs, usual]), self.rules)
        return scaled.of(np.concatenate([outputs, usual]))[: len(outputs)]

    def _draw(self, move: str, random: np.random.Generator) -> tuple[Floats, Floats]:
        """Windows as (sample, row, feature), and the direction in which each is to move."""
        real, width = self.real, len(self.envelope.center)
        count = SAMPLES if real.window == 1 else WINDOW_SAMPLES
        rows = (
            self._runs if self.rules.reads_book and not self.rules.decision.ranks else random.choice(real.rows, count)
        )
        count, windows = len(rows), real.market.features[rows[:, None] + np.arange(1 - real.window, 1)]
        ranks = random.random((count, 1, width)).argsort(-1)
        moved = {ALL_SCALED: width, ONE_SHIFTED: 1}.get(move, random.integers(1, max(width, 2), (count, 1, 1)))
        if move in (ALL_SCALED, SOME_SCALED):
            return windows, (windows - self.envelope.center) * (ranks < moved) * (self.envelope.scale > 0)
        signs = random.choice(np.array([-1, 1], np.float32), (count, 1, 1))
        return windows, signs * self.envelope.scale * (ranks < moved)

    def _moved(self, name: str, windows: Floats) -> Case:
        # With a state, each row comes twice: only the second answer shows the state that the first one left.
        (count, window, width), repeats = windows.shape, 2 if self.real.market.state else 1
        windows, segment = windows.repeat(repeats, 0), np.arange(count, dtype=np.int32).repeat(window * repeats)
        prices = np.zeros(len(segment))
        market = replace(
            self.real.market,
            times=np.arange(len(segment)),
            bid=prices,
            ask=prices,
            features=windows.reshape(-1, width),
            segment=segment,
            symbol=np.zeros_like(segment),
        )
        return self._case(name, replace(self.real, market=market, rows=np.arange(1, len(windows) + 1) * window - 1))

    def _case(self, name: str, samples: Samples) -> Case:
        """Without the samples that lie outside the domain of the dense model, or of the user's rule."""
        case = Case(name, samples, self._run(self.dense, samples))
        case = case.only(np.asarray(np.isfinite(case.dense_outputs).all(1)))
        if self.rules.decision.function and len(case.samples) and not self._rule_takes(case):
            return case.only(np.array([self._rule_takes(case.only(one)) for one in chunks(len(case.samples), 1)]))
        return case

    def _rule_takes(self, case: Case) -> bool:
        try:
            self._decide(case, case.dense_outputs)
        except BadInput:  # as when a softmax written by hand overflows
            return False
        return True

    def _run(self, model: Model, samples: Samples) -> Floats:
        return run_batched(partial(self._or_nan, model), samples, min(CHUNK_ROWS, max(len(samples), 1)))

    def _or_nan(self, model: Model, samples: Floats) -> Floats:
        try:
            return model(samples)
        except MemoryError:
            raise
        except Exception:  # the user's model may refuse a made-up sample in any way, as an embedding does
            if len(samples) == 1:
                return np.full_like(self._usual_answers[:1], np.nan)
        return np.concatenate([self._or_nan(model, sample[None]) for sample in samples])


def _to_edge(windows: Floats, direction: Floats, envelope: Envelope) -> Floats:
    """Each window as far along its direction as the envelope allows."""

    def moved(exponent: Floats) -> Floats:
        return np.asarray(windows + np.exp2(exponent)[:, None, None] * direction)

    return moved(_bisect(lambda exponent: envelope.reach(moved(exponent)).max(1) < 0.999, len(windows)))


def _bisect(holds: Callable[[Floats], NDArray[np.bool_]], count: int) -> Floats:
    """The largest number from −16 to 16 for which each condition holds, to within 1/64."""
    found = np.full(count, -16, np.float32)
    for step in 16 / 2 ** np.arange(11, dtype=np.float32):
        found += step * holds(found + step)
    return found
