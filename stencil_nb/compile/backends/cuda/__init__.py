"""CUDA C, which is also HIP. CuPy runs it on a GPU, and an emulator on the CPU."""

import re
from collections.abc import Sequence

from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.cuda.codegen.module import generate
from stencil_nb.compile.backends.cuda.run.executable import Executable
from stencil_nb.compile.backends.printer import quoting
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.schedule.gpu.pipeline import PASSES
from stencil_nb.compile.schedule_settings import ScheduleSettings


def pipeline(settings: ScheduleSettings) -> Sequence[Pass]:
    return PASSES


def listing(program: Program, stage: str, place: str, settings: ScheduleSettings) -> str:
    if stage != "ptx":
        return generate(program, settings).listing
    from stencil_nb.compile.backends.cuda.devices import nvrtc

    module = generate(program, settings)
    ptx = nvrtc.annotated_ptx(module.source, availability.architecture(place))
    sources = {kernel.name: kernel.source for kernel in module.control.kernels}
    sources["control"] = module.control.source
    return re.sub(r"(?m)^.*\.entry (\w+)", lambda entry: quoting("//", sources[entry[1]]) + entry[0], ptx)


def build(
    program: Program, place: str, threads: int, fast_math: bool, settings: ScheduleSettings
) -> Executable:
    return Executable(program, availability.hardware(place), fast_math, settings)
