"""nn.MultiheadAttention as two plain linear layers, which can be pruned, quantized and exported like any other."""

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.baking import copy_of
from sparsegate.exporter.models.replace import linear_of, replace_layer


class Attention(nn.Module):
    """Takes the place of nn.MultiheadAttention. Its heads together may be narrower than its input."""

    # The encoder layer reads these two before it takes its fused path, which would bypass the linear layers.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.batch_first, self.num_heads, self.head_dim = source.batch_first, source.num_heads, source.head_dim
        self.in_proj = linear_of(source.in_proj_weight, source.in_proj_bias)
        self.out_proj = linear_of(source.out_proj.weight, source.out_proj.bias)
        self.train(source.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint about attn_mask
    ) -> tuple[Tensor, Tensor | None]:
        projected: dict[int, tuple[Tensor, ...]] = {}
        for source in (query, key, value):
            if id(source) not in projected:
                projected[id(source)] = self.in_proj(source).chunk(3, dim=-1)
        q, k, v = (self._heads(projected[id(source)][part]) for part, source in enumerate((query, key, value)))
        scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
        if attn_mask is not None:
            per_head = attn_mask.dim() == 3
            scores = scores + _additive(attn_mask.unflatten(0, (-1, self.num_heads)) if per_head else attn_mask)
        if key_padding_mask is not None:
            scores = scores + _additive(key_padding_mask)[:, None, None]
        weights = scores.softmax(dim=-1)
        mixed = (weights @ v).permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        outputs = self.out_proj(mixed.flatten(2))
        return outputs, (weights.mean(dim=1) if average_attn_weights else weights) if need_weights else None

    def _heads(self, steps: Tensor) -> Tensor:
        """As (batch, head, time, width)."""
        return torch.unflatten(steps, 2, (-1, self.head_dim)).permute(
            (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        )


def explicit_attention(model: nn.Module) -> nn.Module:
    """A copy of `model` that computes the same, with every standard nn.MultiheadAttention replaced."""
    model = copy_of(model)
    for layer in list(model.modules()):
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
        standard = type(layer) is nn.MultiheadAttention and layer._qkv_same_embed_dim
        if standard and isinstance(layer, nn.MultiheadAttention) and layer.bias_k is None and not layer.add_zero_attn:
            replace_layer(model, layer, Attention(layer))
    return model


def _additive(mask: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.where(mask, -torch.inf, 0.0)
