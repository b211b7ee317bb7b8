"""Seeded random models of general tensor arithmetic. Each block keeps the value's shape, so any may follow any."""

from pathlib import Path

import numpy as np
from onnx import TensorProto
from onnx_chains import Writer

from sparsegate.engines.engine import Options

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
END = 2**62


class TensorModel(Writer):
    """The value `x` is (batch, rows, width). A block takes it, and gives another of about the same size."""

    def __init__(self, seed: int, rows: int, width: int):
        super().__init__()
        self.rng, self.rows, self.width = np.random.default_rng(seed), rows, width
        self.options, self.input_shape, self.x = Options(window=rows), (rows, width), "features"
        self.heads = next(heads for heads in (4, 3, 2, 1) if width % heads == 0)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def size(self, axis):
        return (None, self.rows, self.width)[axis]

    def outputs(self, kind, count, *inputs, **attributes):
        first = self.node(kind, *inputs, **attributes)
        self.nodes[-1].output.extend(f"{first}{number}" for number in range(1, count))
        return list(self.nodes[-1].output)

    def cut(self, x, axis, start, stop=END, step=1):
        return self.node("Slice", x, [start], [stop], [axis], [step])

    def turned(self, x, *order):
        return self.node("Transpose", x, perm=order or (0, 2, 1))

    def batched(self, values):
        """A constant for each sample, as `expand(len(x), ...)` makes it."""
        shape = self.node("Concat", self.node("Shape", "features", end=1), list(np.shape(values)), axis=0)
        return self.node("Expand", values, shape)

    def linear(self, x, outputs=None):
        return self.node("MatMul", x, self.normal(self.width, outputs or self.width) / np.sqrt(self.width))

    def positive(self, x):
        return self.node("Add", self.node("Abs", x), 0.5)

    def expression(self, x, depth=3):
        if not depth:
            return self.pick(x, x, self.node("Mul", x, self.normal(self.pick(1, self.rows), self.width)))
        left, right = (self.expression(x, depth - 1) for _ in range(2))
        kind = self.pick("Add", "Sub", "Mul", "Max", "Min", "Div", "Sqrt", "Log", "Exp", "Sin", "Erf", "Pow")
        if kind in ("Div", "Pow"):
            return self.node(kind, self.positive(left), self.positive(self.node("Tanh", right)))
        if kind in ("Sqrt", "Log", "Exp", "Sin", "Erf"):
            return self.node(kind, self.positive(self.node("Softsign", left)))
        return self.node("Tanh", self.node(kind, left, right))

    def masked(self, x):
        """Comparisons are of the features, so that no rounding can tip one."""
        one = self.node(self.pick("Less", "GreaterOrEqual"), "features", self.normal(self.width))
        other = self.node("Greater", self.cut("features", 2, 0, 1), "features")
        mask = self.node(self.pick("And", "Or", "Xor"), one, self.node("Not", other))
        return self.node(
            "Add", self.node("Where", mask, x, self.normal(self.rows, 1)), self.node("Cast", one, to=FLOAT)
        )

    def reduced(self, x):
        kind = self.pick("Mean", "Sum", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare", "Prod")
        terms = self.node("Tanh", x) if kind == "Prod" else x
        total = self.node(f"Reduce{kind}", terms, self.pick([1], [2], [1, 2]))
        return self.node("Sub", x, self.node("Softsign", total))

    def norm_by_hand(self, x):
        axes = self.pick([1], [2])
        centred = self.node("Sub", x, self.node("ReduceMean", x, axes))
        variance = self.node("ReduceMean", self.node("Pow", centred, 2.0), axes)
        return self.node("Div", centred, self.node("Sqrt", self.node("Add", variance, 0.1)))

    def softmax(self, x):
        return self.node(self.pick("Softmax", "LogSoftmax"), x, axis=self.pick(1, 2))

    def running_sum(self, x):
        total = self.node("CumSum", x, self.pick(1, 2), exclusive=self.pick(0, 1), reverse=self.pick(0, 1))
        return self.node("Mul", total, 0.3)

    def attention(self, x):
        split = [0, self.rows, self.heads, -1]
        q, k, v = (self.turned(self.node("Reshape", self.linear(x), split), 0, 2, 1, 3) for _ in range(3))
        scores = self.node("MatMul", self.node("Mul", q, 0.3), self.turned(k, 0, 1, 3, 2))
        seen = np.tri(self.rows, dtype=bool)
        masked = self.node("Add", scores, np.where(seen, 0, -np.inf)), self.node("Where", seen, scores, -1e9)
        mixed = self.node("MatMul", self.node("Softmax", self.pick(scores, *masked)), v)
        return self.node("Add", x, self.node("Reshape", self.turned(mixed, 0, 2, 1, 3), [0, self.rows, self.width]))

    def covariance(self, x):
        x = self.node("Tanh", x)
        return self.node("MatMul", x, self.node("Div", self.node("MatMul", self.turned(x), x), float(self.rows)))

    def pooled_by_attention(self, x):
        weights = self.node("Softmax", self.node("MatMul", x, self.normal(self.width) / self.width), axis=1)
        return self.node("Add", x, self.node("MatMul", self.node("Unsqueeze", weights, [1]), x))

    def weights_on_the_left(self, x):
        weight = self.normal(self.rows, self.rows) / np.sqrt(self.rows)
        return self.node("MatMul", self.pick(self.constant(weight), self.batched(weight)), x)

    def einsum(self, x):
        x, rows, width = self.node("Tanh", x), self.rows, self.width
        equation, operands = self.pick(
            ("btf,tfg->btg", [x, self.normal(rows, width, width) / width]),
            ("...tf,fg,st->...sg", [x, self.normal(width, width) / width, self.normal(rows, rows) / 2]),
            ("btf,bsf,bsg->btg", [x, self.node("Div", x, float(rows)), x]),
            ("btf,bsg->btg", [x, self.node("Div", x, float(rows * width))]),
            ("ff,btf->btf", [self.normal(width, width), x]),
        )
        return self.node("Einsum", *operands, equation=equation)

    def embedding(self, x):
        steps = self.node("Div", self.node("Clip", self.cut("features", 2, -1), -2.0, 2.0), 0.41)
        numbers = self.node("Mod", self.node("Cast", self.node("Squeeze", steps, [2]), to=INT64), 5)
        found = self.pick(
            self.node("Gather", self.normal(5, self.width), numbers),
            self.node("MatMul", self.node("OneHot", numbers, 5, [0.0, 1.0]), self.normal(5, self.width)),
            self.node(
                "GatherND", self.normal(5, self.width), self.node("Unsqueeze", self.node("Sub", numbers, 2), [2])
            ),
        )
        return self.node("Add", x, found)

    def sorted(self, x):
        axis = self.pick(1, 2)
        rounded = self.node("Round", self.node("Mul", "features", 3.0))  # with ties
        values, order = self.outputs("TopK", 2, rounded, [self.size(axis)], axis=axis, largest=self.pick(0, 1))
        moved = self.pick(
            self.node("GatherElements", x, order, axis=axis),
            self.node("ScatterElements", x, self.cut(order, axis, 0, 2), self.cut(values, axis, 0, 2), axis=axis),
            self.node("ScatterElements", x, order, x, axis=axis, reduction="add"),
        )
        first = self.node(self.pick("ArgMax", "ArgMin"), rounded, axis=axis, select_last_index=self.pick(0, 1))
        return self.node("Add", moved, self.node("Mul", self.node("GatherElements", values, first, axis=axis), 0.1))

    def rearranged(self, x):
        axis = self.pick(1, 2)
        halves = self.cut(x, axis, 1, step=2), self.cut(x, axis, 0, step=2)
        token = self.batched(self.normal(*((1, self.width) if axis == 1 else (self.rows, 1))))
        return self.pick(
            self.node("Concat", *halves, axis=axis),
            self.node("Concat", token, self.cut(x, axis, 1), axis=axis),
            self.cut(x, axis, -1, -END, -1),
            self.node("Gather", x, self.rng.integers(self.size(axis), size=self.size(axis)), axis=axis),
            self.node("Reshape", self.turned(x), [0, self.rows, self.width]),
            self.node("Trilu", x, 1, upper=self.pick(0, 1)),
            self.cut(self.node("Tile", x, [1, 1, 2]), 2, 1, 1 + self.width),
        )

    def padded(self, x):
        mode = self.pick("constant", "constant", "edge", "reflect")
        x = self.node("Pad", x, [0, 2, 0, 0, 0, 1], self.pick(0.0, 0.5), mode=mode)
        return self.node("Pad", x, [0, 0, -1, 0, -2, 0])

    def written(self, x):
        where = np.array([[0], [2]])
        updates = self.node("Gather", self.turned(self.node("Tanh", x), 2, 1, 0), [1, 0])
        data = self.pick(x, self.batched(self.normal(self.rows, self.width)))
        return self.turned(self.node("ScatterND", self.turned(data, 2, 1, 0), where, updates), 2, 1, 0)

    def grouped(self, x):
        groups, taps = self.pick(self.width, self.width, self.heads), self.pick(2, 3, 5)
        weight = self.normal(self.width, self.width // groups, taps) * np.sqrt(groups / self.width / taps)
        x = self.node("Conv", self.turned(x), weight, self.normal(self.width), group=groups, pads=[taps - 1, 0])
        return self.turned(self.activate(x, self.pick("identity", "relu", "gelu")))

    def each_channel_alone(self, x):
        x = self.node("Reshape", self.turned(x), [-1, 1, self.rows])
        x = self.node("Conv", x, self.normal(3, 1, 3) / 2, pads=[1, 1])
        x = self.node("Unsqueeze", x, [1])
        x = self.node("Conv", x, self.normal(2, 1, 3, 2) / 2, pads=[0, 1, 0, 0])
        x = self.node(
            self.pick("MaxPool", "AveragePool"), self.turned(x, 0, 2, 1, 3), kernel_shape=[2, 2], pads=[0, 1, 0, 0]
        )
        return self.turned(self.node("Reshape", x, [-1, self.width, self.rows]))

    def down_and_up(self, x):
        settings = {"count_include_pad": self.pick(0, 1)} if (mean := self.pick(True, False)) else {}
        x = self.node(
            "AveragePool" if mean else "MaxPool", self.turned(x), kernel_shape=[2], strides=[2], ceil_mode=1, **settings
        )
        x = self.pick(
            self.node(
                "ConvTranspose", x, self.normal(self.width, self.width, 3) / self.width, strides=[2], pads=[1, 0]
            ),
            self.node("Resize", x, "", [1.0, 1.0, 2.0], mode=self.pick("nearest", "linear")),
        )
        return self.turned(self.cut(x, 2, 0, self.rows))

    def recurrent(self, x):
        kind, start, units = self.pick("LSTM", "GRU", "RNN"), self.pick("learned", "learned", "computed"), self.width
        gates = units * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
        weights = [self.normal(1, gates, units) / np.sqrt(units) for _ in range(2)] + [self.normal(1, 2 * gates) / 4]
        starts = [
            self.turned(
                self.batched(self.normal(1, units)) if start == "learned" else self.cut(x, 1, at, at + 1), 1, 0, 2
            )
            for at in range(1 + (kind == "LSTM"))
        ]
        settings = {"linear_before_reset": 1} if kind == "GRU" else {}
        settings |= {"hidden_size": units, "direction": self.pick("forward", "forward", "reverse")}
        every, *last = self.outputs(kind, 1 + len(starts), self.turned(x, 1, 0, 2), *weights, "", *starts, **settings)
        every = self.node("Squeeze", every, [1])
        return self.turned(self.node("Add", every, last[-1]) if start == "computed" else every, 1, 0, 2)

    def head(self, path: Path, kind: str) -> Path:
        x = self.node("Gather", self.x, -1, axis=1) if kind == "last" else self.node("Flatten", self.x)
        inputs = self.width * (1 if kind == "last" else self.rows)
        self.node("MatMul", x, self.normal(inputs, 3) / np.sqrt(inputs))
        return self.save(path, self.input_shape, 3)


BLOCKS = (
    "expression", "masked", "reduced", "norm_by_hand", "softmax", "running_sum", "attention", "covariance",
    "pooled_by_attention", "weights_on_the_left", "einsum", "embedding", "sorted", "rearranged", "padded", "written",
    "grouped", "each_channel_alone", "down_and_up", "recurrent", "linear",
)  # fmt: skip


def random_tensor_model(path: Path, seed: int) -> TensorModel:
    """Seeds in turn have each block."""
    rng = np.random.default_rng(seed)
    model = TensorModel(seed, int(rng.choice([3, 5, 8, 19])), int(rng.choice([3, 6, 16, 21, 40, 72])))
    for block in rng.permutation([BLOCKS[seed % len(BLOCKS)], "linear", *rng.choice(BLOCKS, rng.integers(3))]):
        model.x = getattr(model, block)(model.x)
    model.head(path, model.pick("last", "flatten"))
    return model
