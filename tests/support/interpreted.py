"""Run the GPU kernels' own source on the CPU, through Triton's interpreter.

Triton chooses between compiling and interpreting when it is imported, so the functions here run in `process()`.
The interpreter knows nothing of warps, registers or caches. It checks arithmetic, indexing and the protocol.
"""

import functools
import multiprocessing
import os
import random
import re
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _interpret)


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    sys.setswitchinterval(2e-4)


def run_ptx(text: str, inputs: list[np.ndarray]) -> np.ndarray:
    """The few instructions that the kernels write inline, as the PTX ISA defines them."""

    def bytes_of(word):
        return (word[..., None] >> 8 * np.arange(4)) & 255

    def prmt(a, b, selector):
        nibbles = (selector[..., None] >> 4 * np.arange(4)) & 15
        picked = np.take_along_axis(np.concatenate([bytes_of(a), bytes_of(b)], -1), nibbles & 7, -1)
        return (np.where(nibbles & 8, (picked >> 7) * 255, picked) << 8 * np.arange(4)).sum(-1)

    instructions = {
        "mov.b32": lambda a: a,
        "and.b32": np.bitwise_and,
        "or.b32": np.bitwise_or,
        "shr.u32": np.right_shift,
        "prmt.b32": prmt,
        "dp4a.s32.s32": lambda a, b, c: (((bytes_of(a) ^ 128) - 128) * ((bytes_of(b) ^ 128) - 128)).sum(-1) + c,
    }
    registers = {f"${place}": value.astype(np.int64) & 0xFFFFFFFF for place, value in enumerate(inputs, 1)}
    for statement in text.strip("{} \n").split(";"):
        if statement.strip() and not statement.strip().startswith(".reg"):
            name, target, *sources = re.split(r"[\s,]+", statement.strip())
            values = [registers[source] if source in registers else int(source, 0) for source in sources]
            registers[target] = instructions[name](*values) & 0xFFFFFFFF
    return registers["$0"].astype(np.uint32).view(np.int32)


@functools.cache
def _concurrent_interpreter():
    """Make each block a thread, whose stores land in two parts and whose polls take uneven times."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle, local = interpreter.InterpreterBuilder, interpreter.TensorHandle, threading.local()
    load, store = builder.create_masked_load, builder.create_masked_store

    def uneven_load(self, pointers, mask, other, *settings):
        if any(setting is True for setting in settings):  # volatile
            time.sleep(random.uniform(0, 4e-3))
        return load(self, pointers, mask, other, *settings)

    def torn_store(self, pointers, values, mask, *settings):
        first = np.random.default_rng().random(mask.data.shape) < 0.5
        for part in (first, ~first):
            store(self, pointers, values, handle(mask.data & part, mask.dtype), *settings)
            time.sleep(random.uniform(0, 4e-3))

    def inline_asm(self, text, constraints, values, *_):
        assert constraints.split(",") == ["=r"] + ["r"] * len(values)
        result = handle(run_ptx(text, [value.data for value in values]), tl.int32)
        return type("Call", (), {"get_result": lambda self, index: result})()

    builder.create_masked_load, builder.create_masked_store, builder.create_inline_asm = (
        uneven_load,
        torn_store,
        inline_asm,
    )
    builder.grid_idx = property(lambda _: local.block)
    tl.constexpr.__getattr__ = lambda self, name: getattr(self.value, name)  # the compiler looks through it too
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)

    def scalar(value, kind, dtype):
        return tl.tensor(handle(np.array([value], dtype), kind), kind)

    def run_block(plan, block, parameters):
        from sparsegate.engines.gpu.resident.kernel import serve

        local.block = (block, 0, 0)
        kinds = [tl.int64, tl.int64, tl.int64, tl.int32]
        pointers = [scalar(at, tl.pointer_type(kind), np.uint64) for at, kind in zip(parameters, kinds, strict=False)]
        serve(*pointers, scalar(parameters[4], tl.int64, np.int64), plan)

    return run_block


def resident(folder, layers, plan, features, idle_polls=None):
    """The product's host code against the kernel's source. With `idle_polls`, the kernel idles out between rows."""
    import stand_in_driver

    with pytest.MonkeyPatch.context() as patch:
        driver, errors = stand_in_driver.Driver(patch), []
        patch.setattr(threading, "excepthook", lambda failure: errors.append(failure.exc_value))
        run_block, rows = _concurrent_interpreter(), []
        with driver.load(folder, layers, plan, functools.partial(run_block, plan)) as engine:
            engine.launcher.timeout = 60
            engine.launcher.idle_polls = idle_polls or 10_000
            try:
                for sample in features:
                    rows.append(engine(sample[None]))
                    deadline = time.monotonic() + 60
                    while idle_polls and driver.running() and time.monotonic() < deadline:
                        time.sleep(0.01)
            finally:
                if errors:
                    raise errors[0]
        assert not driver.running()
        assert not driver.faults
        return np.concatenate(rows), driver.launches


def semi_structured(model, kinds, tiling, features, folded_relu=False):
    """The engine on CPU tensors. cuSPARSELt's product is replaced by what its manual says that it computes.

    With no `kinds`, each layer takes the last that it is offered.
    """
    import tiered_models
    import torch
    from triton.runtime import interpreter

    from sparsegate.engines.engine import Options
    from sparsegate.engines.gpu.interpreter import chains_of
    from sparsegate.engines.gpu.semi_structured.engine import SemiStructuredEngine
    from sparsegate.engines.gpu.semi_structured.network import Kernel, Network
    from sparsegate.engines.lowering import lower

    def floats(factor):
        """The interpreter holds a bfloat16 as its bits, and would multiply those."""
        if factor.data.dtype == np.float16:
            return factor.data.astype(np.float32)
        return (factor.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)

    def dot(self, a, b, sums, *_):
        return interpreter.TensorHandle(floats(a) @ floats(b) + sums.data, sums.dtype)

    interpreter.InterpreterBuilder.create_dot = dot
    torch._cslt_compress, torch._cslt_sparse_mm = torch.clone, sparse_product
    graph = lower(model)
    offered = [layer.kinds() for chain in chains_of(graph) for layer in Network(chain.layers, "cpu").layers]
    kinds = kinds or [choices[-1] for choices in offered]
    assert all(kind in choices for kind, choices in zip(kinds, offered, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        tiered_models.torch_on_the_cpu(patch)
        kernels = {len(features): [Kernel(kind, tiling=tiling) for kind in kinds]}
        engine = SemiStructuredEngine(graph, kernels, Options(), folded_relu)
        if folded_relu:
            patch.setattr(torch.Tensor, "clamp_min_", lambda *_: pytest.fail("a ReLU made a pass of its own"))
        return engine(features), engine.layers()


def sparse_product(weight, columns, bias, alpha, out_dtype, transpose_result, *algorithm):
    import torch

    # The real operator's own rules for types and shapes, from its meta kernel.
    ghosts = [value if value is None else value.to("meta") for value in (weight, columns, bias, alpha)]
    shape = torch.ops.aten._cslt_sparse_mm(*ghosts, out_dtype, transpose_result, *algorithm).shape
    assert not columns.is_contiguous(), "INT8 needs the dense matrix in column order"
    assert not any(size % 32 for size in (*weight.shape, columns.shape[1]))
    sums = weight.double() @ columns.double()
    sums = sums if alpha is None else sums * alpha[:, None]
    sums = sums if bias is None else sums + bias[:, None]
    result = sums.round().clamp(-128, 127).to(torch.int8) if out_dtype is None else sums.to(out_dtype)
    result = result.t().contiguous() if transpose_result else result
    assert result.shape == shape
    return result
