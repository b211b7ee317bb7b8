"""torch's own layers, whose arithmetic compression and export may rely on."""

from torch import nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
RECURRENT = (nn.LSTM, nn.GRU)
LAYERS = (nn.Linear, *CONVOLUTIONS, *BATCH_NORMS, nn.LayerNorm, nn.RMSNorm, nn.PReLU, *RECURRENT)

Weighted = nn.Linear | nn.Conv1d | nn.Conv2d


def is_standard(layer: nn.Module) -> bool:
    """Whether the layer is torch's own arithmetic on its own weights: no new forward, hook or parametrization."""
    plain = not (layer._forward_hooks or layer._forward_pre_hooks or layer._modules)
    return plain and any(isinstance(layer, kind) and type(layer).forward is kind.forward for kind in LAYERS)


def pads_with_zeros(layer: nn.Module) -> bool:
    """Such a layer sees zeros at the edges, where a bias cannot stand in for a shift of its input."""
    if not isinstance(layer, CONVOLUTIONS):
        return False
    return layer.padding_mode == "zeros" and any(layer._reversed_padding_repeated_twice)
