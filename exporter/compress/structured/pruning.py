"""Decide how wide each layer becomes, and run the steps in order."""

import math
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsegate.exporter.compress.structured.follow import find_structure
from sparsegate.exporter.compress.structured.rebuild import masked, rebuilt
from sparsegate.exporter.compress.structured.refit import refit
from sparsegate.exporter.compress.structured.selection import gather, select
from sparsegate.exporter.compress.structured.units import Group, Structure
from sparsegate.exporter.errors import NoEffect
from sparsegate.exporter.models.attention import explicit_attention
from sparsegate.exporter.models.blame import user_line
from sparsegate.parity.errors import BadInput

CHECKED_SAMPLES = 8
CHOOSING_SAMPLES = 8192  # more help the refit, but hardly the choice of units
OTHER_LAYER = "only torch's own Linear, ungrouped Conv1d and Conv2d, LSTM and GRU are rebuilt"


@dataclass(frozen=True)
class Survey:
    widths: dict[str, int]  # the units, filters or heads of each layer that can lose some
    reasons: dict[str, str]  # why each other layer, or bare parameter, cannot


def prunable(model: nn.Module, inputs: Tensor) -> Survey:
    model, inputs = explicit_attention(model).cpu().eval(), inputs.cpu()
    return _survey(model, _checked_structure(model, inputs))


def prune_structured(
    model: nn.Module, fraction: float, inputs: Tensor, *, widths: Mapping[str, int] | None = None
) -> nn.Module:
    """A smaller copy of `model`, without `fraction` of each layer's units, fitted to it on the calibration `inputs`.

    `widths` sets what the named layers keep instead.
    """
    if not 0 <= fraction < 1:
        raise BadInput(f"structured:{fraction} must remove a share of the units that is at least 0 and below 1")
    dense, inputs = explicit_attention(model).cpu().eval(), inputs.cpu()
    structure = _checked_structure(dense, inputs)
    survey = _survey(dense, structure)
    _check_widths(widths or {}, survey)
    counts = [(group, _count(group, fraction, widths or {})) for group in structure.groups if not group.reason]
    counts = [(group, count) for group, count in counts if count < len(group.ids)]
    if not counts:
        reasons = survey.reasons | {name: f"it would keep all {width} units" for name, width in survey.widths.items()}
        listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        raise NoEffect(f"structured:{fraction} would remove nothing from {type(model).__name__}. {listed}")
    pruned_ids = torch.cat([group.ids for group, _ in counts])
    readers = [slot for slot in structure.readers if torch.isin(slot.ids, pruned_ids).any()]
    moments = gather(dense, readers, inputs[:: math.ceil(len(inputs) / CHOOSING_SAMPLES)])
    keep = structure.keeping([(group, select(group, count, moments)) for group, count in counts])
    small = _checked_rebuild(dense, structure, keep, inputs)
    refit(small, dense, structure, keep, inputs)
    return small.to(next(model.parameters()).device)


def kept_units(units: int, fraction: float) -> int:
    """Exactly (1 − fraction) · units where that is a whole number, or else the nearest good width."""
    wanted = (1 - fraction) * units
    if math.isclose(wanted, round(wanted)):
        return round(wanted)
    # 16 is a vector of floats, and the tile of a GPU's INT8 kernels.
    step = 16 if wanted >= 64 else 4 if wanted >= 16 else 1
    return min(units, max(1, math.floor(wanted / step + 0.5)) * step)


def _count(group: Group, fraction: float, widths: Mapping[str, int]) -> int:
    asked = {widths[name] for name in group.layers if name in widths}
    if len(asked) > 1:
        raise BadInput(f"{' and '.join(group.layers)} share their units, so they need one width, not {sorted(asked)}")
    return asked.pop() if asked else kept_units(len(group.ids), fraction)


def _check_widths(widths: Mapping[str, int], survey: Survey) -> None:
    for name, width in widths.items():
        if name not in survey.widths:
            reason = survey.reasons.get(name, "the model has no such layer")
            raise BadInput(f"'{name}' cannot be given a width: {reason}. These can: {', '.join(survey.widths)}")
        if not 1 <= width <= survey.widths[name]:
            raise BadInput(f"the width of '{name}' must be from 1 to {survey.widths[name]}, and is {width}")


def _checked_structure(model: nn.Module, inputs: Tensor) -> Structure:
    """A forward may depend on a width in ways that no trace shows, so try removing units from each layer."""
    structure = find_structure(model, inputs)

    def fault(groups: list[Group]) -> str | None:
        keep = structure.keeping([(group, torch.arange(1, len(group.ids))) for group in groups])
        try:
            _checked_rebuild(model, structure, keep, inputs)
        except BadInput as error:
            return str(error)
        return None

    free = [group for group in structure.groups if not group.reason]
    if free and fault(free):
        for group in free:
            # The levels of a recurrent stack have one width between them.
            group.reason = group.reason or fault([other for other in free if set(other.layers) & set(group.layers)])
    return structure


@torch.no_grad()
def _checked_rebuild(model: nn.Module, structure: Structure, keep: Tensor, inputs: Tensor) -> nn.Module:
    examples = inputs[:: max(1, len(inputs) // CHECKED_SAMPLES)]
    reference = masked(model, structure, keep, examples)
    small, expected = rebuilt(reference, structure, keep, examples), reference(examples.clone())
    try:
        found = small(examples.clone())
    except Exception as error:
        raise BadInput(f"forward fixes its width{user_line(traceback.extract_tb(error.__traceback__))}") from error
    if found.shape != expected.shape or not torch.allclose(found, expected, atol=1e-4 * float(expected.abs().max())):
        raise BadInput("forward depends on its width, or on the positions of its units")
    return small


def _survey(model: nn.Module, structure: Structure) -> Survey:
    reasons = {name: group.reason for group in structure.groups if group.reason for name in group.layers}
    widths = {name: len(group.ids) for group in structure.groups for name in group.layers if name not in reasons}
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        layer = model.get_submodule(path)
        if parameter.dim() > 1 and path not in widths and path not in reasons:
            built_in = type(layer).__module__.startswith("torch.") and type(layer) is not nn.Module
            reasons[path if built_in else name] = OTHER_LAYER if built_in else "it is a bare parameter, not a layer"
    return Survey(widths, reasons)
