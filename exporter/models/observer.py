"""Observe one forward pass: its calls in order, and its products with the model's weights.

Unlike symbolic tracing, this follows any Python. It runs a copy, so nothing that happens can reach the model.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sparsegate.exporter.models.blame import Site, call_site
from sparsegate.exporter.models.operations import READS, WRITES, name_of
from sparsegate.exporter.models.standard import Weighted, is_standard

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of a source, a weight and a bias


@dataclass(frozen=True)
class Call:
    """One call of a standard layer, or of a torch function outside any."""

    name: str  # the layer's path in the model, or the function's name without underscores around it
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    site: Site | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(self.result)


@dataclass(frozen=True)
class Product:
    """One use of a weight. Gradients can be taken against `source` and `result`, which nothing else changes."""

    weight: str
    bias: str | None
    kind: str  # "linear", "conv" or "recurrent"
    transposed: bool  # the parameter is stored as (inputs, outputs)
    source: Tensor
    result: Tensor
    axis: int  # along which the channels of `source` and the units of `result` lie
    multiply: Multiply

    def rows(self, tensor: Tensor) -> Tensor:
        """`source`, `result` or a gradient of either, with a row for each sample and position."""
        return tensor.detach().movedim(self.axis, -1).reshape(-1, tensor.shape[self.axis])


@dataclass
class ForwardPass:
    model: nn.Module  # the copy that ran
    features: Tensor
    outputs: Tensor = field(init=False)
    calls: list[Call] = field(default_factory=list)  # the last is "return". They keep their tensors, and so their ids
    products: list[Product] = field(default_factory=list)
    other_uses: dict[str, str] = field(default_factory=dict)  # a parameter -> a function that reads it in no product
    shared: set[str] = field(default_factory=set)  # parameters that two layers hold, or that forward itself reads

    def readers(self, tensor: Tensor) -> list[Call]:
        return [call for call in self.calls if any(own is tensor for own in call.inputs)]

    def runs_once(self, layer: object) -> bool:
        return sum(call.function is layer for call in self.calls) == 1

    def rescalable(self, call: Call) -> Weighted | None:
        """The call's layer, if a change to its weights would change this call alone."""
        layer = call.function
        private = self.runs_once(layer) and self.shared.isdisjoint((f"{call.name}.weight", f"{call.name}.bias"))
        return layer if private and isinstance(layer, Weighted) else None

    def inputs_of(self, weight: str) -> Tensor:
        return torch.cat([product.rows(product.source) for product in self.products if product.weight == weight])


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def observe(
    model: nn.Module, features: Tensor, weights: Collection[str] | None = None, stop_after: int | None = None
) -> ForwardPass:
    """For a large batch, name the `weights`: only their products are kept. The pass can `stop_after` so many."""
    twin = copy.deepcopy(model).requires_grad_(False)
    seen = ForwardPass(twin, features.clone())
    observer = _Observer(seen, weights, stop_after)
    with suppress(_FarEnough), ExitStack() as stack:
        for (name, layer), original in zip(twin.named_modules(), model.modules(), strict=True):
            if is_standard(layer):
                stack.enter_context(observer.watching(name, layer, original))
        stack.enter_context(observer)
        seen.outputs = twin(seen.features)
        seen.calls.append(Call("return", tensors_in, (seen.outputs,), {}, None))
    held = {
        f"{path}.{name}": id(parameter)
        for path, layer in twin.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
    }
    uses = Counter([*held.values(), *(id(tensor) for call in seen.calls for tensor in call.inputs)])
    seen.shared = {name for name, key in held.items() if uses[key] > 1}
    return seen


def _freezes(name: str, args: tuple[Any, ...]) -> bool:
    """Whether the call only stops a gradient. `x + (x.round() - x).detach()` is there to let one through."""
    history = args[0].grad_fn if name in ("detach", "data") else None
    return history is not None and history.name() != "SubBackward0"


class _FarEnough(BaseException):
    """Not an Exception, which a forward might catch."""


