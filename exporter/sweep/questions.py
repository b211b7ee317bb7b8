"""Which controls the data allows, their trials, and their answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparsegate.exporter.compress.unstructured import retraining
from sparsegate.exporter.sweep import answers
from sparsegate.exporter.sweep.controls import ARMS, SCORES, TicketTrial, TransferTrial
from sparsegate.exporter.sweep.intervals import CONFIDENCE
from sparsegate.exporter.sweep.regimes import NAMES
from sparsegate.exporter.sweep.results import Answer
from sparsegate.exporter.sweep.study import Study
from sparsegate.parity.data.market import Rows

FEWEST_ROWS = 200  # with a label, to train on and to hold out


class Questions:
    def __init__(self, study: Study, seeds: int, rounds: int) -> None:
        self.study, self.seeds, self.left = study, seeds, (1 - study.inputs.settings.round_fraction) ** rounds
        self.no_tickets = self._lacks("the data", study.inputs.calibration.samples.rows, study.selection)
        lacks = (
            self._lacks(f"the {name} regime", part.training, part.held_out) for name, part in study.regimes.items()
        )
        self.no_transfer = self.no_tickets or next(filter(None, lacks), "")
        numbers = range(study.inputs.settings.seed, study.inputs.settings.seed + seeds)
        self.tickets = [] if self.no_tickets else [TicketTrial(seed, rounds) for seed in numbers]
        self.transfers = [] if self.no_transfer else [TransferTrial(seed, rounds) for seed in numbers]

    def trials(self) -> list[TicketTrial | TransferTrial]:
        return [*self.tickets, *self.transfers]

    def answers(self, folders: Mapping[Any, Path]) -> list[Answer]:
        def scores(trials: Sequence[object]) -> list[dict[str, answers.Score]]:
            return [ARMS.validate_json((folders[trial] / SCORES).read_bytes()) for trial in trials]

        if not self.seeds:
            return []
        if self.no_tickets:
            questions = (answers.SPARSE, answers.TRANSFER, answers.REGULARISES)
            return [answers.not_measured(question, self.no_tickets) for question in questions]
        tickets = scores(self.tickets)
        if self.no_transfer:
            transfer = answers.not_measured(answers.TRANSFER, self.no_transfer)
        else:
            transfer = answers.do_tickets_transfer(scores(self.transfers), NAMES)
        return [answers.is_signal_sparse(tickets, self.left), transfer, answers.does_sparsity_regularise(tickets)]

    def notes(self) -> list[str]:
        if not self.tickets:
            return []
        settings = self.study.inputs.settings
        notes = [
            f"The controls train from new random weights on the labels alone, {retraining(settings).samples:,} samples "
            f"a run, and rewind to step {settings.rewind_step}. Their {CONFIDENCE:.0%} intervals are over {self.seeds} "
            "seeds on the same rows: they cover the luck of training, and not that of the market. Lower loss is better."
        ]
        if self.transfers:
            sizes = (
                f"{name} has {len(part.training):,} training rows and {len(part.held_out):,} held out"
                for name, part in self.study.regimes.items()
            )
            notes.append(f"Regimes, from a hidden Markov model of volatility and spread: {', and '.join(sizes)}.")
        return notes

    def _lacks(self, what: str, training: Rows, held_out: Rows) -> str:
        counts = [len(self.study.labelled(rows).samples) for rows in (training, held_out)]
        if min(counts) >= FEWEST_ROWS:
            return ""
        if not np.isfinite(self.study.labels).any():
            return "the controls train on labels. Name a column in [data] label"
        found = f"{counts[0]:,} labelled rows to train on and {counts[1]:,} to hold out"
        return f"{what} has {found}, and each part needs {FEWEST_ROWS}"
