"""One step of an LSTM or a GRU as plain linear layers, which can be 2:4 and INT8 like any other."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.observer import observe
from sparsegate.exporter.models.replace import linear_of, replace_layer

SIZES = "input_size", "hidden_size", "num_layers", "batch_first", "bidirectional"  # a forward may read them


class Cells(nn.Module):
    """Takes the place of a cell, or of a stack of layers that is given one time step."""

    def __init__(self, source: nn.RNNBase | nn.RNNCellBase) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(source).items() if name in SIZES})
        self.is_lstm, self.is_stack = isinstance(source, nn.LSTM | nn.LSTMCell), isinstance(source, nn.RNNBase)
        self.units = source.hidden_size
        levels = [f"_l{level}" for level in range(source.num_layers)] if isinstance(source, nn.RNNBase) else [""]

        def layers(part: str) -> nn.ModuleList:
            names = [(f"weight_{part}{level}", f"bias_{part}{level}") for level in levels]
            return nn.ModuleList(linear_of(getattr(source, w), getattr(source, b, None)) for w, b in names)

        self.ih, self.hh = layers("ih"), layers("hh")
        self.train(source.training)

    def flatten_parameters(self) -> None:
        """Many a forward calls this, for cuDNN's sake."""

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        time = 1 if self.is_stack and self.batch_first else 0
        x, states = input.squeeze(time) if self.is_stack else input, []
        for level, (inward, around) in enumerate(zip(self.ih, self.hh, strict=True)):
            if hx is None:
                before = [x.new_zeros(x.shape[0], self.units)] * (1 + self.is_lstm)
            else:
                before = [part[level] if self.is_stack else part for part in (hx if self.is_lstm else [hx])]
            states.append((_lstm if self.is_lstm else _gru)(inward(x), around(before[0]), before[-1]))
            x = states[-1][0]
        last = tuple(map(torch.stack, zip(*states, strict=True))) if self.is_stack else states[0]
        state = last if self.is_lstm else last[0]
        return (x.unsqueeze(time), state) if self.is_stack else state


def _lstm(inward: Tensor, around: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    input_gate, forget_gate, new, output_gate = (inward + around).chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * new.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru(inward: Tensor, around: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    (reset, update, new), (own_reset, own_update, own_new) = inward.chunk(3, 1), around.chunk(3, 1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return (new + (update + own_update).sigmoid() * (hidden - new),)


@torch.no_grad()
def write_out_cells(model: nn.Module, examples: Tensor) -> None:
    """In place, for torch's own cells, and its layers that only ever see one step."""
    seen = observe(model, examples)
    for name, layer in list(model.named_modules()):
        steps = [call.inputs[0] for call in seen.calls if call.function is layer]
        shared = steps and any(f"{name}.{own}" in seen.shared for own, _ in layer.named_parameters())
        if shared or layer._forward_hooks or layer._forward_pre_hooks:
            continue
        if type(layer) in (nn.LSTM, nn.GRU) and isinstance(layer, nn.RNNBase):
            one_step = all(x.dim() == 3 and x.shape[layer.batch_first] == 1 for x in steps)
            if steps and one_step and not (layer.bidirectional or layer.proj_size):
                replace_layer(model, layer, Cells(layer))
        elif type(layer) in (nn.LSTMCell, nn.GRUCell) and isinstance(layer, nn.RNNCellBase):
            replace_layer(model, layer, Cells(layer))