class _Observer(TorchFunctionMode):
    def __init__(self, seen: ForwardPass, weights: Collection[str] | None, stop_after: int | None) -> None:
        super().__init__()
        self.seen, self.weights, self.stop_after = seen, weights, stop_after
        self.in_layer = self.unrolling = False
        self.differentiates = torch.is_grad_enabled()
        # By id: a name, whether this is its transpose, and the tensor itself, so that no other can take its id.
        self.known: dict[int, tuple[str, bool, Tensor]] = {
            id(parameter): (name, False, parameter) for name, parameter in seen.model.named_parameters()
        }

    @contextmanager
    def watching(self, name: str, layer: nn.Module, original: nn.Module) -> Iterator[None]:
        """A hook that stayed would close a reference cycle, and keep every tensor of the pass until a collection."""

        def leave(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
            self.in_layer = False
            self._record(name, original, args, kwargs, result)

        with (
            layer.register_forward_pre_hook(lambda *_: setattr(self, "in_layer", True)),
            layer.register_forward_hook(leave, with_kwargs=True),
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name == "set_grad_enabled":
            return func(*args, **kwargs)
        # A layer matters to the outputs even where the forward keeps it out of training. Such code is free to
        # overwrite what the gradient needs, so that is copied.
        frozen = self.differentiates and not torch.is_grad_enabled()
        saving = saved_tensors_hooks(lambda saved: saved.detach().clone(), Tensor.detach) if frozen else nullcontext()
        with torch.set_grad_enabled(self.differentiates), saving:
            result = args[0].view_as(args[0]) if _freezes(name, args) else self._run(name, func, args, kwargs)
        # Dropout in eval mode is nothing, and any other call that gives no tensor only asks for a size or a type.
        hidden = self.in_layer or self.unrolling or "dropout" in name
        if not hidden and (name in READS or name in WRITES or tensors_in(result)):
            self._record(name, func, args, kwargs, result)
        return result

    def _record(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self.weights is None:
            self.seen.calls.append(Call(name, function, args, kwargs, result, call_site()))

    def _run(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        padded: list[Any] = [*args, None, None, None, None]
        first, second, third, fourth = padded[:4]
        bias, options = kwargs.get("bias", third), {key: kwargs[key] for key in kwargs if key != "bias"}
        match name:
            case "lstm" | "gru" | "rnn_tanh" | "rnn_relu" if isinstance(fourth, bool) and any(map(self._kept, third)):
                return self._unrolled(name, args)  # the fourth argument of a packed sequence is no flag
            case "linear" if self._is_matrix(second):
                return self._product("recurrent" if self.unrolling else "linear", func, first, second, bias)
            case "conv1d" | "conv2d" if self._kept(second) and first.shape[1] == second.shape[1]:
                return self._product("conv", lambda *own: func(*own, *args[3:], **options), first, second, bias, 1)
            case "matmul" | "mm" if self._is_matrix(second) and id(first) not in self.known:
                return self._product("linear", lambda x, weight, _: x @ weight, first, second, flipped=True)
            case "matmul" | "mm" if self._is_matrix(first) and id(second) not in self.known and second.dim() > 1:
                return self._product("linear", lambda x, weight, _: weight @ x, second, first, axis=-2)
        result = func(*args, **kwargs)
        if name in ("T", "mT", "t") and self._is_matrix(first):
            weight, transposed, _ = self.known[id(first)]
            self.known[id(result)] = weight, not transposed, result
        elif not self.unrolling and tensors_in(result):
            read = [self.known[id(tensor)][0] for tensor in tensors_in((args, kwargs)) if id(tensor) in self.known]
            self.seen.other_uses.update(dict.fromkeys(read, name))
        return result

    def _kept(self, tensor: Any) -> bool:
        return id(tensor) in self.known and (self.weights is None or self.known[id(tensor)][0] in self.weights)

    def _is_matrix(self, tensor: Any) -> bool:
        return self._kept(tensor) and tensor.dim() == 2

    def _unrolled(self, name: str, args: tuple[Any, ...]) -> Any:
        """A fused recurrent operator hides its products. torch's decomposition shows them, unless it can use oneDNN."""
        self.unrolling = True
        with self, torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            result = getattr(torch.ops.aten, name).input.decompose(*args)
        self.unrolling = False
        return result

    def _product(
        self,
        kind: str,
        multiply: Multiply,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        axis: int = -1,
        flipped: bool = False,
    ) -> Tensor:
        name, transposed, _ = self.known[id(weight)]
        bias_name = self.known[id(bias)][0] if id(bias) in self.known else None
        # Both tensors are copied, because the forward may go on to change them in place.
        source = x.clone().requires_grad_()
        result = multiply(source, weight, bias).requires_grad_()
        self.seen.products.append(Product(name, bias_name, kind, transposed != flipped, source, result, axis, multiply))
        if len(self.seen.products) == self.stop_after:
            raise _FarEnough
        return result.clone()
