"""The trials behind the three controls. Each trains from new random weights, on the labels alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from sparsegate.exporter.compress import losses
from sparsegate.exporter.compress.data import TrainingData
from sparsegate.exporter.compress.device import device_for
from sparsegate.exporter.compress.lottery import Lottery, reinitialised, shuffled
from sparsegate.exporter.compress.unstructured import EXAMPLES, retraining
from sparsegate.exporter.sweep.answers import GUESS, Score
from sparsegate.exporter.sweep.regimes import NAMES
from sparsegate.exporter.sweep.study import Files, Study

ARMS = TypeAdapter(dict[str, Score])
SCORES = "scores.json"
TRAINING_LOSS_ROWS = 20_000
BATCH = 1024


@dataclass(frozen=True)
class TicketTrial:
    """A dense network, its winning ticket and a random mask, trained on the calibration rows."""

    seed: int
    rounds: int

    def run(self, study: Study) -> Files:
        training, held_out = study.labelled(study.inputs.calibration.samples.rows), study.labelled(study.selection)
        lottery = _lottery(study, training, self.seed)
        with device_for(study.inputs.dense, training.spread(2)):
            dense, start = lottery.train_dense(reinitialised(study.inputs.dense, self.seed))
            ticket = lottery.ticket(dense, start, self.rounds)
            chance = lottery.retrain(start, shuffled(ticket.masks, self.seed))
        arms = {"dense": dense, "ticket": ticket.model, "random mask": chance.model, GUESS: _Guess(dense, training)}
        return _files({name: _score(model, training, held_out) for name, model in arms.items()})


@dataclass(frozen=True)
class TransferTrial:
    """In each regime: the ticket found there, the other regime's ticket retrained there, and a random mask."""

    seed: int
    rounds: int

    def run(self, study: Study) -> Files:
        with device_for(study.inputs.dense, study.inputs.calibration.spread(2)):
            return _files(self._scores(study))

    def _scores(self, study: Study) -> dict[str, Score]:
        initial = reinitialised(study.inputs.dense, self.seed)
        lotteries = {name: _lottery(study, study.labelled(study.regimes[name].training), self.seed) for name in NAMES}
        starts, tickets, scores = {}, {}, dict[str, Score]()
        for name, lottery in lotteries.items():
            dense, starts[name] = lottery.train_dense(initial)
            tickets[name] = lottery.ticket(dense, starts[name], self.rounds)
        for source, target in (NAMES, NAMES[::-1]):
            lottery, held_out = lotteries[target], study.labelled(study.regimes[target].held_out)
            arms = {
                f"{target} ticket": tickets[target].model,
                f"{source} ticket": lottery.retrain(starts[source], tickets[source].masks).model,
                # The foreign ticket's start and layer sizes, so that only the choice of weights differs from it.
                "random": lottery.retrain(starts[source], shuffled(tickets[source].masks, self.seed)).model,
                GUESS: _Guess(study.inputs.dense, lottery.data),
            }
            scores |= {f"{arm} in {target}": _score(model, lottery.data, held_out) for arm, model in arms.items()}
        return scores


class _Guess(nn.Module):
    """The best that ignores the features: the training labels' frequencies, or for a score their mean."""

    def __init__(self, like: nn.Module, training: TrainingData) -> None:
        super().__init__()
        labels, outputs = torch.as_tensor(training.labels), losses.outputs_of(like, training.spread(2)).shape[1]
        best = labels.mean() if outputs == 1 else (labels.long().bincount(minlength=outputs) + 1).log()
        self.outputs = best.float().reshape(1, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.outputs.expand(len(inputs), -1)


def _lottery(study: Study, data: TrainingData, seed: int) -> Lottery:
    plan = replace(retraining(study.inputs.settings, from_scratch=True), seed=seed)
    return Lottery(data, losses.supervised(study.inputs.dense, data.spread(EXAMPLES)), plan, study.inputs.settings)


def _files(scores: dict[str, Score]) -> Files:
    return {SCORES: ARMS.dump_json(scores)}


def _score(model: nn.Module, training: TrainingData, held_out: TrainingData) -> Score:
    rows = len(training.samples)
    spread = training.subset(np.linspace(0, rows - 1, min(rows, TRAINING_LOSS_ROWS)).astype(np.int64))
    loss, accuracy = _loss_and_accuracy(model, held_out)
    return Score(training_loss=_loss_and_accuracy(model, spread)[0], loss=loss, accuracy=accuracy)


@torch.no_grad()
def _loss_and_accuracy(model: nn.Module, data: TrainingData) -> tuple[float, float | None]:
    outputs = torch.cat([losses.outputs_of(model, torch.from_numpy(batch)) for batch in data.samples.batches(BATCH)])
    labels = torch.as_tensor(data.labels, dtype=torch.float32)
    loss = float(losses.label_loss(losses.Logits.of(outputs)(outputs), labels))
    return loss, float((outputs.argmax(1) == labels).double().mean()) if outputs.shape[1] > 1 else None
