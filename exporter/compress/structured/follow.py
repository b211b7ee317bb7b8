"""Follow every unit through a recorded forward pass.

Each tensor gets a twin that holds, for each element, the id of the unit that it came from. Reshapes, concatenations and
slices are simply applied to the twins. Units that meet in a sum, or in one attention head, are joined into one.
"""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sparsegate.exporter.compress.structured.grouping import Ties
from sparsegate.exporter.compress.structured.units import FIXED, Structure, UnitSlot
from sparsegate.exporter.models import operations
from sparsegate.exporter.models.observer import Call, observe, tensors_in
from sparsegate.exporter.models.standard import CONVOLUTIONS, RECURRENT


@torch.no_grad()
def find_structure(model: nn.Module, examples: Tensor) -> Structure:
    follower, seen = _Follower(), observe(model, examples[:2])
    for call in _live(seen.calls):
        follower.follow(call)
    return follower.ties.structure(seen.shared)


def _live(calls: list[Call]) -> list[Call]:
    """Without the calls that no output depends on, such as attention weights that are thrown away."""
    needed: set[int] = set()
    live = []
    for call in reversed(calls):
        if not call.outputs or isinstance(call.function, nn.Module) or needed.intersection(map(id, call.outputs)):
            needed.update(map(id, call.inputs))
            live.append(call)
    return live[::-1]


