"""The native half of `python_call`. It reads two arrays' headers, and declines all but plain contiguous float32."""

import functools

from sparsegate.engines.cpu import ir
from sparsegate.engines.cpu.abi import PYTHON_RECORD, RECORD_OFFSET, Status
from sparsegate.engines.cpu.ir import I8, I32, I64, POINTER, Baseline, Function, Index, Value, Variable

CONTIGUOUS, WRITABLE = 0x1, 0x400


@functools.cache
def python_entry() -> Function:
    def entry(itself: Value, arguments: Value, count: Value, _: Value) -> Value:
        record, result = itself.at(RECORD_OFFSET), Variable(ir.constant(POINTER, 0))
        status = ir.define(Baseline(), _call, [POINTER, POINTER, I64, POINTER], inline=True)(
            record, arguments, count, result.address
        )
        ir.return_if(status < 0, result.value.address)
        return _word(record, "PyLong_FromSsize_t", POINTER).invoke(status)

    return ir.define(Baseline(), entry, [POINTER, POINTER, I64, POINTER], "sparsegate_python_call")


def _word(record: Value, name: str, kind: object = I64) -> Value:
    return record.at(8 * PYTHON_RECORD.index(name)).load(kind)


def _call(record: Value, arguments: Value, count: Value, made: Value) -> Index:
    """Gives a status, or -1 where what is stored at `made` is the result: a new array, or null after an exception."""
    word = functools.partial(_word, record)

    def require(condition: Value) -> None:
        ir.return_if(~condition, Status.DECLINED.value)

    def api(name: str, *values: Index) -> Value:
        return word(name, POINTER).invoke(*values, result=POINTER)

    def array(argument: Value, axes: Index, flags: int) -> tuple[Value, Value]:
        """Its address and its shape."""

        def field(name: str, kind: object, of: Value = argument) -> Value:
            return of.at(word(f"{name}_at")).load(kind)

        require(field("type", I64).equals(word("ndarray")))
        require(field("axes", I32).convert("zext", I64).equals(axes) & (field("flags", I32) & flags).equals(flags))
        character, order = (field(name, I8, field("dtype", POINTER)) for name in ("character", "byte_order"))
        require(character.equals(ord("f")) & order.differs(ord(">")))
        return field("data", I64), field("shape", POINTER)

    require(count.equals(2))
    features, shape = array(arguments.load(POINTER), word("axes"), CONTIGUOUS)
    rows = shape.load(I64)
    require(rows <= word("most_rows"))
    with ir.loop(word("axes") - 1) as axis:
        require(shape.at(axis * 8 + 8).load(I64).equals(record.at((axis + len(PYTHON_RECORD)) * 8).load(I64)))

    made.store(arguments.at(8).load(POINTER))
    fresh = made.load(I64).equals(word("none"))
    with ir.when(fresh):
        sizes = Variable(rows.splat(1).shuffle((0, 1), word("outputs").splat(1)))
        api("Py_IncRef", word("float32"))  # PyArray_Empty takes over a reference
        made.store(api("PyArray_Empty", ir.constant(I32, 2), sizes.address, word("float32"), ir.constant(I32, 0)))
        ir.return_if(made.load(I64).equals(0), -1)
    out, out_shape = array(made.load(POINTER), 2, CONTIGUOUS | WRITABLE)
    require(out_shape.load(I64).equals(rows) & out_shape.at(8).load(I64).equals(word("outputs")))
    # An error names the feature at fault, which an overlapping `out` could have overwritten by then.
    require((features + rows * word("inputs") * 4 <= out) | (out + rows * word("outputs") * 4 <= features))

    # One row keeps the GIL: getting it back from another thread can take milliseconds.
    thread = Variable(ir.constant(POINTER, 0))
    with ir.when(rows > 1):
        thread.value = api("PyEval_SaveThread")
    status = word("function", POINTER).invoke(word("context"), features, out, rows)
    with ir.when(rows > 1):
        api("PyEval_RestoreThread", thread.value)
    with ir.when(fresh):
        ir.return_if(status.equals(Status.DONE.value), -1)
        api("Py_DecRef", made.load(POINTER))
    return status
