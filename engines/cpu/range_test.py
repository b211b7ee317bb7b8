"""The `cpu` target's test of a proven range, for other targets. In NumPy it takes longer than a small model does."""

import math
from collections.abc import Callable

from sparsegate.engines.cpu import ir, isa, machine_code
from sparsegate.engines.cpu.abi import Status
from sparsegate.engines.cpu.ir import I64, POINTER, Function, Index, Value
from sparsegate.engines.cpu.kernels import ranges
from sparsegate.engines.cpu.kernels.python_entry import python_entry
from sparsegate.engines.cpu.python_call import python_call
from sparsegate.engines.engine import Floats, Options
from sparsegate.engines.tiers import ProvenRange


def if_inside(proven: ProvenRange, options: Options, then: Function | None = None) -> Function:
    """A function of (context, features, out, samples) that goes on to `then` if every sample is surely inside.

    Otherwise it gives DECLINED. That includes rows within rounding of the radius, which `proven.contains` must settle.
    """
    path, features = isa.available()[0], len(proven.low)

    def guarded(context: Value, x: Value, out: Value, samples: Value) -> Index:
        bounds = ir.table("range", ranges.packed(proven, proven.sure_sum_of_squares).tobytes())
        with ir.loop(samples) as number:
            sample = x.at(number * (4 * features * options.window))
            inside = ranges.contains(path, features, options.window, options.features_first, bounds, sample)
            ir.return_if(inside.equals(0), Status.DECLINED.value)
        return then(context, x, out, samples) if then else Status.DONE.value

    return ir.define(path, guarded, [POINTER] * 3 + [I64], "if_inside")


def range_test(proven: ProvenRange | None, options: Options, shape: tuple[int, ...]) -> Callable[[Floats], bool]:
    """Tells whether a batch is contiguous float32 of that shape, and surely inside or, with no range, finite."""
    function = if_inside(proven, options) if proven else _if_finite()
    call = python_call(machine_code.loaded(function, python_entry()), function.name, math.prod(shape), shape, outputs=0)
    return lambda features: call(features, None).__class__ is not int


def _if_finite() -> Function:
    """Its context is the count of floats in a sample, so all shapes share the code."""

    def test(floats: Value, x: Value, _: Value, samples: Value) -> Index:
        ir.return_if(ranges.not_finite(x, samples * floats), Status.DECLINED.value)
        return Status.DONE.value

    return ir.define(isa.available()[0], test, [I64, POINTER, POINTER, I64], "if_finite")
