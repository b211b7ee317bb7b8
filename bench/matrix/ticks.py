"""The matrix's networks that carry a state, and so take one row at a time."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from sparsegate.bench.matrix.networks import CLASSES
from sparsegate.exporter.job import run_module
from sparsegate.exporter.models.baking import copy_of
from sparsegate.exporter.models.carried import carry_state, start_afresh
from sparsegate.exporter.models.cells import write_out_cells
from sparsegate.exporter.models.settings import ModelSettings
from sparsegate.parity.data.market import Samples
from sparsegate.parity.gate.carried import with_states


class StatefulGru(nn.Module):
    def __init__(self, features: int, layers: int = 2, width: int = 64) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(features, width, layers), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, after = self.gru(x[None], state)
        return self.head(y[0]), after


def as_a_step(module: nn.Module, rows: Samples) -> tuple[nn.Module, Samples]:
    """`module` keeps torch's own layers, for the peers. Gives the copy that a build makes, and samples with states."""
    settings = ModelSettings.model_validate({"input_shape": rows.shape, "output": 0, "state": 1})
    start_afresh(module, settings)
    state = carry_state(module, settings, torch.from_numpy(rows.spread(8)))
    market = with_states(rows.market, lambda some: run_module(module, some), state).load()
    samples, step = replace(rows, market=market, shape=(rows.shape[0] + state,)), copy_of(module)
    write_out_cells(step, torch.from_numpy(samples.spread(8)))
    return step, samples
