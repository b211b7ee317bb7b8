"""Python operators over LLVM IR, so that vector code reads like arithmetic.

Nothing here computes: each operation appends instructions to the function being defined. A Python `for` over a range
therefore unrolls, and `with loop(...)` makes a loop that runs in the compiled code. A size that is known while
compiling is an `int`, and one that is not is a `Value`.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar

from llvmlite import ir

Type: TypeAlias = Any  # llvmlite has no annotations

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, VOID, POINTER = ir.FloatType(), ir.DoubleType(), ir.VoidType(), ir.PointerType()
vector = ir.VectorType
UNNAMED = "unnamed.function"


class Target(Protocol):
    @property
    def features(self) -> tuple[str, ...]:
        """What a function may ask of the CPU, as LLVM names it."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Baseline:
    """Any CPU of the architecture."""

    features: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    type: Type
    sources: dict[str, str]  # by name: its own IR, and that of every function that it calls

    @property
    def address(self) -> Value:
        _current.get().callees.update(self.sources)
        return Value(_declare(self.name, self.type)).view(POINTER)

    def __call__(self, *arguments: Index) -> Value:
        _current.get().callees.update(self.sources)
        return call(self.name, self.type.return_type, *arguments)


@dataclass(frozen=True)
class _Definition:
    builder: Any
    target: Target
    callees: dict[str, str] = field(default_factory=dict)


_current: ContextVar[_Definition] = ContextVar("definition")


def builder() -> Any:
    return _current.get().builder


def define(
    target: Target, emit: Callable[..., Index | None], kinds: Sequence[Type], export: str = "", inline: bool = False
) -> Function:
    """Unless it is exported, a function's name ends in a hash of its code, so that equal ones are compiled once."""
    function = ir.Function(ir.Module(), ir.FunctionType(I64, kinds), UNNAMED)
    features = ",".join(f"+{feature}" for feature in target.features)
    # llvmlite refuses attributes with values. A table of addresses would need relocating when the library is loaded.
    settings = '"no-jump-tables"="true"', f'"target-features"="{features}"', '"tune-cpu"="generic"'
    set.update(function.attributes, ["nounwind", "alwaysinline" if inline else "noinline", *settings])
    function.attributes.alignstack = 64 if "avx2" in target.features else 0  # or spilled vectors straddle cache lines
    definition = _Definition(ir.IRBuilder(function.append_basic_block()), target)
    token = _current.set(definition)
    try:
        result = as_value(emit(*map(Value, function.args)) or 0)
        function.return_value.type = result.type
        builder().ret(result.raw)
    finally:
        _current.reset(token)
    text = str(function.module)
    name = export or f"{getattr(emit, '__name__', '').lstrip('_')}.{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return Function(name, ir.FunctionType(result.type, kinds), definition.callees | {name: text.replace(UNNAMED, name)})


T = TypeVar("T", bound=Target)
P = ParamSpec("P")


