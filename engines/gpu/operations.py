"""The operations of a `Graph` that the GPU targets have code for."""

from sparsegate.engines import graph as g
from sparsegate.engines.errors import Unsupported

ACTIVATIONS = (
    "identity", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "gelu_tanh",
    "silu", "elu", "relu6", "softplus", "hardswish", "mish", "selu",
)  # fmt: skip
KINDS: dict[type[g.Operation], tuple[str, ...]] = {
    **dict.fromkeys((g.Input, g.Gather, g.Concat, g.Map, g.Lookup), ("",)),
    g.Dense: ACTIVATIONS,
    g.Reduce: ("sum", "dot", "product", "max", "min"),
    g.Normalize: ("layer_norm", "softmax", "log_softmax"),
    g.Pool: ("max", "sum"),
    g.Recurrent: ("lstm", "gru"),
}


def check_known(graph: g.Graph) -> None:
    for step in graph.operations:
        if _kind(step) not in KINDS.get(type(step), ()):
            raise refusal(step, "has no GPU code")


def refusal(step: g.Operation, reason: str) -> Unsupported:
    return Unsupported(f"node '{step.name}' ({f'{type(step).__name__.lower()} {_kind(step)}'.strip()}) {reason}")


def _kind(step: g.Operation) -> str:
    return step.layer.activation.kind if isinstance(step, g.Dense) else str(getattr(step, "kind", ""))
