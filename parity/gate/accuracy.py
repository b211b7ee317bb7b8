"""Accuracy and F1 against labels. They are reported, and never decide a verdict."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.arrays import Array, chunks, computed, extent
from sparsegate.parity.data.market import Floats, Rows, StoredMarket
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import Positions, class_scores, score_of
from sparsegate.parity.trading.labels import describe_directions, directions

UNKNOWN = -1


class Scorer:
    """Compares classes where the labels are classes, and otherwise directions."""

    def __init__(self, market: StoredMarket, rows: Array, rules: Rules) -> None:
        self.rule, from_prices = rules.decision, rules.labels.from_prices
        self.by_class = not from_prices and bool(self.rule.positions or rules.labels.classes)
        self.by_score = self.rule.reads_score and not from_prices
        self.held_only = self.rule.ranks and from_prices  # leaving a symbol out does not say that it will stay still
        self.truth = computed(lambda part: self._truth(market, part, rules), rows)
        if extent(self.truth)[1] == UNKNOWN:
            self.definition = ""
        elif from_prices:
            self.definition = (
                describe_directions(rules.labels, rules.label_horizon) + ", for the symbols held" * self.held_only
            )
        elif self.by_class:
            self.definition = "the classes in the data's label column"
        else:
            self.definition = "the sign of the data's label column, against the sign of the score"

    def score(self, outputs: Array, positions: Array) -> tuple[float, float] | tuple[None, None]:
        """F1 is the plain mean over the classes that occur on either side."""
        if not self.definition:
            return None, None
        classes = max(extent(self.truth)[1] + 1, outputs.shape[1], 3)
        right, both = np.zeros((2, classes))
        for chunk in chunks(len(outputs)):
            known = (truth := self.truth[chunk]) != UNKNOWN
            if self.held_only:
                known &= self.rule.differ(positions[chunk], 0)
            truth, predicted = truth[known], self._predicted(outputs[chunk], positions[chunk])[known]
            right += np.bincount(truth[truth == predicted], minlength=classes)
            both += np.bincount(truth, minlength=classes) + np.bincount(predicted, minlength=classes)
        if not both.any():
            return None, None
        return float(2 * right.sum() / both.sum()), float(np.mean(2 * right[both > 0] / both[both > 0]))

    def _truth(self, market: StoredMarket, rows: Rows, rules: Rules) -> NDArray[np.int16]:
        labels = None
        if self.by_class:
            labels = rules.labels_for(market, rows)
        elif rules.labels.from_prices:
            labels = np.sign(directions(market, rows, rules.labels, rules.label_horizon)) + 1
        elif self.by_score and market.labels is not None:
            labels = np.sign(market.labels[rows]) + 1
        return (np.full(len(rows), UNKNOWN) if labels is None else np.nan_to_num(labels, nan=UNKNOWN)).astype(np.int16)

    def _predicted(self, outputs: Floats, positions: Positions) -> NDArray[Any]:
        if self.by_class:
            return np.asarray(class_scores(outputs, self.rule).argmax(1))
        if self.rule.positions is not None:
            positions = np.array(self.rule.positions)[class_scores(outputs, self.rule).argmax(1)]
        return np.asarray(np.sign(score_of(outputs, self.rule) if self.by_score else positions), np.int16) + 1
