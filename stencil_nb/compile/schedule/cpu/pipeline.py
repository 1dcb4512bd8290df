"""The passes that shape a program for CPU threads, before it is scheduled.

An array that is updated from its own neighbours needs a second memory. Arrays that fit in cache get a back
buffer. For larger arrays it pays to unroll the loop by two: the first iteration writes a temporary, the
second writes the array, and storage folding shrinks the temporary to a few planes.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.double_buffering_cpu import give_back_buffers
from stencil_nb.compile.passes.lowering.element_loops import to_element_loops
from stencil_nb.compile.passes.lowering.pad_periodic_rows import pad_periodic_rows
from stencil_nb.compile.passes.lowering.reuse_buffers import reuse_call_buffers
from stencil_nb.compile.passes.lowering.rotate_reductions import rotate_reductions
from stencil_nb.compile.passes.lowering.spill_live_outs import spill_live_outs
from stencil_nb.compile.passes.lowering.split_components import split_components
from stencil_nb.compile.passes.lowering.trim_fills import trim_fills
from stencil_nb.compile.passes.lowering.unroll_by_two import unroll_by_two
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.schedule.cpu.points.prologue import prepare_points
from stencil_nb.compile.schedule.cpu.run_ahead import reduces_often, ways_ahead
from stencil_nb.compile.schedule.cpu.run_ahead.planes_first import reduce_planes_first
from stencil_nb.compile.schedule.cpu.temporal_blocking import Schedule
from stencil_nb.compile.schedule.cpu.transforms import split_transforms
from stencil_nb.compile.schedule.obstacles import Obstacle
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.machine import own_caches

_EDGES, _FEW_BYTES = 9 / 8, 1 << 20
"""NumPy's temporaries often lack an array's edges, and a little memory is no one's loss."""


def pipeline(settings: ScheduleSettings) -> list[Pass]:
    if settings.has_other_writers:  # Both would copy elements that the program does not write.
        settings = replace(settings, spare=False, pair=False)
    return [
        Pass(split_components, (settings.has_other_writers,)),
        Pass(to_element_loops),
        Pass(split_transforms),
        Pass(reuse_call_buffers),
        Pass(double_buffer_small_arrays, (settings,), makes=(ir.Swap,)),
        Pass(prepare_points),
        Pass(spill_live_outs),
        Pass(pad_periodic_rows),
        Pass(reduce_planes_first),
        Pass(run_ahead_of_reductions, (settings,), makes=(ir.UnrolledLoop,)),
        Pass(unroll_large_loops, (settings,), makes=(ir.UnrolledLoop,)),
        Pass(trim_fills),
        Pass(rotate_large_reductions, (settings,)),
    ]


def fits_in_cache(program: ir.Program) -> bool:
    arrays = (b for b in program.inputs if isinstance(b, ir.Buffer) and not b.is_tape)
    return sum(buffer.nbytes for buffer in arrays) <= own_caches()[-1].size // 2


def double_buffer_small_arrays(program: ir.Program, settings: ScheduleSettings) -> ir.Program:
    is_wanted = fits_in_cache(program) and not settings.pair if settings.spare is None else settings.spare
    if is_wanted and settings.spare is None and (settings.depth or 1) > 1:
        # A loop that swaps with a back buffer cannot run ahead, and so could not have that depth.
        is_wanted = not any(
            isinstance(s, ir.Loop) and reduces_often(s) for s in walk.statements(program.body)
        )
    return give_back_buffers(program) if is_wanted else program


def run_ahead_of_reductions(program: ir.Program, settings: ScheduleSettings) -> ir.Program:
    """Where the arrays fit in cache, only if the settings ask for blocking."""
    is_large = not fits_in_cache(program)
    is_wanted = settings.depth > 1 if settings.depth else is_large or settings.pair
    if not is_wanted or settings.has_other_writers or program.owned:
        return program

    def add(loop: ir.Loop) -> ir.Loop:
        reason = ""
        try:
            for way in ways_ahead(loop, program, settings.pair is not False) if reduces_often(loop) else ():
                if not (reason := _drawback(way, program, settings)):
                    return way
        except Obstacle as obstacle:
            reason = str(obstacle)
        return replace(loop, stays_behind=reason)

    return replace(program, body=walk.map_loops(program.body, add))


def _drawback(loop: ir.Loop, program: ir.Program, settings: ScheduleSettings) -> str:
    """Empty if running ahead gives temporal blocking, in the memory that NumPy's temporaries took."""
    unrolled = loop.body[0]
    assert isinstance(unrolled, ir.UnrolledLoop)
    assert unrolled.ahead
    body = replace(unrolled, ahead=None), *unrolled.ahead.prologue
    alone = replace(program, body=(replace(loop, body=body),), outputs=(), resumable=False)
    groups = [group for group in Schedule(alone, settings).groups if group.is_unrolled]
    if obstacle := next(group for group in groups if any(s.is_by_planes for s in group.stages)).obstacle:
        return obstacle
    whole = walk.allocated(unrolled.body).difference(*(group.folded for group in groups))
    needed = sum(buffer.nbytes for buffer in whole.union(unrolled.ahead.storage).difference(program.outputs))
    fits = whole.isdisjoint(unrolled.between) and needed <= _EDGES * program.temporary_bytes + _FEW_BYTES
    return "" if fits else "it would take more memory than NumPy's temporaries do"


def unroll_large_loops(program: ir.Program, settings: ScheduleSettings) -> ir.Program:
    def add(loop: ir.Loop) -> ir.Loop:
        unrolled = unroll_by_two(loop, program)
        return replace(loop, body=(unrolled, *loop.body)) if unrolled and _pays(unrolled, settings) else loop

    is_wanted = not fits_in_cache(program) if settings.pair is None else settings.pair
    if not is_wanted or settings.depth == 1:
        return program
    return replace(program, body=walk.map_loops(program.body, add))


def rotate_large_reductions(program: ir.Program, settings: ScheduleSettings) -> ir.Program:
    is_large = not fits_in_cache(program) if settings.spare is None else not settings.spare
    is_alone = not (settings.has_other_writers or walk.communicates(program.body))
    return rotate_reductions(program) if is_large and is_alone and settings.fuse else program


def _pays(unrolled: ir.UnrolledLoop, settings: ScheduleSettings) -> bool:
    """Whether the unrolled loop is temporally blocked, with the fields between its halves folded."""
    groups = Schedule(ir.Program((), (unrolled,), ()), settings).groups
    return len(groups) == 1 and not groups[0].obstacle and set(unrolled.between) <= set(groups[0].folded)
