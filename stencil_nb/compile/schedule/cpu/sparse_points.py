"""Let sources and receivers that are given by arrays of indices take part in a wave.

Such a statement lies wherever its indices say. So its job covers the whole grid, and at each stop it goes
through the points and does those that have fallen due. That is worth it only for a few points. The checks on
indices that never change are made once, ahead of the iterations, because each would make its iteration wait.
"""

from collections.abc import Container
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.stages import DIRECTIONS, Stage, Track, grid_axes

_MOST_POINTS = 512


def steady_buffers(program: ir.Program) -> set[ir.Symbol]:
    """The inputs that keep their memory and their contents."""
    return set(program.inputs) - walk.written(program.body) - walk.moved_symbols(program.body)


def at_points(stage: Stage, ndim: int, steady: Container[ir.Symbol], before: Stage | None) -> Stage:
    """The stage placed by its indices, or by those of the one `before` if it carries on with its values."""
    statement = stage.statement
    if not isinstance(statement, ir.Assign) or len(statement.shape) != 1 or statement.shape[0] > _MOST_POINTS:
        return stage
    found = (
        _tracks(a, steady)
        for a in stage.accesses
        if a.buffer not in steady and len(grid_axes(a.buffer)) >= ndim
    )
    tracks = next(filter(None, found), None)
    if not tracks and before and before.is_at_points and before.statement.shape == statement.shape:
        is_plain = not any(access.is_indirect for access in stage.accesses)
        tracks = before.tracks if is_plain and before.target in stage.accesses else None
    if not tracks:
        return stage
    sources = [track.lookup.source for track in tracks if track.lookup]
    return Stage(statement, tracks, tuple(dict.fromkeys([*stage.accesses, *sources])))


def _tracks(access: ir.Access, steady: Container[ir.Symbol]) -> tuple[Track, Track] | None:
    tracks = [Track(), Track()]
    for direction, axis in zip(DIRECTIONS, grid_axes(access.buffer), strict=False):
        match access.indices[axis]:
            case ir.Index(offset, ()):
                tracks[direction] = Track(origin=offset)
            case ir.Index(offset, ((ir.Lookup(source, period) as lookup, 1),)):
                if not all(symbol in steady for symbol in walk.symbols(source)):
                    return None
                tracks[direction] = Track(origin=offset, count=period, lookup=lookup)
            case _:
                return None
    march, across = tracks
    return (march, across) if march.lookup or across.lookup else None


def check_indices_once(program: ir.Program) -> ir.Program:
    steady = steady_buffers(program)
    readers = walk.readers(program.body)

    def hoist(loop: ir.Loop) -> ir.Loop:
        moved: list[ir.Statement] = []
        for reduction, check in zip(loop.body, loop.body[1:], strict=False):
            if isinstance(reduction, ir.Reduce) and isinstance(check, ir.Check):
                verdict = check.condition
                is_own = isinstance(verdict, ir.Var) and reduction.result is verdict and readers[verdict] == 1
                if is_own and steady.issuperset(walk.reads(reduction)):
                    moved += [reduction, check]
        if not moved:
            return loop
        once = ir.If(ir.Op("equal", (loop.counter, loop.start), ir.BOOL), tuple(moved), (), loop.span)
        return replace(loop, body=(once, *(s for s in loop.body if not any(s is other for other in moved))))

    return replace(program, body=walk.map_loops(program.body, hoist))
