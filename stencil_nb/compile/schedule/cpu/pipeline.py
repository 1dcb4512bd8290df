"""Shape a program for CPU threads, and schedule it."""

from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.double_buffering_cpu import give_spares
from stencil_nb.compile.passes.lowering.spill_live_outs import park_leftovers
from stencil_nb.compile.passes.lowering.unroll_by_two import Leap, leap_for
from stencil_nb.compile.schedule.cpu.sparse_points import check_indices_once
from stencil_nb.compile.schedule.cpu.temporal_blocking import Schedule
from stencil_nb.compile.schedule_settings import Wishes
from stencil_nb.system.machine import own_caches


@dataclass(frozen=True)
class Prepared:
    program: ir.Program
    schedule: Schedule
    spares: dict[ir.Buffer, ir.Buffer]
    parked: dict[ir.Var, ir.Access]


def fits_in_cache(program: ir.Program) -> bool:
    return sum(b.nbytes for b in program.inputs if isinstance(b, ir.Buffer)) <= own_caches()[-1].size // 2


def prepare(program: ir.Program, wishes: Wishes) -> Prepared:
    """Arrays that fit in cache get spares. Larger ones are worth the longer compile of pairs."""
    is_small = fits_in_cache(program)
    if wishes.has_other_writers:  # Both would copy elements that the program does not write.
        wishes = replace(wishes, spare=False, pair=False)
    spares: dict[ir.Buffer, ir.Buffer] = {}
    if wishes.spare or (wishes.spare is None and is_small and not wishes.pair):
        program, spares = give_spares(program)
    program, parked = park_leftovers(check_indices_once(program))
    if (wishes.pair or (wishes.pair is None and not is_small)) and wishes.depth != 1:
        program = _with_leaps(program, wishes)
    return Prepared(program, Schedule(program, wishes), spares, parked)


def _with_leaps(program: ir.Program, wishes: Wishes) -> ir.Program:
    def add(loop: ir.Loop) -> ir.Loop:
        leap = leap_for(loop, program)
        return replace(loop, body=(leap, *loop.body)) if leap and _pays(leap, wishes) else loop

    return replace(program, body=walk.map_loops(program.body, add))


def _pays(leap: Leap, wishes: Wishes) -> bool:
    match Schedule(ir.Program((), (leap,), ()), wishes).waves:
        case [wave]:
            return not wave.obstacle and set(leap.between) <= set(wave.folded)
    return False
