"""Shape a program for CPU threads, and schedule it."""

from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.double_buffering_cpu import give_back_buffers
from stencil_nb.compile.passes.lowering.spill_live_outs import spill_live_outs
from stencil_nb.compile.passes.lowering.unroll_by_two import UnrolledLoop, unroll_by_two
from stencil_nb.compile.schedule.cpu.sparse_points import check_indices_once
from stencil_nb.compile.schedule.cpu.temporal_blocking import Schedule
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.machine import own_caches


@dataclass(frozen=True)
class Prepared:
    program: ir.Program
    schedule: Schedule
    spares: dict[ir.Buffer, ir.Buffer]
    spilled: dict[ir.Var, ir.Access]


def fits_in_cache(program: ir.Program) -> bool:
    return sum(b.nbytes for b in program.inputs if isinstance(b, ir.Buffer)) <= own_caches()[-1].size // 2


def prepare(program: ir.Program, settings: ScheduleSettings) -> Prepared:
    """Arrays that fit in cache get spares. Larger ones are worth the longer compile of pairs."""
    is_small = fits_in_cache(program)
    if settings.has_other_writers:  # Both would copy elements that the program does not write.
        settings = replace(settings, spare=False, pair=False)
    spares: dict[ir.Buffer, ir.Buffer] = {}
    if settings.spare or (settings.spare is None and is_small and not settings.pair):
        program, spares = give_back_buffers(program)
    program, spilled = spill_live_outs(check_indices_once(program))
    if (settings.pair or (settings.pair is None and not is_small)) and settings.depth != 1:
        program = _with_unrolled_loops(program, settings)
    return Prepared(program, Schedule(program, settings), spares, spilled)


def _with_unrolled_loops(program: ir.Program, settings: ScheduleSettings) -> ir.Program:
    def add(loop: ir.Loop) -> ir.Loop:
        unrolled = unroll_by_two(loop, program)
        return replace(loop, body=(unrolled, *loop.body)) if unrolled and _pays(unrolled, settings) else loop

    return replace(program, body=walk.map_loops(program.body, add))


def _pays(unrolled: UnrolledLoop, settings: ScheduleSettings) -> bool:
    match Schedule(ir.Program((), (unrolled,), ()), settings).waves:
        case [wave]:
            return not wave.obstacle and set(unrolled.between) <= set(wave.folded)
    return False
