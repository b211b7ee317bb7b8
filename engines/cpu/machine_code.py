"""Join functions into one LLVM module, optimise it, and turn it into an object file."""

import functools
import platform
from collections.abc import Sequence

import llvmlite.binding as llvm

from sparsegate.engines.cpu import elf
from sparsegate.engines.cpu.data import SYMBOL, Data
from sparsegate.engines.cpu.ir import Function
from sparsegate.engines.cpu.library import Library


def object_file(exported: Sequence[Function], machine: str) -> bytes:
    sources = {name: text for function in exported for name, text in function.sources.items()}
    return _compiled(tuple(sources.values()), frozenset(function.name for function in exported), machine)


def loaded(*exported: Function, data: Data | None = None) -> Library:
    """A library of these functions alone, for this process."""
    return Library.from_bytes(
        elf.link(object_file(exported, platform.machine()), {SYMBOL: data.content if data else b""})
    )


@functools.lru_cache(32)  # weights are no part of the code, so candidates of one shape are compiled once
def _compiled(sources: tuple[str, ...], exported: frozenset[str], machine: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple, context = f"{machine}-unknown-linux-gnu", llvm.create_context()
    target = llvm.Target.from_triple(triple).create_target_machine(opt=2, reloc="pic", codemodel="small")
    with llvm.parse_assembly("", context) as module:
        for source in sources:
            module.link_in(llvm.parse_assembly(source, context))
        module.triple, module.data_layout = triple, str(target.target_data)
        for function in module.functions:
            if not function.is_declaration and function.name not in exported:
                function.linkage = "internal"
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(target, tuning)
        passes.getModulePassManager().run(module, passes)
        return bytes(target.emit_object(module))
