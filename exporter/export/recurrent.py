"""Export each layer of an LSTM or GRU as one ONNX node whose weights are initializers.

torch would unroll the window to find the output's shape, which is slow, and would reorder the gates at run time.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.replace import replace_layer
from sparsegate.exporter.models.standard import RECURRENT, is_standard

GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}  # torch's ifgo and rzn, as ONNX's iofc and zrh


def replace_recurrent(model: nn.Module) -> None:
    """After this, `model` can be exported but no longer run."""
    for layer in list(model.modules()):
        if isinstance(layer, RECURRENT) and is_standard(layer) and not layer.proj_size:
            replace_layer(model, layer, _Recurrent(layer))


class _Recurrent(nn.Module):
    def __init__(self, source: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.mode, self.batch_first, self.bidirectional = source.mode, source.batch_first, source.bidirectional
        self.input_size, self.hidden_size, self.num_layers = source.input_size, source.hidden_size, source.num_layers
        for layer in range(source.num_layers):
            weights, recurrences = _stacked(source, f"weight_ih_l{layer}"), _stacked(source, f"weight_hh_l{layer}")
            biases = [
                _stacked(source, f"bias_{part}_l{layer}") if source.bias else torch.zeros(weights.shape[:2])
                for part in ("ih", "hh")
            ]
            self.register_buffer(f"weight_ih_l{layer}", weights)
            self.register_buffer(f"weight_hh_l{layer}", recurrences)
            self.register_buffer(f"bias_l{layer}", torch.cat(biases, dim=1))

    def flatten_parameters(self) -> None:
        """Many a forward calls this, for cuDNN's sake."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        steps = input.transpose(0, 1) if self.batch_first else input
        time, batch, directions = steps.shape[0], steps.shape[1], 1 + self.bidirectional
        states = [] if hx is None else [hx] if self.mode == "GRU" else list(hx)
        attributes: dict[str, Any] = {"hidden_size": self.hidden_size}
        attributes["direction"] = "bidirectional" if self.bidirectional else "forward"
        if self.mode == "GRU":
            attributes["linear_before_reset"] = 1
        state_shapes = [(directions, batch, self.hidden_size)] * (2 if self.mode == "LSTM" else 1)
        finals = []
        for layer in range(self.num_layers):
            stored = [self.get_buffer(f"{part}_l{layer}") for part in ("weight_ih", "weight_hh", "bias")]
            initial = [state[layer * directions : (layer + 1) * directions] for state in states]
            outputs, *final = torch.onnx.ops.symbolic_multi_out(
                self.mode,
                [steps, *stored, *([None, *initial] if initial else [])],
                attributes,
                dtypes=[torch.float32] * (1 + len(state_shapes)),
                shapes=[(time, directions, batch, self.hidden_size), *state_shapes],
            )
            steps = outputs.transpose(1, 2).flatten(2) if self.bidirectional else outputs.squeeze(1)
            finals.append(final)
        last = tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
        return steps.transpose(0, 1) if self.batch_first else steps, last if self.mode == "LSTM" else last[0]


def _stacked(source: nn.LSTM | nn.GRU, name: str) -> Tensor:
    order = GATE_ORDER[source.mode]
    directions = [getattr(source, name + suffix).detach() for suffix in ("", "_reverse")[: 1 + source.bidirectional]]
    return torch.stack([tensor.unflatten(0, (len(order), -1))[order].flatten(0, 1) for tensor in directions])
