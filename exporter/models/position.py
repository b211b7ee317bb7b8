"""Put the decision rule inside a model that takes its previous position, so that the position is part of its state."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from sparsegate.parity.trading.decisions import DecisionSettings


def carry_position(model: nn.Module, rule: DecisionSettings, features: int, state: int) -> None:
    """`model` takes [row, position, state]. Its answer was [outputs, state], and gains the position between them."""
    vars(model)["forward"] = partial(_forward, model.forward, rule, features, state)


def _forward(
    forward: Callable[[Tensor], Tensor], rule: DecisionSettings, features: int, state: int, samples: Tensor
) -> Tensor:
    previous = samples[:, features : features + 1].clone()
    answer = forward(samples)
    outputs = answer[:, : answer.shape[1] - state]
    position = _by_score(rule, outputs, previous) if rule.positions is None else _by_class(rule, outputs)
    return torch.cat([outputs, position, *([answer[:, -state:]] if state else [])], 1)


def _by_score(rule: DecisionSettings, outputs: Tensor, previous: Tensor) -> Tensor:
    def held(score: Tensor, before: Tensor) -> Tensor:
        return ((score > (rule.entry or 0.0)) | ((before > 0) & (score > rule.leave))).float()

    score = outputs.narrow(1, rule.score_output or 0, 1)
    return held(score, previous) - held(-score, -previous)


def _by_class(rule: DecisionSettings, scores: Tensor) -> Tensor:
    probabilities, positions, needed = rule.outputs == "probabilities", rule.positions or (), rule.min_confidence
    if scores.shape[1] == 1:  # a binary model's single output stands for its second class
        scores = torch.cat([1 - scores if probabilities else 0 * scores, scores], 1)
    confidence = scores if probabilities else scores.softmax(1)
    best, taken = scores[:, :1], torch.zeros(())
    for place, position in enumerate(positions):
        score, own = scores[:, place : place + 1], scores.new_tensor(position)
        if needed is not None:
            least = needed[place] if isinstance(needed, tuple) else needed
            own = own * (confidence[:, place : place + 1] >= least).float()
        taken, best = torch.where(score > best, own, taken if place else own), best.maximum(score)
    return taken
