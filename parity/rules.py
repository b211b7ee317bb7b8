"""The user's trading rules and limits, as one object."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Indices
from sparsegate.parity.data.market import Floats, Rows, StoredMarket
from sparsegate.parity.errors import BadInput
from sparsegate.parity.limits import GateSettings
from sparsegate.parity.trading.backtest import CostSettings
from sparsegate.parity.trading.book import Book, CrossSections
from sparsegate.parity.trading.decisions import (
    DecisionSettings,
    Positions,
    are_probabilities,
    by_rank,
    by_thresholds,
    class_scores,
    in_unit_range,
    score_of,
    softmax,
)
from sparsegate.parity.trading.labels import Labels, LabelSettings, class_indices, column_classes, directions
from sparsegate.parity.trading.user_rule import Holdings, UserRule

__all__ = ["CostSettings", "DecisionSettings", "GateSettings", "LabelSettings", "Rules"]


@dataclass(frozen=True)
class Rules:
    decision: DecisionSettings
    costs: CostSettings = field(default_factory=CostSettings)
    labels: LabelSettings = field(default_factory=LabelSettings)
    gate: GateSettings = field(default_factory=GateSettings)
    root: Path = Path()  # where `[decision] function` is looked for
    horizon: int = 1

    def __post_init__(self) -> None:
        if (self.labels.horizon or 0) > self.horizon:
            raise BadInput(
                f"[labels] horizon = {self.labels.horizon} looks further ahead than [data] horizon = {self.horizon}, "
                "so labels would reach from one part of the data into the next. Raise [data] horizon"
            )

    @property
    def label_horizon(self) -> int:
        return self.labels.horizon or max(self.horizon, 1)

    @cached_property
    def function(self) -> UserRule:
        return UserRule(str(self.decision.function), self.root)

    @property
    def reads_book(self) -> bool:
        return self.decision.function is not None and self.function.reads_book

    @property
    def is_relative(self) -> bool:
        """Whether outputs are held against the book or against other symbols', so that they alone decide nothing."""
        return self.reads_book or self.decision.ranks

    def decide(
        self,
        outputs: Floats,
        segment: Indices | None = None,
        book: Book | None = None,
        holdings: Holdings | None = None,
    ) -> Positions:
        """The position for each row. A rule with a memory starts flat wherever `segment` changes.

        A relative rule needs `book`. `holdings` carry a ranking on from earlier times.
        """
        rule = self.decision
        if rule.positions is not None:
            return self._by_class(outputs, rule.positions)
        if rule.ranks:
            assert book, "a ranking needs each row's time and symbol"
            if rule.top:
                return by_rank(score_of(outputs, rule), rule.top, rule.bottom or 0, CrossSections(book))
            segment = np.zeros(len(outputs), np.int64) if segment is None else segment
            return self.function.for_each_time(outputs, segment, book, holdings or Holdings(book.market))
        starts = np.zeros(len(outputs), bool)
        starts[:1] = True
        if segment is not None:
            starts[1:] = segment[1:] != segment[:-1]
        if rule.entry is not None:
            return by_thresholds(score_of(outputs, rule), rule.entry, rule.leave, starts)
        return self.function.for_each_stretch(outputs, starts, book)

    def probabilities(self, outputs: Floats) -> Floats | None:
        """Each class's probability, or None for a model that is not known to give classes."""
        rule = self.decision
        if rule.positions is None and (rule.function is None or rule.outputs is None or outputs.shape[1] == 1):
            return None
        return self._probabilities(class_scores(outputs, rule))

    def margin(self, outputs: Floats) -> Floats:
        """How far each row is from another decision: in probability under a confidence threshold, else in outputs."""
        rule = self.decision
        if rule.entry is not None:
            size = abs(score_of(outputs, rule))
            nearest: Floats = np.minimum(abs(size - rule.entry), abs(size - abs(rule.leave)))
            return nearest
        scores = class_scores(outputs, rule)
        if scores.shape[1] == 1:
            return abs(scores[:, 0])
        if rule.min_confidence is not None:
            scores = self._probabilities(scores)
        second, first = np.sort(scores, 1)[:, -2:].T
        lead: Floats = first - second
        if rule.min_confidence is not None:
            lead = np.minimum(lead, abs(first - self._needed(scores.argmax(1))))
        return lead

    def lean(self, outputs: Floats, segment: Indices, book: Book) -> Positions:
        """How far each row leans to long, where a threshold would keep most rows flat."""
        rule = self.decision
        if rule.positions is not None:
            return np.asarray(self._probabilities(class_scores(outputs, rule)) @ np.array(rule.positions))
        return score_of(outputs, rule).astype(np.float64) if rule.reads_score else self.decide(outputs, segment, book)

    def labels_for(self, market: StoredMarket, rows: Rows | None = None) -> Labels | None:
        """Training targets, by default for every row: class indices under `positions`, or the label column as it is."""
        positions, rows = self.decision.positions, np.arange(len(market)) if rows is None else rows
        if positions is not None and self.labels.from_prices:
            sides = tuple(np.sign(positions).tolist())
            return class_indices(directions(market, rows, self.labels, self.label_horizon), sides)
        if market.labels is None:
            return None
        labels, classes = market.labels[rows], len(positions or self.labels.classes or ())
        return column_classes(labels, market.source, self.labels, classes) if classes else labels

    def check(self, dense_outputs: Floats) -> None:
        """Refuse a rule that does not fit the dense model's outputs."""
        rule, sample = self.decision, dense_outputs[:4096]
        if rule.outputs == "probabilities" and not in_unit_range(dense_outputs):
            furthest = dense_outputs[abs(dense_outputs - 0.5).max(1).argmax()]
            raise BadInput(
                f'[decision] outputs = "probabilities", but the model gives {furthest.tolist()}. Set it to "logits"'
            )
        if rule.outputs == "logits" and sample.shape[1] > 1 and are_probabilities(sample):
            raise BadInput(
                '[decision] outputs = "logits", but the model\'s outputs sum to 1. Set it to "probabilities"'
            )
        if rule.reads_score or rule.score_output is not None:
            score_of(sample, rule)
        class_scores(sample, rule)

    def _by_class(self, outputs: Floats, positions: tuple[float, ...]) -> Positions:
        scores = class_scores(outputs, self.decision)
        best = scores.argmax(1)
        taken: Positions = np.array(positions)[best]
        if self.decision.min_confidence is not None:
            taken[self._probabilities(scores).max(1) < self._needed(best)] = 0
        return taken

    def _needed(self, best: NDArray[np.intp]) -> Floats:
        needed = np.array(self.decision.min_confidence, np.float32)
        return needed[best] if needed.ndim else needed

    def _probabilities(self, scores: Floats) -> Floats:
        # No decision rests on the inference: a confidence threshold requires `outputs`.
        stated = self.decision.outputs
        return (
            scores if stated == "probabilities" or (stated is None and are_probabilities(scores)) else softmax(scores)
        )
