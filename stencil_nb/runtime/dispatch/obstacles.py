"""Why code that compiles must not run compiled just now. Each test gives a reason, or "" if there is none."""

import os
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.region import Capture
from stencil_nb.compile.capture.state.ownership import is_private
from stencil_nb.compile.errors import Reason, TargetError
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.reach.sharing import threads_may_reach
from stencil_nb.runtime.session.concurrency import ConcurrentCode
from stencil_nb.runtime.session.error_state import ErrorState
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options, Target, target_named

_first_users: dict[str, int] = {}
"""For each device library, the process that first used it."""


def in_the_arrays(session: Session, lowered: Lowered) -> str:
    program = lowered.program
    takes_cupy_arrays = session.target.takes_cupy_arrays or (session.tier_up and program.loop)
    if program.on_device and (session.options.check or not takes_cupy_arrays):
        return "CuPy arrays compile only on the target cupy, without check, or in a whole loop under auto"
    if program.sharded and (session.options.check or session.target.copies_arrays):
        return "distributed arrays compile only on the targets auto, numba and mpi, and without check"
    if session.options.check and lowered.capture.channels:
        return "check cannot print, append or draw twice"
    return ""


class Bystanders(NamedTuple):
    """Who else may use a region's variables while it runs."""

    concurrent: ConcurrentCode
    mapped: set[Buffer]
    """The inputs that lie in a file or in shared memory, where another process may write."""
    threads_reach_arrays: bool

    @property
    def may_write(self) -> bool:
        return self.threads_reach_arrays or bool(self.mapped)


def bystanders_of(session: Session, capture: Capture, values: list[Any], looks_closely: bool) -> Bystanders:
    """Without a close look, any thread of the user's is taken to reach the arrays."""
    concurrent = session.concurrent_code(capture.program)
    mapped = {
        buffer
        for buffer, (entry, _) in capture.arrays.items()
        if type(array := values[entry]) is np.ndarray and array.base is not None and not is_private(array)
    }
    arrays = (values[entry] for entries in capture.members.values() for entry in entries)
    may_reach = concurrent.has_threads and (not looks_closely or threads_may_reach(arrays))
    return Bystanders(concurrent, mapped, may_reach)


def in_the_process(options: Options, lowered: Lowered, state: ErrorState, others: Bystanders) -> str:
    """In the floating-point settings, or in what other threads, processes and signal handlers could see."""
    target, can_raise = target_named(options.target), state.can_raise and lowered.hazards.can_warn
    if state.minds_underflow or (target.has_gpu_ranks and FloatError.UNDERFLOW in state.watched):
        return Reason(
            "np.errstate asks for underflows, which compiled code does not report",
            'Add under="ignore" to it.',
        )
    has_no_flags = not (target.has_float_flags or lowered.program.on_device)  # CuPy's own never raise.
    if can_raise and has_no_flags and lowered.may_hide_errors:
        return "floating-point errors are set to raise, and on this target one could go unseen"
    if lowered.has_long_steps and (others.concurrent or others.mapped):
        return Reason(
            "another thread, process or signal handler could not be heard during its inner loop",
            "Give the inner loop a limit, as in `for k in range(1000)` with a `break`.",
        )
    if not others.may_write or (target.copies_arrays and not options.check):
        return ""
    undone = lowered.footprint.stores if can_raise or options.check else lowered.at_risk or ()
    if not others.mapped.isdisjoint(undone):
        return Reason(
            "a step may have to be undone, and it writes to a file or to shared memory",
            "Work on a copy in memory, and write it back after the loop.",
        )
    if undone and others.threads_reach_arrays and not (lowered.footprint.is_exact or options.strict):
        return Reason(
            "a step may have to be undone, which could undo another thread's writes too",
            "If no other thread writes to these arrays, pass --strict.",
        )
    return ""


def is_forked(target: Target) -> bool:
    """A forked child lacks the threads of XLA and of a GPU's driver, and would wait for them for ever."""
    library = "" if target.is_emulated else target.device_library
    return bool(library) and _first_users.setdefault(library, os.getpid()) != os.getpid()


def raise_if_forked(target: Target) -> None:
    if is_forked(target):
        library = target.device_library
        raise TargetError(
            f"{library} cannot run here, because this process was forked from one that had used it. "
            'Start processes with multiprocessing.get_context("spawn"), or use the target numba.'
        )
