"""Serial, vectorised Numba kernels, and a driver that each of our own threads runs."""

from stencil_nb.compile.backends.numba.driver import Driver
from stencil_nb.compile.backends.numba.executable import Executable
from stencil_nb.compile.ir.nodes import Program


def listing(program: Program, stage: str, place: str) -> str:
    driver = Driver(program)
    return "\n\n".join([*(kernel.source for kernel in driver.kernels), driver.source])


def build(program: Program, place: str, threads: int, fast_math: bool) -> Executable:
    return Executable(program, threads, fast_math)
