"""CUDA C, which is also HIP. CuPy runs it on a GPU, and an emulator on the CPU."""

from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.cuda.executable import Executable
from stencil_nb.compile.backends.cuda.module import Module
from stencil_nb.compile.ir.nodes import Program


def listing(program: Program, stage: str, place: str) -> str:
    if stage != "ptx":
        return Module(program).listing
    from stencil_nb.compile.backends.cuda import nvrtc

    return nvrtc.annotated_ptx(Module(program).source, availability.architecture(place))


def build(program: Program, place: str, threads: int, fast_math: bool) -> Executable:
    return Executable(program, availability.hardware(place), fast_math)
