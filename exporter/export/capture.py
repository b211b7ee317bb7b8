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
from torch.onnx._internal.exporter._errors import DispatchError
from torch.overrides import TorchFunctionMode

from sparsegate.exporter.errors import Unexportable
from sparsegate.exporter.export.assignments import assign_masked, is_masked, without_scatters
from sparsegate.exporter.export.rehearsal import Rehearsal
from sparsegate.exporter.models.blame import call_site, explain, root_cause, user_line
from sparsegate.exporter.models.operations import NUMPY, name_of

NO_BRANCH = "Python may not read values that depend on the features: use torch.where or clamp in place of if and item()"
NO_NUMPY = "Stay in torch: NumPy calls cannot be exported"
NO_OPERATOR = "ONNX has no such operator: write it with simpler ones"
USUAL_FIX = "Keep forward to torch operations on its input, with no branch on values and no change to the module"


@contextmanager
def without_value_checks() -> Iterator[None]:
    """torch's own code branches on values to validate a distribution, and to pass on a hint that a mask is causal."""
    with (
        patch("torch.nn.modules.transformer._detect_is_causal_mask", return_value=False),
        patch("torch.distributions.Distribution._validate_args", False),
    ):
        yield


def capture(model: nn.Module, example: Tensor, rehearsal: Rehearsal) -> ExportedProgram:
    free: Any = torch.export.ShapesCollection()  # by tensor, so that forward may be written as `*inputs`
    free[example] = {0: torch.export.Dim.AUTO}
    with _symbolic_len(model), _Rewriter(rehearsal).around_forward(model):
        program = torch.export.export(model, (example,), dynamic_shapes=free, strict=False)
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
    return without_scatters(program)


def refusal(model: nn.Module, error: Exception, rehearsal: Rehearsal) -> Unexportable:
    """The trace stops at the first line that reads a value. The rehearsal saw them all."""
    lines = {f"{call.site}. {NO_NUMPY if call.name in NUMPY else NO_BRANCH}.": None for call in rehearsal.escapes}
    fix = NO_OPERATOR if isinstance(root_cause(error), DispatchError) else USUAL_FIX
    causes = lines if lines and fix is USUAL_FIX else [f"{explain(error)}. {fix}."]
    return Unexportable("\n  ".join([f"{type(model).__name__} cannot be exported:", *causes]))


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


class _Rewriter(TorchFunctionMode):
    """Replaces the calls of a forward that cannot be traced, or that would be traced wrongly."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal

    @contextmanager
    def around_forward(self, model: nn.Module) -> Iterator[None]:
        """Entered inside the tracer's own modes, it sees the calls as the user wrote them."""
        with ExitStack() as active:

            def enter(*_: Any) -> None:
                active.enter_context(self)

            with (
                model.register_forward_pre_hook(enter, prepend=True),
                model.register_forward_hook(lambda *_: active.close(), always_call=True),
            ):
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if substitute := self.rehearsal.substitute(call_site(), name):
            return substitute(*args, **kwargs or {})
        if name == "data":
            return args[0].detach()
        if func is nn.functional.embedding:  # torch refuses a negative index, and ONNX counts it from the end
            args = (torch.where(args[0] < 0, args[1].shape[0], args[0]), *args[1:])
        if name == "setitem" and is_masked(args[1]):
            return assign_masked(*args)
        if func in (torch.squeeze, Tensor.squeeze, torch.ops.aten.squeeze.default) and len(args) == 1 and not kwargs:
            # With its axes named, ONNX keeps the batch axis of a lone sample.
            axes = [axis for axis, size in enumerate(args[0].shape) if isinstance(size, int) and size == 1]
            return args[0].squeeze(axes) if axes else args[0]
        return func(*args, **kwargs or {})
