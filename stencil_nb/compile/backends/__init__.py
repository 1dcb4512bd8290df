"""What the runtime asks of a back end. Each is a package in this one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from stencil_nb.compile.backends.mirrors import Device, Mirrors, Placement
from stencil_nb.compile.errors import Span
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir.nodes import Buffer, Program, Var
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.schedule_settings import ScheduleSettings


class Request(IntEnum):
    """What the host wants of code that is running."""

    CONTINUE = 0
    PAUSE = 1
    """Return after this iteration of the outermost loop."""
    ABANDON = 2
    """Return at the next iteration of any loop, or within a long kernel."""


@dataclass(frozen=True)
class KernelSummary:
    name: str
    spans: tuple[Span, ...]
    reason: str
    serial: tuple[Span, ...] = ()
    """The loops over elements that it runs on one thread of a GPU."""
    schedule: str = ""
    distribution: str = ""
    undistributed: str = ""
    iterations_in_a_pass: int = 1


class Launch(Protocol):
    """One run of a program. A loop goes on from where the last call left it."""

    ended: bool
    """The loop has ended by its own condition."""
    abandoned: bool
    """An iteration was left part way: on request, or at a failed check."""
    failed: bool
    """It was a check."""
    interruption: BaseException | None
    """What a signal handler raised meanwhile, for the host to raise once the variables are bound."""
    device_seconds: float
    """By a GPU's own clock."""
    stored: bool
    """Every output is up to date."""

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        """Run the first of these iterations, or more, and return how many finished.

        With `final`, the last of `counters` stores every output. `request` is asked every few milliseconds.
        """

    def checkpoint(self) -> Callable[[], None]:
        """A function that brings back the present state, apart from the user's own memory."""

    def float_errors(self) -> FloatError:
        """The signs since the last call. The first, and one after going back, only clear them."""

    def scalar(self, variable: Var) -> Any: ...

    def array(self, buffer: Buffer) -> np.ndarray: ...


class Executable(Protocol):
    threads: int
    compile_seconds: float

    @property
    def revision(self) -> Hashable:
        """It changes when `kernels` does."""

    @property
    def kernels(self) -> Sequence[KernelSummary]: ...

    @property
    def device(self) -> Device | None:
        """None where it works in the user's own memory."""

    def start(self, scalars: dict[Var, Any], arrays: dict[Buffer, Placement], mirrors: Mirrors) -> Launch: ...


class Backend(Protocol):
    def pipeline(self, settings: ScheduleSettings) -> Sequence[Pass]:
        """Its own, which follow those that all targets run."""

    def listing(self, program: Program, stage: str, place: str, settings: ScheduleSettings) -> str:
        """Generated code, for reading. `place` is what follows the colon in a target's name."""

    def build(
        self, program: Program, place: str, threads: int, fast_math: bool, settings: ScheduleSettings
    ) -> Executable: ...
