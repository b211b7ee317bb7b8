"""The `resident` target: a kernel that is launched once, keeps the weights on chip and polls pinned memory."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from sparsegate.engines import cuda
from sparsegate.engines.cuda import stamp
from sparsegate.engines.engine import LayerRun, Options
from sparsegate.engines.gpu.resident.plan import KernelPlan, Launch
from sparsegate.engines.gpu.resident.program import Program, layers_of, program_of
from sparsegate.engines.gpu.resident.weights import arrange
from sparsegate.engines.graph import Linear
from sparsegate.engines.tiered import TieredEngine

if TYPE_CHECKING:
    from sparsegate.engines.gpu.resident.compiler import CompiledKernel

SERVES_DENSE = False  # the registers are full, and two kernels cannot stay on the card together
CUBIN, WEIGHTS = "kernel.cubin", "weights.bin"


def unavailable() -> str | None:
    return cuda.lacks()


def build(model: Path, folder: Path, options: Options) -> None:
    from sparsegate.engines.lowering import lower

    gpu, graph = cuda.require("triton"), lower(model, merged=False)
    program = program_of(graph)
    from sparsegate.engines.gpu.resident.compiler import fit

    write(folder, gpu, program, graph.input_shape, fit(program, gpu))


def write(
    folder: Path, gpu: cuda.Gpu, program: Program, input_shape: tuple[int, ...], compiled: "CompiledKernel"
) -> None:
    plan = compiled.plan
    (folder / CUBIN).write_bytes(compiled.cubin)
    arrange(program, plan).tofile(folder / WEIGHTS)
    sizes = (plan.inbox.count, plan.outbox.count, plan.outbox.size, plan.mail_words)
    launch = Launch(compiled.name, compiled.parameters, plan.blocks, plan.threads, compiled.shared_memory, *sizes)
    runs = [asdict(run) for run in _layer_runs(layers_of(program), plan)]
    stamp.write(
        folder, gpu, {}, launch=asdict(launch), input_shape=input_shape, registers=compiled.registers, layers=runs
    )


def load(model: Path, folder: Path, options: Options) -> TieredEngine:
    details = stamp.read(folder, cuda.require(), {})
    from sparsegate.engines.gpu.resident.engine import ResidentEngine
    from sparsegate.engines.gpu.resident.launcher import Launcher

    launcher = Launcher(Launch(**details["launch"]), (folder / CUBIN).read_bytes(), (folder / WEIGHTS).read_bytes())
    runs = [LayerRun(**run) for run in details["layers"]]
    return ResidentEngine(launcher, tuple(details["input_shape"]), runs, options)


def _layer_runs(layers: Sequence[Linear], plan: KernelPlan) -> list[LayerRun]:
    places = [f"{stage.blocks} blocks of {stage.rows} rows" for stage in plan.spread] + ["block 0"] * len(plan.local)
    return [
        LayerRun(layer.name, "int8" if stage.int8 else "fp32", "yes" if stage.tiles > 1 else "no", f"resident, {place}")
        for layer, stage, place in zip(layers, plan.spread + plan.local, places, strict=True)
    ]