def kernel(emit: Callable[Concatenate[T, P], Index | None]) -> Callable[Concatenate[T, P], Value]:
    """Calls share a compiled function. Arguments that are `Value`s are its parameters, and the rest its constants."""

    @functools.lru_cache(256)
    def specialised(target: T, *pattern: Any) -> Function:
        @functools.wraps(emit)
        def body(*parameters: Value) -> Any:
            given = iter(parameters)
            return emit(target, *(next(given) if isinstance(one, ir.Type) else one for one in pattern))  # type: ignore[arg-type, call-arg]

        return define(target, body, [one for one in pattern if isinstance(one, ir.Type)])

    def called(target: T, /, *arguments: P.args, **_: P.kwargs) -> Value:
        function = specialised(target, *(one.type if isinstance(one, Value) else one for one in arguments))
        return function(*(one for one in arguments if isinstance(one, Value)))

    return called


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[[Value, Operand], Value]:
    def operator(left: Value, right: Operand) -> Value:
        emit = getattr(builder(), on_floats if left.is_float else on_integers)
        return Value(emit(left.raw, left.like(right).raw))

    return operator


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def operator(left: Value, right: Operand) -> Value:
        emit = builder().fcmp_ordered if left.is_float else builder().icmp_signed
        return Value(emit(sign, left.raw, left.like(right).raw))

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, a vector or a byte pointer. Integers are signed, and scalars are splatted to fit vectors."""

    raw: Any

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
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

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __invert__(self) -> Value:
        return Value(builder().not_(self.raw))

    def __abs__(self) -> Value:
        if self.is_float:
            return call(f"llvm.fabs.{suffix(self.type)}", self.type, self)
        return (self < 0).select(0 - self, self)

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

    @property
    def is_float(self) -> bool:
        return self.element in (F32, F64)

    @property
    def address(self) -> Value:
        return self.convert("ptrtoint", I64)

    def like(self, other: Operand) -> Value:
        if not isinstance(other, Value):
            return constant(self.type, other)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def splat(self, lanes: int) -> Value:
        single = builder().insert_element(ir.Constant(vector(self.type, 1), None), self.raw, I32(0))
        return Value(single).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        return Value(builder().shuffle_vector(self.raw, (other or self).raw, lane_numbers(tuple(lanes)).raw))

    def lookup(self, places: Value) -> Value:
        """`shuffle` by a vector of lane numbers. LLVM knows this pattern, and makes one instruction of it."""
        found = ir.Constant(self.type, None)
        for lane in map(I32, range(self.lanes)):
            element = builder().extract_element(self.raw, builder().extract_element(places.raw, lane))
            found = builder().insert_element(found, element, lane)
        return Value(found)

    def convert(self, how: str, element: Type) -> Value:
        """Lane by lane, with one of LLVM's casts, such as zext, trunc, sitofp or bitcast."""
        return Value(getattr(builder(), how)(self.raw, vector(element, self.lanes) if self.lanes else element))

    def view(self, kind: Type) -> Value:
        return Value(builder().bitcast(self.raw, kind))

    def split(self, element: Type) -> Value:
        """The same bits of an integer vector, as lanes of another width."""
        return self.view(vector(element, self.lanes * self.element.width // element.width))

    def bits(self) -> Value:
        """Conditions as an integer, lane 0 lowest."""
        return self.view(ir.IntType(self.lanes or 1)).convert("zext", I64)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        typed = if_true if isinstance(if_true, Value) else as_value(if_false)
        return Value(builder().select(self.raw, typed.like(if_true).raw, typed.like(if_false).raw))

    def max(self, bound: Operand) -> Value:
        """NaN stays NaN, here and in `min`."""
        return (self < bound).select(self.like(bound), self)

    def min(self, bound: Operand) -> Value:
        return (self > bound).select(self.like(bound), self)

    def is_nan(self) -> Value:
        return Value(builder().fcmp_unordered("uno", self.raw, self.raw))

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Rounded once, on every CPU."""
        operands, target = (self, self.like(factor), self.like(addend)), _current.get().target
        if {"fma", "neon"} & set(target.features):
            return call(f"llvm.fma.{suffix(self.type)}", self.type, *operands)
        result = Variable(self)
        _fma_in_doubles(target, result.address, *operands)
        return result.value

    def total(self) -> Value:
        """Of a vector's floats, in one order on every instruction set."""
        values = self
        while (half := values.lanes // 2) > 0:
            values = values.shuffle(range(half)) + values.shuffle(range(half, 2 * half))
        return values.view(F32)

    def pinned(self) -> Value:
        """The same x86 vector or scalar, computed here and no later. LLVM's own order runs out of registers."""
        kind = ir.FunctionType(self.type, [self.type])
        return Value(builder().asm(kind, "", "=x,0" if self.lanes else "=r,0", [self.raw], side_effect=True))

    def at(self, offset: Index) -> Value:
        """The pointer `offset` bytes on."""
        return Value(builder().gep(self.raw, [as_value(offset).raw], source_etype=I8)) if offset else self

    def load(self, kind: Type) -> Value:
        return Value(builder().load(self.raw, align=1, typ=kind))

    def store(self, value: Index) -> None:
        builder().store(as_value(value).raw, self.raw, align=1)

    def load_atomic(self, ordering: str) -> Value:
        """A 64-bit integer, here and in `store_atomic`."""
        return Value(builder().load_atomic(self.raw, ordering, 8, typ=I64))

    def store_atomic(self, value: Index, ordering: str) -> None:
        typed = builder().inttoptr(self.address.raw, I64.as_pointer())  # llvmlite wants that here
        builder().store_atomic(as_value(value).raw, typed, ordering, 8)

    def load_first(self, count: Index, lanes: int) -> Value:
        """`count` floats and then zeros, touching no memory past them."""
        kind = vector(F32, lanes)
        arguments = self, constant(I32, 1), first_lanes(count, lanes), constant(kind, 0)
        return call(f"llvm.masked.load.{suffix(kind)}.p0", kind, *arguments)

    def store_first(self, count: Index, value: Value) -> None:
        """Store at most `count` lanes. A masked store is slow on AMD, even when every lane is on."""
        if isinstance(count, Value):
            with either(count >= value.lanes) as (whole, part):
                with whole:
                    self.store(value)
                with part, when(count > 0):
                    arguments = self, constant(I32, 1), first_lanes(count, value.lanes)
                    call(f"llvm.masked.store.{suffix(value.type)}.p0", VOID, value, *arguments)
        elif count > 0:
            self.store(value.shuffle(range(count)) if count < value.lanes else value)

    def prefetch(self) -> None:
        read, into_every_cache, data = (constant(I32, flag) for flag in (0, 3, 1))
        call("llvm.prefetch.p0", VOID, self, read, into_every_cache, data)

    def invoke(self, *arguments: Index, result: Type = I64) -> Value:
        """Call the function that this points at."""
        values = [as_value(argument).raw for argument in arguments]
        kind = ir.FunctionType(result, [value.type for value in values]).as_pointer()
        return Value(builder().call(builder().inttoptr(self.address.raw, kind), values))


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int
Condition: TypeAlias = Value | bool


@kernel
def _fma_in_doubles(_: Target, result: Value, *operands: Value) -> None:
    """The product is exact. Rounding the sum to odd keeps the second rounding right (Boldo and Melquiond, 2008)."""
    left, right, addend = (operand.convert("fpext", F64) for operand in operands)
    product = left * right
    total = product + addend
    part = total - product
    lost, bits = (product - (total - part)) + (addend - part), total.convert("bitcast", I64)
    towards_zero = bits + ((lost.convert("bitcast", I64) ^ bits) >> 63)
    result.store(lost.differs(0).select(towards_zero | 1, bits).convert("bitcast", F64).convert("fptrunc", F32))


class Variable:
    """A value that changes inside a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Index) -> None:
        self._type, here = as_value(initial).type, builder().block
        builder().position_at_start(builder().function.entry_basic_block)
        self.address = Value(builder().alloca(self._type))
        self.address.raw.type = POINTER
        builder().position_at_end(here)
        self.value = initial

    @property
    def value(self) -> Value:
        return self.address.load(self._type)

    @value.setter
    def value(self, value: Index) -> None:
        self.address.store(value)


@functools.lru_cache(4096)
def constant(kind: Type, number: float) -> Value:
    if isinstance(kind, vector):
        raw = ir.FormattedConstant(kind.element, f"splat ({ir.Constant(kind.element, number)})")
        raw.type = kind  # llvmlite would spell out every lane
        return Value(raw)
    return Value(ir.Constant(kind, None if kind == POINTER else number))


@functools.cache
def lane_numbers(numbers: tuple[int, ...]) -> Value:
    return Value(ir.Constant(vector(I32, len(numbers)), list(numbers)))


def first_lanes(count: Index, lanes: int) -> Value:
    return lane_numbers(tuple(range(lanes))) < (count.convert("trunc", I32) if isinstance(count, Value) else count)


def as_value(number: Operand) -> Value:
    return number if isinstance(number, Value) else constant(I64, int(number))


def table(name: str, content: bytes) -> Value:
    """A pointer to a few constant bytes. Weights are not for this: they never pass through LLVM."""
    if name not in builder().module.globals:
        kind = ir.ArrayType(I8, len(content))
        data = ir.GlobalVariable(builder().module, kind, name)
        data.linkage, data.global_constant, data.unnamed_addr = "private", True, True
        data.initializer, data.type = ir.Constant(kind, bytearray(content)), POINTER
    return Value(builder().module.globals[name])


def linked(name: str) -> Value:
    """A pointer to something that the linker adds to the library."""
    if name not in builder().module.globals:
        data = ir.GlobalVariable(builder().module, I8, name)
        data.linkage, data.storage_class, data.type = "external", "hidden", POINTER
    return Value(builder().module.globals[name])


def suffix(kind: Type) -> str:
    """A type as the names of LLVM's intrinsics spell it."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, vector) else str(kind.intrinsic_name)


def call(name: str, result: Type, *arguments: Index) -> Value:
    """Call an intrinsic or a C function."""
    values = [as_value(argument).raw for argument in arguments]
    return Value(builder().call(_declare(name, ir.FunctionType(result, [value.type for value in values])), values))


def _declare(name: str, kind: Type) -> Any:
    return builder().module.globals.get(name) or ir.Function(builder().module, kind, name)


N = TypeVar("N", int, Value)


def round_up(count: N, multiple: int) -> N:
    return (count + (multiple - 1)) // multiple * multiple


def minimum(one: Index, other: Index) -> Index:
    return min(one, other) if isinstance(one, int) and isinstance(other, int) else as_value(one).min(other)


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    with builder().if_then(condition.raw if isinstance(condition, Value) else I1(condition)):
        yield


def either(usual: Value) -> Any:
    """`with either(condition) as (then, otherwise)`, and a `with` for each of them inside."""
    return builder().if_else(usual.raw, likely=True)


def return_if(condition: Condition, result: Index) -> None:
    with when(condition):
        builder().ret(as_value(result).raw)


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop, which LLVM may neither unroll nor vectorise: both are done by hand, and cost compile time."""
    test, body, end = (builder().append_basic_block(name) for name in ("test", "body", "end"))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().raw, body, end)
    builder().position_at_end(body)
    yield
    module = builder().module
    hints = [module.add_metadata(["llvm.loop.unroll.disable"]), module.add_metadata(["llvm.loop.isvectorized", I32(1)])]
    identity = module.add_metadata([test.name])
    identity.operands = (identity, *hints)  # LLVM wants a loop's metadata to begin with itself
    builder().branch(test).set_metadata("llvm.loop", identity)
    builder().position_at_end(end)


@contextmanager
def loop(stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Value]:
    if isinstance(stop, int) and isinstance(step, int) and isinstance(start, int) and 0 < stop - start <= step:
        yield as_value(start)
        return
    index = Variable(start)
    with repeat(lambda: index.value < stop):
        yield index.value
        index.value += step


def blocks(stop: Index, sizes: Iterable[int], start: Index = 0) -> Iterator[tuple[Index, int]]:
    """A loop of (first, size) for each size in turn, while a whole block fits. One that cannot run is left out."""
    for size in sizes:
        if isinstance(stop, int) and isinstance(start, int):
            count = max(stop - start, 0) // size
            if count:
                with loop(start + count * size, size, start) as first:
                    yield first if count > 1 else start, size
            start += count * size
        else:
            position = Variable(start)
            with repeat(lambda: position.value + size <= stop):  # noqa: B023
                yield position.value, size
                position.value += size
            start = position.value


def vectors(row: Value, count: Index, lanes: int, together: int = 1) -> Iterator[tuple[Index, Value, Index]]:
    """Loop over (index, floats, how many of them are the row's). The last vector is filled with zeros.

    While the row lasts, `floats` is as long as `together` vectors.
    """
    for index, size in blocks(count, dict.fromkeys((lanes * together, lanes))):
        yield index, row.at(index * 4).load(vector(F32, size)), size
    if rest := count % lanes:
        with when(rest > 0):
            yield count - rest, row.at((count - rest) * 4).load_first(rest, lanes), rest


def cover(count: int, lanes: int) -> Iterator[tuple[Index, Type]]:
    """Loop over (byte offset, type of vector) to cover `count` floats. Visiting some twice beats a masked store."""
    width = min(lanes, 1 << count.bit_length() - 1)
    for index, _ in blocks(count, [width]):
        yield index * 4, vector(F32, width)
    if count % width:
        yield (count - width) * 4, vector(F32, width)


def copy(target: Value, source: Value, count: int, lanes: int) -> None:
    for offset, kind in cover(count, lanes):
        target.at(offset).store(source.at(offset).load(kind))


def fill(target: Value, value: float, count: int, lanes: int) -> None:
    for offset, kind in cover(count, lanes):
        target.at(offset).store(constant(kind, value))