class _Follower:
    def __init__(self) -> None:
        self.ties = Ties()
        self.twins: dict[int, Tensor] = {}

    def follow(self, call: Call) -> None:
        name = call.name
        if isinstance(call.function, nn.Module):
            self._layer(call, call.function)
        elif not any(id(tensor) in self.twins for tensor in call.inputs):
            return
        elif name in operations.MOVES:
            self._move(call)
        elif name in operations.ELEMENTWISE:
            self._elementwise(call)
        elif name in operations.REDUCTIONS | operations.ALONG_AN_AXIS | operations.RESAMPLING:
            self._across_positions(call, name)
        elif name in operations.ATTENTION and all(self._by_heads(tensor) for tensor in call.inputs[:2]):
            self._attention(call)
        elif name == "return":
            self._block(call, "its units are the model's outputs")
        else:
            self._block(call, f"its units go into {name}, which cannot be resized")

    def _twin(self, tensor: Tensor) -> Tensor:
        return self.twins[id(tensor)] if id(tensor) in self.twins else torch.full_like(tensor, FIXED)

    def _mark(self, tensor: Tensor, ids: Tensor) -> None:
        # With the tensor's own type and strides, so that any call that took the tensor takes its twin.
        self.twins[id(tensor)] = torch.empty_like(tensor, dtype=torch.float32).copy_(ids)

    def _block(self, call: Call, reason: str) -> None:
        for tensor in call.inputs:
            self.ties.block(self._twin(tensor), reason)
        for tensor in call.outputs:
            self.twins.pop(id(tensor), None)

    def _along(self, call: Call, axis: int) -> Tensor:
        """The ids along the axis of its input that a layer works on."""
        rows = self._twin(call.inputs[0]).movedim(axis, -1).flatten(0, -2).long()
        if (rows == rows[0]).all():
            return rows[0]
        self._block(call, f"{call.name} works along another axis than its units")
        return torch.full_like(rows[0], FIXED)

    def _layer(self, call: Call, layer: nn.Module) -> None:
        axis = -1 if isinstance(layer, (nn.Linear, nn.LayerNorm, nn.RMSNorm, *RECURRENT)) else 1
        if isinstance(layer, RECURRENT) and not layer.proj_size:
            self._recurrent(call, layer)
            return
        if isinstance(layer, (nn.Linear, *CONVOLUTIONS)) and getattr(layer, "groups", 1) == 1:
            self.ties.read(UnitSlot(call.name, "weight", 1, self._along(call, axis), "bias"))
            ids = self.ties.units(call.name, len(layer.weight))
            self.ties.write(call.name, ["weight"], ["bias"], ids)  # a rebuild may give it a bias
        elif isinstance(layer, (*CONVOLUTIONS, *RECURRENT)) or len(getattr(layer, "normalized_shape", [0])) > 1:
            self._block(call, f"its units go into {call.name}, whose kind of {type(layer).__name__} cannot be resized")
            return
        else:
            ids = self._along(call, axis)
            entries = [name for name, tensor in layer.state_dict().items() if tensor.shape == ids.shape]
            self.ties.normalise(call.name, entries, ids)
        self._mark(call.result, ids.view(-1, *[1] * (call.result.dim() - 2 if axis == 1 else 0)))

    def _recurrent(self, call: Call, layer: nn.LSTM | nn.GRU) -> None:
        for state in call.inputs[1:]:
            self.ties.block(self._twin(state), f"its units are the initial state of {call.name}")
        ids, states = self._along(call, -1), []
        suffixes = ("", "_reverse")[: 1 + layer.bidirectional]
        for level in range(layer.num_layers):
            own = self.ties.units(call.name, layer.hidden_size, level)
            for end in (f"l{level}{suffix}" for suffix in suffixes):
                for part, columns in (("ih", ids), ("hh", own)):
                    bias = f"bias_{part}_{end}" if layer.bias else None
                    self.ties.read(UnitSlot(call.name, f"weight_{part}_{end}", 1, columns, bias))
                    rows = own.repeat(4 if isinstance(layer, nn.LSTM) else 3)
                    self.ties.write(call.name, [f"weight_{part}_{end}"], [bias] if bias else [], rows)
                states.append(own)
            ids = own.repeat(len(suffixes))
        self._mark(call.outputs[0], ids)
        for final in call.outputs[1:]:
            self._mark(final, torch.stack(states)[:, None])

    def _move(self, call: Call) -> None:
        args, kwargs = tree_map_only(
            Tensor,
            lambda tensor: self._twin(tensor) if tensor.is_floating_point() else tensor,
            (call.args, call.kwargs),
        )
        for tensor, twin in zip(call.outputs, tensors_in(call.function(*args, **kwargs)), strict=True):
            self._mark(tensor, twin)

    def _elementwise(self, call: Call) -> None:
        shape = call.result.shape
        first, *others = [self.twins[id(tensor)].expand(shape) for tensor in call.inputs if id(tensor) in self.twins]
        for other in others:
            self.ties.join(first, other)
        for tensor in call.inputs:
            sizes = (1,) * (len(shape) - tensor.dim()) + tensor.shape
            if id(tensor) not in self.twins and any(sizes[axis] > 1 for axis in _unit_axes(first)):
                self.ties.block(first, "its units are combined with a tensor of fixed width, such as a bare parameter")
        self._mark(call.result, first)

    def _across_positions(self, call: Call, name: str) -> None:
        twin, result = self._twin(call.inputs[0]), call.outputs[0]
        unit_axes = _unit_axes(twin)
        if name in operations.RESAMPLING:
            axes = [axis for axis, size in enumerate(twin.shape) if result.shape[axis] != size]
        else:
            given = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("axis"))
            listed = [given] if isinstance(given, int) else given if isinstance(given, list | tuple) else unit_axes
            axes = [axis % twin.dim() for axis in listed]
        if len(call.inputs) > 1 or set(axes) & set(unit_axes):
            self._block(call, f"{name} mixes its units")
        else:
            self._mark(result, twin.amax(axes, keepdim=result.dim() == twin.dim()) if axes else twin)

    def _by_heads(self, tensor: Tensor) -> bool:
        return id(tensor) in self.twins and tensor.dim() == 4

    def _attention(self, call: Call) -> None:
        twins = [self._twin(tensor) for tensor in call.inputs[:3] if self._by_heads(tensor)]
        heads = twins[0][:1, :, :1, :1]
        if any(twin.shape[1] != heads.shape[1] for twin in twins):
            self._block(call, "its heads share their keys and values")
            return
        for twin in twins:
            self.ties.join(twin, heads.expand_as(twin))
        self.ties.heads.update(heads.long().flatten().tolist())
        self._mark(call.result, heads)


def _unit_axes(twin: Tensor) -> list[int]:
    return [axis for axis in range(twin.dim()) if (twin != twin.narrow(axis, 0, 1)).any()]
