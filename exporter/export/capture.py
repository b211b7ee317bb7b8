"""Capture a model with a free batch size, or say which of the user's lines prevents that."""

import builtins
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.onnx._internal.exporter._errors import DispatchError
from torch.overrides import TorchFunctionMode

from sparsegate.exporter.errors import Unexportable
from sparsegate.exporter.models.blame import explain, root_cause, user_line


class _LeavesTorch(Exception):
    """A forward hands a tensor to NumPy."""


FIXES = {
    GuardOnDataDependentSymNode: (
        "Python may not branch on a tensor's values: use torch.where or clamp in place of if and item()."
    ),
    _LeavesTorch: "Stay in torch: NumPy calls cannot be exported.",
    DispatchError: "ONNX has no such operator: write it with simpler ones.",
}
USUAL_FIX = "Keep forward to torch operations on its input, with no branch on values and no change to the module."


def capture(model: nn.Module, example: Tensor) -> ExportedProgram:
    # torch's encoder compares its mask with a causal one, only to pass on a hint. That is a branch on values.
    no_hint = patch("torch.nn.modules.transformer._detect_is_causal_mask", return_value=False)
    with _symbolic_len(model), _BatchSafeSqueeze(), no_hint:
        program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=False)
    features = next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    shapes = features.meta["val"].fake_mode.shape_env
    batch = features.meta["val"].shape[0]
    bounds = None if isinstance(batch, int) else program.range_constraints.get(batch.node.expr)
    if bounds is None or bounds.lower > 2 or bounds.upper < 2**31 - 1:
        places = [guard.sloc.framework_loc for guard in shapes.guards]
        line = user_line(place for place in places if isinstance(place, traceback.FrameSummary))
        raise Unexportable(
            f"{type(model).__name__} cannot be exported, because its forward fixes the batch size{line}. Use "
            "x.shape[0] or -1 for the batch, and do not loop over it, compare it or pass it to int()."
        )
    return program


def refusal(model: nn.Module, error: Exception) -> Unexportable:
    fix = FIXES.get(type(root_cause(error)), USUAL_FIX)
    return Unexportable(f"{type(model).__name__} cannot be exported. {explain(error)}. {fix}")


@contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python makes `len(x)` a plain int, which would freeze the batch. In the user's files, make it x.shape[0]."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else builtins.len(value)

    names = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__}
    with ExitStack() as patches:
        for name in names & sys.modules.keys():
            if name.partition(".")[0] not in ("torch", "builtins") and "len" not in vars(sys.modules[name]):
                patches.enter_context(patch.object(sys.modules[name], "len", length, create=True))
        yield


class _BatchSafeSqueeze(TorchFunctionMode):
    """Name the axes of a bare `squeeze()`, so that ONNX keeps the batch axis of a lone sample."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__):
            raise _LeavesTorch("a tensor becomes an array")
        if func in (torch.squeeze, Tensor.squeeze, torch.ops.aten.squeeze.default) and len(args) == 1 and not kwargs:
            axes = [axis for axis, size in enumerate(args[0].shape) if isinstance(size, int) and size == 1]
            return args[0].squeeze(axes) if axes else args[0]
        return func(*args, **kwargs or {})
