"""Give every model one calling convention: (batch, *input_shape) in, (batch, outputs) out."""

from contextlib import suppress
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.adapter import give_a_table, items_of, run_in_float32
from sparsegate.exporter.models.baking import bake_weights, copy_of
from sparsegate.exporter.models.blame import explain
from sparsegate.exporter.models.observer import tensors_in
from sparsegate.exporter.models.state import refuse_kept_state, refuse_required_state, refuse_returned_state
from sparsegate.parity.data.market import Floats
from sparsegate.parity.errors import BadInput

PROBE_ROWS = 5
EXAMPLES = 2 * PROBE_ROWS
TOLERANCE = 1e-3  # of the largest output


def standardise(
    model: nn.Module, input_shape: tuple[int, ...], output: int | str | None = None, examples: Floats | None = None
) -> nn.Module:
    """Put `model` in eval mode and check that it is a function of each sample. It keeps its class.

    Give real `examples`: random ones are no valid input to a logarithm or an embedding.
    """
    name, (probe, others) = type(model).__name__, examples_or_noise(examples, input_shape).split(PROBE_ROWS)
    bake_weights(model.eval())
    refuse_required_state(model)
    _narrow_float64(model, probe)
    refuse_kept_state(model, partial(_call, model), probe, others)
    raw = _call(model, probe)
    if not (_is_table(raw, PROBE_ROWS) and _takes_one_row(model, probe)):
        _check_choice(name, raw, output)
        refuse_returned_state(model, probe, raw, output)
        give_a_table(model, output)
    first, again, others_changed, alone = (
        cast(Tensor, _call(model, batch)) for batch in (probe, probe, torch.cat([probe[-1:], others[:2]]), probe[-1:])
    )
    tolerance = _tolerance(first)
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


def examples_or_noise(examples: Floats | None, shape: tuple[int, ...]) -> Tensor:
    if examples is None or not len(examples):
        return torch.randn(EXAMPLES, *shape, generator=torch.Generator().manual_seed(0))
    return torch.tensor(examples)[torch.arange(EXAMPLES) % len(examples)]


def _narrow_float64(model: nn.Module, probe: Tensor) -> None:
    """A forward that casts to float64 fails on float32 weights, or returns float64. Engines compute in float32."""
    with suppress(BadInput):
        if all(tensor.dtype != torch.float64 for tensor in _tensors(_call(copy_of(model), probe))):
            return
    try:
        precise = _tensors(_call(copy_of(model).double(), probe))
    except BadInput:
        precise = []
    run_in_float32(model)
    for wanted, found in zip(precise, _tensors(_call(model, probe)), strict=False):
        if not torch.allclose(found.double(), wanted.double(), atol=_tolerance(wanted), equal_nan=True):
            raise BadInput(
                f"{type(model).__name__} gives other outputs in float32 than in float64, and engines compute in "
                "float32. Move the step that needs the precision, such as centring raw prices, into the features."
            )


def _tensors(returned: object) -> list[Tensor]:
    return tensors_in(items_of(returned) or returned)


def _tolerance(outputs: Tensor) -> float:
    return TOLERANCE * float(outputs.nan_to_num(0, 0, 0).abs().max())


def _call(model: nn.Module, probe: Tensor) -> object:
    try:
        with torch.no_grad():
            return model(probe.clone())
    except Exception as error:
        given = f"float32 features of shape {tuple(probe.shape)}"
        check = "input_shape, which is one sample without the batch axis, and that forward takes one tensor with"
        if inputs := vars(model).get("sparsegate_inputs"):
            given = ", ".join(f"{own.name} of shape {(len(probe), *own.shape)}" for own in inputs)
            check = "inputs, with each one's shape and whether it is an integer, and that forward takes"
        first = " If it cannot start from None, set [model] initial_state." * ("sparsegate_first_state" in vars(model))
        raise BadInput(
            f"{type(model).__name__} cannot run on {given}: {explain(error)}. Check [model] {check} any batch size."
            + first
        ) from error


def _is_table(outputs: object, rows: int) -> bool:
    return isinstance(outputs, Tensor) and outputs.dim() == 2 and len(outputs) == rows


def _takes_one_row(model: nn.Module, probe: Tensor) -> bool:
    try:
        return _is_table(_call(model, probe[:1]), 1)
    except BadInput:
        return False


def _check_choice(name: str, raw: object, output: int | str | None) -> None:
    if items := items_of(raw):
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
