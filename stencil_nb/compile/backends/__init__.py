"""What the runtime asks of a back end. Each is a module of this package, named after its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir.nodes import Buffer, Program, Var


class Request(IntEnum):
    """What the host wants of code that is running."""

    CONTINUE = 0
    PAUSE = 1
    """Return after this trip of the outermost loop."""
    ABANDON = 2
    """Return at the next trip of any loop."""


@dataclass(frozen=True)
class KernelSummary:
    name: str
    spans: tuple[Span, ...]
    reason: str


class Launch(Protocol):
    """One run of a program. A loop goes on from where the last call left it."""

    ended: bool
    """The loop has ended by its own condition."""
    abandoned: bool
    """A trip was left part way: on request, or at a failed check."""
    failed: bool
    """It was a check."""
    interruption: BaseException | None
    """What a signal handler raised meanwhile, for the host to raise once the variables are bound."""
    stored: bool
    """Every output is up to date."""

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        """Run the first of these trips, or more, and return how many finished.

        With `final`, the last of `counters` stores every output. `request` is asked every few milliseconds.
        """

    def checkpoint(self) -> Callable[[], None]:
        """A function that brings back the present state, apart from the contents of the inputs."""

    def scalar(self, variable: Var) -> Any: ...

    def array(self, buffer: Buffer) -> np.ndarray: ...


class Executable(Protocol):
    kernels: Sequence[KernelSummary]
    threads: int
    compile_seconds: float

    def start(self, scalars: dict[Var, Any], arrays: dict[Buffer, tuple[np.ndarray, int]]) -> Launch:
        """Each buffer is given as an array and the bytes from its address to the buffer's."""


class Backend(Protocol):
    def source(self, program: Program) -> str:
        """The generated code, for reading."""

    def build(self, program: Program, threads: int, fast_math: bool) -> Executable: ...
