"""Arithmetic on one place of an operation's matrix, as a graph of functions over reads and constants."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sparsegate.engines.engine import Floats

Indices = NDArray[np.int64]
T = TypeVar("T")


def _operator(function: str, swapped: bool = False) -> Callable[[Expression, Expression | float], Expression]:
    return lambda one, other: apply(function, other, one) if swapped else apply(function, one, other)


@dataclass(frozen=True, eq=False)
class Expression:
    """Every value is a float32. A comparison gives 0 or 1."""

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    equals, max, min = _operator("equal"), _operator("maximum"), _operator("minimum")

    def __abs__(self) -> Expression:
        return apply("abs", self)

    def where(self, if_true: Expression | float, if_false: Expression | float) -> Expression:
        return apply("where", self, if_true, if_false)

    def nodes(self) -> list[Expression]:
        """Each once, arguments first."""
        found: dict[Expression, None] = {}

        def visit(node: Expression) -> None:
            if node not in found:
                for argument in node.arguments if isinstance(node, Apply) else ():
                    visit(argument)
                found[node] = None

        visit(self)
        return list(found)

    def reads(self) -> list[Read]:
        return [node for node in self.nodes() if isinstance(node, Read)]

    def fold(self, leaf: Callable[[Read | Constant], T], combine: Callable[[Apply, list[T]], T]) -> T:
        values: dict[Expression, T] = {}
        for node in self.nodes():
            if isinstance(node, Apply):
                values[node] = combine(node, [values[argument] for argument in node.arguments])
            else:
                assert isinstance(node, Read | Constant)
                values[node] = leaf(node)
        return values[self]

    def with_leaves(self, leaf: Callable[[Read | Constant], Expression]) -> Expression:
        return self.fold(leaf, lambda node, arguments: Apply(node.function, tuple(arguments), node.alpha))


@dataclass(frozen=True, eq=False)
class Read(Expression):
    """Term `k` of each place reads position `index + offsets[k]` of the flattened source.

    An offset moves every place by the same rows and the same columns of the source.
    """

    source: int  # among the operation's sources
    index: Indices  # (rows, width)
    offsets: Indices  # (terms,), from 0. One alone serves every term

    @classmethod
    def at(cls, source: int, index: Indices) -> Read:
        return cls(source, index, np.zeros(1, np.int64))

    @classmethod
    def whole(cls, source: int, rows: int, width: int) -> Read:
        return cls.at(source, np.arange(rows * width).reshape(rows, width))

    @classmethod
    def of(cls, source: int, positions: Indices, source_width: int) -> Read | None:
        """From positions by (row, column, term), if they have that form."""
        for part in np.divmod(positions, source_width):
            if (part - part[..., :1] != part[0, 0] - part[0, 0, 0]).any():
                return None
        return cls(source, positions[..., 0], positions[0, 0] - positions[0, 0, 0])

    @property
    def positions(self) -> Indices:
        return self.index[..., None] + self.offsets

    def moves(self, source_width: int) -> tuple[Indices, Indices]:
        """The offsets, as rows and columns."""
        rows, columns = np.divmod(self.index[0, 0] + self.offsets, source_width)
        return rows - rows[0], columns - columns[0]


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    values: Floats  # broadcasts against (rows, width, terms)

    @classmethod
    def of(cls, values: Floats) -> Constant:
        """Without the axes along which nothing changes."""
        for axis in range(3):
            if (values == (first := values.take([0], axis))).all():
                values = first
        return cls(values)


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    function: str  # a name in `reference.FUNCTIONS`, or an activation's
    arguments: tuple[Expression, ...]
    alpha: float = 0.0  # an activation's


def apply(function: str, *arguments: Expression | float, alpha: float = 0.0) -> Expression:
    given = (one if isinstance(one, Expression) else Constant(np.full((1, 1, 1), one, np.float32)) for one in arguments)
    return Apply(function, tuple(given), alpha)


def stride_of(index: Indices, source_width: int) -> tuple[int, int, int]:
    """The longest runs of places that share out every row evenly and read at one stride: (length, rows, columns)."""
    length, width, strides = index.shape[1], index.shape[1], [0, 0]
    for axis, part in enumerate(np.divmod(index, source_width) if width > 1 else ()):
        steps = np.diff(part)
        strides[axis] = int(steps[0, 0])
        length = int(np.gcd.reduce([length, *(np.flatnonzero((steps != steps[0, 0]).any(0)) + 1)]))
    return (length, strides[0], strides[1]) if length > 1 else (1, 0, 0)
