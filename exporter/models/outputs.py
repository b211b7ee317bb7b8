"""Give every model one calling convention: (batch, *input_shape) in, (batch, outputs) out."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.baking import bake_weights
from sparsegate.exporter.models.blame import explain
from sparsegate.exporter.models.state import refuse_kept_state, refuse_required_state, refuse_returned_state
from sparsegate.parity.errors import BadInput

PROBE_ROWS = 5


def standardise(model: nn.Module, input_shape: tuple[int, ...], output: int | str | None = None) -> nn.Module:
    """Put `model` in eval mode and check that it is a function of each sample. It keeps its class."""
    name = type(model).__name__
    probe = torch.randn(PROBE_ROWS, *input_shape, generator=torch.Generator().manual_seed(0))
    bake_weights(model.eval())
    refuse_required_state(model)
    refuse_kept_state(model, partial(_call, model), probe)
    raw = _call(model, probe)
    if not (_is_table(raw, PROBE_ROWS) and _takes_one_row(model, probe)):
        _check_choice(name, raw, output)
        refuse_returned_state(model, probe, raw, output)
        vars(model).update(sparsegate_output=output, forward=partial(_forward_as_table, model))
    first, again, others_changed, alone = (
        cast(Tensor, _call(model, batch)) for batch in (probe, probe, torch.cat([probe[-1:], -probe[:2]]), probe[-1:])
    )
    tolerance = 1e-3 * float(first.nan_to_num(0, 0, 0).abs().max())
    if not torch.allclose(first, again, atol=tolerance, equal_nan=True):
        raise BadInput(
            f"{name} gives different outputs for the same input in eval mode, so nothing can be compared with it. "
            "Pass training=self.training to F.dropout, and keep no state or random numbers in forward."
        )
    if not torch.allclose(torch.cat([others_changed[:1], alone]), first[-1], atol=tolerance, equal_nan=True):
        raise BadInput(
            f"{name}'s output for a sample depends on the other samples in the batch, so it cannot be served one at "
            "a time. Look for a missing batch_first=True, a softmax or mean over axis 0, or a BatchNorm with "
            "track_running_stats=False."
        )
    return model


def _forward_as_table(model: nn.Module, features: Tensor) -> Tensor:
    if not torch.compiler.is_exporting() and features.shape[0] == 1:
        # squeeze() would take the batch axis of a lone sample for one of its own.
        return _forward_as_table(model, torch.cat([features, features]))[:1]
    outputs = type(model).forward(model, features)
    outputs = outputs if isinstance(outputs, Tensor) else outputs[vars(model)["sparsegate_output"]]
    table: Tensor = outputs.unsqueeze(1) if outputs.dim() == 1 else outputs.flatten(1)
    return table


def _call(model: nn.Module, probe: Tensor) -> object:
    try:
        with torch.no_grad():
            return model(probe.clone())
    except Exception as error:
        raise BadInput(
            f"{type(model).__name__} cannot run on float32 features of shape {tuple(probe.shape)}: {explain(error)}. "
            "Check [model] input_shape, which is one sample without the batch axis, and that forward takes one "
            "tensor with any batch size."
        ) from error


def _is_table(outputs: object, rows: int) -> bool:
    return isinstance(outputs, Tensor) and outputs.dim() == 2 and len(outputs) == rows


def _takes_one_row(model: nn.Module, probe: Tensor) -> bool:
    try:
        return _is_table(_call(model, probe[:1]), 1)
    except BadInput:
        return False


def _check_choice(name: str, raw: object, output: int | str | None) -> None:
    if isinstance(raw, tuple | list | Mapping):
        items = dict(raw) if isinstance(raw, Mapping) else dict(enumerate(raw))
        if output not in items:
            choices = ", ".join(map(repr, items))
            raise BadInput(f"{name} returns several items. Set [model] output to the one that trades: {choices}")
        raw = items[output]
    if not isinstance(raw, Tensor) or not raw.is_floating_point():
        found = raw.dtype if isinstance(raw, Tensor) else type(raw).__name__
        raise BadInput(f"{name} returns {found}. Return logits, probabilities or a score, as a float tensor.")
    if raw.shape[:1] != (PROBE_ROWS,) or sum(size > 1 for size in raw.shape[1:]) > 1:
        raise BadInput(
            f"{name} returns shape {tuple(raw.shape)} for {PROBE_ROWS} samples, and must return (batch,) or "
            "(batch, outputs). Check [model] input_shape. If it predicts every step, return the last."
        )
