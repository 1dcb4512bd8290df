"""The JAX back end: print a program as ordinary JAX source, in a form that XLA compiles well.

1. `passes/` removes what JAX lacks: jumps out of loops, and memory that two names share.
2. `codegen/` prints one pure function. `patterns.py` chooses among equivalent forms for each platform.
3. `sharding/` takes over the printing of statements where there are several devices.
4. `run/` compiles the function, moves the arrays and launches. `support/` is what the printed code calls.

XLA does the fusion and the scheduling. Steps 1 to 3 work without JAX installed.
"""

import sys

from stencil_nb.compile.backends import Executable
from stencil_nb.compile.backends.xla import availability
from stencil_nb.compile.backends.xla.codegen.function import Function
from stencil_nb.compile.backends.xla.passes.pipeline import xla_passes
from stencil_nb.compile.backends.xla.patterns import patterns_for
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes.pipeline import Pass, run_passes
from stencil_nb.compile.schedule_settings import ScheduleSettings


def pipeline(settings: ScheduleSettings) -> list[Pass]:
    return xla_passes()


def listing(program: Program, stage: str, place: str, settings: ScheduleSettings) -> str:
    if stage == "jax":
        has_jax = sys.modules.get("jax") and not availability.obstacle(place)
        devices = len(availability.chosen_devices(place)) if has_jax else 1
        return Function(
            run_passes(program, pipeline(settings)), patterns_for(place or "cpu"), devices=devices
        ).source
    if reason := availability.obstacle(place if stage == "hlo" else ""):
        raise ValueError(reason)
    from stencil_nb.compile.backends.xla.run import compiling

    return compiling.optimised_hlo(program, place) if stage == "hlo" else compiling.stablehlo(program, place)


def build(
    program: Program, place: str, threads: int, fast_math: bool, settings: ScheduleSettings
) -> Executable:
    from stencil_nb.compile.backends.xla.run import executable

    return executable.Executable(program, place, fast_math)
