"""Where the user's decision rule changes its mind, as regions of the outputs that an engine can test."""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from sparsegate.engines.tiers import NearTies, Region
from sparsegate.exporter.errors import NoEffect
from sparsegate.parity.data.market import Floats
from sparsegate.parity.rules import Rules
from sparsegate.parity.trading.decisions import Positions, are_probabilities

MOST_OUTPUTS = 32  # the test grows with their square
MOST_LEVELS = 16  # of a function's positions. With more, only their signs are told apart
FITTED_ROWS, FIT_STEPS = 20_000, 300

Planes = NDArray[np.float64]  # (face, weights and then an offset)


def near_ties_of(rules: Rules, outputs: Floats, positions: Positions) -> NearTies:
    """With no margin yet. `positions` are those that the rule takes for the dense model's `outputs`."""
    rule, width = rules.decision, outputs.shape[1]
    if rule.entry is not None:
        score = np.eye(width)[rule.score_output or 0]
        edges = sorted({side * level for side in (1, -1) for level in (rule.entry, rule.leave)})
        return NearTies(tuple(_region(np.append(score, -edge)[None]) for edge in edges))
    if width > MOST_OUTPUTS:
        raise NoEffect(f"a fast tier finds near ties among up to {MOST_OUTPUTS} outputs, and the model gives {width}.")
    if len(np.unique(positions)) < 2:
        raise NoEffect("the dense model takes one position on every selection row, so they show no near tie.")
    return _of_classes(rules, width) if rule.positions else _fitted(outputs, positions)


def _of_classes(rules: Rules, width: int) -> NearTies:
    """A class that takes a position has a region: it leads, and is confident enough. All else is flat."""
    rule, positions = rules.decision, np.array(rules.decision.positions)
    needed = np.broadcast_to(rule.min_confidence or 0.0, len(positions))
    logits, scores, one = rule.outputs != "probabilities", np.eye(width, width + 1), np.eye(width + 1)[-1]
    if width == 1:  # a binary model's single output stands for its second class
        scores = np.array([-scores[0] if logits else one - scores[0], scores[0]])
    softmax = logits and width > 1 and bool(needed.any())
    regions = []
    for own in np.flatnonzero(positions):
        rivals = (positions != positions[own]) | (needed != needed[own]) | (needed[own] > 0)
        rivals[own] = False
        faces = [*(scores[own] - scores[rivals])]
        if (least := needed[own]) and logits and width == 1:
            faces.append(2 * (scores[own] - special.logit(least) * one))
        elif least:  # near certainty, the same error in the logits moves a probability less
            faces.append((scores[own] - least * one) / (2 * least * (1 - least)))
        regions.append(_region(np.array(faces)))
    return NearTies(tuple(regions), softmax)


def _fitted(outputs: Floats, positions: Positions) -> NearTies:
    """A function cannot be read, so a linear classifier learns its positions, from the outputs or their softmax.

    Where the function has a memory, the edge falls inside the band in which that matters, and the margin grows to
    cover it. It is the function itself that judges the result.
    """
    step = -(-len(outputs) // FITTED_ROWS)
    outputs, positions = outputs[::step], positions[::step]
    if len(np.unique(positions)) > MOST_LEVELS:
        positions = np.sign(positions - np.median(positions))
    labels = np.unique(positions, return_inverse=True)[1]
    forms = {False: outputs.astype(np.float64)}
    if outputs.shape[1] > 1 and not are_probabilities(outputs):
        forms[True] = special.softmax(forms[False], 1)
    fits = {softmax: _logistic_regression(values, labels) for softmax, values in forms.items()}
    softmax = min(fits, key=lambda form: fits[form][0])
    scores = fits[softmax][1]
    faces = [np.delete(own - scores, level, 0) for level, own in enumerate(scores)]
    lengths = [np.linalg.norm(planes[:, :-1], axis=1, keepdims=True).clip(min=1e-30) for planes in faces]
    return NearTies(tuple(_region(planes / length) for planes, length in zip(faces, lengths, strict=True)), softmax)


def _logistic_regression(values: NDArray[np.float64], labels: NDArray[np.intp]) -> tuple[float, Planes]:
    """The share that it gets wrong, and each label's score."""
    center, scale = values.mean(0), np.where(values.std(0) > 0, values.std(0), 1)
    inputs = np.column_stack([(values - center) / scale, np.ones(len(values))])
    wanted = np.eye(labels.max() + 1)[labels]

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logs = special.log_softmax(inputs @ flat.reshape(-1, inputs.shape[1]).T, 1)
        return -float((wanted * logs).sum()), ((np.exp(logs) - wanted).T @ inputs).ravel()

    start = np.zeros(wanted.shape[1] * inputs.shape[1])
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": FIT_STEPS})
    scores = found.x.reshape(-1, inputs.shape[1])
    weights = scores[:, :-1] / scale
    wrong = float(np.mean((inputs @ scores.T).argmax(1) != labels))
    return wrong, np.column_stack([weights, scores[:, -1] - weights @ center])


def _region(faces: Planes) -> Region:
    return tuple(map(tuple, faces.astype(np.float32).tolist()))
