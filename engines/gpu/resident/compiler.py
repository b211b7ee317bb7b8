"""Compile the kernel for a card, which need not be present, and keep the first plan that stays in registers."""

import pickle
import re
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sparsegate.engines.cuda import Gpu
from sparsegate.engines.errors import HostLacks, Unsupported
from sparsegate.engines.gpu.resident import kernel
from sparsegate.engines.gpu.resident.plan import KernelPlan, candidates
from sparsegate.engines.gpu.resident.program import Program, layers_of

POINTERS = {"inbox": "*i64", "outbox": "*i64", "mail": "*i64", "weights": "*i32"}
COMPILE_SECONDS = 60  # of CPU time for one plan, which usually takes a few


@dataclass(frozen=True)
class CompiledKernel:
    plan: KernelPlan
    cubin: bytes
    name: str
    parameters: int  # ours, then pointers to scratch memory that Triton adds and this kernel never uses
    registers: int  # for each thread
    spilled: int  # bytes of each thread's stack and local memory
    shared_memory: int


def fit(program: Program, gpu: Gpu) -> CompiledKernel:
    for plan in candidates(program, gpu.multiprocessors):
        if not _compiles_in_time(plan, gpu.arch):
            continue
        compiled = compile_plan(plan, gpu.arch)
        # The driver keeps a kilobyte of shared memory for each block.
        if not compiled.spilled and plan.team.blocks * (compiled.shared_memory + 1024) <= gpu.shared_memory:
            return compiled
    layers = layers_of(program)
    largest = max(layers, key=lambda layer: layer.weight.nbytes)
    raise Unsupported(
        f"the model's {sum(layer.weight.nbytes for layer in layers) / 1e6:.1f} MB of weights do not fit in the "
        f"registers of the {gpu.name}'s {gpu.multiprocessors} multiprocessors, even with 2:4 layers packed. "
        f"The largest layer is '{largest.name}', {largest.weight.dtype} {largest.weight.shape}. "
        "Use a smaller recipe, or another target"
    )


def _compiles_in_time(plan: KernelPlan, arch: int) -> bool:
    """Fill Triton's cache from a process that can be stopped.

    A layout that copies a tile into every thread keeps the compiler busy for minutes, and could only spill.
    """
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=pickle.dumps((plan, arch)), capture_output=True)
    if done.returncode > 0:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HostLacks(f"Triton {triton.__version__} cannot compile the resident kernel for sm_{arch}: {reason}")
    return done.returncode == 0


def triton_kernel(plan: KernelPlan, arch: int) -> Any:
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(POINTERS))}
    source = ASTSource(kernel.serve, {**POINTERS, "patience": "i64", "plan": "constexpr"}, {"plan": plan}, aligned)
    # Unless told how many registers it may have, the assembler spills to make room for one more block.
    options = {"num_warps": plan.team.warps, "maxnreg": plan.team.registers, "enable_fp_fusion": True}
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


def compile_plan(plan: KernelPlan, arch: int) -> CompiledKernel:
    built = triton_kernel(plan, arch)
    declared = re.findall(r"\.entry \w+\(([^)]*)\)", built.asm["ptx"])[0]
    parameters = re.findall(r"\.param (\S+)", declared)
    if set(parameters) != {".u64"} or built.metadata.global_scratch_size:
        raise HostLacks(f"Triton {triton.__version__} gives the resident kernel parameters that sparsegate cannot pass")
    registers, spilled = resources(built.asm["cubin"])
    return CompiledKernel(
        plan, built.asm["cubin"], built.metadata.name, len(parameters), registers, spilled, built.metadata.shared
    )


def resources(cubin: bytes) -> tuple[int, int]:
    """A thread's registers and spilled bytes, as the machine code declares them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    amounts = {name: int(amount) for name, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return amounts["REG"], amounts["STACK"] + amounts["LOCAL"]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (COMPILE_SECONDS, COMPILE_SECONDS))
    try:
        triton_kernel(*pickle.load(sys.stdin.buffer))
    except triton.CompilationError as error:
        cause: BaseException = error
        while cause.__cause__:  # the outer errors only point at the calls that led to it
            cause = cause.__cause__
        sys.exit(str(cause))
