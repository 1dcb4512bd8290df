"""LLVM itself: from a module's text to an object file, and from that to an address."""

import atexit
import enum
import functools

from llvmlite import binding

from stencil_nb.compile.backends.numba.llvm.processor import Processor, host
from stencil_nb.system.background import worker
from stencil_nb.system.locks import LLVM_LOCK

atexit.register(LLVM_LOCK.acquire)  # The exit could find LLVM's state half changed, as a fork could.


_IS_LLVM_15 = binding.llvm_version_info[0] == 15
"""That of Numba 0.61, which Colab has."""


class Effort(enum.Enum):
    LEAST = enum.auto()
    """For a driver that only launches kernels."""
    REGISTERS = enum.auto()
    """Good instructions and registers, for code whose vectors and invariants are explicit."""
    LOOPS = enum.auto()
    """LLVM's own pipeline, for loops over single elements."""


def _target_machine(processor: Processor, level: int) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(processor.triple)
    relocation = (
        "static" if target.name.startswith("x86") else "pic" if target.name.startswith("ppc") else "default"
    )
    return target.create_target_machine(processor.name, processor.features, level, relocation, jit=True)


_shared_target_machine = functools.cache(_target_machine)


def _parsed(text: str) -> binding.ModuleRef:
    """In a context of its own. Numba's code needs typed pointers on LLVM 15, and ours has opaque ones."""
    if _IS_LLVM_15:
        return binding.parse_assembly(text, binding.ContextRef(binding.ffi.lib.LLVMPY_ContextCreate(True)))
    return binding.parse_assembly(text, binding.create_context())


def _prepared(
    text: str, processor: Processor, effort: Effort
) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    machine = _shared_target_machine(processor, 0 if effort is Effort.LEAST else 2)
    head = f'target triple = "{processor.triple}"\ntarget datalayout = "{_layout(processor)}"\n'
    module = _parsed(head + text)
    module.verify()  # LLVM would abort the process.
    if effort is Effort.REGISTERS:
        _promote_to_registers(module, machine)
    elif effort is Effort.LOOPS:
        builder = _pass_builder(machine)
        passes = builder.getModulePassManager()
        with worker.without_the_gil():
            passes.run(module, builder)
    return module, machine


def _pass_builder(machine: binding.TargetMachine) -> binding.PassBuilder:
    return binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))


def _promote_to_registers(module: binding.ModuleRef, machine: binding.TargetMachine) -> None:
    """On LLVM 15, llvmlite offers this pass only in the legacy pass manager."""
    passes = binding.create_module_pass_manager() if _IS_LLVM_15 else binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module) if _IS_LLVM_15 else passes.run(module, _pass_builder(machine))


@functools.cache
def _layout(processor: Processor) -> str:
    return str(_shared_target_machine(processor, 2).target_data)


def object_code(text: str, processor: Processor, effort: Effort) -> bytes:
    with LLVM_LOCK:
        module, machine = _prepared(text, processor, effort)
        with module, worker.without_the_gil():
            return bytes(machine.emit_object(module))


def assembly(text: str, processor: Processor, effort: Effort) -> str:
    with LLVM_LOCK:
        module, machine = _prepared(text, processor, effort)
        with module:
            return str(machine.emit_assembly(module))


@functools.cache
def _engine() -> binding.ExecutionEngine:
    """It keeps all the code for as long as the process lives."""
    binding.check_jit_execution()
    return binding.create_mcjit_compiler(_parsed(""), _target_machine(host(), 0))


_addresses: dict[str, int] = {}


def load(files: dict[str, bytes], externals: dict[str, int]) -> list[int]:
    """The address of each file's function. `externals` are the symbols that they need, beyond C's library.

    Functions that are loaded together share their pages.
    """
    with LLVM_LOCK:
        engine, new = _engine(), [symbol for symbol in files if symbol not in _addresses]
        for name, address in externals.items():
            binding.add_symbol(name, address)
        for symbol in new:
            engine.add_object_file(binding.ObjectFileRef.from_data(files[symbol]))
        engine.finalize_object()
        _addresses.update({symbol: int(engine.get_function_address(symbol)) for symbol in new})
        return [_addresses[symbol] for symbol in files]
