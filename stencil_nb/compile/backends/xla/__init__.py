"""Generic JAX code, shaped so that XLA runs it well. Only its source can be had without JAX."""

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
