"""torch's functions by name, grouped by what each does to a tensor's elements."""

from typing import Any

# fmt: off
ELEMENTWISE = {
    "abs", "add", "celu", "clamp", "clip", "cos", "div", "elu", "erf", "exp", "gelu", "hardsigmoid", "hardswish",
    "hardtanh", "iadd", "imul", "isub", "leaky_relu", "log", "log1p", "log_sigmoid", "masked_fill", "maximum",
    "minimum", "mish", "mul", "neg", "pow", "radd", "relu", "relu6", "rmul", "rsub", "selu", "sigmoid", "silu", "sin",
    "softplus", "softsign", "sqrt", "square", "sub", "tanh", "tanhshrink", "threshold", "truediv",
}
MOVES = {
    "T", "alias", "cat", "chunk", "clone", "concat", "concatenate", "contiguous", "detach", "expand", "flatten", "flip",
    "float", "getitem", "hstack", "mT", "movedim", "narrow", "permute", "repeat", "reshape", "select", "slice", "split",
    "squeeze", "stack", "swapaxes", "t", "to", "transpose", "type_as", "unbind", "unflatten", "unsqueeze", "view",
}
REDUCTIONS = {"amax", "amin", "logsumexp", "max", "mean", "min", "std", "sum", "var"}
ALONG_AN_AXIS = {"cumsum", "log_softmax", "softmax"}
RESAMPLING = {
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d", "avg_pool1d",
    "avg_pool2d", "constant_pad_nd", "interpolate", "max_pool1d", "max_pool2d", "pad",
}
ATTENTION = {"matmul", "scaled_dot_product_attention"}
NUMPY = {"array", "numpy"}
READS = {*NUMPY, "allclose", "contains", "equal", "is_nonzero", "item", "tolist"}  # those that hand values to Python
WRITES = {"set", "setitem"}  # those that return nothing
# fmt: on


def name_of(function: Any) -> str:
    """Alike for a function, its in-place form, its method and its operator. A property goes by its own name."""
    name: str = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    if name in ("__bool__", "__float__", "__index__", "__int__"):  # and not the casts of those names
        return "item"
    return name.partition(".")[0].strip("_")
