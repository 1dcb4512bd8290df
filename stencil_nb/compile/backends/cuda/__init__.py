"""CUDA C, which is also HIP. CuPy runs it on a GPU, and an emulator on the CPU."""

import re
from collections.abc import Callable, Sequence

from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.cuda.codegen.module import Module, generate
from stencil_nb.compile.backends.cuda.codegen.tiles.kernel import TileKernel
from stencil_nb.compile.backends.cuda.codegen.tiles.selection import best_kernels
from stencil_nb.compile.backends.cuda.run.executable import Executable
from stencil_nb.compile.backends.printer import quoting
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.schedule.gpu.pipeline import PASSES
from stencil_nb.compile.schedule_settings import ScheduleSettings


def pipeline(settings: ScheduleSettings) -> Sequence[Pass]:
    return PASSES


def listing(program: Program, stage: str, place: str, settings: ScheduleSettings) -> str:
    """With the model's best tiles, if it has any. Only NVRTC can tell that they spill."""
    module = generate(program, settings, availability.properties(place))
    if stage != "ptx":
        return module.listing(_best_tiles(module, place, lambda _: False))
    from stencil_nb.compile.backends.cuda.devices import nvrtc

    architecture = availability.architecture(place)
    tiles = _best_tiles(module, place, lambda source: nvrtc.spills(source, architecture))
    ptx = "\n".join(
        nvrtc.annotated_ptx(source, architecture)
        for source in (module.source, *map(module.source_with, tiles))
    )
    sources = module.entries | {kernel.name: kernel.source for kernel in tiles}
    return re.sub(r"(?m)^.*\.entry (\w+)", lambda entry: quoting("//", sources[entry[1]]) + entry[0], ptx)


def _best_tiles(module: Module, place: str, spills: Callable[[str], bool]) -> list[TileKernel]:
    found = (
        next(best_kernels(module, p, availability.properties(place), spills), None)
        for p in module.control.tiled
    )
    return list(filter(None, found))


def build(
    program: Program, place: str, threads: int, fast_math: bool, settings: ScheduleSettings
) -> Executable:
    return Executable(program, availability.hardware(place), fast_math, settings)
