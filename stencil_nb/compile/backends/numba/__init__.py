"""Serial, vectorised kernels, and a driver that each of our own threads runs."""

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.codegen.driver import generate
from stencil_nb.compile.backends.numba.run.executable import Executable
from stencil_nb.compile.backends.printer import quoting
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.schedule.cpu.pipeline import pipeline as pipeline
from stencil_nb.compile.schedule_settings import ScheduleSettings


def listing(program: Program, stage: str, place: str, settings: ScheduleSettings) -> str:
    functions = generate(program, settings).sources
    if stage == "asm":
        functions = [quoting("#", source) + jit.assembly(source) for source in functions]
    return "\n\n".join(functions)


def warm_up() -> None:
    """Load LLVM, and the routines that every program needs."""
    jit.compile_functions(["submit", "sweep", "copy"])


def build(
    program: Program, place: str, threads: int, fast_math: bool, settings: ScheduleSettings
) -> Executable:
    return Executable(program, threads, fast_math, settings)
