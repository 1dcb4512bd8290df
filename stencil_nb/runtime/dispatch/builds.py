"""The build cache: a lowered program keeps its machine code for each target and set of options.

A named target waits for what is missing. `auto` has it made in the background, and is told `Deferred`.
"""

import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

from stencil_nb.compile.errors import Decline
from stencil_nb.compile.float_errors import recording_errors
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.runtime.dispatch.lowering import Build, Lowered, lower
from stencil_nb.runtime.dispatch.obstacles import Bystanders, in_the_process
from stencil_nb.runtime.dispatch.outcomes import Analysis, Captured, Deferred
from stencil_nb.runtime.session.error_state import error_state
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Target, load_backend, target_named
from stencil_nb.runtime.session.tier_up import Outlook
from stencil_nb.system.background import Job, worker
from stencil_nb.system.locks import COMPILER_LOCK, uninterrupted
from stencil_nb.system.pacing import give_way

_CPU_MODULES = (
    "llvmlite.binding",
    "stencil_nb.compile.schedule.cpu.pipeline",
    "stencil_nb.compile.backends.numba",
)
"""The CPU back end, in pieces that each import briefly."""
_IMPORT_SECONDS = 0.07 if __spec__.cached and os.path.exists(__spec__.cached) else 0.17
"""With the first use of LLVM. It takes longer where Python keeps no bytecode."""


_Test = Callable[[Lowered], str]
"""Why the code could not run, so that it is not worth compiling."""


class _BuildKey(NamedTuple):
    target: Target
    threads: int
    fast_math: bool
    settings: ScheduleSettings
    device: object


def build_key(session: Session, program: Program, is_contended: bool) -> _BuildKey:
    target, settings = session.target, session.options.settings
    if program.on_device and session.tier_up:
        number = sys.modules["cupy"].cuda.runtime.getDevice()  # The background has a current one of its own.
        target = target_named(f"cupy:{number}" if number else "cupy")
    if is_contended and not (program.sharded or target.device_library):
        settings = replace(settings, has_other_writers=True)
    return _BuildKey(target, session.threads, session.options.fast_math, settings, target.default_device())


def warm_up_when_idle() -> None:
    """Load the CPU back end and its routines in the background."""
    worker.submit(Job(lambda: _cpu_backend().warm_up()))


def _cpu_backend() -> ModuleType:
    for name in _CPU_MODULES:
        give_way()
        module = importlib.import_module(name)
    return module


def lowered_from(session: Session, captured: Captured, look_around: Callable[[], Bystanders]) -> Analysis:
    """Still `captured`, while the passes are running in the background."""
    if not session.tier_up:
        with session.clock.analysing(), COMPILER_LOCK:
            return recording_errors().run(_lowered, captured)
    for begun in list(captured.jobs):
        assert isinstance(begun, _BuildKey)
        return _in_the_background(session, captured, begun) or captured
    others = look_around()
    key, state = build_key(session, captured.capture.program, others.may_write), error_state()
    obstacle_to = functools.partial(in_the_process, session.options, state=state, others=others)
    return _in_the_background(session, captured, key, obstacle_to) or captured


def _lowered(captured: Captured) -> Lowered | Decline:
    lowered = lower(captured.capture)
    # A prefix would need another capture. The statements are then offered one by one.
    return lowered if isinstance(lowered, Lowered | Decline) else Decline("these do not compile together")


def build_for(session: Session, lowered: Lowered, is_contended: bool = False) -> Build | Deferred:
    key = build_key(session, lowered.program, is_contended)
    if key not in lowered.builds and session.tier_up:
        if not _in_the_background(session, lowered, key):
            return Deferred(lowered.capture.count)
    elif key not in lowered.builds:
        with session.clock.analysing(), COMPILER_LOCK:
            if key not in lowered.builds:  # Another thread may have compiled it while this one waited.
                lowered.builds[key], seconds = _compile(lowered.program, key)
                session.report.compile_seconds += seconds
    return lowered.builds[key]


def _in_the_background(
    session: Session, source: Captured | Lowered, key: _BuildKey, obstacle_to: _Test = lambda lowered: ""
) -> Lowered | Decline | None:
    """None until the work is done. A failure is raised once, and the next run tries again."""
    assert session.tier_up
    if key not in source.jobs:
        source.jobs[key] = Job(lambda: recording_errors().run(_lower_and_build, source, key, obstacle_to))
    job, estimates, loop = source.jobs[key], source.estimates, (session.tier_up.loops or [Outlook()])[-1]
    if not job.done.is_set():
        saving = estimates.saving(loop.seconds_each, loop.has_launches)
        if saving > 0:
            session.tier_up.loading_seconds = _IMPORT_SECONDS * (_CPU_MODULES[-1] not in sys.modules)
            session.tier_up.urge(job, estimates.compile_seconds, saving)
        if not job.done.is_set():
            return None
    source.jobs.pop(key, None)
    session.report.compile_seconds += job.seconds
    return job.result()


def _lower_and_build(source: Captured | Lowered, key: _BuildKey, obstacle_to: _Test) -> Lowered | Decline:
    lowered = _lowered(source) if isinstance(source, Captured) else source
    if isinstance(lowered, Lowered) and not obstacle_to(lowered):
        program = lowered.program
        if not program.on_device:
            _cpu_backend()
            lowered.builds[key], _ = _compile(program, key)
        elif program.loop:
            name = ":".join(filter(None, (key.target.family, key.target.place)))
            lowered.builds[key] = replace(_compile(program, key)[0], target=name)
    return lowered


def _compile(program: Program, key: _BuildKey) -> tuple[Build, float]:
    target, start = key.target, time.perf_counter()
    with uninterrupted():
        backend = load_backend(target_named("mpi") if program.sharded else target)
        # An inspector holds only scalars, which no device runs as well as the host does.
        host = load_backend(target_named("numba")) if program.inspector else backend
    loading = time.perf_counter() - start
    main = backend.build(program, target.place, key.threads, key.fast_math, key.settings)
    inspector = host.build(program.inspector, "", 1, False, ScheduleSettings()) if program.inspector else None
    compiling = main.compile_seconds + (inspector.compile_seconds if inspector else 0)
    return Build(main, inspector), compiling and compiling + loading
