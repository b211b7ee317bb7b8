"""Accuracy and F1 against labels. They are reported, and never decide a verdict."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsegate.parity.data.market import Floats, Market, Rows
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import Positions, class_scores, score_of
from sparsegate.parity.trading.labels import describe_directions, directions


def accuracy_and_f1(truth: NDArray[Any], predicted: NDArray[Any]) -> tuple[float, float]:
    """For class indices. F1 is the plain mean over the classes that occur on either side."""
    classes = int(max(truth.max(), predicted.max())) + 1
    right = np.bincount(truth[truth == predicted], minlength=classes)
    both = np.bincount(truth, minlength=classes) + np.bincount(predicted, minlength=classes)
    return float(right.sum() / len(truth)), float(np.mean(2 * right[both > 0] / both[both > 0]))


class Scorer:
    """Compares classes where the labels are classes, and otherwise directions."""

    def __init__(self, market: Market, rows: Rows, rules: Rules) -> None:
        self.rule = rules.decision
        self.by_class = not rules.labels.from_prices and bool(self.rule.positions or rules.labels.classes)
        labels = rules.labels_for(market) if self.by_class else None
        self.definition = "the classes in the data's label column"
        if rules.labels.from_prices:
            labels = directions(market, rules.labels, rules.label_horizon)
            self.definition = describe_directions(rules.labels, rules.label_horizon)
        elif not self.by_class and self.rule.entry is not None:
            labels = market.labels
            self.definition = "the sign of the data's label column, against the sign of the score"
        self.by_score = self.rule.entry is not None and not rules.labels.from_prices
        truth = np.empty(0) if labels is None else labels[rows]
        self.known = ~np.isnan(truth)
        self.truth = (truth[self.known] if self.by_class else np.sign(truth[self.known]) + 1).astype(np.int16)
        if not len(self.truth):
            self.definition = ""

    def score(self, outputs: Floats, positions: Positions) -> tuple[float, float] | tuple[None, None]:
        if not len(self.truth):
            return None, None
        if self.by_class:
            predicted = class_scores(outputs, self.rule).argmax(1)
        elif self.rule.positions is not None:
            predicted = (np.sign(self.rule.positions) + 1).astype(np.int16)[class_scores(outputs, self.rule).argmax(1)]
        else:
            predicted = np.sign(score_of(outputs, self.rule) if self.by_score else positions).astype(np.int16) + 1
        return accuracy_and_f1(self.truth, predicted[self.known])
