"""Python operators over LLVM IR, so that vector code reads like arithmetic.

Nothing here computes: each operation appends instructions to the function being compiled. A Python `for`
therefore unrolls, and `with loop(...)` makes a loop that runs in the compiled code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

Type: TypeAlias = Any  # llvmlite has no annotations
Operand: TypeAlias = "Value | float"

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, VOID, POINTER = ir.FloatType(), ir.VoidType(), I8.as_pointer()
vector = ir.VectorType


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def operator(left: "Value", right: Operand) -> "Value":
        emit = getattr(left.builder, on_floats if left.element == F32 else on_integers)
        return left.wrap(emit(left.raw, left.like(right).raw))

    return operator


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def operator(left: "Value", right: Operand) -> "Value":
        emit = left.builder.fcmp_ordered if left.element == F32 else left.builder.icmp_signed
        return left.wrap(emit(sign, left.raw, left.like(right).raw))

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, a vector or a byte pointer. Integers are signed, and scalars spread to fit vectors."""

    builder: Any
    raw: Any

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    unsigned_shift = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    @property
    def type(self) -> Type:
        return self.raw.type

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(getattr(self.type, "count", 0))

    @property
    def element(self) -> Type:
        return self.type.element if self.lanes else self.type

    def wrap(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def constant(self, kind: Type, number: float | list[int]) -> "Value":
        spread = isinstance(kind, vector) and not isinstance(number, list)
        return self.wrap(ir.Constant(kind, [number] * kind.count if spread else number))

    def like(self, other: Operand) -> "Value":
        if not isinstance(other, Value):
            return self.constant(self.type, other)
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def spread(self, lanes: int) -> "Value":
        single = self.builder.insert_element(ir.Constant(vector(self.type, 1), None), self.raw, I32(0))
        return self.wrap(single).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        order = list(lanes)
        mask = ir.Constant(vector(I32, len(order)), order)
        return self.wrap(self.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def lookup(self, places: "Value") -> "Value":
        """`pick` by a vector of lane numbers. LLVM knows this pattern, and makes one shuffle of it."""
        builder, found = self.builder, ir.Constant(self.type, None)
        for lane in map(I32, range(self.lanes)):
            element = builder.extract_element(self.raw, builder.extract_element(places.raw, lane))
            found = builder.insert_element(found, element, lane)
        return self.wrap(found)

    def convert(self, how: str, element: Type) -> "Value":
        """Lane by lane, with one of LLVM's casts: sext, zext, trunc, sitofp, bitcast, inttoptr, ptrtoint."""
        kind = vector(element, self.lanes) if self.lanes else element
        return self.wrap(getattr(self.builder, how)(self.raw, kind))

    def view(self, kind: Type) -> "Value":
        return self.wrap(self.builder.bitcast(self.raw, kind))

    def split(self, element: Type) -> "Value":
        """The same bits of an integer vector, as lanes of another width."""
        return self.view(vector(element, self.lanes * self.element.width // element.width))

    def bits(self) -> "Value":
        """A vector of conditions as an integer, lane 0 lowest."""
        return self.view(ir.IntType(self.lanes)).convert("zext", I64)

    def choose(self, if_true: "Value", if_false: Operand) -> "Value":
        return self.wrap(self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def at_least(self, bound: Operand) -> "Value":
        """NaN stays NaN, here and in `at_most`."""
        return (self < bound).choose(self.like(bound), self)

    def at_most(self, bound: Operand) -> "Value":
        return (self > bound).choose(self.like(bound), self)

    def is_nan(self) -> "Value":
        return self.wrap(self.builder.fcmp_unordered("uno", self.raw, self.raw))

    def __abs__(self) -> "Value":
        if self.element == F32:
            return call(f"llvm.fabs.{suffix(self.type)}", self.type, self)
        return (self < 0).choose(self.like(0) - self, self)

    def times_plus(self, factor: Operand, addend: Operand) -> "Value":
        """Rounded once on every CPU that has FMA."""
        return call(f"llvm.fmuladd.{suffix(self.type)}", self.type, self, self.like(factor), self.like(addend))

    def pinned(self) -> "Value":
        """The same x86 vector or scalar, computed here and no later. LLVM's own order runs out of registers."""
        kind = ir.FunctionType(self.type, [self.type])
        return self.wrap(self.builder.asm(kind, "", "=x,0" if self.lanes else "=r,0", [self.raw], side_effect=True))

    def at(self, offset: Operand) -> "Value":
        """The pointer `offset` bytes on."""
        return self.wrap(self.builder.gep(self.raw, [offset.raw if isinstance(offset, Value) else I64(offset)]))

    def load(self, kind: Type) -> "Value":
        return self.wrap(self.builder.load(self.view(kind.as_pointer()).raw, align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.view(value.type.as_pointer()).raw, align=1)

    def load_first(self, count: "Value", lanes: int) -> "Value":
        """`count` floats and then zeros, touching no memory past them."""
        kind = vector(F32, lanes)
        arguments = self.view(kind.as_pointer()), self.constant(I32, 1), _first(count, lanes), self.constant(kind, 0)
        return call(f"llvm.masked.load.{suffix(kind)}.p0", kind, *arguments)

    def store_first(self, count: "Value", value: "Value") -> None:
        """Store at most `count` lanes."""
        with either(count >= value.lanes) as (whole, part):
            with whole:
                self.store(value)
            with part, when(count > 0):  # a masked store is slow on AMD even when every lane is on
                arguments = self.view(value.type.as_pointer()), self.constant(I32, 1), _first(count, value.lanes)
                call(f"llvm.masked.store.{suffix(value.type)}.p0", VOID, value, *arguments)

    def prefetch(self) -> None:
        read, into_every_cache, data = (self.constant(I32, flag) for flag in (0, 3, 1))
        call("llvm.prefetch.p0", VOID, self, read, into_every_cache, data)

    def invoke(self, *arguments: "Value") -> "Value":
        """Call the routine that this points at."""
        kind = ir.FunctionType(I64, [argument.type for argument in arguments]).as_pointer()
        return self.wrap(self.builder.call(self.view(kind).raw, [argument.raw for argument in arguments]))


class Variable:
    """A value that changes inside a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.address = initial.wrap(cgutils.alloca_once(initial.builder, initial.type))
        self.value = initial

    @property
    def value(self) -> Value:
        return self.address.wrap(self.address.builder.load(self.address.raw))

    @value.setter
    def value(self, value: Value) -> None:
        value.builder.store(value.raw, self.address.raw)


def suffix(kind: Type) -> str:
    """A type as the names of LLVM's intrinsics spell it."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, vector) else str(kind.intrinsic_name)


def call(name: str, result: Type, *arguments: Value, builder: Any = None) -> Value:
    """Call an intrinsic or a C function. One that has no arguments needs the `builder`."""
    builder = builder or arguments[0].builder
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return Value(builder, builder.call(function, [argument.raw for argument in arguments]))


def round_up(count: Value, multiple: int) -> Value:
    return (count + (multiple - 1)) // multiple * multiple


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with condition.builder.if_then(condition.raw):
        yield


def either(usual: Value) -> Any:
    """`with either(condition) as (then, otherwise)`, and a `with` for each of them inside."""
    return usual.builder.if_else(usual.raw, likely=True)


@contextmanager
def repeat(condition: Callable[[], Value], builder: Any) -> Iterator[None]:
    """A while loop, which LLVM may neither unroll nor vectorise: both are done by hand, and cost compile time."""
    test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, end)
    builder.position_at_end(body)
    yield
    module = builder.module
    hints = [module.add_metadata(["llvm.loop.unroll.disable"]), module.add_metadata(["llvm.loop.isvectorized", I32(1)])]
    identity = module.add_metadata([f"{builder.function.name}.{test.name}"])
    identity.operands = (identity, *hints)  # LLVM wants a loop's metadata to begin with itself
    builder.branch(test).set_metadata("llvm.loop", identity)
    builder.position_at_end(end)


@contextmanager
def loop(stop: Value, step: Operand = 1, start: Operand = 0) -> Iterator[Value]:
    index = Variable(stop.like(start))
    with repeat(lambda: index.value < stop, stop.builder):
        yield index.value
        index.value += step


@contextmanager
def whole_steps(position: Variable, stop: Value, step: int) -> Iterator[Value]:
    """Advance `position` for as long as a whole step fits. A following loop can take smaller steps."""
    with repeat(lambda: position.value + step <= stop, stop.builder):
        yield position.value
        position.value += step


def each_vector(row: Value, count: Value, lanes: int, visit: Callable[[Value, Value], None], together: int = 1) -> None:
    """Call `visit(index, floats)` along a row of `count` floats. The last vector is filled with zeros.

    While the row lasts, `floats` is as long as `together` vectors.
    """
    position = Variable(count.like(0))
    for step in sorted({lanes * together, lanes}, reverse=True):
        with whole_steps(position, count, step) as index:
            visit(index, row.at(index * 4).load(vector(F32, step)))
    index = position.value
    with when(index < count):
        visit(index, row.at(index * 4).load_first(count - index, lanes))


def _first(count: Value, lanes: int) -> Value:
    return count.constant(vector(I32, lanes), list(range(lanes))) < count.convert("trunc", I32)
