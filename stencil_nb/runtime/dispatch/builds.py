"""The build cache: a lowered program keeps its machine code for each target and set of options."""

import time
from collections.abc import Hashable
from dataclasses import replace

from stencil_nb.compile.capture.region import Capture
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.runtime.dispatch.lowering import Build, Lowered, Prefix, lower
from stencil_nb.runtime.dispatch.outcomes import Analysis, NotProfitable, Skip
from stencil_nb.runtime.session.auto_policy import compile_seconds
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import load_backend, target_named
from stencil_nb.system.locks import COMPILER_LOCK, uninterrupted


def lower_or_defer(session: Session, capture: Capture) -> Analysis | Prefix:
    return lower(capture)


def caught_up(session: Session, analysis: Analysis, waits: bool = False) -> Analysis:
    return analysis


def build_key(session: Session, settings: ScheduleSettings) -> Hashable:
    options = session.options
    return options.target, session.threads, options.fast_math, settings, session.target.default_device()


def build_for(session: Session, lowered: Lowered, is_contended: bool = False) -> Build | Skip:
    """`NotProfitable` if the code has yet to be compiled, and `auto` cannot afford to compile it."""
    program, settings = lowered.program, session.options.settings
    if is_contended and not (program.sharded or session.target.device_library):
        settings = replace(settings, has_other_writers=True)
    key = build_key(session, settings)
    if build := lowered.builds.get(key):
        return build
    if session.tier_up and not session.tier_up.try_spend(compile_seconds(program, program.inspector)):
        return NotProfitable(lowered.capture.count)
    with session.clock.analysing(), COMPILER_LOCK:
        if key not in lowered.builds:  # Another thread may have compiled it while this one waited.
            lowered.builds[key] = _compile(session, program, settings)
    return lowered.builds[key]


def _compile(session: Session, program: Program, settings: ScheduleSettings) -> Build:
    target, start = session.target, time.perf_counter()
    with uninterrupted():
        backend = load_backend(target_named("mpi") if program.sharded else target)
        # An inspector holds only scalars, which no device runs as well as the host does.
        host = load_backend(target_named("numba")) if program.inspector else backend
    loading = time.perf_counter() - start
    main = backend.build(program, target.place, session.threads, session.options.fast_math, settings)
    inspector = host.build(program.inspector, "", 1, False, ScheduleSettings()) if program.inspector else None
    compiling = main.compile_seconds + (inspector.compile_seconds if inspector else 0)
    session.report.compile_seconds += compiling and compiling + loading
    return Build(main, inspector)
